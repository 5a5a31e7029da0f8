"""How Dask is set up on the clusters that hpcflow starts."""

from __future__ import annotations

from typing import Any

DASK_SETTINGS: dict[str, Any] = {
    # A paused worker would hang its gang. Plans budget memory instead, and results still spill by their own size.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.terminate": False,
    # Other users of the machine could read these.
    "distributed.worker.http.routes": [],
    "distributed.scheduler.http.routes": [],
    # The contexts place every task.
    "distributed.scheduler.work-stealing": False,
    # These wake up hundreds of times a second, on the cores that the kernels need.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    # A step may hold the GIL for as long as it likes. A worker that dies closes its connection.
    "distributed.scheduler.worker-ttl": None,
    "distributed.admin.large-graph-warning-threshold": "1GB",
}

BATCHING = 0.001  # seconds. Dask's 2 to 10 ms on each of four legs would be a tenth of a short program.


def hasten(stream: Any) -> None:
    """Shorten the time for which one of Dask's batched streams collects messages."""
    stream.interval = BATCHING
