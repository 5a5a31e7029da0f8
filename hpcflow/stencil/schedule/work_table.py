"""A pass over one block, as a table of boxes in the order in which to work on them.

The table starts with one box for each level, and is then cut. A level may start on a cell once the level before it has
finished all the cells within the stencil's radius, so every cut is skewed by the radius from level to level. The cuts
are:

- between the interior, which neither needs the halo exchange nor disturbs it, and the exterior;
- into a shrinking trapezoid for each thread, and then the growing trapezoids between those;
- into time tiles, which go through several steps while they are in cache.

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
from hpcflow.stencil.schedule.halo_layout import HaloLayout, round_up

Integers: TypeAlias = NDArray[np.int64]


class BoxKind(IntEnum):
    """What to do in a box. Within one level of a time tile, the boxes go in this order."""

    UPDATE = 0
    INJECT = 1
    RECORD = 2
    COPY = 3


# The table's columns. By the box's kind, DETAIL is a stage's number, a column of the signals or of the traces, or the
# distance of a copy. The columns from BOX on hold the lower and then the upper corner, as indices into the buffer.
KIND, LEVEL, STEP, SLOT, DETAIL, SIGN, BOX = range(7)
AHEAD = SIGN
"""An update needs no sign, so this column says how far ahead of its box it prefetches, in the buffer SLOT."""


class Tiling(NamedTuple):
    """How the loops of a pass are blocked.

    A time tile has the shape `tile`, in which 0 means a whole axis, and goes through `depth` steps at once. A thread
    holds a `register_tile` of cells in its registers.

    A CPU prefetches the next time tile or, with a `prefetch_distance`, the cells that it will need that far along the
    row. A GPU has no time tiles, and `thread_block` is the rows and the lanes of its thread blocks.
    """

    depth: int
    tile: tuple[int, ...]
    register_tile: tuple[int, ...]
    thread_block: tuple[int, int] = (1, 0)
    prefetch_distance: int = 0


class Wavefront(NamedTuple):
    """Boxes that threads work on at the same time. Thread `t` takes the rows from `starts[t]` up to `starts[t + 1]`."""

    table: Integers
    starts: Integers


@dataclass(frozen=True)
class Cells:
    """Single cells, each with the number of its field and its global index."""

    fields: Integers
    places: Integers


@dataclass(frozen=True)
class Pass:
    """`steps` steps of some `stages`, on one block."""

    layout: HaloLayout
    block: int
    steps: int
    stages: range

    def wavefronts(
        self, sources: Cells, receivers: Cells, tiling: Tiling, threads: int
    ) -> tuple[list[Wavefront], list[Wavefront]]:
        """The work on the interior, which can run during the halo exchange, and the work on the exterior."""
        table = np.concatenate([*self._updates(), *self._points(sources, receivers)])
        interior, exterior = self._split_interior(_clipped(table, 0, np.array(self.layout.shape(self.block))))
        return self._wavefronts(interior, tiling, threads), self._wavefronts(exterior, tiling, threads)

    @cached_property
    def levels(self) -> list[tuple[int, int]]:
        return list(product(range(self.steps), self.stages))

    @cached_property
    def origin(self) -> Integers:
        """The global index of a buffer's first cell."""
        return np.subtract(
            self.layout.distribution.origin(self.block), [lower for lower, _ in self.layout.shadow.widths]
        )

    def box(self, level: int) -> Integers:
        """The lower and upper corner of the cells that a level computes. Level -1 stands for the pass's input."""
        return np.asarray(self._boxes[level + 1])

    @cached_property
    def _boxes(self) -> Integers:
        layout, owned = self.layout, self.layout.distribution.region(self.block)
        beyond = np.outer(range(len(self.levels), -1, -1), np.multiply(layout.problem.scheme.radius, layout.exchanged))
        boxes = np.stack([[span.start for span in owned] - beyond, [span.stop for span in owned] + beyond], axis=1)
        for axis, span in enumerate(layout.problem.updated):
            if not layout.wraps[axis]:
                boxes[..., axis] = boxes[..., axis].clip(span.start, span.stop)
        return np.asarray(boxes - self.origin)

    def _updates(self) -> Iterator[Integers]:
        scheme = self.layout.problem.scheme
        yield from self._copies(-1, {slot: slot for slot in scheme.changing if slot < len(self.layout.problem.names)})
        for level, (step, stage) in enumerate(self.levels):
            yield np.array([[BoxKind.UPDATE, level, step, 0, stage, 0, *self.box(level).flat]])
            if level + 1 < len(self.levels):
                yield from self._copies(
                    level, {w.slot: scheme.buffer_order(step)[w.slot] for w in scheme.stages[stage].writes}
                )

    def _copies(self, level: int, buffers: dict[int, int]) -> Iterator[Integers]:
        """The copies of a level's cells to their images beyond the edges. Corners are copied directly too."""
        if self.layout.problem.interior or not self.layout.deepest:
            return
        lower, upper = self.box(level)
        for slot, buffer in buffers.items():
            if not any(isinstance(rule, str) for pair in self.layout.problem.scheme.boundary(slot) for rule in pair):
                continue
            choices = [
                [(low, high, 0, 1), *self._images(slot, axis, low, high)]
                for axis, (low, high) in enumerate(zip(lower, upper, strict=True))
            ]
            if len(chosen := np.array(list(product(*choices))[1:])):
                lows, highs, distances, signs = np.moveaxis(chosen, 2, 0)
                yield _rows(BoxKind.COPY, level, 0, buffer, distances.sum(axis=1), signs.prod(axis=1), lows, highs)

    def _images(self, slot: int, axis: int, low: int, high: int) -> Iterator[tuple[int, int, int, int]]:
        """The layers from `low` to `high` whose images beyond an edge are read, as (start, end, distance, sign)."""
        layout, origin = self.layout, self.origin[axis]
        length, radius, reach = layout.problem.shape[axis], layout.problem.scheme.radius[axis], layout.reach[axis]
        owned, stride = layout.distribution.region(self.block)[axis], strides_of(layout.shape(self.block))[axis]
        if not (layout.wraps[axis] and layout.exchanged[axis]):
            for outside in (*range(-radius, 0), *range(length, length + radius)):
                found = image(outside, length, layout.problem.scheme.boundary(slot)[axis])
                if found and owned.start - reach <= outside < owned.stop + reach and low <= found[0] - origin < high:
                    yield found[0] - origin, found[0] - origin + 1, (outside - found[0]) * stride, found[1]

    def _points(self, sources: Cells, receivers: Cells) -> Iterator[Integers]:
        """The boxes of sources and receivers.

        A source also acts on the halo cells that the pass computes, so its periodic images count. A receiver records
        only in the block that owns it.
        """
        layout, scheme = self.layout, self.layout.problem.scheme
        turns = [(-n, 0, n) if wraps else (0,) for n, wraps in zip(layout.problem.shape, layout.wraps, strict=True)]
        for level, (step, stage) in enumerate(self.levels):
            for write in scheme.stages[stage].writes:
                for turn in product(*turns) if write.has_sources else ():
                    [columns] = np.nonzero(sources.fields == write.field)
                    places = sources.places[columns] + turn - self.origin
                    rows = _rows(
                        BoxKind.INJECT,
                        level,
                        step,
                        scheme.buffer_order(step)[write.slot],
                        columns,
                        0,
                        places,
                        places + 1,
                    )
                    yield _clipped(rows, *self.box(level))
            if stage == len(scheme.stages) - 1 and len(receivers.fields):
                places, buffers = (
                    receivers.places - self.origin,
                    np.take(scheme.buffer_order(step + 1), receivers.fields),
                )
                yield _rows(BoxKind.RECORD, level, step, buffers, np.arange(len(places)), 0, places, places + 1)

    def _split_interior(self, table: Integers) -> tuple[Integers, Integers]:
        layout, exterior = self.layout, [table[:0]]
        if not layout.overlaps:
            return table[:0], table
        position, owned = layout.distribution.position(self.block), layout.shadow.owned(self.block)
        for axis in np.flatnonzero(layout.exchanged).tolist():
            reach, radius = layout.reach[axis], layout.problem.scheme.radius[axis]
            if layout.wraps[axis] or position[axis] > 0:
                below, table = _split(table, axis, owned[axis].start + reach + radius * (table[:, LEVEL] + 1))
                exterior.append(below)
            if layout.wraps[axis] or position[axis] < layout.distribution.grid[axis] - 1:
                table, above = _split(table, axis, owned[axis].stop - reach - radius * (table[:, LEVEL] + 1))
                exterior.append(above)
        return table, np.concatenate(exterior)

    def _wavefronts(self, table: Integers, tiling: Tiling, threads: int) -> list[Wavefront]:
        layout, owned = self.layout, self.layout.shadow.owned(self.block)
        *leading, last = layout.problem.scheme.radius
        skew = (*leading, round_up(last, layout.vector))
        lengths = layout.distribution.block_shape(self.block)
        axis = int(np.argmax(lengths[:-1] or lengths))
        unit = 1 if leading else layout.vector
        threads = max(1, min(threads, lengths[axis] // (2 * (len(self.levels) + 1) * skew[axis] + 2 * unit)))
        shrinking, growing = [], []
        for thread in range(1, threads):
            cut = owned[axis].start + lengths[axis] * thread // threads // unit * unit
            trapezoid, table = _split(table, axis, cut - skew[axis] * (table[:, LEVEL] + 1))
            between, table = _split(table, axis, cut + skew[axis] * (table[:, LEVEL] + 1))
            shrinking.append(trapezoid)
            growing.append(between)
        wavefronts = []
        for trapezoids in ([*shrinking, table], growing):
            if tiled := [self._tiled(trapezoid, tiling, skew) for trapezoid in trapezoids if len(trapezoid)]:
                wavefronts.append(Wavefront(np.concatenate(tiled), np.cumsum([0, *map(len, tiled)])))
        return wavefronts

    def _tiled(self, table: Integers, tiling: Tiling, skew: Sequence[int]) -> Integers:
        """Cut boxes into time tiles, ordered along the first axis so that each finds most of its cells in cache."""
        layout, rank = self.layout, len(skew)
        sweep = tiling.depth * len(self.stages)
        keys = np.zeros((0, len(table)), np.int64)
        for axis, size in enumerate(tiling.tile):
            if size and not (axis == rank - 1 and layout.wraps[axis] and not layout.exchanged[axis]):
                lag = skew[axis] * table[:, LEVEL] - layout.shadow.widths[axis][0]
                first, last = (table[:, BOX + axis] + lag) // size, (table[:, BOX + rank + axis] - 1 + lag) // size
                source = np.repeat(np.arange(len(table)), last - first + 1)
                number = first[source] + np.arange(len(source)) - np.searchsorted(source, source)
                table, keys, start = table[source], np.vstack([keys[:, source], number]), number * size - lag[source]
                table[:, BOX + axis] = np.maximum(table[:, BOX + axis], start)
                table[:, BOX + rank + axis] = np.minimum(table[:, BOX + rank + axis], start + size)
        self._plan_prefetches(table, tiling)
        return table[np.lexsort([table[:, KIND], table[:, LEVEL], *keys, np.maximum(table[:, LEVEL], 0) // sweep])]

    def _plan_prefetches(self, table: Integers, tiling: Tiling) -> None:
        """Spread the prefetching of the next time tile over this one's levels. Each fetches one layer of one buffer."""
        [rows], scheme = np.nonzero(table[:, KIND] == BoxKind.UPDATE), self.layout.problem.scheme
        level, strides = (
            table[rows, LEVEL] % (tiling.depth * len(self.stages)),
            strides_of(self.layout.shape(self.block)),
        )
        layer, table[rows, SLOT] = np.divmod(level % (tiling.register_tile[0] * len(scheme.models)), len(scheme.models))
        skew = sum(r * stride for r, stride, size in zip(scheme.radius, strides, tiling.tile, strict=True) if size)
        table[rows, AHEAD] = (tiling.tile[0] + scheme.radius[0] + layer) * strides[0] + level * skew


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _rows(*columns: int | Integers) -> Integers:
    lower, upper = np.asarray(columns[-2]), np.asarray(columns[-1])
    return np.column_stack([*(np.broadcast_to(column, len(lower)) for column in columns[:-2]), lower, upper])


def _clipped(table: Integers, lower: Integers | int, upper: Integers | int) -> Integers:
    """The parts of the table's boxes that lie between two corners, without those that are empty."""
    lows, highs = np.hsplit(table[:, BOX:], 2)
    lows, highs = np.maximum(lows, lower), np.minimum(highs, upper)
    return np.hstack([table[:, :BOX], lows, highs])[(lows < highs).all(axis=1)]


def _split(table: Integers, axis: int, at: Integers) -> tuple[Integers, Integers]:
    """The parts of each box below and above an index on an axis."""
    low, high = BOX + axis, BOX + (table.shape[1] - BOX) // 2 + axis
    below, above = table.copy(), table.copy()
    below[:, high], above[:, low] = np.minimum(table[:, high], at), np.maximum(table[:, low], at)
    return below[below[:, low] < below[:, high]], above[above[:, low] < above[:, high]]
