"""A field's type: which indices it has in spin and in colour."""

from __future__ import annotations

from numbers import Integral
from typing import NamedTuple

from hpcflow.errors import InputError
from hpcflow.lattice.kernels.templates import SCALAR, Shape

SPINS, COLOURS = 4, 3


class Indices(NamedTuple):
    """In each space a field is a number, a column, a row or a matrix. A number there acts as a multiple of 1."""

    spin: Shape = SCALAR
    colour: Shape = SCALAR

    @classmethod
    def of_cell(cls, cell: tuple[int, ...]) -> Indices:
        """The type of an array's last axes: up to two of spin, and then up to two of colour."""
        spins, colours = cell.count(SPINS), cell.count(COLOURS)
        if cell != (SPINS,) * spins + (COLOURS,) * colours or max(spins, colours) > 2:
            raise InputError(
                f"a site holds up to two spin axes of 4, and then up to two colour axes of 3, but this has {list(cell)}"
            )
        return cls(*((n if axes else 1, n if axes > 1 else 1) for n, axes in ((SPINS, spins), (COLOURS, colours))))

    @property
    def cell(self) -> tuple[int, ...]:
        return tuple(length for length in (*self.spin, *self.colour) if length > 1)

    def place(self, space: str, *given: int) -> tuple[int, int]:
        """The row and the column of an element in spin or in colour, which a vector gives by one index."""
        lengths = [length for length in getattr(self, space) if length > 1]
        if (
            not given
            or len(given) != len(lengths)
            or not all(isinstance(k, Integral) and 0 <= k < lengths[0] for k in given)
        ):
            wanted = f"{len(lengths)} from 0 to {lengths[0] - 1}" if lengths else "none"
            raise InputError(f"got the {space} indices {list(given)}, but {self} takes {wanted}")
        return (0, given[0]) if getattr(self, space)[0] == 1 else (given[0], sum(given[1:]))

    def __str__(self) -> str:
        words = {name: _word(shape) for name, shape in self._asdict().items() if shape != SCALAR}
        if len(set(words.values())) == 1:
            return f"a {'-'.join(words)} {next(iter(words.values()))}"
        return " and ".join(f"a {word} in {name}" for name, word in words.items()) or "a number"


NUMBER, COLOUR_MATRIX = Indices(), Indices(colour=(COLOURS, COLOURS))


def _word(shape: Shape) -> str:
    return "matrix" if shape[0] == shape[1] else "vector" if shape[1] == 1 else "row vector"


def of_product(a: Indices, b: Indices) -> Indices:
    def shape(left: Shape, right: Shape) -> Shape:
        if SCALAR in (left, right):
            return left if right == SCALAR else right
        if left[1] != right[0]:
            raise InputError(
                f"cannot multiply {a} by {b}: a vector stands on the right of a matrix, and adj of one on its left"
            )
        return left[0], right[1]

    return Indices(shape(a.spin, b.spin), shape(a.colour, b.colour))


def of_sum(a: Indices, b: Indices) -> Indices:
    """A number that is added to a matrix stands for that multiple of the identity."""

    def shape(left: Shape, right: Shape) -> Shape:
        smaller, larger = sorted([left, right])
        if smaller != larger and (smaller != SCALAR or larger[0] != larger[1]):
            raise InputError(f"cannot add {a} and {b}: their indices must be the same, or a number must meet a matrix")
        return larger

    return Indices(shape(a.spin, b.spin), shape(a.colour, b.colour))
