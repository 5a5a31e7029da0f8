"""The kinds of statement that a kernel executes at a site: loads, stores, sums and operations.

A template's function takes the `Site`, the statement's parameters, its own static arguments and its operands. It gives
the rows of its result, which are stored as they come. Sites and addresses are counted in doubles, which is exact, and
which every processor multiplies in vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, Var, fma, loop, select, when
from hpcflow.kernel.functions import maximum
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.operations import Dot, Operation, number
from hpcflow.lattice.kernels.su3 import Matrix, Vector

Shape: TypeAlias = tuple[int, int]
"""Rows and columns."""
SCALAR: Shape = (1, 1)

_TILES_AHEAD = 2
_LONGEST_CHAIN = 4
"""A longer sum of products is split into three, so that its multiply-adds need not all wait for each other."""


class View(NamedTuple):
    """How a statement reads an operand that was made with this `shape`."""

    shape: Shape
    transposed: bool = False
    conjugated: bool = False


class Template(NamedTuple):
    function: Callable[..., Iterable[Vector]]
    static: tuple[Hashable, ...] = ()
    views: tuple[View, ...] = ()


class Packing(Enum):
    """How a matrix lies in memory. One of the Lie algebra is traceless and antihermitian, and takes eight reals."""

    COMPLEX = "complex"
    REAL = "real"
    ALGEBRA = "algebra"

    def reals(self, shape: Shape) -> int:
        return 8 if self is Packing.ALGEBRA else shape[0] * shape[1] * (1 + (self is Packing.COMPLEX))


@dataclass(frozen=True)
class Site:
    """One lane's site. Its `coordinates` t, z, y and x count within the block, and `position` is its index there.

    Lanes that are left over at the end of a time slice repeat a site that they do not `own`. Every array is reached
    through `memory`, by its distance from that small buffer, which itself takes what those lanes store. So one
    compiled kernel serves any number of fields. `totals` has the lane's running sums, `lanes` doubles apart.
    On a CPU, the sites of two lanes are a `step` apart.
    """

    coordinates: Sequence[Value]
    extents: Sequence[Value]
    origin: Sequence[Value]
    position: Value
    own: Value
    memory: Buffer
    totals: Buffer
    lanes: int
    step: Value | None

    def runs(self, doubles: int) -> Iterator[range]:
        """The accesses that move so many adjacent doubles."""
        longest = 2 if self.step is None else 4
        return (range(first, min(first + longest, doubles)) for first in range(0, doubles, longest))

    def prefetch(self, here: Buffer, stride: Value, doubles: int) -> None:
        """Ask for the same matrix at the sites of a later tile. The streams are too many for a CPU to follow."""
        if self.step is not None:
            apart = (stride * self.step).astype(np.int64)
            for lane in range(self.lanes):
                later = here.at(apart * (_TILES_AHEAD * self.lanes + lane))
                for first in range(0, doubles, 8):
                    later.prefetch(first)


def locate(site: Site, parameters: Buffer) -> Matrix:
    """The neighbour at some offset, as a complex number: its position, and the number of the box that holds it.

    For each axis, the parameters are the offset, the extent of what lies beyond the block, and what leaving the block
    adds to the box's number. Along an axis that is not cut, the block itself lies beyond.
    """
    position, box = number(0).re, number(0).re
    for axis, (here, extent) in enumerate(zip(site.coordinates, site.extents, strict=True)):
        there, beyond = here + parameters[3 * axis], parameters[3 * axis + 1]
        below, above = there < 0, there >= extent
        inside = select(below, there + beyond, select(above, there - extent, there))
        position = fma(position, select(below | above, beyond, extent), inside)
        box = box + select(below | above, parameters[3 * axis + 2], 0.0)
    return [[Complex(position, box)]]


def load(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> Iterator[Vector]:
    """The parameters are the doubles between two sites, whether to prefetch, the number of boxes and their addresses."""
    place, first = neighbour[0][0], Var(parameters[3])
    for box in loop(1, parameters[2].astype(np.int64)):
        first.set(select(place.im == box, parameters[box + 3], first))
    here = site.memory.at(fma(place.re, parameters[0], first.get()).astype(np.int64))
    with when(parameters[1] != 0):
        site.prefetch(here, parameters[0], packing.reals(shape))
    reals = [value for run in site.runs(packing.reals(shape)) for value in _load_run(here, run, packing)]
    elements = list(map(number, reals) if packing is Packing.REAL else map(Complex, reals[::2], reals[1::2]))
    if packing is Packing.ALGEBRA:
        a, b, c, diagonal = elements
        i, j, k = (Complex(number(0).re, x) for x in (diagonal.re, diagonal.im, -diagonal.re - diagonal.im))
        elements = [i, a, b, -a.conj(), j, c, -b.conj(), -c.conj(), k]
    yield elements


def _load_run(here: Buffer, run: range, packing: Packing) -> list[Value]:
    return [here[k] for k in run] if packing is Packing.REAL else here.load(run[0], len(run))


def store(site: Site, parameters: Buffer, packing: Packing, m: Matrix) -> Matrix:
    """The parameters are the doubles between two sites, and the address."""
    here = site.memory.at(select(site.own, fma(site.position, parameters[0], parameters[1]), 0.0).astype(np.int64))
    elements = [z for row in m for z in row]
    if packing is Packing.ALGEBRA:
        elements = [m[0][1], m[0][2], m[1][2], Complex(m[0][0].im, m[1][1].im)]
    site.prefetch(here, parameters[0], packing.reals((1, len(elements))))
    if packing is Packing.REAL:
        for k, z in enumerate(elements):
            here[k] = z.re
        return []
    reals = [part for z in elements for part in (z.re, z.im)]
    for run in site.runs(len(reals)):
        here.store(run[0], reals[run.start : run.stop])
    return []


def accumulate(site: Site, parameters: Buffer, combine: str, m: Matrix) -> Matrix:
    """Add to the running sums, or raise the running maxima. The parameter is the number of the first."""
    totals = site.totals.at(parameters[0].astype(np.int64) * (2 * site.lanes))
    for k, value in enumerate(part for row in m for z in row for part in (z.re, z.im)):
        old = totals[k * site.lanes]
        totals[k * site.lanes] = select(site.own, old + value if combine == "add" else maximum(old, value), old)
    return []


def constant(site: Site, parameters: Buffer, shape: Shape) -> Matrix:
    """The parameters are the elements."""
    rows = np.arange(shape[0] * shape[1]).reshape(shape).tolist()
    return [[Complex(parameters[2 * k], parameters[2 * k + 1]) for k in row] for row in rows]


def profile(site: Site, parameters: Buffer, axis: int) -> Matrix:
    """The parameters are a complex number for each coordinate along one axis of the whole lattice."""
    here = parameters.at((2 * (site.origin[axis] + site.coordinates[axis])).astype(np.int64))
    return [[Complex(here[0], here[1])]]


def call(site: Site, parameters: Buffer, operation: Operation, *operands: Matrix) -> Iterable[Vector]:
    loaded = ([list(row) for row in operand] for operand in operands)
    return operation.function(*loaded, *operation.static)  # type: ignore[no-any-return]


def add_term(
    site: Site,
    parameters: Buffer,
    operation: Operation | None,
    factor_type: type | None,
    total: Matrix,
    *operands: Matrix,
) -> Iterator[Vector]:
    """`total` plus a factor times the result of a bilinear operation, or times the one operand itself.

    The parameters are the factor, which is a `float` or a `complex`, unless it is 1.
    """
    factor = Complex(parameters[0], parameters[1]) if factor_type is complex else parameters[0]

    def added(start: Complex, term: Complex | Dot) -> Complex:
        if isinstance(term, Complex):
            return start.plus(factor, term) if factor_type else start + term
        if len(term[0]) > _LONGEST_CHAIN:
            return added(start, reduce(add, (su3.dot(term[0][k::3], term[1][k::3]) for k in range(3))))
        return added(start, su3.dot(*term)) if factor_type else su3.dot(*term, start)

    terms = operation.function(*operands, *operation.static) if operation else operands[0]
    for starts, row in zip(total, terms, strict=True):
        yield list(map(added, starts, row))
