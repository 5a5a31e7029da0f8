"""A private cluster on this machine: the scheduler in this process, and a process for each worker."""

from __future__ import annotations

import logging
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

import dask
from distributed import Client, Security
from distributed.utils import sync
from tornado.ioloop import IOLoop

from hpcflow.cluster.keeper import Keeper
from hpcflow.cluster.scheduler import NO_DASHBOARD, event_loop, furnish, private_client, private_scheduler
from hpcflow.cluster.seats import Seat, choose_cards, divide_machine
from hpcflow.cluster.settings import DASK_SETTINGS
from hpcflow.cluster.worker import Contact
from hpcflow.errors import HpcflowError

START_SECONDS = 300


@contextmanager
def local_cluster(
    workers: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    dashboard: bool = True,
    *,
    cpu_workers: int = 0,
    memory: int | None = None,
) -> Iterator[Client]:
    """Start workers on this machine, and give a client of them, which becomes the default client.

    There is one worker for each GPU, or else for each `threads` usable cores. More `workers` than GPUs share them, and
    `cpu_workers` adds teams of cores beside GPUs. They divide `memory` bytes, by default all. Only this user can reach
    the cluster, and nothing of it outlives this process.
    """
    cards, why_not = choose_cards(device)
    seats = divide_machine(cards, workers, threads, cpu_workers, memory)
    on_gpus = [seat for seat in seats if seat.cards]
    through_dask_cuda = 0 < len(on_gpus) <= len(cards) and find_spec("dask_cuda") is not None
    note = ", ".join(dict.fromkeys(card.name for card in cards)) or (why_not if find_spec("cupy") else "")
    with ExitStack() as stack:
        folder = tempfile.mkdtemp(prefix="hpcflow-")
        # The keeper starts first, before any thread, and stops before the scheduler, which would wait for its workers.
        keeper = Keeper(folder)
        keeping = stack.enter_context(ExitStack())
        keeping.callback(keeper.stop)
        security, loop = Security.temporary(), stack.enter_context(event_loop())
        if through_dask_cuda:
            scheduler = stack.enter_context(_cuda_cluster(on_gpus, folder, security, loop)).scheduler
        else:
            scheduler = stack.enter_context(private_scheduler(loop, security, host="127.0.0.1"))
            stack.callback(keeping.close)
        ceiling = Counter("gpu" if seat.cards else "cpu" for seat in seats)
        sync(loop, furnish, scheduler, dashboard, note, dict(ceiling))
        ours = [seat for seat in seats if not (through_dask_cuda and seat.cards)]
        keeper.start(ours, Contact(scheduler.address, security, folder))
        client = stack.enter_context(private_client(scheduler.address, security, loop))
        deadline = time.monotonic() + START_SECONDS
        while len(scheduler.running) < len(seats):
            if not keeper.alive() or time.monotonic() > deadline:
                raise HpcflowError(
                    f"Only {len(scheduler.running)} of {len(seats)} workers started. Set HPCFLOW_LOG=info to see why."
                )
            time.sleep(0.002)
        yield client


def _cuda_cluster(seats: list[Seat], folder: str, security: Security, loop: IOLoop) -> Any:
    """A `LocalCUDACluster` with one worker on each seat's card, as private as our own workers are."""
    from dask_cuda import LocalCUDACluster

    smallest = min(seats, key=lambda seat: seat.device_memory)
    with dask.config.set(DASK_SETTINGS):
        return LocalCUDACluster(
            CUDA_VISIBLE_DEVICES=[seat.cards[0].index for seat in seats],
            threads_per_worker=1,
            memory_limit=smallest.memory,
            resources={"GPU": 1},
            startup_information={"hpcflow": smallest.facts},
            preload=["hpcflow.cluster.worker"],
            local_directory=folder,
            host="127.0.0.1",
            protocol="tls",
            security=security,
            dashboard_address=None,
            scheduler_kwargs=NO_DASHBOARD,
            silence_logs=logging.CRITICAL,
            loop=loop,
        )
