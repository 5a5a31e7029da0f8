"""What a job can ask of whoever runs it. A job is a generator that yields requests, and receives their answers."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from hpcflow.program.phases import Program

T = TypeVar("T")


@dataclass(frozen=True)
class Resources:
    """What a job may count on: `workers` alike, each one `device` with `memory` bytes.

    `hosts` has how many of them are on each host, with the largest first. It may be empty if they are all on one.
    `one_host` says that all the context's workers can share memory.
    """

    workers: int
    device: str
    threads: int
    memory: int
    vector_bytes: int
    one_host: bool = True
    hosts: tuple[int, ...] = field(default=(), repr=False)  # Tuning results are cached under the repr.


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


@dataclass(frozen=True)
class Wait:
    """Asks for the result of work on another thread of this process, without holding up other jobs."""

    future: Future[Any]


Request: TypeAlias = Program | Survey | Fetch | Locate | Checkpoint | Restore | Wait
Job: TypeAlias = Generator[Request, Any, T]
