"""A private cluster on this machine: the scheduler in this process, and a process for each worker."""

from __future__ import annotations

import tempfile
import time
from contextlib import ExitStack

from distributed import Client, Security
from distributed.utils import sync

from hpcflow.cluster.ranks.cluster import rank_cluster
from hpcflow.cluster.ranks.rank_process import join_ranks
from hpcflow.cluster.scheduler import event_loop, private_client, private_scheduler, set_up_scheduler
from hpcflow.cluster.workers.process import WorkerOptions
from hpcflow.cluster.workers.supervisor import Supervisor
from hpcflow.cluster.workers.worker_specs import choose_cards, count_by_device, divide_machine, note_on_gpus
from hpcflow.errors import HpcflowError, InputError

START_SECONDS = 300


def local_cluster(
    workers: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    dashboard: bool = True,
    *,
    cpu_workers: int = 0,
    memory: int | None = None,
) -> Client:
    """Start workers on this machine, and give a client of them, which becomes the default client.

    There is one worker for each GPU, or else for each `threads` usable cores. More `workers` than GPUs share them, and
    `cpu_workers` adds teams of cores beside GPUs. They divide `memory` bytes, by default all. Only this user can reach
    the cluster. It stops when the client closes, as at the end of a `with`, and nothing of it outlives this process.

    Under a launcher, such as `srun` or `mpirun`, each rank is a worker, and only rank 0 returns from this call.
    """
    if rank_zero := join_ranks():
        if cpu_workers:
            raise InputError("Under a launcher each rank is one worker, so there are no cpu_workers. Leave them out.")
        return rank_cluster(rank_zero, workers, threads, device, dashboard, memory)
    cards, why_not = choose_cards(device)
    specs = divide_machine(cards, workers, threads, cpu_workers, memory)
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="hpcflow-")
        # The supervisor starts before any thread, so that it can be a fork. It stops before the scheduler, which would
        # wait for its workers.
        supervisor = Supervisor(folder)
        supervising = stack.enter_context(ExitStack())
        supervising.callback(supervisor.stop)
        security, loop = Security.temporary(), stack.enter_context(event_loop())
        scheduler = stack.enter_context(private_scheduler(loop, security, host="127.0.0.1"))
        stack.callback(supervising.close)
        sync(loop, set_up_scheduler, scheduler, dashboard, note_on_gpus(cards, why_not), count_by_device(specs))
        supervisor.start(specs, WorkerOptions(scheduler.address, security, folder))
        deadline = time.monotonic() + START_SECONDS
        while len(scheduler.running) < len(specs):
            if not supervisor.alive() or time.monotonic() > deadline:
                raise HpcflowError(
                    f"Only {len(scheduler.running)} of {len(specs)} workers started. Set HPCFLOW_LOG=info to see why."
                )
            time.sleep(0.002)
        client = private_client(scheduler.address, security, loop)
        client.owned.enter_context(stack.pop_all())
        return client
