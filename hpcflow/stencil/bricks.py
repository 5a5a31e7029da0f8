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

from hpcflow.kernel import Buffer, Value, Var, constant, functions, otherwise, select, when
from hpcflow.stencil.arithmetic import Known, evaluate
from hpcflow.stencil.graph import Instruction, Offset, Tape
from hpcflow.stencil.scheme import Stage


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
        base = self.geometry.position(corner) if whole else None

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
            distance = self.geometry.position(list(map(operator.add, cell, offset)))
            return adjacent(slot, distance - distance % run)[distance % run]

        return evaluate(tape, self.geometry.dtype, list(cells_of(brick)), leaf, known)

    def _index(self, axis: int, place: Value) -> Value:
        index, period = (place + self.origin[axis]).astype(np.float64), self.geometry.periods[axis]
        return index - period * functions.floor(index / period) if period else index


class Writer:
    """Stores a stage's results in a box, and keeps watch for numbers that are not finite."""

    def __init__(self, reader: Reader, stage: Stage, brick: Offset, box: Sequence[Value]) -> None:
        self.reader, self.stage, self.brick = reader, stage, brick
        self.lower, self.upper = box[: len(brick)], box[len(brick) :]
        self.poison = [Var(0.0, reader.geometry.dtype) for _ in stage.writes]

    def last_whole(self, leading: Sequence[Value], span: int) -> Value:
        """The last place in a row of bricks at which all of one, `span` cells long, is in the box."""
        return select(self._holds(leading, [size - 1 for size in self.brick]), self.upper[-1] - span, -1)

    def update(
        self, corner: Sequence[Value], last_whole: Value, lane: Value | None, known: Known | None = None
    ) -> None:
        """`corner` is aligned along the row. `lane` is a thread's place in a CPU's vector."""
        *leading, start = corner
        column, geometry = start if lane is None else start + lane, self.reader.geometry
        values = self.reader.evaluate(self.stage.tape, self.brick, [*leading, column], known)
        base = geometry.position([*leading, column])
        outputs = [
            (
                self.reader.buffers[write.slot],
                {c: values[place, c].astype(geometry.dtype) for c in cells_of(self.brick)},
            )
            for write, place in zip(self.stage.writes, self.stage.tape.results, strict=True)
        ]
        with when((start >= self.lower[-1]) & (start <= last_whole)):
            for (buffer, results), poison in zip(outputs, self.poison, strict=True):
                for row in cells_of(self.brick[:-1]):
                    buffer.store(base + geometry.position([*row, 0]), [results[*row, k] for k in range(self.brick[-1])])
                poison += _zero_if_finite(*results.values())
        with otherwise():
            for cell in cells_of(self.brick):
                inside = (column + cell[-1] >= self.lower[-1]) & (column + cell[-1] < self.upper[-1])
                with when(self._holds(leading, cell) & (inside | (lane is not None))):
                    for (buffer, results), poison in zip(outputs, self.poison, strict=True):
                        # A CPU writes the whole vector back, which is much faster than a masked store.
                        place = base + geometry.position(cell)
                        buffer[place] = results[cell] if lane is None else select(inside, results[cell], buffer[place])
                        poison += select(inside, _zero_if_finite(results[cell]), 0)

    def report(self, failures: Buffer) -> None:
        """Lower each field's entry to this step if it took a value that is not finite."""
        for write, poison in zip(self.stage.writes, self.poison, strict=True):
            with when(poison != 0):
                failures[write.field] = functions.minimum(failures[write.field], self.reader.step)

    def _holds(self, leading: Sequence[Value], cell: Sequence[int]) -> Value:
        tests = (place + k < upper for place, k, upper in zip(leading, cell, self.upper, strict=False) if k)
        return reduce(operator.and_, tests, constant(True, bool))


def cells_of(brick: Sequence[int]) -> Iterator[Offset]:
    return product(*map(range, brick))


def _zero_if_finite(first: Value, *others: Value) -> Value:
    return reduce(operator.mul, others, first - first)
