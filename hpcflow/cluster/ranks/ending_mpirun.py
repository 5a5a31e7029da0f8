"""Ending Open MPI's `mpirun` after a lost rank, as it would wait a quarter of an hour for a host that has crashed.

Rank 0 starts this as a program, which outlasts it.
"""

from __future__ import annotations

import subprocess
import sys
import time
from contextlib import suppress

import psutil

NAMES = {"mpirun", "mpiexec", "orterun", "prterun", "mpirun.openmpi", "mpiexec.openmpi"}
GRACE_SECONDS = 5


def end_mpirun_later() -> None:
    """If `mpirun` started this process, which is about to exit, see that it ends within a few seconds."""
    if mpirun := next((parent for parent in psutil.Process().parents() if parent.name() in NAMES), None):
        command = [sys.executable, "-P", __file__, str(mpirun.pid)]
        quiet = subprocess.DEVNULL
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True)


def _end(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        mpirun = psutil.Process(pid)  # It will not signal another process that has since got this id.
        time.sleep(GRACE_SECONDS)
        for _ in range(3):  # It stops waiting only when it is told again.
            mpirun.terminate()
            time.sleep(0.2)


if __name__ == "__main__":
    _end(int(sys.argv[1]))
