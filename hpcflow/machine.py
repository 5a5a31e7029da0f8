"""How much of this machine a process may use. Dask knows too, but commands that only plan must not wait for it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """How many cores this process may keep busy, by its affinity and the quotas of its control groups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _least_quota(root) or allowed)


@cache
def _least_quota(root: Path) -> int:
    """Read once, since every call without a cluster asks."""
    return min(_quotas(root), default=0)


def _quotas(root: Path) -> Iterator[int]:
    """In cores, rounded up. A group is bound by those above it, and a container sees its own as the top one."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
                with suppress(OSError):
                    quota, period = " ".join((folder / name).read_text() for name in files).split()
                    if quota.isdigit():  # no limit is "max" or "-1"
                        yield math.ceil(int(quota) / int(period))
