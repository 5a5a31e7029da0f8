"""Workers from a batch queue, as many as there is demand for. dask-jobqueue writes, submits and cancels the jobs."""

from __future__ import annotations

import pickle
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from distributed import Client, Security
from distributed.utils import sync
from tornado.ioloop import IOLoop

from hpcflow.cluster.batch.autoscaler import MOST_FAILURES, Autoscaler
from hpcflow.cluster.batch.job_main import JobSpec
from hpcflow.cluster.batch.job_script import job_class, make_job
from hpcflow.cluster.profile import QUEUES, Batch
from hpcflow.cluster.scheduler import event_loop, private_client, private_scheduler, set_up_scheduler
from hpcflow.cluster.state_folder import state_folder
from hpcflow.cluster.workers.process import WorkerOptions
from hpcflow.cluster.workers.supervisor import Supervisor
from hpcflow.contexts.client.wait_monitor import listener
from hpcflow.contexts.work_status import WorkStatus
from hpcflow.errors import HpcflowError, InputError

QUIET_WAIT = 5  # The user is told of the wait for the first job after this many seconds.


@contextmanager
def batch_cluster(profile: Batch, wait: bool = True) -> Iterator[Client]:
    """Start a scheduler here, with workers from the queue. With `wait`, wait for the first of its jobs."""
    if not shutil.which(command := job_class(profile.kind).submit_command.split()[0]):
        raise InputError(f"The profile is for {QUEUES[profile.kind]}, but `{command}` is not on the PATH here.")
    if profile.protocol == "ucx" and not find_spec("distributed_ucxx"):
        raise InputError(
            "The profile's protocol is ucx, which Dask reaches through distributed-ucxx. "
            "Install distributed-ucxx-cu12 or distributed-ucxx-cu13, or leave the protocol out."
        )
    logs = profile.folder or state_folder("jobs")
    make_job(profile, "tls://", "job", logs)  # A header that cannot be written is refused before anything starts.
    logs.mkdir(0o700, parents=True, exist_ok=True)
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="hpcflow-", dir=logs))
        stack.callback(Supervisor(str(folder)).stop)  # It removes the key even if this process is killed.
        security = Security.temporary() if profile.protocol == "tls" else Security(require_encryption=False)
        loop = stack.enter_context(event_loop())
        where = {"host": profile.host} if profile.host else {"interface": profile.interface}
        scheduler = stack.enter_context(private_scheduler(loop, security, profile.protocol, **where))
        ceiling = {profile.device: profile.jobs.max * profile.workers_per_job}
        sync(loop, set_up_scheduler, scheduler, profile.dashboard, f"from {QUEUES[profile.kind]}", ceiling)
        loopback = profile.host if profile.host in ("127.0.0.1", "localhost") else None
        options = WorkerOptions(scheduler.address, security, "", loopback, None if loopback else profile.interface)
        lifetime = profile.lifetime or profile.walltime - min(profile.walltime / 10, 120)
        job_spec = JobSpec(
            options, profile.device, profile.workers, profile.threads, profile.memory, lifetime, profile.nodes
        )
        (folder / "job-spec").write_bytes(pickle.dumps(job_spec))
        autoscaler = Autoscaler(scheduler, profile, folder, eager=wait)
        sync(loop, autoscaler.start)
        stack.callback(sync, loop, autoscaler.stop)
        client = stack.enter_context(private_client(scheduler.address, security, loop))
        if wait:
            _wait_for_first_jobs(autoscaler, loop)
        yield client


def _wait_for_first_jobs(autoscaler: Autoscaler, loop: IOLoop) -> None:
    async def have_come() -> bool:
        return bool(autoscaler.scheduler.running) and not autoscaler.wait_for(0)

    began, who, least = time.monotonic(), listener(), autoscaler.profile.jobs.min
    jobs = f"the {least} jobs of jobs.min" if least > 1 else "the first job"
    waiting = WorkStatus([f"Waiting for {QUEUES[autoscaler.profile.kind]} to start {jobs}."])
    while not sync(loop, have_come):
        if len(autoscaler.failures) >= MOST_FAILURES:
            raise HpcflowError(f"The queue gives no workers. {autoscaler.failures[-1]}")
        if time.monotonic() - began > QUIET_WAIT:
            who.news(waiting)
        time.sleep(0.05)
    autoscaler.eager = False
