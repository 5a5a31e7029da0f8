"""Between the solver's layout and the plain one, at one site."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, choose, constant, select
from hpcflow.qcd import su3
from hpcflow.qcd.dirac.hop import Links
from hpcflow.qcd.dirac.layout import LEGS, SPINOR
from hpcflow.qcd.dirac.site import Site, Sum

Cell = tuple[int, ...]
"""The shape of a quark field at a site: sink spin, source spins, sink colour, source colours."""


def _column(site: Site, plain: Buffer, index: Value, first: Value, cell: Cell) -> tuple[Buffer, list[int]]:
    """Where this site's column, counted from `first`, starts in a plain field, and each component's offset."""
    _, spins, _, colours = cell
    column = first + site.column
    start = index * (SPINOR * spins * colours) + (column // colours * (3 * colours) + column % colours)
    return plain.at(start), [(3 * spins * s + c) * colours for s in range(4) for c in range(3)]


def read_spinor(site: Site, out: Buffer, plain: Buffer, first: Value, *, cell: Cell) -> None:
    here, offsets = _column(site, plain, site.plain_index(), first, cell)
    site.spinor(out).overwrite([here[k].astype(out.dtype) for k in offsets])


def write_spinor(site: Site, plain: Buffer, field: Buffer, first: Value, *, cell: Cell) -> None:
    (here, offsets), spinor = _column(site, plain, site.plain_index(), first, cell), site.spinor(field)
    for k, offset in enumerate(offsets):
        here[offset] = spinor[k]


def read_source(site: Site, source: Sequence[Any], cell: Cell) -> list[Complex]:
    """A source is its time slices, how far each time's sites have moved in them or -1, and the first column."""
    slices, shifts, first = source
    shift = shifts[site.time()]
    present, zero = shift >= 0, constant(0, np.float64)

    def load() -> list[Complex]:
        here, offsets = _column(site, slices, select(present, site.plain_index() - shift, 0), first, cell)
        return [Complex(*(select(present, x, zero) for x in here.load(k, 2))) for k in offsets]

    return choose(site.thread.reduce(present, lambda a, b: a | b), load, lambda: [Complex(zero, zero)] * SPINOR)


def source_norm(site: Site, source: Sequence[Any], *, cell: Cell) -> list[Sum]:
    """|b|^2, and a count that tells a source of zeros from one whose squares underflow."""
    norm, nonzero = Sum(), Sum()
    for value in read_source(site, source, cell):
        norm.add_real_part(value, value)
        nonzero.add(select((value.re != 0) | (value.im != 0), 1.0, 0.0), constant(1, np.float64))
    return [norm, nonzero]


def read_links(
    site: Site,
    out: Buffer,
    padded: Buffer,
    shape: Sequence[Value],
    ends: Sequence[Value],
    boundary: Value,
    *,
    links: Links,
) -> None:
    """From a gauge field with a lower shadow of one. `ends` are the lattice's last and first time, in the block's."""
    rest, index = site.plain_index(), constant(0, np.int64)
    strides, stride = {}, constant(1, np.int64)
    for axis in reversed(range(4)):
        rest, point = rest // shape[axis], rest % shape[axis]
        index, strides[axis], stride = index + (point + 1) * stride, stride, stride * (shape[axis] + 1)
    stored, in_time = site.shared(out, links.components), [select(site.time() == end, boundary, 1.0) for end in ends]
    for leg in LEGS:
        matrix = su3.load(padded.at((index - (strides[leg.axis] if leg.step < 0 else 0)) * 36 + 9 * leg.mu))
        entries = [z for row in (matrix if leg.step > 0 else su3.dagger(matrix)) for z in row]
        for k, z in zip(links.span(leg), entries, strict=False):
            stored[k] = z * (links.spatial_hop if leg.axis else in_time[leg.step < 0])
    if links.rows == 2:
        stored[links.components - 1] = Complex(*in_time)
