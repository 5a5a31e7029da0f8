"""What the driver needs to know about a worker, asked once."""

from __future__ import annotations

import asyncio
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from distributed import Worker, get_worker

from hpcflow.contexts.worker.host import process_space
from hpcflow.errors import InputError
from hpcflow.kernel import get_device
from hpcflow.kernel.self_test import try_device
from hpcflow.program.transports.connections import listen


@dataclass(frozen=True)
class WorkerTraits:
    """Workers with the same `neighbourhood` can open each other's memory.

    A GPU worker has a `card`, and could map the memory of the `reachable` cards. Both are bus addresses.
    """

    threads: int
    vector_bytes: int
    neighbourhood: str
    card: str = ""
    reachable: frozenset[str] = frozenset()


def this_worker() -> Worker | None:
    """The worker whose task is running on this thread."""
    try:
        return get_worker()
    except ValueError:
        return None


def prepare_worker(kind: str, dask_worker: Worker) -> WorkerTraits:
    """Make a worker ready for gangs, and describe it."""
    listen(dask_worker)
    device, neighbourhood = get_device(kind), process_space() if sys.platform == "linux" else dask_worker.address
    return WorkerTraits(device.threads, device.vector_bytes, neighbourhood, *device.reach())


async def try_worker(kind: str, dask_worker: Worker) -> WorkerTraits:
    """As `prepare_worker`, once a trial kernel has given the right result on the worker's device."""
    await asyncio.to_thread(lambda: try_device(get_device(kind)))
    return prepare_worker(kind, dask_worker)


def neighbourhoods_of(team: Sequence[WorkerTraits]) -> list[list[int]]:
    """The ranks of a gang's members, in groups that can open each other's memory."""
    groups = defaultdict(list)
    for rank, traits in enumerate(team):
        groups[traits.neighbourhood].append(rank)
    return list(groups.values())


def transports_of(team: Sequence[WorkerTraits], wanted: str | None = None) -> tuple[str, ...]:
    """How each member of a gang reaches the others of its neighbourhood: as `wanted`, or else in the fastest way."""

    def within(members: Sequence[WorkerTraits]) -> str:
        if len(members) == 1:
            return "connections"
        cards = {member.card for member in members}
        ipc = all(member.reachable >= cards for member in members)
        if wanted == "cuda-ipc" and all(cards) and not ipc:
            raise InputError(
                f"the transport cuda-ipc needs workers that all reach each other's cards, and those of the cards "
                f"{', '.join(sorted(cards))} do not: leave the transport out, or choose shared-memory"
            )
        return wanted or ("cuda-ipc" if ipc else "shared-memory")

    chosen = {team[ranks[0]].neighbourhood: within([team[k] for k in ranks]) for ranks in neighbourhoods_of(team)}
    return tuple(chosen[traits.neighbourhood] for traits in team)
