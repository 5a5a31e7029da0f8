"""Running a function at every site and column: the one kernel that all the solver's work goes through."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, con, flush_denormals, fma, par, when
from hpcflow.program import Block
from hpcflow.qcd.dirac.geometry import NEXT, PLAIN, ROW, SITE, TIME, Part, Schedule, Sites
from hpcflow.qcd.dirac.layout import SPINOR, Layout

_CACHE_LINE = 64

Lines = Sequence[Buffer]
"""Cache lines to prefetch."""


@dataclass(frozen=True, eq=False)
class Components:
    """The complex components that a field has at one site."""

    site: Site
    buffer: Buffer
    count: int

    def __getitem__(self, k: int) -> Complex:
        layout = self.site.layout
        if layout.interleaved:
            return Complex(*self.buffer.load(layout.reals(k), 2))
        return Complex(self.buffer[layout.reals(k)], self.buffer[layout.reals(k) + layout.lanes])

    def __setitem__(self, k: int, value: Complex) -> None:
        self.store(k, value, stream=False)

    def store(self, k: int, value: Complex, stream: bool) -> None:
        layout = self.site.layout
        if layout.interleaved:
            self.buffer.store(layout.reals(k), [value.re, value.im])
        else:
            self.buffer.store(layout.reals(k), [value.re], stream)
            self.buffer.store(layout.reals(k) + layout.lanes, [value.im], stream)

    def overwrite(self, values: Iterable[Complex]) -> None:
        """Store every component of a field that this kernel does not read."""
        for k, value in enumerate(values):
            self.store(k, value, self.site.schedule.stream)

    def lines(self, count: int | None = None, ahead: int = 0) -> Lines:
        """The cache lines of the first components, or of those that follow in memory `ahead` times."""
        if not self.site.schedule.prefetch:
            return []
        reals = self.site.layout.reals
        offsets = range(0, reals(self.count if count is None else count), _CACHE_LINE // self.buffer.dtype.itemsize)
        return [self.buffer.at(reals(ahead * self.count) + offset) for offset in offsets]


@dataclass(frozen=True, eq=False)
class Site:
    """One row of a table, for one column. Each thread is one lane of it."""

    thread: Thread
    layout: Layout
    schedule: Schedule
    number: Value
    row: Buffer
    column: Value
    lane_offsets: Buffer

    @property
    def lane(self) -> Value:
        return self.thread.rank

    def plain_index(self) -> Value:
        """This lane's site, counted in the block's plain layout."""
        return self.row[PLAIN] + self.lane_offsets[self.lane]  # type: ignore[no-any-return]

    def time(self) -> Value:
        """This lane's time within the block."""
        return self.row[TIME] + self.lane_offsets[self.layout.lanes + self.lane]  # type: ignore[no-any-return]

    def shared(self, field: Buffer, count: int, index: Value | None = None, lane: Value | None = None) -> Components:
        """A field that all columns share, by default at this site."""
        index, lane = self.row[SITE] if index is None else index, self.lane if lane is None else lane
        start = index.astype(np.int64) * self.layout.reals(count) + lane * (1 + self.layout.interleaved)
        return Components(self, field.at(start), count)

    def next_lines(self, field: Buffer, count: int) -> Lines:
        """This column's share of what the next site has of a field that all columns share."""
        share = -(-count // self.layout.columns)
        return self.shared(field.at(self.column * self.layout.reals(share)), count, self.row[NEXT]).lines(share)

    def spinor(
        self, field: Buffer, count: int = SPINOR, index: Value | None = None, lane: Value | None = None
    ) -> Components:
        """This column of a field, by default at this site."""
        index = self.row[SITE] if index is None else index
        return self.shared(field, count, index.astype(np.int64) * self.layout.columns + self.column, lane)


class Sum:
    """A sum of products, in a few chains so that no addition waits for the one before."""

    def __init__(self) -> None:
        self._chains: list[Value] = []

    def add(self, a: Value, b: Value) -> None:
        self._chains.append(fma(a, b, self._chains.pop(0)) if len(self._chains) == 2 else a * b)

    def add_real_part(self, a: Complex, b: Complex) -> None:
        """Add Re(conj(a) b)."""
        self.add(a.re, b.re)
        self.add(a.im, b.im)

    def add_imaginary_part(self, a: Complex, b: Complex) -> None:
        self.add(a.re, b.im)
        self.add(-a.im, b.re)

    def value(self) -> Value:
        return self._chains[0] + self._chains[1]


SiteFunction = Callable[..., Sequence[Sum] | None]


def sweep(
    block: Block,
    sites: Sites,
    *args: Any,
    at_site: SiteFunction,
    parity: int,
    part: Part = "all",
    partials: Array | None = None,
    per_column: bool = True,
    **static: Hashable,
) -> None:
    """Run `at_site(site, *args, **static)` on some sites of one parity.

    The sums that it returns go to `partials` as [site][column][sum], so they do not depend on the schedule.
    """
    table, layout, schedule = sites.tables[parity, part], sites.layout, sites.schedule
    if len(table):
        columns = layout.columns if per_column else 1
        items = -(-len(table) // schedule.together) * schedule.together * columns
        groups = -(-items // schedule.slots) if block.device.kind == "gpu" else 0
        block.device.launch(
            _kernel_of(at_site),
            par(groups, par(schedule.slots, con(layout.lanes))),
            table,
            sites.lane_offsets,
            partials,
            len(table),
            items,
            args,
            layout=layout,
            schedule=replace(schedule, tiles=()),
            columns=columns,
            **static,
        )


@cache
def _kernel_of(at_site: SiteFunction) -> Callable[..., None]:
    def kernel(
        thread: Thread,
        table: Buffer,
        lane_offsets: Buffer,
        partials: Buffer | None,
        rows: Value,
        items: Value,
        args: tuple[Any, ...],
        *,
        layout: Layout,
        schedule: Schedule,
        columns: int,
        **static: Hashable,
    ) -> None:
        flush_denormals()
        for tile in thread.tiles(items):
            item, together = tile.astype(np.uint32), schedule.together
            number = (item // (together * columns) * together + item % together).astype(np.int64)
            column = (item // together % columns).astype(np.int64)
            with when(number < rows):
                site = Site(thread.innermost, layout, schedule, number, table.at(number * ROW), column, lane_offsets)
                sums = at_site(site, *args, **static) or ()
                for k, total in enumerate(sums):
                    assert partials is not None
                    partials[(site.row[SITE] * columns + column) * len(sums) + k] = site.thread.reduce(total.value())

    kernel.__name__ = at_site.__name__.lstrip("_")
    return kernel
