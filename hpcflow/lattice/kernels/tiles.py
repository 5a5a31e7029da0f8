"""The fast layout, in which a formula keeps the fields that it stores.

A time slice is cut into tiles, which have one site for each lane of a CPU's vector or of a GPU's warp. An array is

    [time][tile][parity][double of the matrix][lane]

so a kernel reads and writes whole vectors. Only a formula that updates one parity at a time keeps the parities apart.

A CPU divides a time slice into equal parts, one for each lane, as Grid does. A tile has the same site of every part,
so its neighbours are another whole tile, except at the parts' edges. Where the extents have no such division, and on a
GPU, there is one part, and a tile is a run of consecutive sites.

Sites are counted in doubles, which is exact, and which every processor multiplies in vectors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import product
from typing import Any

import numpy as np

from hpcflow.field import Distribution
from hpcflow.kernel import Value, fma, select
from hpcflow.kernel.functions import floor, minimum
from hpcflow.program import Block

GPU_LANES = 32
"""No CPU has more, and their numbers divide it."""


def lanes_of(block: Block) -> int:
    """A phase that gives the lanes of a block's tiles. Its arrays keep them, even if Dask moves them to another CPU."""
    return GPU_LANES if block.device.kind == "gpu" else block.device.lanes(np.float64)


@dataclass(frozen=True)
class Tiling:
    """The sites of a tile are a `step` apart along x, which is 2 if the parities are kept apart."""

    distribution: Distribution
    step: int = 1

    def tiles(self, block: int, lanes: int) -> int:
        """How many tiles each parity of a time slice takes."""
        _, z, y, x = self.distribution.block_shape(block)
        return math.ceil(z * y * math.ceil(x / self.step) / lanes)

    def shape(self, doubles: int, block: int) -> tuple[int]:
        """That of an array with so many doubles at each site, which is large enough for any number of lanes."""
        sites = self.distribution.block_shape(block)[0] * self.tiles(block, GPU_LANES) * self.step * GPU_LANES
        return (sites * doubles,)

    def arguments(self, block: int, lanes: int) -> tuple[Any, ...]:
        """What a kernel makes its `TiledBlock` from."""
        extents, origin = self.distribution.block_shape(block), self.distribution.origin(block)
        grid = lane_grid(extents[1:], self.step, lanes)
        return tuple(map(float, extents)), tuple(map(float, origin)), self.tiles(block, lanes), tuple(map(float, grid))


@lru_cache(1024)
def lane_grid(extents: tuple[int, ...], step: int, lanes: int) -> tuple[int, ...]:
    """Into how many parts the lanes divide z, y and x.

    It makes the parts' edges small. It avoids dividing z, which would enlarge the planes that the cache must hold.
    """
    z, y, x = extents
    grids = [
        grid
        for grid in product([n for n in range(1, lanes + 1) if not lanes % n], repeat=3)
        if math.prod(grid) == lanes and not (z % grid[0] or y % grid[1] or x % (step * grid[2]))
    ]

    def cost(grid: tuple[int, ...]) -> float:
        edges = sum(n / length for n, length in zip(grid, extents, strict=True) if n > 1)
        return edges + (grid[0] - 1) / 8 + (step > 1 and not _keeps_parity(z / grid[0], y / grid[1], *grid[:2]))

    return min(grids, key=cost) if grids and lanes != GPU_LANES else (1, 1, 1)


def _keeps_parity(depth: Any, height: Any, along_z: Any, along_y: Any) -> Any:
    """Whether all parts start on sites of one parity, given their extents and their numbers along z and y."""
    return ((along_z == 1) | (depth % 2 == 0)) & ((along_y == 1) | (height % 2 == 0))


def divided(whole: Value, length: Value | float) -> tuple[Value, Value]:
    """The quotient and the remainder of two whole numbers."""
    return (quotient := floor((whole + 0.5) * (1 / length))), fma(-quotient, length, whole)


def ravelled(coordinates: Sequence[Value], extents: Sequence[Value]) -> Value:
    """The place of a site in a box whose last axis runs fastest."""
    axes = zip(coordinates[1:], extents[1:], strict=True)
    return reduce(lambda index, axis: fma(index, axis[1], axis[0]), axes, coordinates[0])


def unravelled(index: Value, extents: Sequence[Value]) -> list[Value]:
    coordinates = [index]
    for extent in extents[:0:-1]:
        coordinates[:1] = divided(coordinates[0], extent)
    return coordinates


class TiledBlock:
    """A block inside a kernel. Its `extents` and `origin` run along t, z, y and x, and its `grid` along z, y and x.

    `part` has a part's extents, in steps along x, and `run` is how many consecutive sites of a part a tile has.
    """

    def __init__(self, arguments: tuple[Any, ...], step: int, lanes: int) -> None:
        self.extents, self.origin, self.tiles, self.grid = arguments
        self.step, self.lanes = step, lanes
        across = self._in_steps(self.extents[3] + (step - 1))
        self.part = [length / n for length, n in zip((*self.extents[1:3], across), self.grid, strict=True)]
        self.run = lanes / reduce(operator.mul, self.grid)

    def site(self, time: Value, tile: Value, lane: Value, parity: Value) -> tuple[Sequence[Value], Value]:
        """The coordinates of a lane's site in a tile of one time slice and parity, and whether there is such a site.

        If there is none, they are those of a site nearby.
        """
        part, in_run = divided(lane.astype(np.float64), self.run)
        index, last = fma(tile.astype(np.float64), self.run, in_run), reduce(operator.mul, self.part) - 1
        z, y, k = map(fma, unravelled(part, self.grid), self.part, unravelled(minimum(index, last), self.part))
        x = self._with_parity(k, (t := time.astype(np.float64)) + z + y + parity)
        return (t, z, y, minimum(x, self.extents[3] - 1)), (index <= last) & (x < self.extents[3])

    def place(self, coordinates: Sequence[Value]) -> tuple[Value, Value]:
        """The number of the tile that has a site, and its lane there."""
        t, z, y, x = coordinates
        part, inside = zip(*map(divided, (z, y, self._in_steps(x)), self.part), strict=True)
        tile, in_run = divided(ravelled(inside, self.part), self.run)
        lane = fma(ravelled(part, self.grid), self.run, in_run)
        return self._with_parity(fma(t, self.tiles, tile), t + z + y + x), lane

    def room(self, first_lane: Sequence[Value]) -> list[tuple[Value, Value]]:
        """For each axis, the least and the greatest offset that lead from a tile to another whole one.

        `first_lane` has the coordinates of the tile's first site.
        """
        in_parts = self.run == 1
        along_x = in_parts if self.step == 1 else in_parts & _keeps_parity(*self.part[:2], *self.grid[:2])
        room = [(-first_lane[0], self.extents[0] - 1 - first_lane[0])]
        lengths = *self.part[:2], self.part[2] * self.step
        for here, length, moves in zip(first_lane[1:], lengths, (in_parts, in_parts, along_x), strict=True):
            room.append((select(moves, -here, 0.0), select(moves, length - 1 - here, 0.0)))
        return room

    def moved(self, tile: Value, x: Value, offset: Sequence[Value]) -> Value:
        """The tile at an offset within the `room` of one whose first site has this `x`."""
        along_x = offset[3] if self.step == 1 else self._in_steps(x + offset[3]) - self._in_steps(x)
        tiles = fma(offset[0], self.tiles, floor(ravelled((*offset[1:3], along_x), self.part) * (1 / self.run)))
        if self.step == 1:
            return tiles + tile
        return fma(tiles + (tile >> 1), 2, divided(reduce(operator.add, offset) + tile, 2.0)[1])

    def _in_steps(self, sites: Value) -> Value:
        return sites if self.step == 1 else floor(sites / 2)

    def _with_parity(self, steps: Value, coordinates: Value) -> Value:
        """So many steps, and one site more if the sum of some coordinates is odd on the whole lattice."""
        whole = coordinates + sum(self.origin)
        return steps if self.step == 1 else fma(steps - self._in_steps(whole), 2, whole)
