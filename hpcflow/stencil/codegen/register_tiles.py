"""A stage's update of one brick: the few cells that a thread holds in registers, and whose loads they share.

On a CPU each cell of a brick is a vector along the row. On a GPU a brick's cells in one row are loaded as one.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from hpcflow.kernel import Buffer, Thread, Value, constant, functions, select, when
from hpcflow.stencil.codegen.arithmetic import Known, evaluate
from hpcflow.stencil.frontend.expression_graph import Instruction, Offset, Tape
from hpcflow.stencil.frontend.scheme import Stage

_FAR = 64


class Geometry(NamedTuple):
    """What a kernel is compiled for. `periods` has the length of each periodic axis, and 0 for the others."""

    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    periods: tuple[int, ...]

    def position(self, cell: Sequence[Any]) -> Any:
        return reduce(operator.add, map(operator.mul, cell, self.strides))


@dataclass(frozen=True)
class Reader:
    """The leaves of a tape. `origin` is the place in the whole of the buffers' first cell."""

    geometry: Geometry
    buffers: Mapping[int, Buffer] | Sequence[Buffer]
    origin: Sequence[Value]
    step: Value

    def evaluate(self, tape: Tape, brick: Offset, corner: Sequence[Value], known: Known | None = None) -> Known:
        """Without a place along the row in `corner`, only what is the same all along it."""
        whole, run = len(corner) == len(brick), brick[-1]
        base = self.geometry.position(corner) if whole else 0

        @cache
        def adjacent(slot: int, distance: int) -> list[Value]:
            return self.buffers[slot].load(base + distance, run)

        def leaf(instruction: Instruction, cell: Offset) -> Value | None:
            if instruction.op == "step":
                return self.step.astype(np.float64)
            if instruction.op == "index":
                axis, offset = instruction.attr
                return self._index(axis, corner[axis] + (cell[axis] + offset)) if axis < len(corner) else None
            if not whole:
                return None
            slot, offset = instruction.attr
            distance: int = self.geometry.position(list(map(operator.add, cell, offset)))
            return adjacent(slot, distance - distance % run)[distance % run]

        return evaluate(tape, self.geometry.dtype, list(cells_of(brick)), leaf, known)

    def _index(self, axis: int, place: Value) -> Value:
        index, period = (place + self.origin[axis]).astype(np.float64), self.geometry.periods[axis]
        return index - period * functions.floor(index / period) if period else index


@dataclass(frozen=True)
class Writer:
    """Stores a stage's results in the box from `lower` to `upper`."""

    reader: Reader
    stage: Stage
    brick: Offset
    lower: Sequence[Value]
    upper: Sequence[Value]

    def is_whole(self, leading: Sequence[Value]) -> Value:
        """Whether all the rows of a brick are in the box."""
        return self._has_row(leading, [size - 1 for size in self.brick])

    def fronts(self, lead: int) -> list[Buffer]:
        """Each buffer's layers that a brick is the first to touch, `lead` cells on, as views from its corner."""
        reach = dict.fromkeys((write.slot for write in self.stage.writes), 0)
        for slot, offset in sorted(self.stage.tape.loads):
            reach[slot] = offset[0]
        layers, stride = range(self.brick[0]), self.reader.geometry.strides[0]
        return [self.reader.buffers[slot].at((far + k) * stride + lead) for slot, far in reach.items() for k in layers]

    def whole(self, corner: Sequence[Value], known: Known | None = None) -> list[list[Value]]:
        """Update a brick that is all in the box, and give the values of each write."""
        geometry, results = self.reader.geometry, self._results(corner, known)
        base = geometry.position(corner)
        for buffer, values in results:
            for row in cells_of(self.brick[:-1]):
                buffer.store(base + geometry.position([*row, 0]), [values[*row, k] for k in range(self.brick[-1])])
        return [list(values.values()) for _, values in results]

    def part(
        self, corner: Sequence[Value], vector: Thread | None = None, known: Known | None = None
    ) -> list[list[Value]]:
        """As `whole`, for any brick; cells outside the box give 0.

        A CPU's `vector` starts at `corner`. It writes back what it found there, which is faster than a masked store.
        """
        geometry, (*leading, start), blend = self.reader.geometry, corner, vector is not None
        lane = vector.rank.astype(np.int32) if vector else constant(0, np.int32)
        corner = [*leading, start + vector.rank] if vector else corner
        places = {cell: geometry.position(corner) + geometry.position(cell) for cell in cells_of(self.brick)}
        # A row may be longer than 2^31, but narrow comparisons are cheaper, and only what is near matters.
        first, end = (_near(bound - start) for bound in (self.lower[-1], self.upper[-1]))
        in_row = [(lane + k >= first) & (lane + k < end) for k in range(self.brick[-1])]
        inside = {cell: self._has_row(leading, cell) & in_row[cell[-1]] for cell in places}
        results = self._results(corner, known)
        for buffer, values in results:
            blended = {c: select(in_row[c[-1]], values[c], buffer[place]) for c, place in places.items() if blend}
            for cell, place in places.items():
                with when(self._has_row(leading, cell) if blend else inside[cell]):
                    buffer[place] = (blended or values)[cell]
        return [[select(inside[cell], value, 0) for cell, value in values.items()] for _, values in results]

    def _results(self, corner: Sequence[Value], known: Known | None) -> list[tuple[Buffer, dict[Offset, Value]]]:
        reader, cells = self.reader, list(cells_of(self.brick))
        values = reader.evaluate(self.stage.tape, self.brick, corner, known)
        return [
            (reader.buffers[write.slot], {cell: values[place, cell].astype(reader.geometry.dtype) for cell in cells})
            for write, place in zip(self.stage.writes, self.stage.tape.results, strict=True)
        ]

    def _has_row(self, leading: Sequence[Value], cell: Sequence[int]) -> Value:
        tests = (place + k < upper for place, k, upper in zip(leading, cell, self.upper, strict=False) if k)
        return reduce(operator.and_, tests, constant(True, bool))


def _near(distance: Value) -> Value:
    return functions.minimum(functions.maximum(distance, 0), _FAR).astype(np.int32)


def cells_of(brick: Sequence[int]) -> Iterator[Offset]:
    return product(*map(range, brick))
