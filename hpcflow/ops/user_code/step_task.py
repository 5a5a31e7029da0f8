"""What a running step knows of itself, and the processes that it starts."""

from __future__ import annotations

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from hpcflow.errors import HpcflowError


class StepError(HpcflowError):
    """A step failed, and the message already holds all that its user needs, such as their own traceback."""


@dataclass(frozen=True)
class StepTask:
    """A running step. `scratch` is a folder in the `store` that does not exist yet, and is removed after the step.

    `reads` collects the stamps of the files and variables that the step uses without declaring them.
    """

    run: str
    store: Path
    scratch: Path
    timeout: float | None
    reads: dict[str, str] = field(default_factory=dict)


TASK: ContextVar[StepTask] = ContextVar("task")


@contextmanager
def as_current(task: StepTask) -> Iterator[None]:
    token = TASK.set(task)
    try:
        yield
    finally:
        TASK.reset(token)


def current_task() -> StepTask:
    return TASK.get()


def timed_out(seconds: float | None) -> StepError:
    return StepError(f"stopped at its timeout of {seconds:g} s; raise `timeout` if it needs longer")


Wait: TypeAlias = Callable[[subprocess.Popen[bytes], float | None], int]
"""Waits for a process, for at most so many seconds, and gives its exit code."""

_GUARD = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2])  # Those of a queue.
sys.stdin.read()
os.killpg(0, signal.SIGKILL)
"""
_guards: dict[int, subprocess.Popen[bytes]] = {}
_busy: dict[int, str] = {}


def supervise(command: Sequence[str], task: StepTask, wait: Wait = subprocess.Popen.wait, **options: Any) -> int:
    """Run a command, and return its exit code. It and its children die at the timeout, or with this process.

    For that it joins the process group of a small guard process, which kills the group when our end of its pipe closes.
    """
    thread = threading.get_ident()
    if thread not in _guards or _guards[thread].poll() is not None:
        _guards[thread] = subprocess.Popen([sys.executable, "-ISc", _GUARD], stdin=subprocess.PIPE, process_group=0)
    _busy[thread] = task.run
    try:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=_guards[thread].pid, **options) as child:
            try:
                return wait(child, task.timeout)
            except BaseException:
                _kill(thread)
                raise
    except subprocess.TimeoutExpired:
        raise timed_out(task.timeout) from None
    finally:
        del _busy[thread]


def stop_commands(run: str) -> None:
    """Kill the commands that this process is running for a run."""
    for thread, owner in list(_busy.items()):
        if owner == run:
            _kill(thread)


@atexit.register
def _dismiss_guards() -> None:
    for thread in list(_guards):
        _kill(thread)


os.register_at_fork(after_in_child=_guards.clear)


def _kill(thread: int) -> None:
    if guard := _guards.pop(thread, None):
        with suppress(ProcessLookupError):
            os.killpg(guard.pid, signal.SIGKILL)
        guard.communicate()


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
