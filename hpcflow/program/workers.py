"""What the driver needs to know about a worker, asked once."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from distributed import Worker, get_worker

from hpcflow.kernel import get_device
from hpcflow.program.transports.connections import listen


@dataclass(frozen=True)
class Traits:
    """Workers with the same `neighbourhood` can open each other's memory."""

    threads: int
    vector_bytes: int
    neighbourhood: str
    reaches_all_gpus: bool


def this_worker() -> Worker | None:
    """The worker whose task is running on this thread."""
    try:
        return get_worker()
    except ValueError:
        return None


def introduce(kind: str, dask_worker: Worker) -> Traits:
    """Make a worker ready for gangs, and describe it."""
    listen(dask_worker)
    device, neighbourhood = get_device(kind), dask_worker.address
    if sys.platform == "linux":
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        neighbourhood = f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
    reaches_all_gpus = False
    if kind == "gpu":
        cuda = device.xp.cuda.runtime
        others = set(range(cuda.getDeviceCount())) - {cuda.getDevice()}
        reaches_all_gpus = all(cuda.deviceCanAccessPeer(cuda.getDevice(), other) for other in others)
    return Traits(device.threads, device.vector_bytes, neighbourhood, reaches_all_gpus)
