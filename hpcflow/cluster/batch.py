"""Workers from a batch queue, as many as there is demand for. dask-jobqueue writes, submits and cancels the jobs."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import pickle
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distributed import Client, Scheduler, Security
from distributed.utils import sync

from hpcflow.cluster.job import Orders
from hpcflow.cluster.keeper import Keeper
from hpcflow.cluster.profile import QUEUES, Batch
from hpcflow.cluster.scheduler import event_loop, furnish, private_client, private_scheduler
from hpcflow.cluster.settings import state_folder
from hpcflow.cluster.worker import Contact
from hpcflow.errors import HpcflowError, InputError

logger = logging.getLogger(__name__)

INTERVAL = 0.5  # seconds between two looks at the demand
MOST_FAILURES = 2  # jobs in a row, before the queue is left alone for a while
BACK_OFF = 60  # seconds
VANISHED = 10  # seconds without a worker, after which a job that left no mark counts as ended


@contextmanager
def batch_cluster(profile: Batch, wait: bool = True) -> Iterator[Client]:
    """A scheduler in this process, fed by the queue. With `wait`, the client comes once the first job has started."""
    job_class = _job_class(profile.kind)
    if not shutil.which(command := job_class.submit_command.split()[0]):
        raise InputError(f"The profile is for {QUEUES[profile.kind]}, but `{command}` is not on the PATH here.")
    logs = profile.folder or state_folder("jobs")
    logs.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="hpcflow-", dir=logs))
        stack.callback(Keeper(str(folder)).stop)  # which removes the key even if this process is killed
        security, loop = Security.temporary(), stack.enter_context(event_loop())
        where = {"host": profile.host} if profile.host else {"interface": profile.interface}
        scheduler = stack.enter_context(private_scheduler(loop, security, **where))
        ceiling = {profile.device: profile.jobs.max * profile.workers}
        sync(loop, furnish, scheduler, profile.dashboard, f"from {QUEUES[profile.kind]}", ceiling)
        loopback = profile.host if profile.host in ("127.0.0.1", "localhost") else None
        contact = Contact(scheduler.address, security, "", loopback, None if loopback else profile.interface)
        lifetime = profile.lifetime or profile.walltime - min(profile.walltime / 10, 120)
        orders = Orders(contact, profile.device, profile.workers, profile.threads, profile.memory, lifetime)
        (folder / "orders").write_bytes(pickle.dumps(orders))
        scaler = Scaler(scheduler, profile, folder, eager=wait)
        sync(loop, scaler.start)
        stack.callback(sync, loop, scaler.stop)
        client = stack.enter_context(private_client(scheduler.address, security, loop))
        if wait:
            _wait_for_first_job(scaler)
        yield client


def make_job(profile: Batch, address: str, name: str, folder: Path) -> Any:
    """One of dask-jobqueue's jobs. Its script leaves a mark in `folder` as it ends, however it ends."""
    minutes, seconds = divmod(math.ceil(profile.walltime), 60)
    walltime = f"{minutes // 60:02}:{minutes % 60:02}" + f":{seconds:02}" * (profile.kind != "lsf")
    mark, log = (shlex.quote(str(path)) for path in (folder / f"{name}.ended", log_of(folder, name)))
    prologue = [f"trap {shlex.quote(f'touch {mark}')} EXIT", f"exec >>{log} 2>&1", "hpcflow_started=$(date +%s)"]
    account = {"project" if profile.kind in ("lsf", "sge", "oar") else "account": profile.account}
    return _job_class(profile.kind)(
        address,
        name=name,
        job_name="hpcflow",
        cores=profile.workers * profile.threads,
        processes=1,
        memory=profile.memory,
        walltime=walltime,
        queue=profile.queue,
        job_extra_directives=["-o /dev/null"] * (profile.kind in ("slurm", "lsf")) + profile.directives,
        job_script_prologue=prologue + profile.setup,
        python=shlex.quote(profile.python),
        worker_command="hpcflow.cluster.job",
        worker_extra_args=["--orders", shlex.quote(str(folder / "orders")), "--started", "$hpcflow_started"],
        **account,
    )


def log_of(folder: Path, name: str) -> Path:
    return folder.with_name(f"{folder.name}-{name}.log")


@dataclass
class _Submitted:
    job: Any
    needed_at: float
    arrived: bool = False
    seen_at: float = 0.0


class Scaler:
    """Keeps as many jobs in the queue as the contexts ask for.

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
            except Exception as error:  # the queue may be down for a moment
                self._fail(f"{error}".strip())
            with suppress(TimeoutError):
                pause = BACK_OFF if len(self.failures) >= MOST_FAILURES else INTERVAL
                await asyncio.wait_for(self._stopping.wait(), pause)

    async def _scale(self) -> None:
        scheduler, profile, now = self.scheduler, self.profile, time.monotonic()
        workers = defaultdict(list)
        for ws in scheduler.workers.values():
            workers[_job_of(ws)].append(ws.address)
        for name, submitted in list(self.jobs.items()):
            if workers[name] and not submitted.arrived:
                submitted.arrived, submitted.seen_at, self.eager = True, now, False
                self.failures.clear()
            elif not workers[name] and (self.folder / f"{name}.ended").exists():
                if not submitted.arrived:
                    log = log_of(self.folder, name)
                    tail = "\n".join(log.read_text(errors="replace").splitlines()[-8:]) if log.exists() else ""
                    self._fail(f"Job {submitted.job.job_id} ended before any worker joined. From {log}:\n{tail}")
                await self._end(name)
            elif workers[name]:
                submitted.seen_at = now
            elif submitted.arrived and now - submitted.seen_at > VANISHED:
                await self._end(name)
        wanted = max(math.ceil(scheduler.adaptive_target() / profile.workers), profile.jobs.min, self.eager)
        wanted = min(wanted, profile.jobs.max)
        while len(self.jobs) < wanted and not self._stopping.is_set():
            name = next(self._names)
            job = make_job(profile, scheduler.address, name, self.folder)
            await job.start()
            self.jobs[name] = _Submitted(job, now)
        spare = self._spare(workers)[: max(0, len(self.jobs) - wanted)]
        for name, submitted in list(self.jobs.items()):
            if name not in spare:
                submitted.needed_at = now
            elif now - submitted.needed_at > profile.idle:
                retired = await scheduler.retire_workers(workers[name], close_workers=True) if workers[name] else {}
                if len(retired) == len(workers[name]):  # a worker that has the only copy of a result stays
                    await self._end(name)

    def _spare(self, workers: dict[str, list[str]]) -> list[str]:
        """Jobs still in the queue, the last first, and then those whose workers are all idle and hold no state."""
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


def _wait_for_first_job(scaler: Scaler) -> None:
    began, said = time.monotonic(), False
    while len(scaler.scheduler.running) < scaler.profile.workers:
        if len(scaler.failures) >= MOST_FAILURES:
            raise HpcflowError(f"The queue gives no workers. {scaler.failures[-1]}")
        if not said and (said := time.monotonic() - began > 10):
            logger.warning("Waiting for %s to start the first job.", QUEUES[scaler.profile.kind])
        time.sleep(0.05)


def _job_of(ws: Any) -> str:
    return str(ws.name).partition("-")[0]


def _job_class(kind: str) -> Any:
    try:
        import dask_jobqueue
    except ImportError:
        raise InputError("A batch queue needs dask-jobqueue: install dask-hpcflow with its extra `batch`.") from None
    return getattr(dask_jobqueue, f"{QUEUES[kind]}Cluster").job_cls
