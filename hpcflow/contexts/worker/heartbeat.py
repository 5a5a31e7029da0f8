"""The heartbeat process: it tells the scheduler whether its worker is alive, while the worker itself cannot answer.

A function that holds the GIL silences a worker just as SIGSTOP does, and only another process on the same host can tell
the two apart. The scheduler checks the workers on its own host, and each of the others starts a heartbeat process. That
runs this file as a script, and imports only the standard library until its worker first falls silent.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import site
import subprocess
import sys
from contextlib import suppress
from functools import cache
from typing import Any

BEAT_SECONDS = 1.0
LIVENESS = "hpcflow_liveness"  # This name is not in protocol.py, because the script does not import hpcflow.


class HeartbeatProcess:
    """The worker's handle on its heartbeat process. Call `beat` from the worker's event loop every `BEAT_SECONDS`."""

    def __init__(self, scheduler: str, address: str, security: Any) -> None:
        reader, self._pipe = os.pipe()
        # It gets a session of its own, so that a signal to the worker's process group does not reach it.
        command = [sys.executable, "-PS", __file__, str(reader), str(os.getpid())]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[reader], start_new_session=True)
        os.close(reader)
        os.set_blocking(self._pipe, False)
        assert self._process.stdin is not None
        with self._process.stdin as pipe:  # The cluster's key must not be on a command line.
            pickle.dump((sys.path, scheduler, address, pickle.dumps(security)), pipe)

    def beat(self) -> None:
        with suppress(OSError):
            os.write(self._pipe, b".")

    def close(self) -> None:
        os.close(self._pipe)
        self._process.kill()
        self._process.wait()


def is_stopped(pid: int) -> bool:
    """Whether a process has ended, or is held by a signal or a debugger."""
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def _report_liveness(scheduler: str, address: str, security: bytes, stopped: bool) -> bool:
    """Tell the scheduler whether the worker is stopped, and return whether the worker is still in the cluster."""
    import asyncio

    from distributed import rpc

    async def tell() -> bool:
        arguments = pickle.loads(security).get_connection_args("worker")
        async with rpc(scheduler, connection_args=arguments) as remote:
            return bool(await getattr(remote, LIVENESS)(worker=address, stopped=stopped))

    return asyncio.run(tell())


def _watch(beats: int, worker: int) -> None:
    """Read the worker's beats until it ends, and report to the scheduler whenever they stop coming."""
    sys.path[:], scheduler, address, security = pickle.load(sys.stdin.buffer)
    set_up_imports = cache(site.main)  # An editable installation needs the hooks that were skipped for a quick start.
    while os.getppid() == worker:
        if select.select([beats], [], [], 2 * BEAT_SECONDS)[0]:
            if not os.read(beats, 4096):
                return
            continue
        set_up_imports()
        with suppress(OSError):
            if not _report_liveness(scheduler, address, security, is_stopped(worker)) and is_stopped(worker):
                os.kill(worker, signal.SIGKILL)  # It has been given up, and whatever started it can now replace it.


if __name__ == "__main__":
    # A queue or a terminal signals every process of a job, and this one must last as long as its worker.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _watch(*map(int, sys.argv[1:]))
