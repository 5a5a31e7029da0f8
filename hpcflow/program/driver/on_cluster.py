"""Running jobs on a Dask cluster: answering their requests, choosing a lowering, and restarting them after a loss."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from distributed import Client, Future
from distributed.comm import CommClosedError

from hpcflow.contexts import ClusterLost, GangAborted, WorkerInfo, WorkerLost, current_context
from hpcflow.contexts.client.annotations import OWNER
from hpcflow.contexts.client.handshake import shake_hands
from hpcflow.contexts.client.planning_thread import in_planning_thread
from hpcflow.contexts.client.requests import request as ask_scheduler
from hpcflow.contexts.client.wait_monitor import POLL_SECONDS, listener, owned, watching
from hpcflow.contexts.errors import WorkersOccupied
from hpcflow.contexts.rules.dispatch.occupied_workers import worth_waiting_for
from hpcflow.errors import DeviceError, InputError
from hpcflow.field.fetching import fetch
from hpcflow.program.driver.in_process import execute, local_device
from hpcflow.program.driver.job_workers import JobWorkers, RecentAnswers
from hpcflow.program.driver.running_job import RunningJob
from hpcflow.program.lowering.gang_client import run_as_gang
from hpcflow.program.lowering.graph_client import run_as_graph
from hpcflow.program.lowering.submitting import Submission, finished
from hpcflow.program.lowering.worker_traits import this_worker
from hpcflow.program.observer import Observer
from hpcflow.program.phases import Outcome, Program, written_in_place
from hpcflow.program.requests import Checkpoint, Fetch, Job, Locate, Request, Restore, Survey, Wait

T = TypeVar("T")

LOWERINGS = ("auto", "graph", "gang")
_RESTARTS = 3


class Driver:
    """Runs jobs on a client's cluster. With a `device` of "cpu" or "gpu", jobs take only workers of that kind."""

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
                    await ask_scheduler(self.client, "may_go_on")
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
    """One job, through all of its attempts."""

    def __init__(
        self, driver: Driver, name: str, context: str | None, observer: Observer, share: Callable[[], int]
    ) -> None:
        self.client, self.lowering = driver.client, driver.lowering
        self.name, self.context, self.observer = name, context, observer
        self.workers = JobWorkers(driver.client, name, context, driver.device, share)
        self.losses = 0
        self.short_handed = False  # whether its present gang does without workers that long tasks occupy

    async def drive(self, job: Job[T]) -> T:
        """A request's error is raised inside the job, unless the cluster caused it, which no job can mend."""
        self.workers.surveyed, self.workers.recent, self.short_handed = None, RecentAnswers(), False
        # A job's own code may plan for seconds, as in a contraction's search.
        running, variables = RunningJob(job), copy_context()
        while (request := await in_planning_thread(partial(next, running, None), variables)) is not None:
            try:
                running.answer(await self._answer(request))
            except (WorkerLost, GangAborted, ClusterLost, CommClosedError):
                raise
            except Exception as error:
                running.fail(error)
            del request  # It holds the program's inputs.
        return running.result

    async def _answer(self, request: Request) -> Any:
        match request:
            case Program():
                return await self._execute(request)
            case Survey():
                return await self.workers.survey()
            case Fetch(blocks):
                await finished(block for block in blocks if isinstance(block, Future))
                return await fetch(self.client, blocks)
            case Locate(blocks):
                await finished(futures := [block for block in blocks if isinstance(block, Future)])
                holders = await self.workers.holders(futures, self.workers.recent)
                return [sorted(holders.get(block.key, ())) if isinstance(block, Future) else [] for block in blocks]
            case Wait(future):
                return await asyncio.wrap_future(future)
            case Restore():
                return await self.observer.load()
            case Checkpoint(state) if self.observer.checkpoint_due():
                await self.observer.save(state)
                self.losses = 0
        return None

    async def _should_pause(self, team: list[str]) -> bool:
        """Whether a checkpoint is due, or the workers that the job should be using are no longer its `team`."""
        if self.observer.checkpoint_due():
            return True
        workers, surveyed = await self.workers.current(), self.workers.surveyed
        resized = surveyed is not None and self.workers.offer(workers) != surveyed.workers
        more_are_free = self.short_handed and any(w.address not in team and not w.occupied for w in workers)
        return resized or more_are_free or not {worker.address for worker in workers}.issuperset(team)

    def _may_run_here(self, program: Program) -> bool:
        """A brief program on inputs in this process, unless the caller says where or how it runs, or follows it."""
        if not program.brief or (self.lowering, self.context, type(self.observer)) != ("auto", None, Observer):
            return False
        return not any(isinstance(block, Future) for blocks in program.inputs.values() for block in blocks)

    async def _execute(self, program: Program) -> Outcome:
        recent = self.workers.take_recent()
        workers, team, start = recent.workers or await self.workers.current(), list[str](), time.time()
        if workers[0].device == "cpu" and self._may_run_here(program):
            return await asyncio.to_thread(execute, program, local_device())
        submission = Submission(
            self.client, self.name, self.context, workers[0].device, self.observer, partial(self._should_pause, team)
        )
        changes = written_in_place(program.phases) or program.loops
        if self.lowering == "graph" or (self.lowering == "auto" and not changes):
            outcome = await run_as_graph(program, submission)
        else:
            outcome = await self._run_gang(program, submission, workers, team, recent)
        self.observer.ran(program.name, tuple(team), start, time.time(), outcome.seconds)
        used = len(team) or min(program.blocks, self.workers.offer(workers))
        self.observer.worked(
            workers[0].device, workers[0].threads, used, sum(outcome.seconds.values()) or time.time() - start
        )
        return outcome

    async def _run_gang(
        self,
        program: Program,
        submission: Submission,
        workers: list[WorkerInfo],
        team: list[str],
        recent: RecentAnswers,
    ) -> Outcome:
        """Fills in `team`. If long tasks occupy some workers, the others take the blocks that those would have had."""
        cluster = self.workers.cluster
        while True:
            workers = await self.workers.with_traits(workers)
            wanted, occupied = (
                min(program.blocks, self.workers.offer(workers)),
                {w.address: w.occupied for w in workers},
            )
            usable = set(worth_waiting_for(occupied, wanted, OWNER.get().fewest))
            ready = {w.address: w for w in workers if w.address in usable and w.id in cluster.traits}
            if len(ready) < (members := min(wanted, len(usable))):
                await asyncio.sleep(POLL_SECONDS)
            else:
                team[:] = await self.workers.place(program, ready, members, recent)
                traits = {address: cluster.traits[ready[address].id] for address in team}
                self.short_handed = members < wanted
                cluster.load.update(team)
                try:
                    with suppress(WorkersOccupied):
                        outcome = await run_as_gang(program, submission, traits)
                        self.short_handed = False
                        return outcome
                finally:
                    cluster.load.subtract(team)
            workers = await self.workers.current()
