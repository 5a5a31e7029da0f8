"""Sums over time slices, at a momentum and counted from a source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.lattice.algebra import terms
from hpcflow.lattice.algebra.numbers import Numbers, calculate
from hpcflow.lattice.evaluation import Dims
from hpcflow.lattice.extents import momenta
from hpcflow.lattice.graph import Kind, Term, node


@lru_cache(4096)
def wave(dims: Dims, momentum: tuple[float, ...], origin: tuple[int, ...]) -> Term:
    """exp(2 pi i n.(x - origin)/L), along as many directions as the momentum n has."""
    factors = (
        terms.profile(mu, np.exp(2j * np.pi * (n * (np.arange(dims[mu]) - origin[mu]) % dims[mu]) / dims[mu]))
        for mu, n in enumerate(momentum)
    )
    return reduce(terms.multiply, factors)


def by_slice(summands: Sequence[Term], cell: tuple[int, ...], dims: Dims, combine: str = "add") -> Numbers:
    """The sums or maxima on each time slice, as [time, *cell]. The terms' elements together make up the cell."""
    total = Numbers.like(node(Kind.TOTAL, summands, combine), (dims[3], math.prod(cell)), complex, dims)
    return calculate(_as_cells, total, cell, all(term.is_real for term in summands))


def _as_cells(total: NDArray[Any], cell: tuple[int, ...], is_real: bool) -> NDArray[Any]:
    return np.array(total.real if is_real else total).reshape(-1, *cell)


def by_time(
    summands: Sequence[Term],
    cell: tuple[int, ...],
    dims: Dims,
    momentum: ArrayLike | None,
    origin: tuple[int, ...],
    sign: int,
) -> Numbers:
    """The `cell` is that of a field with the `summands` as its spin components."""
    wanted = None if momentum is None else momenta(momentum)
    waves = [terms.ONE] if wanted is None else [wave(dims, tuple(n), origin) for n in (-wanted).reshape(-1, 3).tolist()]
    listed = wanted.shape[:-1] if wanted is not None else ()
    sums = by_slice([terms.multiply(each, term) for each in waves for term in summands], (*listed, *cell), dims)
    if wanted is None and not origin[3]:
        return sums
    return calculate(_from_source, sums, origin[3], sign, len(listed), None if wanted is None else complex)


def _from_source(sums: NDArray[Any], time: int, sign: int, axis: int, dtype: type | None) -> NDArray[Any]:
    return np.array(np.moveaxis(np.concatenate([sums[time:], sign * sums[:time]]), 0, axis), dtype, order="C")
