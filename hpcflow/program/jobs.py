"""Jobs: generators that yield programs and other requests, and receive the answers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from hpcflow.program.phases import Program

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Resources:
    """What a job may count on: `workers` alike, each one `device` with `memory` bytes."""

    workers: int
    device: str
    threads: int
    memory: int
    vector_bytes: int
    one_host: bool = True


@dataclass(frozen=True)
class Survey:
    """Asks for the job's `Resources` as they are now. Ask again after a pause."""


@dataclass(frozen=True)
class Fetch:
    """Asks for the values of some blocks, as a list."""

    blocks: Sequence[Any]


@dataclass(frozen=True)
class Locate:
    """Asks which workers hold some blocks: a list of addresses for each, empty for a block in this process."""

    blocks: Sequence[Any]


@dataclass(frozen=True)
class Checkpoint:
    """Offers what the job needs to resume: numbers, text, arrays and `Field`s, by name. It is kept when one is due."""

    state: Mapping[str, Any]


@dataclass(frozen=True)
class Restore:
    """Asks for the state of the last `Checkpoint` that was kept, or None. Its fields may be cut in any way."""


Request: TypeAlias = Program | Survey | Fetch | Locate | Checkpoint | Restore
Job: TypeAlias = Generator[Request, Any, T]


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
    if "distributed" in sys.modules:
        from hpcflow.program.driver.on_cluster import Driver, current_client

        if client := current_client():
            return Driver(client, lowering).run_blocking(start, name)
    from hpcflow.program.driver.in_process import run_inline

    return run_inline(start())
