"""A stage's update of one register tile: the few cells that a thread holds in registers, so that they share loads.

On a CPU each cell of a tile is a SIMD vector along the row. On a GPU a tile's cells in one row are one vector load.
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
from hpcflow.stencil.frontend.expression_graph import Offset, Tape, TapeInstruction
from hpcflow.stencil.frontend.scheme import Stage

_FAR = 64


class BufferGeometry(NamedTuple):
    """The buffers that a kernel is compiled for. `periods` has the length of each periodic axis, and 0 for others."""

    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    periods: tuple[int, ...]

    def position(self, cell: Sequence[Any]) -> Any:
        return reduce(operator.add, map(operator.mul, cell, self.strides))


@dataclass(frozen=True)
class TileReader:
    """Gives a tape its loads, indices and step. `origin` is the global index of the buffers' first cell."""

    geometry: BufferGeometry
    buffers: Mapping[int, Buffer] | Sequence[Buffer]
    origin: Sequence[Value]
    step: Value

    def evaluate(self, tape: Tape, tile: Offset, corner: Sequence[Value], known: Known | None = None) -> Known:
        """The tape's values in the tile at `corner`.

        If `corner` lacks the last axis, it computes only what is the same along the row, so that can leave the inner
        loop.
        """
        whole, run = len(corner) == len(tile), tile[-1]
        base = self.geometry.position(corner) if whole else 0

        @cache
        def adjacent(slot: int, distance: int) -> list[Value]:
            return self.buffers[slot].load(base + distance, run)

        def leaf(instruction: TapeInstruction, cell: Offset) -> Value | None:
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

        return evaluate(tape, self.geometry.dtype, list(cells_of(tile)), leaf, known)

    def _index(self, axis: int, place: Value) -> Value:
        index, period = (place + self.origin[axis]).astype(np.float64), self.geometry.periods[axis]
        return index - period * functions.floor(index / period) if period else index


@dataclass(frozen=True)
class TileWriter:
    """Computes a stage on register tiles of the shape `tile`, and stores the results from `lower` up to `upper`."""

    reader: TileReader
    stage: Stage
    tile: Offset
    lower: Sequence[Value]
    upper: Sequence[Value]

    def is_whole(self, leading: Sequence[Value]) -> Value:
        """Whether all the rows of the tile that starts at these leading indices are in the box."""
        return self._has_row(leading, [size - 1 for size in self.tile])

    def prefetch_layers(self, prefetch_distance: int) -> list[Buffer]:
        """Views of the layers of each buffer that a tile is the first to touch, so many cells further along the row."""
        reach = dict.fromkeys((write.slot for write in self.stage.writes), 0)
        for slot, offset in sorted(self.stage.tape.loads):
            reach[slot] = offset[0]
        layers, stride = range(self.tile[0]), self.reader.geometry.strides[0]
        return [
            self.reader.buffers[slot].at((far + k) * stride + prefetch_distance)
            for slot, far in reach.items()
            for k in layers
        ]

    def update_whole(self, corner: Sequence[Value], known: Known | None = None) -> list[list[Value]]:
        """Update a tile that lies wholly in the box, and give the values of each write."""
        geometry, results = self.reader.geometry, self._results(corner, known)
        base = geometry.position(corner)
        for buffer, values in results:
            for row in cells_of(self.tile[:-1]):
                buffer.store(base + geometry.position([*row, 0]), [values[*row, k] for k in range(self.tile[-1])])
        return [list(values.values()) for _, values in results]

    def update_part(
        self, corner: Sequence[Value], vector: Thread | None = None, known: Known | None = None
    ) -> list[list[Value]]:
        """Update a tile that may stick out of the box, and give the values of each write, with 0 for cells outside.

        On a CPU, `vector` is the SIMD vector that starts at `corner`. Its lanes outside the box write back the values
        that they found, which is faster than a masked store.
        """
        geometry, (*leading, start), blend = self.reader.geometry, corner, vector is not None
        lane = vector.rank.astype(np.int32) if vector else constant(0, np.int32)
        corner = [*leading, start + vector.rank] if vector else corner
        places = {cell: geometry.position(corner) + geometry.position(cell) for cell in cells_of(self.tile)}
        # Comparisons of 32 bits are cheaper. A row may be longer than 2^31, so the distances are clamped first.
        first, end = (_near(bound - start) for bound in (self.lower[-1], self.upper[-1]))
        in_row = [(lane + k >= first) & (lane + k < end) for k in range(self.tile[-1])]
        inside = {cell: self._has_row(leading, cell) & in_row[cell[-1]] for cell in places}
        results = self._results(corner, known)
        for buffer, values in results:
            blended = {c: select(in_row[c[-1]], values[c], buffer[place]) for c, place in places.items() if blend}
            for cell, place in places.items():
                with when(self._has_row(leading, cell) if blend else inside[cell]):
                    buffer[place] = (blended or values)[cell]
        return [[select(inside[cell], value, 0) for cell, value in values.items()] for _, values in results]

    def _results(self, corner: Sequence[Value], known: Known | None) -> list[tuple[Buffer, dict[Offset, Value]]]:
        reader, cells = self.reader, list(cells_of(self.tile))
        values = reader.evaluate(self.stage.tape, self.tile, corner, known)
        return [
            (reader.buffers[write.slot], {cell: values[place, cell].astype(reader.geometry.dtype) for cell in cells})
            for write, place in zip(self.stage.writes, self.stage.tape.results, strict=True)
        ]

    def _has_row(self, leading: Sequence[Value], cell: Sequence[int]) -> Value:
        tests = (place + k < upper for place, k, upper in zip(leading, cell, self.upper, strict=False) if k)
        return reduce(operator.and_, tests, constant(True, bool))


def _near(distance: Value) -> Value:
    return functions.minimum(functions.maximum(distance, 0), _FAR).astype(np.int32)


def cells_of(tile: Sequence[int]) -> Iterator[Offset]:
    return product(*map(range, tile))
