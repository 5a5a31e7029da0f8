"""One worker process. Every worker that hpcflow starts, CPU or GPU, local or in a batch job, runs `serve`."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import dask
from distributed import Security, Worker, WorkerPlugin

from hpcflow.cluster.dask_settings import DASK_SETTINGS, RESTART, quiet_dask, shorten_batching
from hpcflow.cluster.launcher import forget_launch
from hpcflow.cluster.workers.worker_specs import WorkerSpec
from hpcflow.contexts.worker.threads import use_threads

CONNECT_SECONDS = 60
SPILL_SHARE = 0.8
"""Of a card's memory. As in dask-cuda's own workers, results beyond it move to the host."""


@dataclass(frozen=True)
class WorkerOptions:
    """What a machine's workers have in common: their scheduler, where they listen and spill, and when they retire.

    `retire_at` is a value of `time.time()`.
    """

    address: str
    security: Security
    folder: str
    host: str | None = "127.0.0.1"
    interface: str | None = None
    retire_at: float | None = None


@dataclass
class _OnClose(WorkerPlugin):
    call: Callable[[], None]

    def teardown(self, worker: Worker) -> None:
        self.call()


def serve(spec: WorkerSpec, options: WorkerOptions, on_close: Callable[[], None] = lambda: None) -> None:
    """Run a Dask worker in this process until it is closed. It calls `on_close` before it waits for its tasks."""
    forget_launch()
    if spec.cores:
        os.sched_setaffinity(0, spec.cores)
    if spec.cards:
        _place_by_card(spec)
    use_threads(spec.threads)
    if "numpy.random" in sys.modules:  # Every fork would otherwise draw the same numbers.
        sys.modules["numpy.random"].seed()
    with dask.config.set(DASK_SETTINGS), quiet_dask():
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        loop.run_until_complete(_work(spec, options, on_close))  # Unlike `asyncio.run`, this waits for no thread.


def _place_by_card(spec: WorkerSpec) -> None:
    """Make the worker's card the first that this process sees, and move to the allowed cores nearest to it."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(card.index for card in spec.cards)
    if find_spec("dask_cuda"):
        from dask_cuda.utils import get_cpu_affinity, nvml_device_index

        with suppress(TypeError):  # dask-cuda raises this if NVML knows no cores for a card that is named by UUID.
            near = os.sched_getaffinity(0) & set(get_cpu_affinity(nvml_device_index(0, spec.cards[0].index)))
            if len(near) >= spec.threads:
                os.sched_setaffinity(0, near)


def _results_store(spec: WorkerSpec) -> Any:
    """Where a GPU worker keeps its results. For a CPU worker it is None, which stands for Dask's default.

    Dask's own store would count results on a card against the host's memory, and write them to disk. That of dask-cuda
    counts each where it lies, and spills from the card to the host and from there to disk.
    """
    if not spec.cards:
        return None
    if not find_spec("dask_cuda"):
        return {}
    from dask_cuda.device_host_file import DeviceHostFile

    on_host = spec.memory * dask.config.get("distributed.worker.memory.target")
    return DeviceHostFile, {"device_memory_limit": int(spec.device_memory * SPILL_SHARE), "memory_limit": int(on_host)}


async def _work(spec: WorkerSpec, options: WorkerOptions, on_close: Callable[[], None]) -> None:
    worker = await Worker(
        options.address,
        name=f"{spec.name}-{os.getpid()}",
        nthreads=1,
        memory_limit=spec.memory,
        data=_results_store(spec),
        resources={"GPU": 1} if spec.cards else {},
        security=options.security,
        host=options.host,
        interface=options.interface,
        protocol=options.address.partition(":")[0],
        local_directory=options.folder,
        dashboard_address="127.0.0.1:0",
        death_timeout=CONNECT_SECONDS,
        lifetime=options.retire_at and max(options.retire_at - time.time(), 0.1),
        startup_information={"hpcflow": spec.startup_information},
    )
    worker.http_server.stop()
    await worker.plugin_add(_OnClose(on_close), name="hpcflow-on-close")
    worker.stream_handlers[RESTART] = lambda: os._exit(1)
    shorten_batching(worker.batched_stream)
    await worker.finished()
