"""The two halves of the even-odd Schur complement, at one site.

With x on the even sites, t = A^-1 (b + D x / 2) solves the odd sites' equations, and A x - D t / 2 is then the
even part of M (x, t). Without b, that is S x for the Schur complement S = A - D A^-1 D / 4.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from hpcflow.kernel import Buffer, Complex
from hpcflow.qcd.fermions.dslash.clover_term import Diagonal, multiply, next_lines
from hpcflow.qcd.fermions.dslash.layout_conversion import Cell, read_source, write_plain
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.site_kernel import Components, Site
from hpcflow.qcd.fermions.dslash.wilson import wilson_dslash

Inputs = Sequence[Buffer]


def eliminate_odd(
    site: Site,
    inputs: Inputs,
    t: Buffer,
    half_inverse: Diagonal,
    source: Sequence[Any] | None = None,
    *,
    links: Links,
    dagger: bool,
    cell: Cell = (),
) -> None:
    """t = (A^-1 / 2) (D x + 2 b)."""
    components = _odd_part(site, inputs, half_inverse, source, links, dagger, cell)
    site.spinor(t).overwrite(components)


def reconstruct_odd(
    site: Site,
    inputs: Inputs,
    plain: Buffer,
    half_inverse: Diagonal,
    source: Sequence[Any],
    *,
    links: Links,
    dagger: bool,
    cell: Cell,
    plain_cell: Cell,
) -> None:
    """As `eliminate_odd`, but into the odd sites of a plain field."""
    write_plain(site, plain, _odd_part(site, inputs, half_inverse, source, links, dagger, cell), plain_cell)


def _odd_part(
    site: Site,
    inputs: Inputs,
    half_inverse: Diagonal,
    source: Sequence[Any] | None,
    links: Links,
    dagger: bool,
    cell: Cell,
) -> Iterator[Complex]:
    total = wilson_dslash(site, inputs, links, dagger, [next_lines(site, half_inverse)])
    if source is not None:
        total = [z.plus(2, b) for z, b in zip(total, read_source(site, source, cell), strict=True)]
    return multiply(site, half_inverse, total, dagger)


def dirac_components(
    site: Site, inputs: Inputs, x: Buffer, diagonal: Diagonal, links: Links, dagger: bool, *prefetched: Components
) -> Iterator[Complex]:
    """The components of A x - D t / 2, where `inputs` has t.

    They come one by one, so that the caller can use each while it is in a register. `prefetched` has the other fields
    that the caller reads.
    """
    here = site.spinor(x)
    total = wilson_dslash(
        site,
        inputs,
        links,
        dagger,
        [next_lines(site, diagonal), *(field.lines(ahead=1) for field in (here, *prefetched))],
    )
    return (own.plus(-0.5, z) for own, z in zip(multiply(site, diagonal, here, dagger), total, strict=True))


def apply_dirac(
    site: Site, inputs: Inputs, plain: Buffer, x: Buffer, diagonal: Diagonal, *, links: Links, dagger: bool, cell: Cell
) -> None:
    """Write A x - D t / 2 to this site of a plain field."""
    write_plain(site, plain, dirac_components(site, inputs, x, diagonal, links, dagger), cell)
