"""A private cluster on this machine: the scheduler in this process, and a process for each worker."""

from __future__ import annotations

import asyncio
import logging
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from distributed import Client, Scheduler, Security
from distributed.system import MEMORY_LIMIT
from distributed.utils import LoopRunner, sync

from hpcflow.cluster.keeper import Keeper
from hpcflow.cluster.settings import DASK_SETTINGS, hasten
from hpcflow.cluster.topology import teams, usable_cores
from hpcflow.cluster.worker import Contact, Seat
from hpcflow.contexts.service import install
from hpcflow.errors import DeviceError, HpcflowError


@contextmanager
def local_cluster(
    workers: int | None = None, threads: int | None = None, device: str = "auto", dashboard: bool = True
) -> Iterator[Client]:
    if device == "gpu":
        raise DeviceError("No GPU was found.")
    threads = threads or 1
    workers = workers or max(1, usable_cores() // threads)
    seats = [
        Seat(f"cpu{k}", MEMORY_LIMIT // workers, threads, cores) for k, cores in enumerate(teams(workers, threads))
    ]
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(DASK_SETTINGS))
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        folder = tempfile.mkdtemp(prefix="hpcflow-")
        keeper = Keeper(folder)
        security = Security.temporary()
        runner = LoopRunner()
        runner.start()
        stack.callback(runner.stop)

        async def start() -> Scheduler:
            scheduler = await Scheduler(
                host="127.0.0.1", protocol="tls", security=security, dashboard=False, dashboard_address="127.0.0.1:0"
            )
            await install(scheduler)
            return scheduler

        scheduler = sync(runner.loop, start)
        stack.callback(sync, runner.loop, scheduler.close)
        stack.callback(keeper.stop)
        keeper.start(seats, Contact(scheduler.address, security, folder))
        client = stack.enter_context(Client(scheduler.address, security=security, loop=runner.loop))
        while len(scheduler.running) < len(seats):
            time.sleep(0.002)
        yield client
