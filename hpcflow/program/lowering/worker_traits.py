"""What the driver needs to know about a worker, asked once."""

from __future__ import annotations

import asyncio
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distributed import Worker, get_worker

from hpcflow.cluster import mpi_world
from hpcflow.contexts.worker.host import process_space
from hpcflow.errors import InputError
from hpcflow.kernel import get_device
from hpcflow.kernel.self_test import try_device
from hpcflow.program.transports import BETWEEN_HOSTS, listen


@dataclass(frozen=True)
class WorkerTraits:
    """Workers with the same `neighbourhood` can open each other's memory.

    A GPU worker has a `card`, and could map the memory of the `reachable` cards. Both are bus addresses.
    The worker of an MPI rank has the id of its `world`, and its `rank` there.
    """

    threads: int
    vector_bytes: int
    neighbourhood: str
    card: str = ""
    reachable: frozenset[str] = frozenset()
    world: str = ""
    rank: int = 0


@dataclass(frozen=True)
class Reach:
    """How a member reaches the others: those `near` it by `within_host`, and those with `mpi_ranks` by MPI."""

    within_host: str
    near: frozenset[int]
    mpi_ranks: Mapping[int, int]

    def transport_to(self, member: int) -> str:
        if member in self.near and self.within_host != "mpi":
            return self.within_host
        return "mpi" if member in self.mpi_ranks else "connections"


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
    place = (world.id, world.rank) if (world := mpi_world.current()) else ("", 0)
    return WorkerTraits(device.threads, device.vector_bytes, neighbourhood, *device.reach(), *place)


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


def are_one_world(team: Sequence[WorkerTraits]) -> bool:
    """Whether they are all ranks of the same MPI world."""
    return all(traits.world and traits.world == team[0].world for traits in team)


def transports_of(team: Sequence[WorkerTraits], wanted: str | None = None) -> tuple[str, ...]:
    """How each member of a gang reaches the others of its neighbourhood: as `wanted`, or else in the fastest way."""
    if wanted == "mpi" and len(team) > 1 and not are_one_world(team):
        raise InputError(
            "the transport mpi needs workers that are all ranks of one MPI world: "
            "start the run with srun or mpirun, or leave the transport out"
        )

    def within(members: Sequence[WorkerTraits]) -> str:
        if len(members) == 1:
            return wanted if wanted in BETWEEN_HOSTS else "mpi" if members[0].world else "connections"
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


def reaches_of(team: Sequence[WorkerTraits], wanted: str | None = None) -> list[Reach]:
    """For each member of a gang. Between hosts it takes MPI where it can, unless Dask's connections are `wanted`."""
    worlds: dict[str, dict[int, int]] = defaultdict(dict)
    for member, traits in enumerate(team):
        if traits.world and wanted != "connections":
            worlds[traits.world][member] = traits.rank
    near = {team[members[0]].neighbourhood: frozenset(members) for members in neighbourhoods_of(team)}
    return [
        Reach(transport, near[traits.neighbourhood], worlds[traits.world])
        for traits, transport in zip(team, transports_of(team, wanted), strict=True)
    ]
