"""The kinds of statement that a kernel executes at a site. Those that touch memory have files of their own.

A template's function takes the `Site`, the statement's parameters, its own static arguments and its operands. It gives
the rows of its result, which are stored as they come.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import reduce
from operator import add
from typing import NamedTuple, TypeAlias

import numpy as np

from hpcflow.kernel import Buffer, Complex, Thread, Value, select
from hpcflow.kernel.functions import maximum
from hpcflow.lattice.kernels import su3
from hpcflow.lattice.kernels.operations import Dot, Operation
from hpcflow.lattice.kernels.su3 import Matrix, Vector
from hpcflow.lattice.kernels.tiles import TiledBlock, ravelled

Shape: TypeAlias = tuple[int, int]
"""Rows and columns."""
SCALAR: Shape = (1, 1)

TILES_AHEAD = 2
"""How far a CPU prefetches."""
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


class Site:
    """One lane's site, in a `tile` of the `block`. Its `coordinates` t, z, y and x count within the block.

    Lanes that are left over at the end of a time slice repeat a site that they do not `own`, and store to the `spare`
    address. Every array is reached through `memory`, by its distance from that buffer, so that one compiled kernel
    serves any number of fields. `totals` has the lane's running sums, `lanes` doubles apart. `position` is the site's
    place in a plain array, and `later_position` that of the lane's site some tiles ahead.
    """

    def __init__(
        self,
        thread: Thread,
        block: TiledBlock,
        counters: tuple[Value, Value, Value],
        memory: Buffer,
        spare: Value,
        totals: Buffer,
        on_gpu: bool,
    ) -> None:
        self.thread, self.block, self.on_gpu = thread, block, on_gpu
        self.memory, self.spare, self.totals = memory, spare, totals
        time, tile, parity = counters
        self.tile = (time * block.tiles + tile) * block.step + parity
        self.coordinates, self.own = block.site(time, tile, self.lane, parity)
        self.position = ravelled(self.coordinates, block.extents)
        if not on_gpu:
            self.later_position = ravelled(block.site(time, tile + TILES_AHEAD, self.lane, parity)[0], block.extents)
            self._first_lane = [thread.broadcast(each, 0) for each in self.coordinates]
            self.room = block.room(self._first_lane)

    def tile_at(self, offset: Sequence[Value]) -> Value:
        """On a CPU, the tile at an offset that is within the `room`."""
        return self.block.moved(self.tile, self._first_lane[3], offset)

    @property
    def lane(self) -> Value:
        return self.thread.innermost.rank

    @property
    def lanes(self) -> int:
        return self.block.lanes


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
    here = parameters.at((2 * (site.block.origin[axis] + site.coordinates[axis])).astype(np.int64))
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
