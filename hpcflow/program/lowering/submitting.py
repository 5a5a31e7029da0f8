"""What the two lowerings share on the client: where their tasks go, and how their failures are told apart."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future

from hpcflow.contexts import GangAborted, WorkerLost
from hpcflow.program.observer import Observer


@dataclass(frozen=True)
class Submission:
    """Where a job's programs run, who is told of their progress, and how they learn that they should pause."""

    client: Client
    name: str
    context: str | None
    device: str
    observer: Observer
    should_pause: Callable[[], Awaitable[bool]]


async def finished(futures: Iterable[Future[Any]]) -> None:
    """Wait for all of them, and raise the failure that caused the others."""
    errors = [error for future in futures if (error := await future.exception())]
    if errors:
        raise min(errors, key=lambda error: (isinstance(error, GangAborted), isinstance(error, WorkerLost)))


async def results(client: Client, futures: Sequence[Future[Any]]) -> list[Any]:
    await finished(futures)
    return list(await client.gather(futures, asynchronous=True, direct=False))
