"""Over how many hosts a step spreads, and which of its blocks share a host.

The rules use the constants below and never a timing, since a lattice's or a stencil's last bits follow its blocks.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from hpcflow.field import Distribution
from hpcflow.machine import MEMORY_SHARE
from hpcflow.program.requests import Resources

LATENCY = 5e-5
"""The seconds that a message takes between two hosts."""
LINK_BANDWIDTH = 12.5e9
"""Bytes a second through a link of 100 Gbit/s. A host of CPUs has one, and a host of GPUs has one for each."""
CPU_BANDWIDTH = 1e9
"""The most bytes a second that one CPU worker sends to other hosts."""
GPU_CORES = 100
"""How many cores a GPU is worth on a lattice or a stencil."""
LEAST_GAIN = 0.25
"""Further hosts are taken only if each of their workers adds this share of what each present worker does."""


class Spread(NamedTuple):
    """A step takes `workers`, each worth `cores`. They compute for the share `efficiency` of the time, or else wait."""

    workers: int
    cores: float
    efficiency: float = 1.0


def cores_of(resources: Resources) -> int:
    """How many cores each worker is worth."""
    return GPU_CORES if resources.device == "gpu" else resources.threads


def bandwidth_of(resources: Resources) -> float:
    """The bytes a second that each worker can send to other hosts, while all do."""
    if resources.device == "gpu":
        return LINK_BANDWIDTH
    return min(CPU_BANDWIDTH, LINK_BANDWIDTH / max(resources.hosts, default=1))


def fill_hosts(hosts: Sequence[int], workers: int) -> tuple[int, ...]:
    """How many of so many workers each host gives, if the first hosts give all that they have."""
    return tuple(
        min(count, workers - end + count)
        for count, end in zip(hosts, accumulate(hosts), strict=True)
        if end - count < workers
    )


def workers_worth_using(resources: Resources, most: int, memory: int, seconds: Callable[[int], float]) -> int:
    """How many workers a step takes, of the `most` that it could keep busy, if `seconds(workers)` is its time.

    The choices are all the hosts that so many fill, half of them, a quarter and so on. Of those that have `memory`
    bytes, the step starts with the smallest, and moves to each larger one that gains enough.
    """
    totals, choices = [*accumulate(resources.hosts)] or [most], [most]
    hosts = bisect_left(totals, most) + 1
    while hosts > 1 and totals[(hosts := -(-hosts // 2)) - 1] * MEMORY_SHARE * resources.memory >= memory:
        choices.append(totals[hosts - 1])
    best, *larger = reversed(choices)
    least = seconds(best) if larger else 0.0
    for workers in larger:
        if (time := seconds(workers)) * (1 + LEAST_GAIN * (workers / best - 1)) <= least:
            best, least = workers, time
    return best


@dataclass(frozen=True)
class HaloWork:
    """Work on a grid whose blocks exchange their faces again and again. The figures are those of one such round.

    A cell takes one core `cell_seconds`, and each cell of a face is sent as `face_bytes`. A round waits for `exchanges`
    messages one after another, and for `reductions` over all hosts. The whole step needs `memory` bytes. `cut(n)` cuts
    the grid into at most `n` blocks, and more than `most` blocks would be too small even on one host.
    """

    cut: Callable[[int], Distribution]
    most: int
    memory: int
    cell_seconds: float
    face_bytes: float
    exchanges: float = 1
    reductions: float = 0

    def distribution(self, resources: Resources) -> Distribution:
        """A block for each worker that is worth using."""
        most = max(1, min(resources.workers, self.most))
        return self.cut(
            workers_worth_using(resources, most, self.memory, lambda n: sum(self._seconds(self.cut(n), resources)))
        )

    def spread(self, resources: Resources, chosen: Distribution | None = None) -> Spread:
        """What the work takes of these resources, by the rule or with the blocks that a user has `chosen`."""
        distribution = chosen or self.distribution(resources)
        computing, waiting = self._seconds(distribution, resources)
        efficiency = computing / (computing + waiting) if computing else 1.0
        return Spread(min(len(distribution), resources.workers), cores_of(resources), efficiency)

    def _seconds(self, distribution: Distribution, resources: Resources) -> tuple[float, float]:
        """For how long a round computes, and for how long it then waits for other hosts."""
        blocks = len(distribution)
        workers = min(blocks, resources.workers)
        cells = math.prod(map(max, distribution.chunks)) * -(-blocks // workers)
        computing = cells * self.cell_seconds / cores_of(resources)
        if len(hosts := fill_hosts(resources.hosts, workers)) < 2:
            return computing, 0.0
        members = hosts_of_blocks(distribution, hosts) if blocks == workers else np.repeat(range(len(hosts)), hosts)
        sent = cells_between_hosts(distribution, [members[block * workers // blocks] for block in range(blocks)])
        messages = self.exchanges + self.reductions * math.ceil(math.log2(len(hosts)))
        return computing, messages * LATENCY + sent * self.face_bytes / (workers * bandwidth_of(resources))


def hosts_of_blocks(distribution: Distribution, hosts: Sequence[int]) -> list[int]:
    """The number of each block's host, where host `h` takes `hosts[h]` blocks, with the largest faces inside hosts.

    The grid of blocks is divided into the equal boxes that have the least surface, and each host takes a run of them.
    """
    grid, size = distribution.grid, math.gcd(*hosts)
    thickness = [max(1, length) / count for length, count in zip(distribution.shape, grid, strict=True)]

    def surface(box: tuple[int, ...]) -> float:
        return sum(1 / (side * each) for side, count, each in zip(box, grid, thickness, strict=True) if side < count)

    sides = ([side for side in range(1, count + 1) if count % side == size % side == 0] for count in grid)
    box = min((box for box in product(*sides) if math.prod(box) == size), key=surface)
    # A run goes first along the axis in which a box is thinnest, since its faces there are its largest.
    axes = sorted(range(len(grid)), key=lambda axis: box[axis] * thickness[axis])
    positions = np.indices(grid).reshape(len(grid), -1)
    result = np.empty(len(distribution), int)
    result[np.lexsort([positions[axis] // box[axis] for axis in axes])] = np.repeat(range(len(hosts)), hosts)
    return list(map(int, result))


def cells_between_hosts(distribution: Distribution, hosts: Sequence[object]) -> int:
    """How many cells of a periodic grid's faces go to another host in one exchange. Block `b` is on `hosts[b]`."""
    where, total = np.reshape(np.array(hosts), distribution.grid), 0
    lengths = np.meshgrid(*distribution.chunks, indexing="ij", sparse=True)
    for axis in range(where.ndim):
        face = math.prod(lengths[:axis] + lengths[axis + 1 :])
        total += 2 * int(np.sum((where != np.roll(where, 1, axis)) * face))
    return total
