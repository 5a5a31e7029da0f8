"""Converting quark fields between the plain layout and the solver's SIMD layout."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hpcflow.kernel import Array, Buffer, Complex, Value, choose, constant, select
from hpcflow.program import Block, Create, Phase, Run, read
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, Sum, launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import SiteTables

Cell = tuple[int, ...]
"""The shape of a quark field at a site: sink spin, source spins, sink colour, source colours."""


def from_plain(spinor: Create, parity: int, field: str, cell: Cell) -> Phase:
    """A phase that fills a new spinor with one parity of a plain field, which has the same right-hand sides."""
    how: dict[str, Any] = {"at_site": _read_spinor, "parity": parity, "precision": spinor.dtype, "cell": cell}
    return Run(launch_site_kernel, SITES, spinor, read(field), label="layout", **how)


def to_plain(field: Create, even: str, cell: Cell, zeroed: bool = False) -> Phase:
    """A phase that writes a spinor into the even sites of a new plain field, which may be `zeroed` first."""
    return Run(_to_plain, SITES, field, read(even), cell, zeroed, label="layout")


def _to_plain(block: Block, sites: SiteTables, out: Array, even: Array, cell: Cell, zeroed: bool) -> None:
    if zeroed:
        out.fill(0)
    launch_site_kernel(block, sites, out, even, at_site=_write_spinor, parity=EVEN, precision=even.dtype, cell=cell)


def _rhs_in_plain(site: Site, plain: Buffer, index: Value, first: Value | int, cell: Cell) -> tuple[Buffer, list[int]]:
    """Where this lane's right-hand side, counted from `first`, starts in a plain field, and its components' offsets."""
    _, spins, _, colours = cell
    rhs = first + site.rhs
    start = index * (SPINOR * spins * colours) + (rhs // colours * (3 * colours) + rhs % colours)
    return plain.at(start), [(3 * spins * s + c) * colours for s in range(4) for c in range(3)]


def _read_spinor(site: Site, out: Buffer, plain: Buffer, *, cell: Cell) -> None:
    here, offsets = _rhs_in_plain(site, plain, site.plain_index(), 0, cell)
    site.spinor(out).overwrite([here[k].astype(out.dtype) for k in offsets])


def _write_spinor(site: Site, plain: Buffer, field: Buffer, *, cell: Cell) -> None:
    spinor = site.spinor(field)
    write_plain(site, plain, (spinor[k] for k in range(SPINOR)), cell)


def write_plain(site: Site, plain: Buffer, components: Iterable[Complex], cell: Cell) -> None:
    """Store this lane's right-hand side at this site of a plain field."""
    here, offsets = _rhs_in_plain(site, plain, site.plain_index(), 0, cell)
    for offset, component in zip(offsets, components, strict=True):
        here[offset] = component


def read_source(site: Site, source: Sequence[Any], cell: Cell) -> list[Complex]:
    """The components of the source b at this site.

    `source` has the "slices" and the "shifts" that time_slices.py describes, and the batch's first right-hand side.
    """
    slices, shifts, first = source
    shift = shifts[site.time()]
    present, zero = shift >= 0, constant(0, np.float64)

    def load() -> list[Complex]:
        here, offsets = _rhs_in_plain(site, slices, select(present, site.plain_index() - shift, 0), first, cell)
        return [Complex(*(select(present, x, zero) for x in here.load(k, 2))) for k in offsets]

    return choose(site.thread.reduce(present, lambda a, b: a | b), load, lambda: [Complex(zero, zero)] * SPINOR)


def source_norm(site: Site, source: Sequence[Any], *, cell: Cell) -> list[Sum]:
    """|b|^2, and the number of nonzero components, which tells a source of zeros from one whose squares underflow."""
    norm, nonzero = Sum(), Sum()
    for value in read_source(site, source, cell):
        norm.add_real_part(value, value)
        nonzero.add(select((value.re != 0) | (value.im != 0), 1.0, 0.0), constant(1, np.float64))
    return [norm, nonzero]
