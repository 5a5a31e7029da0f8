"""How a lattice is cut into blocks. Extents and directions are written x, y, z, t, and arrays run the other way."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations

from hpcflow.field import Distribution
from hpcflow.lattice.extents import check_blocks
from hpcflow.program import Job, Survey
from hpcflow.program.spreading import HaloWork

SMALLEST_BLOCK = 8**4
"""A block with fewer sites than this would spend more time on its halo than another worker saves."""
PLANES = tuple(combinations(range(4), 2))
"""The directions (mu, nu) of the planes xy, xz, xt, yz, yt and zt."""


def cut(dims: Sequence[int], blocks: Sequence[int] | None = None) -> Job[Distribution]:
    """A new field's distribution: `blocks` along x, y, z and t, or else a block for each worker that is worth using."""
    return gauge_work(dims).distribution((yield Survey())) if blocks is None else distribute(dims, blocks, 1)


def gauge_work(dims: Sequence[int]) -> HaloWork:
    """A typical pass over a gauge field, such as a step of smearing, in a step that holds eight such fields."""
    sites, links = math.prod(dims), 576  # the bytes of a site's links
    return HaloWork(partial(distribute, dims, None), sites // SMALLEST_BLOCK, 8 * links * sites, 1.5e-6, links)


def distribute(dims: Sequence[int], blocks: Sequence[int] | None, count: int) -> Distribution:
    """`blocks` along x, y, z and t if they are given, or else `count` blocks, with even extents where possible."""
    shape = tuple(dims)[::-1]
    if blocks is None:
        return Distribution.balanced(shape, max(1, count), unit=2)
    check_blocks(blocks, dims)
    return Distribution.even(shape, tuple(blocks)[::-1], unit=2)
