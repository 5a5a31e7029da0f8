"""Planning without holding up the client's event loop, which on our own clusters is also the scheduler's."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from contextvars import Context, ContextVar, copy_context
from typing import TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_QUICK_SECONDS = 0.005
"""The loop waits this long for the thread, since most planning is over sooner than the loop could come back to it."""

_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()
_planning = ContextVar("planning", default=False)


async def in_planning_thread(function: Callable[[], T], context: Context | None = None) -> T:
    """Call the function on another thread, with the context variables of `context` or else of the caller.

    Calls take turns, so that the loop competes for the GIL with one thread only. Ctrl-C does not wait for the thread.
    """
    # A function that has the turn may itself wait for work on the loop, which must then not wait for the turn.
    async with nullcontext() if _planning.get() else _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        result: Future[T] = Future()
        arguments = function, copy_context() if context is None else context, result
        (thread := threading.Thread(target=_plan, args=arguments, name="hpcflow-planning", daemon=True)).start()
        thread.join(_QUICK_SECONDS)
        try:
            if not result.done():
                await _ended(result)
            return result.result()
        finally:
            del arguments, result  # An error's frames must not lead back to the error, or they would never be freed.


async def _ended(result: Future[T]) -> None:
    """`wrap_future` would lose an error that is a StopIteration, and take a CancelledError for its own cancellation."""
    ended: Future[None] = Future()
    ended.set_running_or_notify_cancel()
    result.add_done_callback(lambda _: ended.set_result(None))
    await asyncio.wrap_future(ended)


def _plan(function: Callable[[], T], context: Context, result: Future[T]) -> None:
    context.run(_planning.set, True)
    try:
        result.set_result(context.run(function))
    except BaseException as error:
        result.set_exception(error)
        del result
