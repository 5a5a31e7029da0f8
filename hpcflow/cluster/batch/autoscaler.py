"""Keeping as many jobs in a batch queue as there is demand for."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Scheduler

from hpcflow.cluster.batch.job_script import log_of, make_job
from hpcflow.cluster.profile import QUEUES, Batch
from hpcflow.contexts import protocol
from hpcflow.contexts.work_status import ScalingStatus, Wait
from hpcflow.machine import MEMORY_SHARE

logger = logging.getLogger(__name__)

QUEUE_INTERVAL = 30  # SLURM is asked at most this often, in seconds, about a job that has not started.
INTERVAL = 0.5  # The demand is checked this often, in seconds.
MOST_FAILURES = 2  # After this many failed jobs in a row, none is submitted for `BACK_OFF` seconds.
BACK_OFF = 60
LAST_WORKER_WAIT = 30  # A job's other workers have this many seconds to join after its first.
GONE_AFTER = 10  # A job whose workers have been gone for this many seconds has ended, even without its marker file.


@dataclass
class _Submitted:
    """A job in the queue. It has arrived once one of its workers has joined, and was last whole at `whole_at`."""

    job: Any
    needed_at: float
    seen_at: float
    arrived_at: float | None = None
    whole_at: float | None = None


class Autoscaler:
    """Keeps as many jobs in the queue as the contexts ask for, and at least one while `eager`.

    Dask's own `Adaptive` does not replace a job of several workers that has reached its wall time, and waits for ever
    for one that failed before its first worker.
    """

    def __init__(self, scheduler: Scheduler, profile: Batch, folder: Path, eager: bool) -> None:
        self.scheduler, self.profile, self.folder, self.eager = scheduler, profile, folder, eager
        self.jobs: dict[str, _Submitted] = {}
        self.failures: list[str] = []
        self._names = (f"job{number}" for number in itertools.count(1))
        self._stopping = asyncio.Event()
        self._plugin: Any = scheduler.plugins[protocol.PLUGIN]
        self._memory_asked: list[int] = []
        self._has_had_minimum = False

    async def start(self) -> None:
        self._plugin.autoscaler = self
        self._running = asyncio.create_task(self._run())

    async def stop(self) -> None:
        self._stopping.set()
        await self._running
        await asyncio.gather(*(self._end(name) for name in list(self.jobs)))

    async def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                await self._scale()
            except Exception as error:  # The queue may be down for a moment.
                self._fail(f"{error}".strip())
            with suppress(TimeoutError):
                pause = BACK_OFF if len(self.failures) >= MOST_FAILURES else INTERVAL
                await asyncio.wait_for(self._stopping.wait(), pause)

    def status(self) -> ScalingStatus:
        """Whether workers are still expected. They are until a job has also failed after the back-off."""
        queue = QUEUES[self.profile.kind]
        if len(self.failures) > MOST_FAILURES:
            return ScalingStatus(False, f"{queue} gives no workers. {self.failures[-1]}".removesuffix("."))
        return ScalingStatus(True, f"{queue} has yet to start a job")

    def wait_for(self, memory: int) -> Wait | None:
        """A step waits for `jobs.min` jobs at first, and for all of a job's workers, so that timing does not cut it."""
        present = self._memory_by_job()
        self._has_had_minimum |= len(present) >= self.profile.jobs.min
        if not self._has_had_minimum:
            return Wait(f"the {self.profile.jobs.min} jobs of jobs.min", stranded=True)
        if any(self._is_joining(name, len(workers)) for name, workers in present.items()):
            return Wait("the other workers of a job that has just started")
        if present and len(present) < self._jobs_for(memory):
            needs = f"{self._jobs_for(memory)} jobs, as it needs about {memory / 1e9:,.1f} GB of memory"
            return Wait(f"the workers of {needs}", stranded=True)
        return None

    @contextmanager
    def asked_for(self, memory: int) -> Iterator[None]:
        self._memory_asked.append(memory)
        try:
            yield
        finally:
            self._memory_asked.remove(memory)

    def _jobs_for(self, memory: int) -> int:
        """How many jobs it takes to hold `memory` bytes. Only the workers that have come tell how much a job holds."""
        present = self._memory_by_job()
        if not (held := MEMORY_SHARE * sum(map(sum, present.values()))):
            return 1
        return min(math.ceil(memory / held * len(present)), self.profile.jobs.max)

    def _memory_by_job(self) -> dict[str, list[int]]:
        """For each job whose workers have passed the handshake, their bytes: those of its card, for a GPU."""
        found = defaultdict(list)
        for address, worker in self._plugin.state.workers.items():
            if not worker.excluded and (ws := self.scheduler.workers.get(address)):
                found[_job_of(ws)].append(worker.info.memory)
        return found

    def _is_joining(self, name: str, workers: int) -> bool:
        if (submitted := self.jobs.get(name)) is None or workers >= self.profile.workers_per_job:
            return False
        return submitted.arrived_at is None or time.monotonic() - submitted.arrived_at < LAST_WORKER_WAIT

    def _has_lost_a_rank(self, submitted: _Submitted, workers: list[str], now: float) -> bool:
        """Whether the job is an MPI world that lacks a rank, and not just one whose workers are retiring."""
        if self.profile.nodes == 1 or now - (submitted.whole_at or now) < GONE_AFTER:
            return False
        return all(self.scheduler.workers.get(address) in self.scheduler.running for address in workers)

    async def _review(self, workers: dict[str, list[str]], now: float) -> None:
        """Note the jobs that have arrived, and forget those that have ended."""
        for name, submitted in list(self.jobs.items()):
            ended = (self.folder / f"{name}.ended").exists()
            if workers[name]:
                if not submitted.arrived_at:
                    self.failures.clear()
                submitted.arrived_at, submitted.seen_at = submitted.arrived_at or now, now
                if len(workers[name]) >= self.profile.workers_per_job:
                    submitted.whole_at = now
                elif self._has_lost_a_rank(submitted, workers[name], now):
                    await self._end(name)
            elif submitted.arrived_at:
                if ended or now - submitted.seen_at > GONE_AFTER:
                    await self._end(name)
            elif ended or await self._left_the_queue(submitted, now):
                log = log_of(self.folder, name)
                lines = log.read_text(errors="replace").splitlines()[-8:] if log.exists() else []
                ending = "\n".join([f" From {log}:", *lines]) if lines else ""
                self._fail(f"Job {submitted.job.job_id} ended before any worker joined.{ending}")
                await self._end(name)

    async def _left_the_queue(self, submitted: _Submitted, now: float) -> bool:
        """Whether SLURM has dropped the job. One that is cancelled before its script starts writes no marker file."""
        if self.profile.kind != "slurm" or now - submitted.seen_at < QUEUE_INTERVAL:
            return False
        submitted.seen_at = now
        try:
            return not (await submitted.job._call(["squeue", "--noheader", "--jobs", submitted.job.job_id])).strip()
        except RuntimeError as error:
            return "Invalid job id" in str(error)

    async def _scale(self) -> None:
        scheduler, profile, now = self.scheduler, self.profile, time.monotonic()
        workers = defaultdict(list)
        for ws in scheduler.workers.values():
            workers[_job_of(ws)].append(ws.address)
        await self._review(workers, now)
        wanted = max(math.ceil(scheduler.adaptive_target() / profile.workers_per_job), profile.jobs.min, self.eager)
        wanted = min(max([wanted, *map(self._jobs_for, self._memory_asked)]), profile.jobs.max)
        if not wanted:  # The next run starts with no failures counted.
            self.failures.clear()
        while len(self.jobs) < wanted and not self._stopping.is_set():
            name = next(self._names)
            job = make_job(profile, scheduler.address, name, self.folder)
            await job.start()
            self.jobs[name] = _Submitted(job, now, now)
        spare = self._spare(workers)[: max(0, len(self.jobs) - wanted)]
        for name, submitted in list(self.jobs.items()):
            if name not in spare:
                submitted.needed_at = now
            elif now - submitted.needed_at > profile.idle:
                retired = await scheduler.retire_workers(workers[name], close_workers=True) if workers[name] else {}
                if len(retired) == len(workers[name]):  # A worker with the only copy of a result stays.
                    await self._end(name)

    def _spare(self, workers: dict[str, list[str]]) -> list[str]:
        """The jobs that can be cancelled: queued ones, the latest first, then idle ones that hold no state."""
        idle = set(self.scheduler.workers_to_close(key=_job_of))
        waiting = [name for name in reversed(self.jobs) if not workers[name]]
        return waiting + [name for name in self.jobs if workers[name] and idle.issuperset(workers[name])]

    async def _end(self, name: str) -> None:
        submitted = self.jobs.pop(name)
        await submitted.job.close()
        with suppress(OSError):
            if not log_of(self.folder, name).stat().st_size:
                log_of(self.folder, name).unlink()

    def _fail(self, why: str) -> None:
        self.failures.append(why)
        if not self.eager:
            logger.warning("%s", why)


def _job_of(ws: Any) -> str:
    return str(ws.name).partition("-")[0]
