"""The rules for extents, sites, directions and momenta. Checking a workflow uses them too."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike, NDArray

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


def momenta(momentum: ArrayLike) -> NDArray[np.int64]:
    """One momentum or a list of them, as integers."""
    given = np.array(momentum, dtype=object)
    numbers = all(isinstance(n, Real) and not isinstance(n, bool) for n in given.flat)
    whole = numbers and all(abs(n) < 2**31 and n % 1 == 0 for n in given.flat)
    if given.shape[-1:] != (3,) or given.ndim > 2 or not given.size or not whole:
        raise InputError(f"a momentum is three integers, or a list of such, but got {momentum!r}")
    return given.astype(np.int64)


def direction(mu: object) -> int:
    """A direction's number, from that or from its letter."""
    if isinstance(mu, bool) or not isinstance(mu, Integral | str) or mu not in (*range(4), *AXES):
        raise InputError(f"a direction is 0, 1, 2 or 3, or x, y, z or t, but got {mu!r:.60}")
    return AXES.index(mu) if isinstance(mu, str) else int(mu)


def site(at: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    """The coordinates `at` as integers, if they are those of a site of the lattice."""
    if not are_four_integers(at) or any(not 0 <= k < length for k, length in zip(at, dims, strict=True)):
        raise InputError(
            f"{at!r:.60} is no site of the lattice {list(dims)}: give x, y, z and t, each from 0 to its extent less one"
        )
    return tuple(map(int, at))


def check_even(dims: Sequence[int], user: str) -> None:
    if any(length % 2 for length in dims):
        raise InputError(f"{user} takes even and odd sites in turn, so it needs even extents, not {list(dims)}")
