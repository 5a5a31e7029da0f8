"""The fast layout, in which a formula keeps the fields that it stores.

A time slice is cut into tiles of consecutive sites, one for each lane of a CPU's vector or of a GPU's warp. An array is

    [time][tile][parity][double of the matrix][lane]

so a kernel reads and writes whole vectors. Only a formula that updates one parity at a time keeps the parities apart.
Sites are counted in doubles, which is exact, and which every processor multiplies in vectors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcflow.field import Distribution
from hpcflow.kernel import Value, fma
from hpcflow.kernel.functions import floor, minimum
from hpcflow.program import Block

GPU_LANES = 32
"""No CPU has more, and their numbers divide it."""
MARGIN = GPU_LANES
"""An array has so many spare doubles at each end, since a shifted vector may reach beyond a tile."""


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
        return (sites * doubles + 2 * MARGIN,)

    def arguments(self, block: int, lanes: int) -> tuple[Any, ...]:
        """The first fields of a `TiledBlock`, for a kernel's launch."""
        extents, origin = self.distribution.block_shape(block), self.distribution.origin(block)
        return tuple(map(float, extents)), tuple(map(float, origin)), self.tiles(block, lanes)


def divided(whole: Value, length: Value) -> tuple[Value, Value]:
    """The quotient and the remainder of two whole numbers."""
    return (quotient := floor((whole + 0.5) * (1 / length))), fma(-quotient, length, whole)


@dataclass(frozen=True)
class TiledBlock:
    """A block inside a kernel. Its `extents` and its `origin` run along t, z, y and x."""

    extents: Sequence[Value]
    origin: Sequence[Value]
    tiles: Value
    step: int
    lanes: int

    @property
    def across(self) -> Value:
        """The sites of one parity in a row along x."""
        return self._in_steps(self.extents[3] + (self.step - 1))

    def site(self, time: Value, index: Value, parity: Value) -> tuple[Sequence[Value], Value]:
        """The coordinates of a site, by its index in its time slice and parity, and whether there is such a site.

        If there is none, they are those of a site nearby.
        """
        t, last = time.astype(np.float64), self.extents[1] * self.extents[2] * self.across - 1
        row, k = divided(minimum(index.astype(np.float64), last), self.across)
        z, y = divided(row, self.extents[2])
        x = self._with_parity(k, t + z + y + parity)
        return (t, z, y, minimum(x, self.extents[3] - 1)), (index <= last) & (x < self.extents[3])

    def place(self, coordinates: Sequence[Value]) -> tuple[Value, Value]:
        """The number of the tile that has a site, and its lane there."""
        t, z, y, x = coordinates
        index = fma(fma(z, self.extents[2], y), self.across, self._in_steps(x))
        tile = floor(index * (1 / self.lanes))
        return self._with_parity(fma(t, self.tiles, tile), t + z + y + x), fma(tile, -self.lanes, index)

    def _in_steps(self, sites: Value) -> Value:
        return sites if self.step == 1 else floor(sites / 2)

    def _with_parity(self, steps: Value, coordinates: Value) -> Value:
        """So many steps, and one site more if the sum of some coordinates is odd on the whole lattice."""
        whole = coordinates + sum(self.origin)
        return steps if self.step == 1 else fma(steps - self._in_steps(whole), 2, whole)
