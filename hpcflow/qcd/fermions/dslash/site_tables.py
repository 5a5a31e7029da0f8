"""A block's sites: the order in which they are visited, and each one's neighbours."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution
from hpcflow.kernel import Array, Device
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, LEGS, ODD, Leg, SimdLayout

# The entries of a table's row. The plain index and the time, within the block, are those of the first lane.
# A neighbour is twice a site of the other parity, plus one if the hop wraps; a ghost is a place in its axis's faces.
SITE, NEXT, PLAIN, TIME, NEIGHBOUR, GHOST, ROW = 0, 1, 2, 3, 4, 12, 20

Part = str | int | Leg
"""Some sites: "all", "interior", "exterior", those whose last split axis is this one, or the face that a leg reads."""


@dataclass(frozen=True)
class Schedule:
    """How a kernel goes through the sites. No choice here changes a result.

    Sites are visited tile by tile, each of `tiles` inside the one before it, with 0 for a whole axis.
    A GPU's block has `slots` rows, which take `together` sites for one column before the next column.
    """

    tiles: tuple[tuple[int, ...], ...] = ()
    together: int = 1
    slots: int = 1
    registers: int = 0
    prefetch: bool = False
    stream: bool = False


@dataclass(frozen=True, eq=False)
class Sites:
    """`lane_offsets` has each lane's distance from the first in the plain layout, and then in time."""

    layout: SimdLayout
    schedule: Schedule
    shape: tuple[int, ...]
    origin: tuple[int, ...]
    counts: tuple[int, int]
    face_sites: tuple[int, ...]
    tables: dict[tuple[int, Part], Array]
    lane_offsets: Array


def count_sites(distribution: Distribution, layout: SimdLayout, block: int, parity: int) -> int:
    """The sites of one parity in each of a block's sub-lattices."""
    volume = math.prod(distribution.block_shape(block)) // layout.sublattices
    return (volume + (sum(distribution.origin(block)) % 2 == parity)) // 2


def count_face_sites(distribution: Distribution, layout: SimdLayout, block: int, axis: int) -> int:
    """The most sites that either parity has on a sub-lattice's face."""
    extents = [length // count for length, count in zip(distribution.block_shape(block), layout.lane_grid, strict=True)]
    return -(-(math.prod(extents) // extents[axis]) // 2)


def sites_of(device: Device, distribution: Distribution, block: int, layout: SimdLayout, schedule: Schedule) -> Sites:
    shape, origin = distribution.block_shape(block), distribution.origin(block)
    outer = np.array(shape) // layout.lane_grid
    points = np.indices(tuple(outer)).reshape(4, -1)
    parities = (points.sum(0) + sum(origin)) % 2
    stored = _ranks(parities)
    face_sites = tuple(count_face_sites(distribution, layout, block, axis) for axis in range(4))

    table = np.zeros((parities.size, ROW), np.int32)
    table[:, SITE], table[:, PLAIN], table[:, TIME] = stored, np.ravel_multi_index(tuple(points), shape), points[0]
    last_split, wraps = np.full(parities.size, -1), {}
    for leg in sorted(LEGS):
        wraps[leg] = points[leg.axis] == (outer[leg.axis] - 1 if leg.step > 0 else 0)
        neighbours = np.roll(stored.reshape(outer), -leg.step, leg.axis).ravel()
        if layout.split[leg.axis] and layout.lane_grid[leg.axis] == 1:
            neighbours[wraps[leg]] = 0  # Only ghosts are read there, so a prefetch should fetch nothing new.
        table[:, NEIGHBOUR + leg.number] = 2 * neighbours + wraps[leg]
        if layout.split[leg.axis]:
            table[wraps[leg], GHOST + leg.number] = _ranks(parities[wraps[leg]]) + (leg.step < 0) * face_sites[leg.axis]
            last_split[wraps[leg]] = leg.axis

    tiled = [points[axis] // size for tile in schedule.tiles for axis, size in enumerate(tile) if size]
    order = np.lexsort([np.arange(parities.size), *reversed(tiled)])
    parts: dict[Part, NDArray[Any]] = {"all": order}
    if layout.split_axes:
        parts |= {"interior": order[last_split[order] < 0], "exterior": order[last_split[order] >= 0]}
        parts |= {axis: order[last_split[order] == axis] for axis in layout.split_axes}
        parts |= {leg: np.flatnonzero(wraps[Leg(leg.axis, -leg.step)]) for leg in LEGS if layout.split[leg.axis]}
    tables = {}
    for parity, (part, rows) in product((EVEN, ODD), parts.items()):
        chosen = table[rows[parities[rows] == parity]]
        chosen[:, NEXT] = np.roll(chosen[:, SITE], -1)
        tables[parity, part] = device.asarray(chosen)
    corners = np.indices(layout.lane_grid).reshape(4, -1) * outer[:, None]
    lane_offsets = device.asarray(np.array([np.ravel_multi_index(tuple(corners), shape), corners[0]]))
    even, odd = (count_sites(distribution, layout, block, parity) for parity in (EVEN, ODD))
    return Sites(layout, schedule, shape, origin, (even, odd), face_sites, tables, lane_offsets)


def _ranks(parities: NDArray[Any]) -> NDArray[Any]:
    """Each point's number among those of its own parity."""
    return np.where(parities, np.cumsum(parities), np.cumsum(1 - parities)) - 1
