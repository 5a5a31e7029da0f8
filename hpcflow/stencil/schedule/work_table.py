"""A pass over one block, as a table of boxes in the order in which to work on them.

The table starts with one box for each level, and is then cut. A level may start on a cell once the level before it
has finished the cells within the radius, and so every cut leans by the radius from one level to the next:

- around the **inner** part, which neither needs the exchange nor disturbs it;
- into a shrinking zone for each thread, and then the growing zones between those;
- into tiles, which several steps cross while they are in cache.

Sources, receivers and the copies that make a mirrored boundary are boxes too, and are cut with the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpcflow.halo.boundary import image
from hpcflow.stencil.schedule.padding import Padding, round_up

Integers: TypeAlias = NDArray[np.int64]


class Task(IntEnum):
    """What to do in a box. Within a level of a tile, they go in this order."""

    UPDATE = 0
    INJECT = 1
    RECORD = 2
    COPY = 3


# The columns. DETAIL is a stage's number, a column of the signals or of the traces, or the distance of a copy.
# A box's lower corner starts at BOX, in the padded buffer, and its upper corner follows.
TASK, LEVEL, STEP, SLOT, DETAIL, SIGN, BOX = range(7)
AHEAD = SIGN
"""An update has no sign. It prefetches its own box, this far ahead in the buffer that SLOT names."""


class Tiling(NamedTuple):
    """`depth` steps cross a `tile`, where 0 is a whole axis. A thread holds a `brick` of cells in its registers.

    A CPU prefetches the next tile meanwhile or, with a `lead`, what its bricks will need that many cells on.
    On a GPU there are no tiles, and `team` is the rows and the lanes of a block of threads.
    """

    depth: int
    tile: tuple[int, ...]
    brick: tuple[int, ...]
    team: tuple[int, int] = (1, 0)
    lead: int = 0


class Wave(NamedTuple):
    """Boxes that threads work on at once: thread `t` takes the rows from `starts[t]` to `starts[t + 1]`."""

    table: Integers
    starts: Integers


@dataclass(frozen=True)
class Cells:
    """Single cells by their fields and their places in the whole."""

    fields: Integers
    places: Integers


@dataclass(frozen=True)
class Pass:
    """`steps` steps of some `stages`, on one block."""

    layout: Padding
    block: int
    steps: int
    stages: range

    def waves(self, sources: Cells, receivers: Cells, tiling: Tiling, threads: int) -> tuple[list[Wave], list[Wave]]:
        """What can run while the exchange travels, and the rest."""
        table = np.concatenate([*self._updates(), *self._points(sources, receivers)])
        inner, rim = self._around_inner(_clipped(table, 0, np.array(self.layout.shape(self.block))))
        return self._in_waves(inner, tiling, threads), self._in_waves(rim, tiling, threads)

    @cached_property
    def levels(self) -> list[tuple[int, int]]:
        return list(product(range(self.steps), self.stages))

    @cached_property
    def origin(self) -> Integers:
        """The place in the whole of a buffer's first cell."""
        return np.subtract(
            self.layout.distribution.origin(self.block), [lower for lower, _ in self.layout.shadow.widths]
        )

    def box(self, level: int) -> Integers:
        """The corners of the cells that a level computes, or that level -1 finds."""
        return np.asarray(self._boxes[level + 1])

    @cached_property
    def _boxes(self) -> Integers:
        layout, owned = self.layout, self.layout.distribution.region(self.block)
        beyond = np.outer(range(len(self.levels), -1, -1), np.multiply(layout.rules.scheme.radius, layout.exchanged))
        boxes = np.stack([[span.start for span in owned] - beyond, [span.stop for span in owned] + beyond], axis=1)
        for axis, span in enumerate(layout.rules.updated):
            if not layout.wraps[axis]:
                boxes[..., axis] = boxes[..., axis].clip(span.start, span.stop)
        return np.asarray(boxes - self.origin)

    def _updates(self) -> Iterator[Integers]:
        scheme = self.layout.rules.scheme
        yield from self._copies(-1, {slot: slot for slot in scheme.changing if slot < len(self.layout.rules.names)})
        for level, (step, stage) in enumerate(self.levels):
            yield np.array([[Task.UPDATE, level, step, 0, stage, 0, *self.box(level).flat]])
            if level + 1 < len(self.levels):
                yield from self._copies(
                    level, {w.slot: scheme.frame(step)[w.slot] for w in scheme.stages[stage].writes}
                )

    def _copies(self, level: int, buffers: dict[int, int]) -> Iterator[Integers]:
        """From a level's cells to their images beyond the edges. Corners too are copied straight from those cells."""
        if self.layout.rules.interior or not self.layout.deepest:
            return
        lower, upper = self.box(level)
        for slot, buffer in buffers.items():
            if not any(isinstance(rule, str) for pair in self.layout.rules.scheme.boundary(slot) for rule in pair):
                continue
            choices = [
                [(low, high, 0, 1), *self._images(slot, axis, low, high)]
                for axis, (low, high) in enumerate(zip(lower, upper, strict=True))
            ]
            if len(chosen := np.array(list(product(*choices))[1:])):
                lows, highs, distances, signs = np.moveaxis(chosen, 2, 0)
                yield _rows(Task.COPY, level, 0, buffer, distances.sum(axis=1), signs.prod(axis=1), lows, highs)

    def _images(self, slot: int, axis: int, low: int, high: int) -> Iterator[tuple[int, int, int, int]]:
        """Each layer from `low` to `high` that has an image within reach, the distance to that, and its sign."""
        layout, origin = self.layout, self.origin[axis]
        length, radius, reach = layout.rules.shape[axis], layout.rules.scheme.radius[axis], layout.reach[axis]
        owned, stride = layout.distribution.region(self.block)[axis], strides_of(layout.shape(self.block))[axis]
        if not (layout.wraps[axis] and layout.exchanged[axis]):
            for outside in (*range(-radius, 0), *range(length, length + radius)):
                found = image(outside, length, layout.rules.scheme.boundary(slot)[axis])
                if found and owned.start - reach <= outside < owned.stop + reach and low <= found[0] - origin < high:
                    yield found[0] - origin, found[0] - origin + 1, (outside - found[0]) * stride, found[1]

    def _points(self, sources: Cells, receivers: Cells) -> Iterator[Integers]:
        """A source also acts in the shadow, and so at its periodic images. A receiver is in the block's own cells."""
        layout, scheme = self.layout, self.layout.rules.scheme
        turns = [(-n, 0, n) if wraps else (0,) for n, wraps in zip(layout.rules.shape, layout.wraps, strict=True)]
        for level, (step, stage) in enumerate(self.levels):
            for write in scheme.stages[stage].writes:
                for turn in product(*turns) if write.has_sources else ():
                    [columns] = np.nonzero(sources.fields == write.field)
                    places = sources.places[columns] + turn - self.origin
                    rows = _rows(
                        Task.INJECT, level, step, scheme.frame(step)[write.slot], columns, 0, places, places + 1
                    )
                    yield _clipped(rows, *self.box(level))
            if stage == len(scheme.stages) - 1 and len(receivers.fields):
                places, buffers = receivers.places - self.origin, np.take(scheme.frame(step + 1), receivers.fields)
                yield _rows(Task.RECORD, level, step, buffers, np.arange(len(places)), 0, places, places + 1)

    def _around_inner(self, table: Integers) -> tuple[Integers, Integers]:
        layout, rim = self.layout, [table[:0]]
        if not layout.overlaps:
            return table[:0], table
        position, owned = layout.distribution.position(self.block), layout.shadow.owned(self.block)
        for axis in np.flatnonzero(layout.exchanged).tolist():
            reach, radius = layout.reach[axis], layout.rules.scheme.radius[axis]
            if layout.wraps[axis] or position[axis] > 0:
                below, table = _split(table, axis, owned[axis].start + reach + radius * (table[:, LEVEL] + 1))
                rim.append(below)
            if layout.wraps[axis] or position[axis] < layout.distribution.grid[axis] - 1:
                table, above = _split(table, axis, owned[axis].stop - reach - radius * (table[:, LEVEL] + 1))
                rim.append(above)
        return table, np.concatenate(rim)

    def _in_waves(self, table: Integers, tiling: Tiling, threads: int) -> list[Wave]:
        layout, owned = self.layout, self.layout.shadow.owned(self.block)
        *leading, last = layout.rules.scheme.radius
        lean = (*leading, round_up(last, layout.vector))
        lengths = layout.distribution.block_shape(self.block)
        axis = int(np.argmax(lengths[:-1] or lengths))
        unit = 1 if leading else layout.vector
        threads = max(1, min(threads, lengths[axis] // (2 * (len(self.levels) + 1) * lean[axis] + 2 * unit)))
        shrinking, growing = [], []
        for thread in range(1, threads):
            cut = owned[axis].start + lengths[axis] * thread // threads // unit * unit
            zone, table = _split(table, axis, cut - lean[axis] * (table[:, LEVEL] + 1))
            between, table = _split(table, axis, cut + lean[axis] * (table[:, LEVEL] + 1))
            shrinking.append(zone)
            growing.append(between)
        waves = []
        for zones in ([*shrinking, table], growing):
            if tiled := [self._tiled(zone, tiling, lean) for zone in zones if len(zone)]:
                waves.append(Wave(np.concatenate(tiled), np.cumsum([0, *map(len, tiled)])))
        return waves

    def _tiled(self, table: Integers, tiling: Tiling, lean: Sequence[int]) -> Integers:
        """Tiles follow each other along the first axis, so that each finds most of its cells in cache."""
        layout, rank = self.layout, len(lean)
        sweep = tiling.depth * len(self.stages)
        keys = np.zeros((0, len(table)), np.int64)
        for axis, size in enumerate(tiling.tile):
            if size and not (axis == rank - 1 and layout.wraps[axis] and not layout.exchanged[axis]):
                lag = lean[axis] * table[:, LEVEL] - layout.shadow.widths[axis][0]
                first, last = (table[:, BOX + axis] + lag) // size, (table[:, BOX + rank + axis] - 1 + lag) // size
                source = np.repeat(np.arange(len(table)), last - first + 1)
                number = first[source] + np.arange(len(source)) - np.searchsorted(source, source)
                table, keys, start = table[source], np.vstack([keys[:, source], number]), number * size - lag[source]
                table[:, BOX + axis] = np.maximum(table[:, BOX + axis], start)
                table[:, BOX + rank + axis] = np.minimum(table[:, BOX + rank + axis], start + size)
        self._look_ahead(table, tiling)
        return table[np.lexsort([table[:, TASK], table[:, LEVEL], *keys, np.maximum(table[:, LEVEL], 0) // sweep])]

    def _look_ahead(self, table: Integers, tiling: Tiling) -> None:
        """Share out among a tile's levels the fetching of the next tile, a layer of one buffer each."""
        [rows], scheme = np.nonzero(table[:, TASK] == Task.UPDATE), self.layout.rules.scheme
        level, strides = (
            table[rows, LEVEL] % (tiling.depth * len(self.stages)),
            strides_of(self.layout.shape(self.block)),
        )
        layer, table[rows, SLOT] = np.divmod(level % (tiling.brick[0] * len(scheme.models)), len(scheme.models))
        leaning = sum(r * stride for r, stride, size in zip(scheme.radius, strides, tiling.tile, strict=True) if size)
        table[rows, AHEAD] = (tiling.tile[0] + scheme.radius[0] + layer) * strides[0] + level * leaning


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _rows(*columns: int | Integers) -> Integers:
    lower, upper = np.asarray(columns[-2]), np.asarray(columns[-1])
    return np.column_stack([*(np.broadcast_to(column, len(lower)) for column in columns[:-2]), lower, upper])


def _clipped(table: Integers, lower: Integers | int, upper: Integers | int) -> Integers:
    """The parts within a box, without those that are empty."""
    lows, highs = np.hsplit(table[:, BOX:], 2)
    lows, highs = np.maximum(lows, lower), np.minimum(highs, upper)
    return np.hstack([table[:, :BOX], lows, highs])[(lows < highs).all(axis=1)]


def _split(table: Integers, axis: int, at: Integers) -> tuple[Integers, Integers]:
    """The parts of each box below and above a place on an axis."""
    low, high = BOX + axis, BOX + (table.shape[1] - BOX) // 2 + axis
    below, above = table.copy(), table.copy()
    below[:, high], above[:, low] = np.minimum(table[:, high], at), np.maximum(table[:, low], at)
    return below[below[:, low] < below[:, high]], above[above[:, low] < above[:, high]]
