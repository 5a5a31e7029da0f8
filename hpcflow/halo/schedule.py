"""The reflect schedule: which cells travel where, worked out once and run many times."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Region
from hpcflow.halo.boundary import BoundaryLike, as_boundary, image
from hpcflow.halo.shadow import Shadow, WidthsLike, as_widths
from hpcflow.kernel import Array
from hpcflow.program import Block, Exchange, Message, Part, Phase, Run, update


@dataclass(frozen=True)
class Transfer:
    """Cells of block `source`, times `sign`, into the shadow of block `target`. Regions index the padded arrays."""

    source: int
    there: Region
    target: int
    here: Region
    sign: int

    @property
    def cells(self) -> int:
        return math.prod(span.stop - span.start for span in self.here)


class _Stretch(NamedTuple):
    """Along one axis: `here` of the block at `position` copies `there` of that at `owner`, or else holds `value`."""

    here: slice
    in_shadow: bool
    owner: int | None = None
    there: slice = slice(0)
    sign: int = 1
    value: float | None = None
    position: int = 0


class Schedule:
    """How to bring a shadow up to date.

    `width` narrows the update, which by default covers the whole shadow. `boundary` says what lies outside the
    array, as in `as_boundary`; by default the cells there are left alone. `orthogonal` leaves out the corners.
    Every cell comes straight from its owner, so a shadow may be wider than a neighbour, or than the array.
    """

    def __init__(
        self, shadow: Shadow, width: WidthsLike | None = None, boundary: BoundaryLike = None, orthogonal: bool = False
    ) -> None:
        rank = len(shadow.widths)
        self.shadow, self.orthogonal = shadow, orthogonal
        self.widths = shadow.widths if width is None else as_widths(width, rank)
        self.boundary = as_boundary(boundary, rank)
        for axis, (wanted, held) in enumerate(zip(self.widths, shadow.widths, strict=True)):
            if wanted[0] > held[0] or wanted[1] > held[1]:
                raise InputError(
                    f"cannot update a width of {list(wanted)} on axis {axis}, where the shadow is {list(held)}: "
                    "narrow the width, or widen the shadow"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        """What has been worked out stays behind, so that a schedule's size does not follow the number of blocks."""
        return Schedule, (self.shadow, self.widths, self.boundary, self.orthogonal)

    def exchange(self, *names: str) -> Exchange:
        """The messages that update the named padded arrays. Values outside the array are left to `fill`."""
        return Exchange(*(_Update(self, name) for name in names if self._copies_anything))

    def reduction(self, *names: str) -> Exchange:
        """The adjoint of `exchange`: each shadow cell is added to the cell that it copies."""
        return Exchange(*(_Reduction(self, name) for name in names if self._copies_anything))

    def fill(self, block: Block, padded: Array) -> None:
        """A phase that writes the values which a numeric boundary gives. No message touches those cells."""
        for region, value in self.values_outside(block.index):
            if not _holds(padded.dtype, value):
                raise InputError(f"an array of {padded.dtype} cannot hold the boundary value {value}")
            padded[region] = value

    def values_outside(self, block: int) -> Iterator[tuple[Region, float]]:
        """The parts of a block's shadow that a numeric boundary gives, with their values."""
        position = self.shadow.distribution.position(block)
        for stretches in self._boxes(self._stretches(axis, k) for axis, k in enumerate(position)):
            value = None
            for stretch in stretches:  # As in numpy.pad, each axis extends what the earlier ones made.
                if stretch.owner is None:
                    value = stretch.value
                elif value is not None:
                    value *= stretch.sign
            if value is not None:
                yield tuple(stretch.here for stretch in stretches), value

    def phases(self, *names: str) -> list[Phase]:
        """The whole update, with nothing to overlap it."""
        numeric = any(isinstance(rule, int | float) for pair in self.boundary for rule in pair)
        fills: list[Phase] = [Run(self.fill, update(name)) for name in names if numeric]
        return [*fills, *self.exchange(*names).phases]

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return tuple(each for block in range(len(self.shadow.distribution)) for each in self.transfers_into(block))

    def transfers_into(self, block: int) -> list[Transfer]:
        position = self.shadow.distribution.position(block)
        copies = ([s for s in self._stretches(axis, k) if s.owner is not None] for axis, k in enumerate(position))
        return self._transfers(copies)

    def transfers_from(self, block: int) -> list[Transfer]:
        position = self.shadow.distribution.position(block)
        return self._transfers(by_owner[k] for by_owner, k in zip(self._copies, position, strict=True))

    def table(self, cell_bytes: int = 8) -> str:
        """The messages and bytes between each two blocks, for cells of this size."""
        messages, cells = Counter[tuple[int, int]](), Counter[tuple[int, int]]()
        for transfer in self.transfers:
            messages[transfer.source, transfer.target] += 1
            cells[transfer.source, transfer.target] += transfer.cells
        rows = [(*pair, messages[pair], cells[pair], cells[pair] * cell_bytes) for pair in sorted(messages)]
        total = ("all", "", messages.total(), cells.total(), cells.total() * cell_bytes)
        header = ("from", "to", "messages", "cells", f"bytes at {cell_bytes} a cell")
        return "\n".join("{:>5} {:>5} {:>9} {:>12} {:>20}".format(*row) for row in (header, *rows, total))

    __str__ = table

    @cached_property
    def _copies(self) -> list[dict[int | None, list[_Stretch]]]:
        """Along each axis, the stretches of all the blocks, by the position of their owner."""
        by_owner: list[dict[int | None, list[_Stretch]]] = [defaultdict(list) for _ in self.widths]
        for axis, stretch in self._all_stretches():
            by_owner[axis][stretch.owner].append(stretch)
        return by_owner

    @cached_property
    def _copies_anything(self) -> bool:
        """Unlike `_copies` it stops at the first one, which keeps building a program quick."""
        copies = (stretch.in_shadow and stretch.owner is not None for _, stretch in self._all_stretches())
        return 0 not in self.shadow.distribution.shape and any(copies)

    def _all_stretches(self) -> Iterator[tuple[int, _Stretch]]:
        """Those of every block, each with its axis."""
        for axis, count in enumerate(self.shadow.distribution.grid):
            for position in range(count):
                yield from ((axis, stretch) for stretch in self._stretches(axis, position))

    def _transfers(self, along_axes: Iterable[Iterable[_Stretch]]) -> list[Transfer]:
        block_at = self.shadow.distribution.block_at
        return [
            Transfer(
                block_at([cast(int, stretch.owner) for stretch in stretches]),
                tuple(stretch.there for stretch in stretches),
                block_at([stretch.position for stretch in stretches]),
                tuple(stretch.here for stretch in stretches),
                math.prod(stretch.sign for stretch in stretches),
            )
            for stretches in self._boxes(along_axes)
        ]

    def _boxes(self, along_axes: Iterable[Iterable[_Stretch]]) -> Iterator[tuple[_Stretch, ...]]:
        """The parts of shadows that one stretch along each axis makes. Each has a single origin."""
        for stretches in product(*along_axes):
            outside = sum(stretch.in_shadow for stretch in stretches)
            if outside == 1 or (outside and not self.orthogonal):
                yield stretches

    def _stretches(self, axis: int, position: int) -> Iterator[_Stretch]:
        edges, (lower, upper) = self.shadow.distribution.edges[axis], self.widths[axis]
        start, stop, padding = edges[position], edges[position + 1], self.shadow.widths[axis][0]
        if start < stop:
            own = slice(padding, padding + stop - start)
            yield _Stretch(own, False, position, own, position=position)
        for index, end in ((start - lower, start), (stop, stop + upper)):
            while index < end:
                count, stretch = self._longest(axis, index, end)
                here = slice(padding + index - start, padding + index - start + count)
                yield stretch._replace(here=here, position=position)
                index += count

    def _longest(self, axis: int, first: int, end: int) -> tuple[int, _Stretch]:
        """How many cells from `first` on copy one run of one block, forwards or backwards, or share one value."""
        edges, rules = self.shadow.distribution.edges[axis], self.boundary[axis]
        if (found := image(first, edges[-1], rules)) is None:
            rule = rules[first >= 0]
            count = (min(end, 0) if first < 0 else end) - first
            return count, _Stretch(slice(0), True, value=None if isinstance(rule, str) else rule)
        cell, sign = found
        owner = bisect_right(edges, cell) - 1
        step = -1 if image(first + 1, edges[-1], rules) == (cell - 1, sign) else 1
        room = min(end - first, edges[owner + 1] - cell if step > 0 else cell - edges[owner] + 1)
        count = next((k for k in range(room) if image(first + k, edges[-1], rules) != (cell + step * k, sign)), room)
        start = self.shadow.widths[axis][0] + cell - edges[owner]
        stop = start + step * count
        return count, _Stretch(slice(0), True, owner, slice(start, stop if stop >= 0 else None, step), sign)


@dataclass(frozen=True)
class _Update:
    """The pattern that copies cells into the shadows of the array `name`."""

    schedule: Schedule
    name: str

    @property
    def source_names(self) -> tuple[str]:
        return (self.name,)

    target_names = source_names

    def leaving(self, block: int) -> Iterator[Message]:
        return map(self._message, self.schedule.transfers_from(block))

    def arriving(self, block: int) -> Iterator[Message]:
        return map(self._message, self.schedule.transfers_into(block))

    def _message(self, transfer: Transfer) -> Message:
        return Message(*self._ends(transfer), _negate if transfer.sign < 0 else None)

    def _ends(self, transfer: Transfer) -> tuple[Part, Part]:
        return Part(transfer.source, self.name, transfer.there), Part(transfer.target, self.name, transfer.here)


class _Reduction(_Update):
    """The same messages backwards. They are added in the order of the blocks that send them."""

    def leaving(self, block: int) -> Iterator[Message]:
        return super().arriving(block)

    def arriving(self, block: int) -> Iterator[Message]:
        return iter(sorted(super().leaving(block), key=lambda message: message.source.block))

    def _message(self, transfer: Transfer) -> Message:
        owned, copy = self._ends(transfer)
        return Message(copy, owned, _subtract if transfer.sign < 0 else np.add)


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    """Whole numbers must be exact. Others may be rounded, but not to infinity."""
    if dtype.kind in "iu":
        return value % 1 == 0 and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    if dtype.kind in "fc":
        return not float(np.finfo(dtype).max) < abs(value) < math.inf
    return dtype.kind != "b" or value in (0, 1)


def _negate(target: Array, source: Array, out: Array) -> None:
    np.negative(source, out=_signed(out))


def _subtract(target: Array, source: Array, out: Array) -> None:
    np.subtract(target, source, out=_signed(out))


def _signed(array: Array) -> Array:
    if array.dtype.kind in "bu":
        raise InputError(f"an antisymmetric boundary needs negative numbers, which {array.dtype} cannot hold")
    return array
