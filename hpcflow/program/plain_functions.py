"""A plain function as a job, so that the jobs which it calls run where that job does."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any, TypeVar

from hpcflow.program.driver.running_job import RunningJob
from hpcflow.program.jobs import RUNNER
from hpcflow.program.requests import Checkpoint, Job, Restore, Wait

T = TypeVar("T")


class _Abandoned(BaseException):
    """Ends the function if its job is given up. It is no `Exception`, so that the function does not catch it."""


def as_job(function: Callable[[], T]) -> Job[T]:
    """Call the function on a thread of its own, and run each job that it calls as a part of this one.

    Those take no checkpoints, since the function could not go on from one.
    """
    called: Future[Callable[[], Job[Any]] | None] = Future()
    answered, result = Future[Any](), Future[T]()

    def hand_over(start: Callable[[], Job[Any]] | None) -> Any:
        answer = answered
        if called.set_running_or_notify_cancel():
            called.set_result(start)
        return answer.result() if start else None

    def call() -> None:
        RUNNER.set(hand_over)
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)
        if not isinstance(result.exception(), _Abandoned):
            hand_over(None)

    threading.Thread(target=copy_context().run, args=[call], name="hpcflow-function", daemon=True).start()
    try:
        while start := (yield Wait(called)):
            try:
                outcome, error = (yield from _without_checkpoints(start())), None
            except Exception as caught:
                outcome, error = None, caught
            answer, called, answered = answered, Future(), Future()
            answer.set_exception(error) if error else answer.set_result(outcome)
            del answer, outcome, error, start  # They hold fields that the function may want freed.
        return result.result()
    finally:
        answered.set_exception(_Abandoned())


def _without_checkpoints(job: Job[T]) -> Job[T]:
    running = RunningJob(job)
    for request in running:
        try:
            running.answer(None if isinstance(request, Checkpoint | Restore) else (yield request))
        except Exception as error:
            running.fail(error)
        del request  # It holds the program's inputs.
    return running.result
