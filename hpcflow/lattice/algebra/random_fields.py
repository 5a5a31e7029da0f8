"""Random fields. A number depends only on the seed, the draw and its site, and so not on the blocks."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from math import tau
from numbers import Integral
from typing import Any

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.lattice.algebra import terms
from hpcflow.lattice.algebra.expression import Expression, FieldLike, exp, real_function
from hpcflow.lattice.algebra.index_types import COLOUR_MATRIX, Indices
from hpcflow.lattice.algebra.matrices import at_each_site, project_su3
from hpcflow.lattice.algebra.numbers import Numbers
from hpcflow.lattice.algebra.sites import site_number, where
from hpcflow.lattice.graph import Term
from hpcflow.lattice.kernels import operations
from hpcflow.lattice.kernels.philox import halves, key_for
from hpcflow.lattice.kernels.templates import SCALAR, Shape

_MOST_DRAWS = 2**32


def two_uniform(key: int, place: FieldLike, time: FieldLike, draw: int = 0) -> Expression:
    """The first two numbers that a `philox.Stream` draws, as one complex number."""
    return at_each_site(operations.two_uniform, SCALAR, halves(key), place, time, draw)


def random_sign(pair: Expression) -> Expression:
    return where(pair.real < 0.5, -1, 1)


def _radius(pair: Expression) -> Expression:
    return real_function("sqrt", -real_function("log", pair.real))


_DISTRIBUTIONS: dict[str, Callable[[Expression], Expression]] = {
    "uniform": lambda pair: pair.real,
    "normal": lambda pair: 2**0.5 * _radius(pair) * real_function("cos", tau * pair.imag),
    "complex normal": lambda pair: _radius(pair) * exp(1j * tau * pair.imag),
    "z2": random_sign,
    "z4": lambda pair: random_sign(pair) * where(pair.imag < 0.5, 1, 1j),
    "u1": lambda pair: exp(1j * tau * pair.real),
}


def random(like: FieldLike, distribution: str, seed: int, cell: tuple[int, ...] = (), draw: Any = 0) -> Expression:
    """A field on the lattice of `like`, whose sites hold arrays of the shape `cell`, with independent elements.

    The distributions are "uniform" between 0 and 1, "normal" and "complex normal" with a mean squared modulus of 1,
    "z2", "z4" (powers of i), "u1", and "su3" for a colour matrix by the Haar measure. The same arguments give the same
    field, so give each use its own `seed` or `draw`. Inside `iterate`, `draw` may be a counter of the state.
    """
    is_counter = isinstance(draw, Numbers) and draw.dtype.kind in "iu" and not draw.shape
    if not isinstance(seed, Integral) or not (
        is_counter or (isinstance(draw, Integral) and 0 <= int(draw) < _MOST_DRAWS)
    ):
        raise InputError(
            f"seed is a whole number, and draw is one from 0 to 2^32 - 1, but got {seed!r:.30} and {draw!r:.50}"
        )
    if not isinstance(cell, list | tuple):
        raise InputError(f"cell is the shape of a site's array, such as (4, 3), but got {cell!r:.30}")
    if distribution == "su3" and tuple(cell) in ((), COLOUR_MATRIX.cell):
        return project_su3(_elements(like, "complex normal", key_for("su3", int(seed)), COLOUR_MATRIX, draw))
    if distribution not in _DISTRIBUTIONS:
        known = [*_DISTRIBUTIONS, "su3"]
        raise InputError(
            f"a distribution is one of {', '.join(known)}, the last for a colour matrix, "
            f"but got {distribution!r:.30}{suggest(str(distribution), known)}"
        )
    return _elements(like, distribution, key_for(distribution, int(seed), *cell), Indices.of_cell(tuple(cell)), draw)


def _elements(like: FieldLike, distribution: str, key: int, indices: Indices, draw: Any) -> Expression:
    place, numbers = site_number(like), count()

    def element() -> Term:
        return _DISTRIBUTIONS[distribution](two_uniform(key, place, draw, next(numbers))).terms[0]

    def table(shape: Shape, entry: Callable[[], Term]) -> tuple[tuple[Term, ...], ...]:
        return tuple(tuple(entry() for _ in range(shape[1])) for _ in range(shape[0]))

    return Expression(table(indices.spin, lambda: terms.from_elements(table(indices.colour, element))), place.dims)
