"""The rules for a lattice's extents. Checking a workflow uses them too, so this imports no kernel."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from numbers import Integral

from hpcflow.errors import InputError

AXES = ("x", "y", "z", "t")
MOST_SITES = 2**36


def are_four_integers(given: object) -> bool:
    return isinstance(given, Collection) and len(given) == 4 and all(isinstance(each, Integral) for each in given)


def check_dims(dims: Sequence[int]) -> tuple[int, ...]:
    if not are_four_integers(dims) or min(dims) < 1:
        raise InputError(f"dims is four positive integers, x, y, z and t, but got {dims!r:.60}")
    if math.prod(extents := tuple(map(int, dims))) > MOST_SITES:
        raise InputError(f"the lattice {list(dims)} has more than 2^36 sites, which is the limit")
    return extents


def check_blocks(blocks: Sequence[int], dims: Sequence[int]) -> None:
    if not are_four_integers(blocks) or any(not 1 <= n <= length for n, length in zip(blocks, dims, strict=True)):
        raise InputError(f"blocks needs a count from 1 to each of the extents {list(dims)}, but got {blocks!r:.60}")
