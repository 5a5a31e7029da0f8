"""How the solver's fields lie in memory.

A block is cut into equal sub-lattices, so that a *site* here is the same point of all of them and its neighbour is
another whole site. A vector has a lane for each sub-lattice of each of a *group* of columns. Only a hop that wraps
around a sub-lattice moves data between lanes. The two parities are separate arrays:

    a quark field                          [site][group][component][column of the group][sub-lattice]
    a field that all columns share         [site][component][sub-lattice]
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.field import Distribution
from hpcflow.program import Resources

EVEN, ODD = 0, 1
HALF, SINGLE, DOUBLE = "float16", "float32", "float64"
SPINOR, HALF_SPINOR = 12, 6
_GPU_LANES = 16


class Leg(NamedTuple):
    """A step along an axis of a field, which runs t, z, y, x."""

    axis: int
    step: int

    @property
    def mu(self) -> int:
        return 3 - self.axis

    @property
    def number(self) -> int:
        return 2 * self.mu + (self.step < 0)


LEGS = tuple(Leg(axis, step) for axis in (3, 2, 1, 0) for step in (1, -1))
"""In the order that every policy adds them."""


@dataclass(frozen=True)
class SimdLayout:
    """`lane_grid` counts the sub-lattices along each axis, and `split` says which axes leave the block.

    A group has `abreast` columns. With `interleaved`, a lane's real and imaginary parts are adjacent, so that a GPU
    thread loads both at once.
    """

    lane_grid: tuple[int, ...]
    split: tuple[bool, ...]
    columns: int
    interleaved: bool
    abreast: int = 1

    @classmethod
    def choose(cls, distribution: Distribution, columns: int, resources: Resources) -> SimdLayout:
        """The widest vectors that every block can fill, with the fewest hops between lanes.

        A CPU fills them with columns first: a site is then smaller, and more of its neighbours are still in cache.
        """
        on_gpu, split = resources.device == "gpu", tuple(count > 1 for count in distribution.grid)
        abreast = 1 if on_gpu else math.gcd(columns, resources.vector_bytes // 4)
        widest = _GPU_LANES if on_gpu else resources.vector_bytes // 4 // abreast

        def counts(lengths: tuple[int, ...]) -> list[int]:
            # All lanes of a site must have one parity, so sub-lattices have even extents.
            return [n for n in (1, 2, 4, 8, 16) if n == 1 or all(length % (2 * n) == 0 for length in lengths)]

        def cost(grid: tuple[int, ...]) -> tuple[float, ...]:
            shared = sum(n - 1 for n, leaves in zip(grid, split, strict=True) if leaves)
            wraps = sum(n / min(lengths) for n, lengths in zip(grid, distribution.chunks, strict=True) if n > 1)
            return -math.prod(grid), shared, max(grid), wraps

        grids = (grid for grid in product(*map(counts, distribution.chunks)) if math.prod(grid) <= widest)
        return cls(min(grids, key=cost), split, columns, on_gpu, abreast)

    @property
    def sublattices(self) -> int:
        return math.prod(self.lane_grid)

    @property
    def lanes(self) -> int:
        return self.sublattices * self.abreast

    @property
    def groups(self) -> int:
        return self.columns // self.abreast

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, leaves in enumerate(self.split) if leaves)

    def reals(self, components: int) -> int:
        """The reals that this many complex components of one column take at a site."""
        return 2 * components * self.sublattices

    def of(self, precision: DTypeLike) -> SimdLayout:
        """The layout of a field, or of a kernel, in some precision: half as many doubles fill a vector."""
        return replace(self, abreast=max(self.abreast // 2, 1)) if np.dtype(precision) == np.float64 else self

    def spinor_shape(self, sites: int, components: int = SPINOR) -> tuple[int, ...]:
        return sites, self.columns * self.reals(components)
