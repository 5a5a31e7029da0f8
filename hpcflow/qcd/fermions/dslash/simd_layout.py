"""How the solver's fields lie in memory, so that every kernel works on whole SIMD vectors.

As in Grid, a block is cut into equal sub-lattices. A site here stands for the same point of all of them, so its
neighbour is another whole site. The right-hand sides (rhs) are taken in groups, and a vector has one lane for each
sub-lattice of each rhs of a group. Only a hop that wraps around a sub-lattice moves data between lanes. The two
parities are separate arrays:

    a quark field                    [site][group][component][rhs of the group][sub-lattice]
    a field that all rhs share       [site][component][sub-lattice]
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
    """One of the eight legs of the Dslash's stencil: a `step` of 1 or -1 along an array's axis, counted t, z, y, x."""

    axis: int
    step: int

    @property
    def mu(self) -> int:
        return 3 - self.axis

    @property
    def number(self) -> int:
        return 2 * self.mu + (self.step < 0)


LEGS = tuple(Leg(axis, step) for axis in (3, 2, 1, 0) for step in (1, -1))
"""Every exchange policy adds the legs in this order, so that all give the same bits."""


@dataclass(frozen=True)
class SimdLayout:
    """`lane_grid` counts the sub-lattices along each axis, and `split` says which axes are cut into several blocks.

    A field has `rhs_count` right-hand sides, in groups of `rhs_per_vector`. With `interleaved`, a lane's real and
    imaginary parts are adjacent, so that a GPU thread loads both at once.
    """

    lane_grid: tuple[int, ...]
    split: tuple[bool, ...]
    rhs_count: int
    interleaved: bool
    rhs_per_vector: int = 1

    @classmethod
    def choose(cls, distribution: Distribution, rhs_count: int, resources: Resources) -> SimdLayout:
        """The widest vectors that every block can fill, with the fewest hops between lanes.

        A CPU fills its lanes with right-hand sides first. A site is then smaller, so more of its neighbours are still
        in the cache.
        """
        on_gpu, split = resources.device == "gpu", tuple(count > 1 for count in distribution.grid)
        rhs_per_vector = 1 if on_gpu else math.gcd(rhs_count, resources.vector_bytes // 4)
        widest = _GPU_LANES if on_gpu else resources.vector_bytes // 4 // rhs_per_vector

        def counts(lengths: tuple[int, ...]) -> list[int]:
            # All lanes of a site must have one parity, so sub-lattices have even extents.
            return [n for n in (1, 2, 4, 8, 16) if n == 1 or all(length % (2 * n) == 0 for length in lengths)]

        def cost(grid: tuple[int, ...]) -> tuple[float, ...]:
            shared = sum(n - 1 for n, leaves in zip(grid, split, strict=True) if leaves)
            wraps = sum(n / min(lengths) for n, lengths in zip(grid, distribution.chunks, strict=True) if n > 1)
            return -math.prod(grid), shared, max(grid), wraps

        grids = (grid for grid in product(*map(counts, distribution.chunks)) if math.prod(grid) <= widest)
        return cls(min(grids, key=cost), split, rhs_count, on_gpu, rhs_per_vector)

    @property
    def sublattices(self) -> int:
        return math.prod(self.lane_grid)

    @property
    def lanes(self) -> int:
        return self.sublattices * self.rhs_per_vector

    @property
    def groups(self) -> int:
        return self.rhs_count // self.rhs_per_vector

    @property
    def split_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, leaves in enumerate(self.split) if leaves)

    def face_share(self, axis: int) -> int:
        """One in so many lanes of a face travels. Only those at the edge must, but a CPU moves whole vectors."""
        return self.lane_grid[axis] if self.interleaved else 1

    def reals(self, components: int) -> int:
        """How many reals this many complex components of one right-hand side take at a site."""
        return 2 * components * self.sublattices

    def of(self, precision: DTypeLike) -> SimdLayout:
        """The layout of a field or a kernel in some precision. A vector holds half as many doubles as singles."""
        return (
            replace(self, rhs_per_vector=max(self.rhs_per_vector // 2, 1))
            if np.dtype(precision) == np.float64
            else self
        )

    def spinor_shape(self, sites: int, components: int = SPINOR) -> tuple[int, ...]:
        return sites, self.rhs_count * self.reals(components)
