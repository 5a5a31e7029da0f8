"""How many cores and how much memory this process may use.

Dask can tell too, but commands that only plan must not pay for importing it.
"""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

MEMORY_SHARE = 0.8
"""The share of a worker's memory that plans may fill. The rest is left for Dask, messages and errors of estimates."""


def usable_cores(root: Path = Path("/")) -> int:
    """How many cores this process may keep busy, by its affinity and the quotas of its control groups."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _least_quota(root) or allowed)


@cache
def _least_quota(root: Path) -> int:
    """The tightest CPU quota, or 0. It is cached, because every call that runs without a cluster needs it."""
    return min(_quotas(root), default=0)


def usable_memory(root: Path = Path("/")) -> int:
    """How many bytes this process and its children may take, by the machine's size and their limits."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_RSS)[1]]
    limits += [int(limit) for [limit] in _limits(root, "memory", ("memory.limit_in_bytes",), ("memory.max",))]
    return min(limit for limit in limits if limit > 0)


def _quotas(root: Path) -> Iterator[int]:
    """The CPU quota of each control group that has one, in cores, rounded up."""
    for quota, period in _limits(root, "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), ("cpu.max",)):
        yield math.ceil(int(quota) / int(period))


def _limits(root: Path, controller: str, version_1: tuple[str, ...], version_2: tuple[str, ...]) -> Iterator[list[str]]:
    """The words in the files that hold a limit, for each control group that sets it.

    The groups above this process's own limit it too. Inside a container, the container's group is the top one.
    """
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            files = version_1 if controllers else version_2
            group = Path(path.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
                with suppress(OSError):
                    words = " ".join((folder / name).read_text() for name in files).split()
                    if words[0].isdigit():  # no limit is "max" or "-1"
                        yield words
