"""The tables of a block's sites: the order in which a kernel visits them, and each one's neighbours."""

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

# Where each entry stands in a row of a table:
#   SITE         the site's index among those of its parity
#   NEXT         that of the site that is visited next
#   PLAIN, TIME  the first lane's index in the plain layout, and its time, both within the block
#   NEIGHBOUR    for each leg, twice the neighbour's index, plus one if the hop wraps around the sub-lattice
#   GHOST        for each leg that leaves the block, the neighbour's index among the ghosts of that axis
#   ROW          the length of a row
SITE, NEXT, PLAIN, TIME, NEIGHBOUR, GHOST, ROW = 0, 1, 2, 3, 4, 12, 20

SiteSubset = str | int | Leg
""""all", "interior" or "exterior"; an axis, for the exterior sites that need no later axis's ghosts; or a leg, for the
face that a neighbouring block reads along it.
"""


@dataclass(frozen=True)
class KernelSchedule:
    """How a kernel goes through the sites. These are the tuned parameters, and none changes a result.

    Sites are visited tile by tile. Each shape in `tiles` lies inside the one before it, and 0 stands for a whole axis.
    A GPU's thread block has `slots` rows, which take `sites_per_rhs_group` sites for one group of right-hand sides
    before the next group. `registers` limits a GPU thread's registers. `stream` makes a CPU's stores bypass its cache.
    """

    tiles: tuple[tuple[int, ...], ...] = ()
    sites_per_rhs_group: int = 1
    slots: int = 1
    registers: int = 0
    prefetch: bool = False
    stream: bool = False


@dataclass(frozen=True, eq=False)
class SiteTables:
    """A block's tables, one for each parity and subset of its sites.

    `counts` has the numbers of even and odd sites. `lane_offsets` has each sub-lattice's distance from the first one,
    in one row as a plain index and in another as a time.
    """

    layout: SimdLayout
    schedule: KernelSchedule
    shape: tuple[int, ...]
    origin: tuple[int, ...]
    counts: tuple[int, int]
    face_sites: tuple[int, ...]
    tables: dict[tuple[int, SiteSubset], Array]
    lane_offsets: Array


def count_sites(distribution: Distribution, layout: SimdLayout, block: int, parity: int) -> int:
    """The sites of one parity in each of a block's sub-lattices."""
    volume = math.prod(distribution.block_shape(block)) // layout.sublattices
    return (volume + (sum(distribution.origin(block)) % 2 == parity)) // 2


def count_face_sites(distribution: Distribution, layout: SimdLayout, block: int, axis: int) -> int:
    """The most sites that either parity has on a sub-lattice's face across an axis."""
    extents = [length // count for length, count in zip(distribution.block_shape(block), layout.lane_grid, strict=True)]
    return -(-(math.prod(extents) // extents[axis]) // 2)


def site_tables_of(
    device: Device, distribution: Distribution, block: int, layout: SimdLayout, schedule: KernelSchedule
) -> SiteTables:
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
    parts: dict[SiteSubset, NDArray[Any]] = {"all": order}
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
    return SiteTables(layout, schedule, shape, origin, (even, odd), face_sites, tables, lane_offsets)


def _ranks(parities: NDArray[Any]) -> NDArray[Any]:
    """Each point's number among those of its own parity."""
    return np.where(parities, np.cumsum(parities), np.cumsum(1 - parities)) - 1
