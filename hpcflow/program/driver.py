"""The driver: runs jobs from the client, and owns their placement, restarts, resizing and checkpoints."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from distributed import Client, Future

from hpcflow.contexts import GangAborted, WorkerInfo, WorkerLost, connect, current_context, workers_of
from hpcflow.errors import InputError
from hpcflow.program.inline import execute, local_device
from hpcflow.program.jobs import Checkpoint, Fetch, Job, Locate, Request, Resources, Restore, Survey
from hpcflow.program.lowerings import Setting, finished, owners_of, results, run_as_gang, run_as_graph
from hpcflow.program.observer import Observer
from hpcflow.program.phases import Outcome, Program, written_in_place
from hpcflow.program.workers import Traits, introduce, this_worker

T = TypeVar("T")

LOWERINGS = ("auto", "graph", "gang")
_RESTARTS = 3
_FRESH_SECONDS = 0.05


@dataclass
class _Cluster:
    """What one client has learnt about its workers, and how many of its gangs each is serving."""

    traits: dict[str, Traits] = field(default_factory=dict)
    load: Counter[str] = field(default_factory=Counter)


@dataclass
class _Known:
    """What a job has asked since its last program, which placing the next one need not ask again."""

    workers: list[WorkerInfo] = field(default_factory=list)
    holders: dict[Any, list[str]] = field(default_factory=dict)
    since: float = field(default_factory=time.monotonic)


_clusters: WeakKeyDictionary[Client, _Cluster] = WeakKeyDictionary()


class Driver:
    def __init__(self, client: Client, lowering: str = "auto") -> None:
        if lowering not in LOWERINGS:
            raise InputError(f"a lowering is one of {', '.join(LOWERINGS)}, not {lowering!r}")
        self.client, self.lowering = client, lowering

    async def run(
        self,
        start: Callable[[], Job[T]],
        *,
        name: str = "job",
        context: str | None = None,
        observer: Observer | None = None,
        share: int | Callable[[], int] = 1,
    ) -> T:
        """Run the job that `start` makes, on the client's event loop, offering it one `share` of the context.

        If a worker is lost, the job is made again and finds its checkpoint. `WorkerLost` is raised after a
        few losses with no checkpoint between them, as happens at once when its inputs went with the worker.
        """
        await connect(self.client)
        run = _Run(self, name, context, observer or Observer(), share if callable(share) else lambda: share)
        while True:
            try:
                return await run.drive(start())
            except (WorkerLost, GangAborted) as error:
                run.losses += 1
                if run.losses > _RESTARTS:
                    raise WorkerLost(str(error)) from None

    def run_blocking(self, start: Callable[[], Job[T]], name: str = "job") -> T:
        return self.client.sync(self.run, start, name=name, context=current_context())  # type: ignore[no-any-return]


def current_client() -> Client | None:
    """None also inside a task, which must not wait for other tasks."""
    try:
        return None if this_worker() else Client.current()
    except ValueError:
        return None


class _Run:
    def __init__(
        self, driver: Driver, name: str, context: str | None, observer: Observer, share: Callable[[], int]
    ) -> None:
        self.client, self.lowering = driver.client, driver.lowering
        self.cluster = _clusters.setdefault(driver.client, _Cluster())
        self.name, self.context, self.observer, self.share = name, context, observer, share
        self.losses = 0
        self.surveyed: Resources | None = None
        self.known = _Known()

    async def drive(self, job: Job[T]) -> T:
        self.surveyed, self.known, answer = None, _Known(), None
        while True:
            try:
                request = job.send(answer)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            answer = await self._answer(request)
            del request  # It holds the program's inputs.

    async def _answer(self, request: Request) -> Any:
        match request:
            case Program():
                return await self._execute(request)
            case Survey():
                self.surveyed = None
                self.surveyed = await self._survey()
                return self.surveyed
            case Fetch(blocks):
                fetched = iter(await results(self.client, [block for block in blocks if isinstance(block, Future)]))
                return [next(fetched) if isinstance(block, Future) else block for block in blocks]
            case Locate(blocks):
                await finished(futures := [block for block in blocks if isinstance(block, Future)])
                holders = await self._holders(futures, self.known)
                return [sorted(holders.get(block.key, ())) if isinstance(block, Future) else [] for block in blocks]
            case Restore():
                return await self.observer.load()
            case Checkpoint(state) if self.observer.checkpoint_due():
                await self.observer.save(state)
                self.losses = 0
        return None

    async def _workers(self) -> list[WorkerInfo]:
        """The context's workers of one kind: the kind that the job last saw, or else GPUs if there are any."""
        workers = await workers_of(self.client, self.context)
        kind = self.surveyed.device if self.surveyed else max(worker.device for worker in workers)
        if not (alike := [worker for worker in workers if worker.device == kind]):
            raise WorkerLost(f"{self.name} was planned for {kind.upper()} workers, and its context has none left")
        return alike

    async def _holders(self, futures: list[Future[Any]], known: _Known) -> dict[Any, list[str]]:
        if unknown := [future for future in futures if future.key not in known.holders]:
            known.holders |= await self.client.who_has(unknown)
        return known.holders

    async def _traits(self, workers: list[WorkerInfo]) -> dict[str, Traits]:
        known = self.cluster.traits
        if new := [worker.address for worker in workers if worker.address not in known]:
            try:
                known.update(await self.client.run(introduce, workers[0].device, workers=new))
            except OSError as error:
                raise WorkerLost(f"a worker did not answer: {error}") from None
        return {worker.address: known[worker.address] for worker in workers}

    def _offer(self, workers: list[WorkerInfo]) -> int:
        return max(1, len(workers) // max(1, self.share()))

    async def _survey(self) -> Resources:
        self.known = _Known(workers := await self._workers())
        traits = (await self._traits(workers)).values()
        return Resources(
            self._offer(workers),
            workers[0].device,
            min(each.threads for each in traits),
            min(worker.memory for worker in workers),
            min(each.vector_bytes for each in traits),
            len({each.neighbourhood for each in traits}) == 1,
        )

    async def _should_pause(self, team: list[str]) -> bool:
        if self.observer.checkpoint_due():
            return True
        workers = await self._workers()
        resized = self.surveyed is not None and self._offer(workers) != self.surveyed.workers
        return resized or not {worker.address for worker in workers}.issuperset(team)

    def _may_run_here(self, program: Program) -> bool:
        """A brief program on inputs in this process, unless the caller says where or how it runs, or follows it."""
        if not program.brief or (self.lowering, self.context, type(self.observer)) != ("auto", None, Observer):
            return False
        return not any(isinstance(block, Future) for blocks in program.inputs.values() for block in blocks)

    async def _execute(self, program: Program) -> Outcome:
        known = self.known if time.monotonic() - self.known.since < _FRESH_SECONDS else _Known()
        self.known = _Known()
        workers, team, start = known.workers or await self._workers(), list[str](), time.time()
        if workers[0].device == "cpu" and self._may_run_here(program):
            return await asyncio.to_thread(execute, program, local_device())
        setting = Setting(
            self.client, self.name, self.context, workers[0].device, self.observer, partial(self._should_pause, team)
        )
        changes = written_in_place(program.phases) or program.loops
        if self.lowering == "graph" or (self.lowering == "auto" and not changes):
            outcome = await run_as_graph(program, setting)
        else:
            traits = await self._traits(workers)
            team += await self._place(program, list(traits), min(program.blocks, self._offer(workers)), known)
            self.cluster.load.update(team)
            try:
                outcome = await run_as_gang(program, setting, {address: traits[address] for address in team})
            finally:
                self.cluster.load.subtract(team)
        self.observer.ran(program.name, tuple(team), start, time.time(), outcome.seconds)
        return outcome

    async def _place(self, program: Program, addresses: list[str], members: int, known: _Known) -> list[str]:
        """A worker for each member: among the least busy, the one that already holds most of its inputs."""
        owners = owners_of(program.blocks, members)
        inputs = [
            (owners[b], x) for blocks in program.inputs.values() for b, x in enumerate(blocks) if isinstance(x, Future)
        ]
        holders = await self._holders([x for _, x in inputs], known) if len(addresses) > 1 else {}
        holds = Counter((rank, address) for rank, x in inputs for address in holders.get(x.key, ()))
        team: list[str] = []
        for rank in range(members):
            free = (address for address in addresses if address not in team)
            team.append(min(free, key=lambda address: (self.cluster.load[address], -holds[rank, address])))
        return team
