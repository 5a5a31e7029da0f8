"""A gang's member on its worker: what its code can ask about the gang, and the task that runs that code."""

from __future__ import annotations

import logging
import pickle
import threading
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from distributed import get_worker
from distributed.utils import thread_state

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError, GangAborted
from hpcflow.contexts.worker.threads import widened

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Member:
    """A gang's member, as its own code sees it. Code that waits for other members must watch `aborted`.

    `interrupted` asks the first member of an interruptible gang to have all members return soon.
    """

    epoch: str
    rank: int
    workers: tuple[str, ...]
    parallel: bool = False
    threads: int = 1
    cores: tuple[int, ...] = ()
    aborted: threading.Event = field(default_factory=threading.Event)
    interrupted: threading.Event = field(default_factory=threading.Event)
    _callbacks: list[Callable[[], object]] = field(default_factory=list, repr=False)
    _holds: set[str] = field(default_factory=lambda: {"future"}, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def on_release(self, callback: Callable[[], object]) -> None:
        """Have `callback` called on this worker, once the member has returned and its future is released or failed."""
        self._callbacks.append(callback)

    def show(self, value: object) -> None:
        """Leave a small value with the scheduler, where the client's `follow_gang` finds it."""
        worker, key = get_worker(), thread_state.key
        worker.loop.add_callback(worker.batched_send, {"op": protocol.SHOW, "key": key, "value": pickle.dumps(value)})

    def hold(self, holder: str) -> None:
        """Keep the member's state until `release_hold(holder)`. Its future and its running thread each have a hold."""
        with self._lock:
            self._holds.add(holder)

    def release_hold(self, holder: str) -> None:
        """Drop one hold. When the last is gone, call the callbacks of `on_release`."""
        with self._lock:
            self._holds.discard(holder)
            if self._holds:
                return
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("A gang member's release callback failed")


_member: ContextVar[Member] = ContextVar("member")


def current_member() -> Member:
    """The member that this task is."""
    if (member := _member.get(None)) is None:
        raise ContextError("current_member() was called outside a gang's member.")
    return member


def run_member(function: Callable[..., Any], epoch: str, rank: int, arguments: list[Any]) -> Any:
    """The task of one member: call `function(*arguments)`, with `current_member()` set."""
    plugin: Any = get_worker().plugins.get(protocol.PLUGIN)
    if plugin is None:
        raise ContextError("This cluster cannot run gangs yet: open a context on it first.")
    member = plugin.members.get((epoch, rank))
    if member is None or member.aborted.is_set():
        raise GangAborted("The gang stopped before this member started.")
    member.hold("thread")
    token = _member.set(member)
    try:
        with widened(member.threads, member.cores) if member.parallel else nullcontext():
            return function(*arguments)
    finally:
        _member.reset(token)
        member.release_hold("thread")
