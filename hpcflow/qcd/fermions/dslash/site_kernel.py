"""The kernel that runs a function at every site and right-hand side. All the solver's field work goes through it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, con, flush_denormals, fma, par, when
from hpcflow.kernel.ir.values import real
from hpcflow.program import Block, read
from hpcflow.qcd.fermions.dslash.simd_layout import HALF_SPINOR, SPINOR, SimdLayout
from hpcflow.qcd.fermions.dslash.site_tables import NEXT, PLAIN, ROW, SITE, TIME, KernelSchedule, SiteSubset, SiteTables

SITES = read("sites")
_CACHE_LINE = 64

CacheLines = Sequence[Buffer]
"""Cache lines to prefetch."""


@dataclass(frozen=True, eq=False)
class Components:
    """The complex components that a field has at one site, each `width` lanes wide."""

    site: Site
    buffer: Buffer
    count: int
    width: int

    def __getitem__(self, k: int) -> Complex:
        start = 2 * k * self.width
        if self.site.layout.interleaved:
            return Complex(*map(real, self.buffer.load(start, 2)))
        return Complex(real(self.buffer[start]), real(self.buffer[start + self.width]))

    def __setitem__(self, k: int, value: Complex) -> None:
        self.store(k, value, stream=False)

    def store(self, k: int, value: Complex, stream: bool) -> None:
        start = 2 * k * self.width
        if self.site.layout.interleaved:
            self.buffer.store(start, [value.re, value.im])
        else:
            self.buffer.store(start, [value.re], stream)
            self.buffer.store(start + self.width, [value.im], stream)

    def overwrite(self, values: Iterable[Complex]) -> None:
        """Store every component of a field that this kernel does not read."""
        for k, value in enumerate(values):
            self.store(k, value, self.site.schedule.stream and self.width == self.site.layout.lanes)

    def lines(self, count: int | None = None, ahead: int = 0) -> CacheLines:
        """The cache lines of the first `count` components. With `ahead`, those of a spinor that much further on."""
        if not self.site.schedule.prefetch:
            return []
        first, length = (2 * self.width * n for n in (ahead * self.count, self.count if count is None else count))
        return [self.buffer.at(k) for k in range(first, first + length, _CACHE_LINE // self.buffer.dtype.itemsize)]


@dataclass(frozen=True, eq=False)
class Site:
    """What a site function sees: one site of the SIMD layout, for one group of right-hand sides. A thread is a lane.

    `row` is the site's row of its table. `layout` is the layout in the kernel's precision. `fields` is the layout in
    single precision, from which that of a field in any precision follows.
    """

    thread: Thread
    layout: SimdLayout
    fields: SimdLayout
    schedule: KernelSchedule
    number: Value
    row: Buffer
    group: Value
    lane_offsets: Buffer

    @property
    def lane(self) -> Value:
        return self.thread.rank

    @property
    def sublattice(self) -> Value:
        return self.lane & (self.layout.sublattices - 1) if self.layout.rhs_per_vector > 1 else self.lane

    @property
    def rhs(self) -> Value:
        layout = self.layout
        return (
            self.group * layout.rhs_per_vector + self.lane // layout.sublattices
            if layout.rhs_per_vector > 1
            else self.group
        )

    def plain_index(self) -> Value:
        """This lane's site, counted in the block's plain layout."""
        return self.row[PLAIN] + self.lane_offsets[self.sublattice]  # type: ignore[no-any-return]

    def time(self) -> Value:
        """This lane's time within the block."""
        return self.row[TIME] + self.lane_offsets[self.layout.sublattices + self.sublattice]  # type: ignore[no-any-return]

    def shared(self, field: Buffer, count: int, index: Value | None = None) -> Components:
        """The components of a field that all right-hand sides share, by default at this site."""
        index = self.row[SITE] if index is None else index
        return self._components(field, count, index, self.sublattice, self.layout.sublattices)

    def next_lines(self, field: Buffer, count: int) -> CacheLines:
        """The cache lines of a shared field at the next site. Each group of right-hand sides prefetches a part."""
        share = -(-count // self.layout.groups)
        return self.shared(field.at(self.group * self.layout.reals(share)), count, self.row[NEXT]).lines(share)

    def spinor(
        self, field: Buffer, count: int = SPINOR, index: Value | None = None, lane: Value | None = None
    ) -> Components:
        """The components of this lane's right-hand side of a quark field, by default at this site."""
        stored, lane = self.fields.of(field.dtype), self.lane if lane is None else lane
        parts = stored.rhs_per_vector // self.layout.rhs_per_vector
        index = (self.row[SITE] if index is None else index).astype(np.int64) * stored.groups + self.group // parts
        return self._components(field, count, index, lane + self.group % parts * self.layout.lanes, stored.lanes)

    def face(self, field: Buffer, axis: int, index: Value) -> Components:
        """This lane's half spinor in a face. On a GPU, the lanes that differ only along the axis share one."""
        if (share := self.layout.face_share(axis)) == 1:
            return self.spinor(field, HALF_SPINOR, index)
        stride = math.prod(self.layout.lane_grid[axis + 1 :])
        lane = self.lane // (stride * share) * stride + self.lane % stride
        index = index.astype(np.int64) * self.layout.groups + self.group
        return self._components(field, HALF_SPINOR, index, lane, self.layout.lanes // share)

    def _components(self, field: Buffer, count: int, index: Value, lane: Value, width: int) -> Components:
        start = index.astype(np.int64) * (2 * count * width) + (2 * lane if self.layout.interleaved else lane)
        return Components(self, field.at(start), count, width)


class Sum:
    """A sum of products. It is kept in two chains, so that no addition waits for the one just before it."""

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


def launch_site_kernel(
    block: Block,
    sites: SiteTables,
    *args: Any,
    at_site: SiteFunction,
    parity: int,
    part: SiteSubset = "all",
    partials: Array | None = None,
    precision: DTypeLike | None = np.float32,
    **static: Hashable,
) -> None:
    """Run `at_site(site, *args, **static)` on the sites of one `parity` that are in the subset `part`.

    `precision` is that of the widest quark field that the function touches. None says that it touches no quark field,
    and it then runs once for all right-hand sides. The sums that it returns go to `partials` as [site][rhs][sum], so
    that their total does not depend on the schedule.
    """
    table, layout, schedule = sites.tables[parity, part], sites.layout, sites.schedule
    if len(table):
        layout = replace(layout, rhs_count=1, rhs_per_vector=1) if precision is None else layout.of(precision)
        items = -(-len(table) // schedule.sites_per_rhs_group) * schedule.sites_per_rhs_group * layout.groups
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
            fields=sites.layout,
            schedule=replace(schedule, tiles=()),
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
        layout: SimdLayout,
        fields: SimdLayout,
        schedule: KernelSchedule,
        **static: Hashable,
    ) -> None:
        flush_denormals()
        for tile in thread.tiles(items):
            item, sites_per_rhs_group, groups = tile.astype(np.uint32), schedule.sites_per_rhs_group, layout.groups
            number = (item // (sites_per_rhs_group * groups) * sites_per_rhs_group + item % sites_per_rhs_group).astype(
                np.int64
            )
            group = (item // sites_per_rhs_group % groups).astype(np.int64)
            with when(number < rows):
                site = Site(
                    thread.innermost, layout, fields, schedule, number, table.at(number * ROW), group, lane_offsets
                )
                sums = at_site(site, *args, **static) or ()
                for k, total in enumerate(sums):
                    assert partials is not None
                    place = (site.row[SITE] * layout.rhs_count + site.rhs) * len(sums) + k
                    partials[place] = site.thread.reduce(total.value(), width=layout.sublattices)

    kernel.__name__ = at_site.__name__.lstrip("_")
    return kernel
