"""Functions that concern a field's sites: shifts, coordinates, waves, masks and checkerboards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.lattice.algebra import terms
from hpcflow.lattice.algebra.expression import (
    Expression,
    FieldLike,
    FieldOperators,
    alike,
    as_expression,
    combined,
    is_gauge,
)
from hpcflow.lattice.algebra.index_types import COLOUR_MATRIX
from hpcflow.lattice.algebra.matrices import adj
from hpcflow.lattice.algebra.reductions import wave
from hpcflow.lattice.evaluation import Dims
from hpcflow.lattice.extents import check_dims, check_even, direction, site
from hpcflow.lattice.graph import Kind, Term, node

EVEN, ODD = 0, 1


def _steps(n: object) -> int:
    if not isinstance(n, Integral) or isinstance(n, bool):
        raise InputError(f"a shift is a whole number of sites, but got {n!r:.60}")
    return int(n)


def shift(field: FieldLike, mu: int | str, n: int = 1) -> Expression:
    """The field whose value at x is `field` at x + n mu. It wraps around, with no sign."""
    offset = tuple(_steps(n) * (nu == direction(mu)) for nu in range(4))
    return as_expression(field).each(lambda term: term.shifted(offset))


def covariant_shift(links: Sequence[FieldLike], field: FieldLike, mu: int | str, n: int = 1) -> Expression:
    """U_mu(x) field(x + mu), taken n times. For a negative n, each step is U_mu(x - mu)^dagger field(x - mu).

    A quark that crosses the time boundary takes the factor that it takes in its Dirac operator. With a gauge field it
    takes its boundary twist too, and must belong to that configuration. A list of links is used as it is.
    """
    if not (is_gauge(links) or isinstance(links, list | tuple)):
        raise InputError("covariant_shift takes the whole gauge field first, or a list of its links: give U, not U[mu]")
    mu = direction(mu)
    whole, link = as_expression(field), as_expression(links[mu])
    link.only_term("the link of a covariant shift", COLOUR_MATRIX)
    if is_gauge(links):
        whole.quarks.check_solved_on(links.configuration)  # type: ignore[attr-defined]
        link = link * whole.quarks.twist(mu)
    if mu == 3 and whole.quarks.origins and whole.quarks.signs is None:
        raise InputError(
            "a source knows no time boundary, so a covariant shift along t cannot give it its sign there: "
            'shift qcd.Propagator(source, time_boundary="antiperiodic"), or one with the boundary of your action'
        )
    if mu == 3 and whole.quarks.signs is not None:
        factors = np.ones(link.lattice[3])
        factors[-1] = 0 if whole.quarks.is_open else whole.quarks.sign
        link = link * profile(link, 3, factors)
    for _ in range(abs(_steps(n))):
        whole = link @ shift(whole, mu) if n > 0 else shift(adj(link) @ whole, mu, -1)
    return whole


def dims_of(like: FieldLike) -> Dims:
    """The extents of the lattice of a field or of a list of links, or four given ones."""
    if is_gauge(like):
        return tuple(like.dims)
    if isinstance(like, list | tuple):
        return dims_of(like[0]) if like and isinstance(like[0], FieldOperators) else check_dims(like)
    return as_expression(like).lattice


def profile(like: FieldLike, mu: int | str, values: ArrayLike) -> Expression:
    """The number that has one of the `values` at each coordinate along `mu`, on the lattice of `like`."""
    dims, mu = dims_of(like), direction(mu)
    if np.shape(values) != (dims[mu],):
        raise InputError(f"a profile along {mu} has {dims[mu]} numbers, but got the shape {list(np.shape(values))}")
    return Expression(((terms.profile(mu, values),),), dims)


def coordinate(like: FieldLike, mu: int | str) -> Expression:
    """Each site's coordinate along `mu`, from 0."""
    return profile(like, mu, np.arange(dims_of(like)[direction(mu)]))


def plane_wave(like: FieldLike, momentum: ArrayLike, origin: Sequence[int] = (0, 0, 0, 0)) -> Expression:
    """exp(2 pi i n.(x - origin)/L). The momentum n is three or four real numbers, and x runs from 0 to L - 1."""
    dims, numbers = dims_of(like), np.asarray(momentum)
    if numbers.shape not in ((3,), (4,)) or numbers.dtype.kind not in "iuf" or not np.isfinite(numbers).all():
        raise InputError(f"a plane wave's momentum is three or four real numbers, but got {momentum!r:.60}")
    return Expression(((wave(dims, tuple(numbers.tolist()), site(origin, dims)),),), dims)


def ones(like: FieldLike) -> Expression:
    """The number 1 at each site."""
    return Expression(((terms.ONE,),), dims_of(like))


def site_number(like: FieldLike) -> Expression:
    """Each site's place in the whole lattice, with x running fastest."""
    dims = dims_of(like)
    return sum((coordinate(dims, mu) * math.prod(dims[:mu]) for mu in range(1, 4)), coordinate(dims, 0))


def parity(like: FieldLike) -> Expression:
    """(x + y + z + t) mod 2: the mask of the odd sites."""
    half = sum((coordinate(like, mu) for mu in range(1, 4)), coordinate(like, 0)) / 2
    return np.floor(half) != half  # type: ignore[no-any-return]


def where(condition: FieldLike, if_true: FieldLike, if_false: FieldLike = 0) -> Expression:
    """At each site, one of two fields. The other may be NaN there."""
    return as_expression(condition).choose(if_true, if_false)


def on_parity(sites: int, new: FieldLike, old: FieldLike) -> Expression:
    """`new` on the even `sites` (0) or on the odd ones (1), and `old` on the others.

    Unlike `where`, it computes `new` only there, and writes it over `old` if nothing else needs that.
    """
    if not isinstance(sites, Integral) or sites not in (EVEN, ODD):
        raise InputError(f"a parity is 0 for the even sites or 1 for the odd ones, but got {sites!r:.60}")

    def update(a: Term, b: Term) -> Term:
        return Term(node(Kind.ON_PARITY, [a, terms.stored(b)], int(sites), a.shape, a.is_real and b.is_real))

    whole = combined(update, *alike(as_expression(new), as_expression(old)))
    check_even(whole.lattice, "on_parity")
    return whole


def stored(field: FieldLike) -> Expression:
    """The same field, computed once and kept in memory while it is needed, whatever the compiler would choose."""
    return as_expression(field).each(terms.stored)
