"""Keeping as many jobs in a batch queue as there is demand for."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Scheduler

from hpcflow.cluster.batch.job_script import log_of, make_job
from hpcflow.cluster.profile import QUEUES, Batch
from hpcflow.contexts import protocol
from hpcflow.contexts.work_status import ScalingStatus

logger = logging.getLogger(__name__)

QUEUE_INTERVAL = 30  # SLURM is asked at most this often, in seconds, about a job that has not started.
INTERVAL = 0.5  # The demand is checked this often, in seconds.
MOST_FAILURES = 2  # After this many failed jobs in a row, none is submitted for `BACK_OFF` seconds.
BACK_OFF = 60
GONE_AFTER = 10  # A job whose workers have been gone for this many seconds has ended, even without its marker file.


@dataclass
class _Submitted:
    """A job in the queue. It has `arrived` once one of its workers has joined."""

    job: Any
    needed_at: float
    seen_at: float
    arrived: bool = False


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

    async def start(self) -> None:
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
            self.scheduler.plugins[protocol.PLUGIN].scaling = self._scaling_status()  # type: ignore[attr-defined]
            with suppress(TimeoutError):
                pause = BACK_OFF if len(self.failures) >= MOST_FAILURES else INTERVAL
                await asyncio.wait_for(self._stopping.wait(), pause)

    def _scaling_status(self) -> ScalingStatus:
        """Whether workers are still expected. They are until a job has also failed after the back-off."""
        queue = QUEUES[self.profile.kind]
        if len(self.failures) > MOST_FAILURES:
            return ScalingStatus(False, f"{queue} gives no workers. {self.failures[-1]}".removesuffix("."))
        return ScalingStatus(True, f"{queue} has yet to start a job")

    async def _review(self, workers: dict[str, list[str]], now: float) -> None:
        """Note the jobs that have arrived, and forget those that have ended."""
        for name, submitted in list(self.jobs.items()):
            ended = (self.folder / f"{name}.ended").exists()
            if workers[name]:
                if not submitted.arrived:
                    self.failures.clear()
                submitted.arrived, submitted.seen_at = True, now
            elif submitted.arrived:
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
        wanted = max(math.ceil(scheduler.adaptive_target() / profile.workers), profile.jobs.min, self.eager)
        wanted = min(wanted, profile.jobs.max)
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
