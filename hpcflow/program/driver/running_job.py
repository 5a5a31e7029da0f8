"""Stepping through a job, for either driver."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Generic, Self, TypeVar

from hpcflow.program.requests import Job, Request

T = TypeVar("T")


class RunningJob(Generic[T]):
    """Iterates over a job's requests. Each needs an `answer` or a `fail` before the next. Then there is a `result`.

    It keeps neither a request nor its answer, because those hold blocks that the job may want freed.
    """

    result: T

    def __init__(self, job: Job[T]) -> None:
        self._job = job
        self._resume: Callable[[], Request] = partial(next, job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Request:
        try:
            return self._resume()
        except StopIteration as stop:
            self.result = stop.value
            raise
        finally:
            del self._resume

    def answer(self, value: object) -> None:
        self._resume = partial(self._job.send, value)

    def fail(self, error: Exception) -> None:
        """The error is raised inside the job, where it made the request."""
        self._resume = partial(self._job.throw, error)
