"""How Dask is set up on the clusters that hpcflow starts."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

DASK_SETTINGS: dict[str, Any] = {
    # A paused worker would hang its gang. Plans budget memory instead, and results still spill by their own size.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.terminate": False,
    # Other users of the machine could read these.
    "distributed.worker.http.routes": [],
    "distributed.scheduler.http.routes": [],
    # These wake up hundreds of times a second, on the cores that the kernels need.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
    # A step may hold the GIL for as long as it likes. A worker that dies closes its connection.
    "distributed.scheduler.worker-ttl": None,
}

RESTART = "hpcflow-restart"  # On this message a worker ends, so that its supervisor replaces it.
BATCHING = 0.001  # In seconds. Dask's 2 to 10 ms on each of a task's four trips would be a tenth of a short program.


def shorten_batching(stream: Any) -> None:
    """Shorten the time for which one of Dask's batched streams collects messages."""
    stream.interval = BATCHING


@contextmanager
def quiet_dask() -> Iterator[None]:
    """Silence Dask's log, which would repeat the failures that futures report. HPCFLOW_LOG=info brings it back."""
    level = logging.getLevelNamesMapping().get(os.environ.get("HPCFLOW_LOG", "").upper(), logging.CRITICAL)
    before = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in before:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, level in before.items():
            logger.setLevel(level)
