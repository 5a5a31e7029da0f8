"""The workers that one job may use: what they offer, where its blocks lie, and which of them form its next gang."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client, Future

from hpcflow.contexts import WorkerInfo, WorkerLost, workers_of
from hpcflow.contexts.client.wait_monitor import POLL_SECONDS
from hpcflow.contexts.rules.dispatch.occupied_workers import LONG_TASK_SECONDS
from hpcflow.errors import InputError
from hpcflow.program.driver.placement import Candidate, choose_team
from hpcflow.program.lowering.routing import owners_of
from hpcflow.program.lowering.worker_traits import WorkerTraits, prepare_worker
from hpcflow.program.phases import Program
from hpcflow.program.requests import Resources
from hpcflow.program.spreading import fill_hosts

_FRESH_SECONDS = 0.05
"""How long the scheduler's answers are reused, which spares a round trip between a survey and the next program."""


@dataclass
class _ClusterFacts:
    """What one client has learnt about its workers, by their ids, and how many of its gangs each is serving."""

    traits: dict[str, WorkerTraits] = field(default_factory=dict)
    load: Counter[str] = field(default_factory=Counter)


@dataclass
class RecentAnswers:
    """What the scheduler has told a job since its last program: its workers, and which of them hold some keys."""

    workers: list[WorkerInfo] = field(default_factory=list)
    holders: dict[Any, list[str]] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)


_clusters: WeakKeyDictionary[Client, _ClusterFacts] = WeakKeyDictionary()


class JobWorkers:
    """The job is offered one `share()`-th of its context's workers. A `device` other than "auto" limits their kind."""

    def __init__(self, client: Client, name: str, context: str | None, device: str, share: Callable[[], int]) -> None:
        self.client, self.name, self.context, self.device, self.share = client, name, context, device, share
        self.cluster = _clusters.setdefault(client, _ClusterFacts())
        self.surveyed: Resources | None = None
        self.recent = RecentAnswers()

    async def current(self) -> list[WorkerInfo]:
        """The context's workers of one kind: that which the job last saw, or was asked for, or else GPUs if any."""
        workers = await workers_of(self.client, self.context)
        kind = self.surveyed.device if self.surveyed else self.device
        if kind == "auto":
            kind = max(worker.device for worker in workers)
        if alike := [worker for worker in workers if worker.device == kind]:
            return alike
        if self.surveyed:
            raise WorkerLost(f"{self.name} was planned for {kind.upper()} workers, and its context has none left")
        raise InputError(f"the device is {kind}, but the context of {self.name} has no {kind.upper()} worker")

    def offer(self, workers: list[WorkerInfo]) -> int:
        """How many of these workers the job may count on."""
        return max(1, len(workers) // max(1, self.share()))

    async def survey(self) -> Resources:
        """Occupied workers count too, so that how a job is cut, and with it its last bits, never depends on them."""
        self.surveyed = None
        self.recent = RecentAnswers(workers := await self.with_traits(await self.current()))
        answered = [worker for worker in workers if worker.id in self.cluster.traits]
        traits = [self.cluster.traits[worker.id] for worker in answered]
        unseen_hosts = {worker.host for worker in workers} - {worker.host for worker in answered}
        self.surveyed = Resources(
            self.offer(workers),
            workers[0].device,
            min(each.threads for each in traits),
            min(worker.memory for worker in workers),
            min(each.vector_bytes for each in traits),
            len({each.neighbourhood for each in traits}) == 1 and not unseen_hosts,
            fill_hosts(sorted(Counter(worker.host for worker in workers).values(), reverse=True), self.offer(workers)),
        )
        return self.surveyed

    def take_recent(self) -> RecentAnswers:
        """The answers that are still fresh, for placing one program. The program will outdate them."""
        recent, self.recent = self.recent, RecentAnswers()
        return recent if time.monotonic() - recent.since < _FRESH_SECONDS else RecentAnswers()

    async def holders(self, futures: list[Future[Any]], recent: RecentAnswers) -> dict[Any, list[str]]:
        """The addresses of the workers that hold each future's key."""
        if unknown := [future for future in futures if future.key not in recent.holders]:
            recent.holders |= await self.client.who_has(unknown)
        return recent.holders

    async def with_traits(self, workers: list[WorkerInfo]) -> list[WorkerInfo]:
        """Ask new workers for their traits, and give the workers as they are then.

        A worker that is held up by a long task would not answer, so it is waited for only if all of them are.
        """
        asking: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                answering = [worker for worker in workers if not worker.held_up] or workers
                if not (new := [worker for worker in answering if worker.id not in self.cluster.traits]):
                    return workers
                for worker in new:
                    if worker.id not in asking or asking[worker.id].done():
                        asking[worker.id] = asyncio.create_task(self._ask_for_traits(worker))
                done, _ = await asyncio.wait([asking[worker.id] for worker in new], timeout=POLL_SECONDS)
                await asyncio.gather(*done)
                if any(worker.id not in self.cluster.traits for worker in new):
                    workers = await self.current()
        finally:
            for task in asking.values():
                task.cancel()

    async def _ask_for_traits(self, worker: WorkerInfo) -> None:
        try:
            answers = await self.client.run(prepare_worker, worker.device, workers=[worker.address])
            self.cluster.traits[worker.id] = answers[worker.address]
        except OSError as error:
            if any(other.id == worker.id and not other.held_up for other in await self.current()):
                raise WorkerLost(f"worker {worker.address} did not answer: {error}") from None

    async def place(
        self, program: Program, workers: dict[str, WorkerInfo], members: int, recent: RecentAnswers
    ) -> list[str]:
        """A worker for each member, by the rule of `choose_team`."""
        owners = owners_of(program.blocks, members)
        inputs = [
            (owners[b], x) for blocks in program.inputs.values() for b, x in enumerate(blocks) if isinstance(x, Future)
        ]
        holders = await self.holders([x for _, x in inputs], recent) if len(workers) > 1 else {}
        holds = [Counter[str]() for _ in range(members)]
        for rank, x in inputs:
            holds[rank].update(holders.get(x.key, ()))
        candidates = {
            address: Candidate(worker.host, (worker.occupied >= LONG_TASK_SECONDS, self.cluster.load[address]))
            for address, worker in workers.items()
        }
        return choose_team(candidates, holds, program.distribution)
