"""Calling a job as a function, on the current Dask client or in this process."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

from hpcflow.program.requests import Job

P = ParamSpec("P")
T = TypeVar("T")

RUNNER: ContextVar[Callable[[Callable[[], Job[Any]]], Any] | None] = ContextVar("runner", default=None)
"""If it is set, it runs the jobs that this thread calls."""


class JobFunction(Generic[P, T]):
    """A function whose call runs a job to its end. Inside another job, write `yield from function.job(...)`."""

    def __init__(self, job: Callable[P, Job[T]]) -> None:
        self.job = job
        functools.update_wrapper(self, job)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return run(lambda: self.job(*args, **kwargs), name=self.job.__name__)

    def __reduce__(self) -> str:
        return self.job.__qualname__


def job(function: Callable[P, Job[T]]) -> JobFunction[P, T]:
    return JobFunction(function)


def run(start: Callable[[], Job[T]], lowering: str = "auto", name: str = "job") -> T:
    """Run a job on the current Dask client. Without one, or inside a task, run it in this process."""
    if runner := RUNNER.get():
        return runner(start)  # type: ignore[no-any-return]
    if "distributed" in sys.modules:
        from hpcflow.program.driver.on_cluster import Driver, current_client

        if client := current_client():
            return Driver(client, lowering).run_blocking(start, name)
    from hpcflow.program.driver.in_process import run_inline

    return run_inline(start())
