"""One worker process of a cluster that hpcflow starts."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any

import dask
import threadpoolctl
from distributed import Security, Worker

from hpcflow.cluster.settings import DASK_SETTINGS, hasten
from hpcflow.cluster.topology import domains

PR_SET_PDEATHSIG = 1
THREAD_VARIABLES = ("HPCFLOW_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Seat:
    """What one worker is: a team of `threads` cores, or a `gpu` as CUDA_VISIBLE_DEVICES names it."""

    name: str
    memory: int
    threads: int = 1
    cores: tuple[int, ...] = ()
    gpu: str | None = None
    device_memory: int = 0


@dataclass(frozen=True)
class Contact:
    """How workers reach their scheduler, and the private folder for their files."""

    address: str
    security: Security
    folder: str


def die_with_parent() -> None:
    """A worker that holds the GIL would never notice that its parent was killed, so the kernel must end it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def use_threads(threads: int) -> None:
    """Set the size of this worker's team, for the libraries that are loaded and for those that will be."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    threadpoolctl.threadpool_limits(threads)


def serve(seat: Seat, contact: Contact) -> None:
    """Be a worker until the scheduler lets it go."""
    if seat.cores:
        os.sched_setaffinity(0, seat.cores)
    if seat.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = seat.gpu
    use_threads(seat.threads)
    if "numpy.random" in sys.modules:  # or every fork would draw the same numbers
        sys.modules["numpy.random"].seed()
    dask.config.set(DASK_SETTINGS)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    asyncio.run(_work(seat, contact))


async def _work(seat: Seat, contact: Contact) -> None:
    facts: dict[str, Any] = {
        "threads": seat.threads,
        "cores": seat.cores,
        "domains": domains(seat.cores[0]) if seat.cores else (),
        "device_memory": seat.device_memory,
    }
    worker = await Worker(
        contact.address,
        name=f"{seat.name}-{os.getpid()}",
        nthreads=1,
        memory_limit=seat.memory,
        resources={} if seat.gpu is None else {"GPU": 1},
        security=contact.security,
        host="127.0.0.1",
        protocol="tls",
        local_directory=contact.folder,
        dashboard_address="127.0.0.1:0",
        startup_information={"hpcflow": lambda worker: facts},
    )
    worker.http_server.stop()
    hasten(worker.batched_stream)
    await worker.finished()
