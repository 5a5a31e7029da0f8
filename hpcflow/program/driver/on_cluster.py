"""The driver: runs jobs from the client, and owns their placement, restarts, resizing and checkpoints."""

from __future__ import annotations

import asyncio
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from distributed import Client, Future
from distributed.comm import CommClosedError

from hpcflow.contexts import ClusterLost, GangAborted, WorkerInfo, WorkerLost, current_context, workers_of
from hpcflow.contexts.client.annotations import OWNER
from hpcflow.contexts.client.handshake import shake_hands
from hpcflow.contexts.client.wait_monitor import POLL_SECONDS, listener, owned, watching
from hpcflow.contexts.errors import WorkersOccupied
from hpcflow.contexts.rules.dispatch.gang_workers import LONG, worth_waiting_for
from hpcflow.errors import DeviceError, InputError
from hpcflow.field.fetching import fetch
from hpcflow.program.driver.in_process import execute, local_device
from hpcflow.program.jobs import Checkpoint, Fetch, Job, Locate, Request, Resources, Restore, Survey
from hpcflow.program.lowering.gang_client import run_as_gang
from hpcflow.program.lowering.graph_client import run_as_graph
from hpcflow.program.lowering.routing import owners_of
from hpcflow.program.lowering.submitting import Setting, finished
from hpcflow.program.lowering.worker_traits import Traits, introduce, this_worker
from hpcflow.program.observer import Observer
from hpcflow.program.phases import Outcome, Program, written_in_place

T = TypeVar("T")

LOWERINGS = ("auto", "graph", "gang")
_RESTARTS = 3
_FRESH_SECONDS = 0.05


@dataclass
class _Cluster:
    """What one client has learnt about its workers, by their ids, and how many of its gangs each is serving."""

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
    """With a `device` of "cpu" or "gpu", jobs take only workers of that kind."""

    def __init__(self, client: Client, lowering: str = "auto", device: str = "auto") -> None:
        if lowering not in LOWERINGS:
            raise InputError(f"a lowering is one of {', '.join(LOWERINGS)}, not {lowering!r}")
        self.client, self.lowering, self.device = client, lowering, device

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
        run = _Run(self, name, context, observer or Observer(), share if callable(share) else lambda: share)
        async with watching(self.client, name):
            await shake_hands(self.client)
            fewest = OWNER.get().fewest
            while True:
                try:
                    with owned(fewest=fewest):
                        return await run.drive(start())
                except (WorkerLost, GangAborted, DeviceError) as error:
                    if run.short_handed:  # Its share may have been more than the free workers could hold.
                        fewest = sys.maxsize
                    elif isinstance(error, DeviceError):
                        raise
                    run.losses += 1
                    if run.losses > _RESTARTS:
                        raise WorkerLost(str(error)) from None
                    listener().incident(
                        f"{name} starts again, from its checkpoint if it has one "
                        f"(retry {run.losses} of {_RESTARTS}): {error}"
                    )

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
        self.client, self.lowering, self.device = driver.client, driver.lowering, driver.device
        self.cluster = _clusters.setdefault(driver.client, _Cluster())
        self.name, self.context, self.observer, self.share = name, context, observer, share
        self.losses = 0
        self.short_handed = False  # whether its present gang does without workers that long tasks occupy
        self.surveyed: Resources | None = None
        self.known = _Known()

    async def drive(self, job: Job[T]) -> T:
        """A request's error is raised inside the job, unless the cluster caused it, which no job can mend."""
        self.surveyed, self.known, self.short_handed = None, _Known(), False
        resume: Callable[[], Request] = partial(next, job)
        while True:
            try:
                request = resume()
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            del resume  # It holds the last answer.
            try:
                resume = partial(job.send, await self._answer(request))
            except (WorkerLost, GangAborted, ClusterLost, CommClosedError):
                raise
            except Exception as error:
                resume = partial(job.throw, error)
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
                await finished(block for block in blocks if isinstance(block, Future))
                return await fetch(self.client, blocks)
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

    async def _holders(self, futures: list[Future[Any]], known: _Known) -> dict[Any, list[str]]:
        if unknown := [future for future in futures if future.key not in known.holders]:
            known.holders |= await self.client.who_has(unknown)
        return known.holders

    async def _acquainted(self, workers: list[WorkerInfo]) -> list[WorkerInfo]:
        """The workers as they are once their traits are known, but for those that are held up while others are not."""
        asking: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                answering = [worker for worker in workers if not worker.held_up] or workers
                if not (new := [worker for worker in answering if worker.id not in self.cluster.traits]):
                    return workers
                for worker in new:
                    if worker.id not in asking or asking[worker.id].done():
                        asking[worker.id] = asyncio.create_task(self._introduce(worker))
                done, _ = await asyncio.wait([asking[worker.id] for worker in new], timeout=POLL_SECONDS)
                await asyncio.gather(*done)
                if any(worker.id not in self.cluster.traits for worker in new):
                    workers = await self._workers()
        finally:
            for task in asking.values():
                task.cancel()

    async def _introduce(self, worker: WorkerInfo) -> None:
        try:
            answers = await self.client.run(introduce, worker.device, workers=[worker.address])
            self.cluster.traits[worker.id] = answers[worker.address]
        except OSError as error:
            if any(other.id == worker.id and not other.held_up for other in await self._workers()):
                raise WorkerLost(f"worker {worker.address} did not answer: {error}") from None

    def _offer(self, workers: list[WorkerInfo]) -> int:
        return max(1, len(workers) // max(1, self.share()))

    async def _survey(self) -> Resources:
        """Occupied workers count too, so that how a job is cut, and with it its last bits, never depends on them."""
        self.known = _Known(workers := await self._acquainted(await self._workers()))
        answered = [worker for worker in workers if worker.id in self.cluster.traits]
        traits = [self.cluster.traits[worker.id] for worker in answered]
        unseen_hosts = {worker.host for worker in workers} - {worker.host for worker in answered}
        return Resources(
            self._offer(workers),
            workers[0].device,
            min(each.threads for each in traits),
            min(worker.memory for worker in workers),
            min(each.vector_bytes for each in traits),
            len({each.neighbourhood for each in traits}) == 1 and not unseen_hosts,
        )

    async def _should_pause(self, team: list[str]) -> bool:
        if self.observer.checkpoint_due():
            return True
        workers = await self._workers()
        resized = self.surveyed is not None and self._offer(workers) != self.surveyed.workers
        relieved = self.short_handed and any(w.address not in team and not w.occupied for w in workers)
        return resized or relieved or not {worker.address for worker in workers}.issuperset(team)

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
            outcome = await self._run_gang(program, setting, workers, team, known)
        self.observer.ran(program.name, tuple(team), start, time.time(), outcome.seconds)
        return outcome

    async def _run_gang(
        self, program: Program, setting: Setting, workers: list[WorkerInfo], team: list[str], known: _Known
    ) -> Outcome:
        """Fills in `team`. If long tasks occupy some workers, the others take the blocks that those would have had."""
        while True:
            workers = await self._acquainted(workers)
            wanted, occupied = min(program.blocks, self._offer(workers)), {w.address: w.occupied for w in workers}
            usable = set(worth_waiting_for(occupied, wanted, OWNER.get().fewest))
            ready = {w.address: w for w in workers if w.address in usable and w.id in self.cluster.traits}
            if len(ready) < (members := min(wanted, len(usable))):
                await asyncio.sleep(POLL_SECONDS)
            else:
                team[:] = await self._place(program, ready, members, known)
                traits = {address: self.cluster.traits[ready[address].id] for address in team}
                self.short_handed = members < wanted
                self.cluster.load.update(team)
                try:
                    with suppress(WorkersOccupied):
                        outcome = await run_as_gang(program, setting, traits)
                        self.short_handed = False
                        return outcome
                finally:
                    self.cluster.load.subtract(team)
            workers = await self._workers()

    async def _place(self, program: Program, workers: dict[str, WorkerInfo], members: int, known: _Known) -> list[str]:
        """A worker for each member: among the least busy, the one that already holds most of its inputs."""
        owners = owners_of(program.blocks, members)
        inputs = [
            (owners[b], x) for blocks in program.inputs.values() for b, x in enumerate(blocks) if isinstance(x, Future)
        ]
        holders = await self._holders([x for _, x in inputs], known) if len(workers) > 1 else {}
        holds: dict[int, Counter[str]] = defaultdict(Counter)
        for rank, x in inputs:
            holds[rank].update(holders.get(x.key, ()))
        busy = {address: (worker.occupied >= LONG, self.cluster.load[address]) for address, worker in workers.items()}
        free, team = dict.fromkeys(sorted(workers, key=busy.__getitem__)), list[str]()
        for rank in range(members):
            candidates = [next(iter(free)), *(address for address in holds[rank] if address in free)]
            team.append(min(candidates, key=lambda address: (busy[address], -holds[rank][address])))
            del free[team[-1]]
        return team
