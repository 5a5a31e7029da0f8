"""The signals with which a batch queue warns of the end of a job's wall time, and how processes answer signals."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
PR_SET_PDEATHSIG = 1


def in_batch_job() -> bool:
    """Whether a queue started this process, and will thus send SIGTERM to it and to all the others of its job."""
    return not {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_O_HOST", "OAR_JOB_ID"}.isdisjoint(os.environ)


def outlast_warnings(*others: signal.Signals) -> None:
    """Let these signals pass. A queue sends them to all of a job's processes, and only the command is to act on them.

    SIG_IGN would not do, as the programs that steps start would inherit it.
    """
    for number in (*WARNINGS, *others):
        signal.signal(number, lambda *_: None)


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. A worker that holds the GIL would never notice by itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
