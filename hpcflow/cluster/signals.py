"""The signals with which a batch queue warns of the end of a job's wall time, and how processes answer signals."""

from __future__ import annotations

import ctypes
import math
import os
import resource
import signal
import sys
import time
from typing import NoReturn

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
PR_SET_PDEATHSIG = 1
_SPREAD_SECONDS = 2  # The longest that a queue is given to bring one signal to all of a job's processes.

_last_signal = (-math.inf, "")


def in_batch_job() -> bool:
    """Whether a queue started this process, and will thus send SIGTERM to it and to all the others of its job."""
    return not {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_O_HOST", "OAR_JOB_ID"}.isdisjoint(os.environ)


def outlast_warnings(*others: signal.Signals) -> None:
    """Let these signals pass. A queue sends them to all of a job's processes, and only the command is to act on them.

    SIG_IGN would not do, as the programs that steps start would inherit it.
    """
    for number in (*WARNINGS, *others):
        signal.signal(number, note_signal)


def exit_on_warning(*_: object) -> NoReturn:
    """The command's handler of the warnings while it has nothing to save."""
    sys.exit(os.EX_TEMPFAIL)


def note_signal(number: int, _: object = None) -> None:
    """Tell every `SignalWatch` of this process about a signal."""
    global _last_signal
    _last_signal = time.monotonic(), signal.Signals(number).name


class SignalWatch:
    """Tells whether a signal came while some code ran. The code's programs then got it too, and may have ended early.

    A queue signals a job's processes one by one, in any order. So the watch begins only once an earlier signal has had
    time to reach them all, and it lasts a little longer than the programs do.
    """

    def __init__(self) -> None:
        self._before = _last_signal
        if (left := self._before[0] + _SPREAD_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        self._start, self._programs = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)

    def end(self) -> str:
        """The name of the signal that came, or an empty text."""
        if resource.getrusage(resource.RUSAGE_CHILDREN) != self._programs:
            seconds = time.monotonic() - self._start
            time.sleep(min(_SPREAD_SECONDS, 0.1 + seconds / 20 if in_batch_job() else seconds / 100))
        return "" if _last_signal is self._before else _last_signal[1]


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends. A worker that holds the GIL would never notice by itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
