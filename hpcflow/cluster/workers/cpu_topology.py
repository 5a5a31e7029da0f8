"""This machine's cores, and which of them share a cache or a NUMA node."""

from __future__ import annotations

import os
from pathlib import Path

SYSFS = Path("/sys/devices/system/cpu")


def domains(core: int, sysfs: Path = SYSFS) -> tuple[str, ...]:
    """Labels of the core's NUMA node and then of its caches, from the largest to the smallest."""
    folder = sysfs / f"cpu{core}"
    caches = sorted(folder.glob("cache/index*/shared_cpu_list"), reverse=True)
    return (*(node.name for node in folder.glob("node*")), *(cache.read_text().strip() for cache in caches))


def allowed_cores() -> frozenset[int]:
    """The cores that this process may run on, or none where the system does not say."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ())


def teams(
    workers: int, threads: int, sysfs: Path = SYSFS, allowed: frozenset[int] = frozenset()
) -> list[tuple[int, ...]]:
    """The cores to pin each worker to, neighbours together, of those `allowed` or else of this process's.

    Only a cluster that takes every core it may use is pinned: smaller ones would all crowd onto the first cores.
    """
    allowed = allowed or allowed_cores()
    if workers * threads != len(allowed):
        return [()] * workers
    cores = sorted(allowed, key=lambda core: (domains(core, sysfs), core))
    return [tuple(cores[start : start + threads]) for start in range(0, len(cores), threads)]
