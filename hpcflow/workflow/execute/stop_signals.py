"""Stopping a run on the signals that precede the end of a job's wall time, once its steps have their checkpoints."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from hpcflow.cluster.signals import WARNINGS, exit_on_warning, note_signal

_TERMINATION_SECONDS = 20  # By default, SLURM kills a job 30 s after its SIGTERM.


class Stopped(SystemExit):
    """A signal has ended the run. The exit status is 75 after a warning of the wall time, and 130 after SIGTERM."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


@dataclass
class StopSignals:
    """The first signal raises `Stopped` at once, or inside `deferred` is only noted as `received`.

    After SIGTERM, the run must stop by the `deadline`, which is a value of `time.monotonic`.
    """

    received: signal.Signals | None = None
    deadline: float = math.inf
    _deferring: bool = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handlers that a script has set for itself are left alone, and only the main thread may set any."""
        with ExitStack() as stack:
            for number in (*WARNINGS, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler, exit_on_warning):
                    stack.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def stopped(self) -> Stopped:
        return Stopped(130 if self.received == signal.SIGTERM else os.EX_TEMPFAIL)

    def _receive(self, number: int, _: object) -> None:
        note_signal(number)
        if number == signal.SIGTERM:
            self.deadline = min(self.deadline, time.monotonic() + _TERMINATION_SECONDS)
        if not self.received:
            self.received = signal.Signals(number)
            if not self._deferring:
                raise self.stopped()
