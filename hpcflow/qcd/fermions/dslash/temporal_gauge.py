"""The temporal gauge transform, after which two of a site's eight legs need no link.

With g(t) = U_t(0) ... U_t(t - 1), counted from the start of each block, the links g(x) U_mu(x) g(x + mu)^dagger are one
along t, except for those that leave the block. A Krylov method works on these links and on g r, and its solution is
transformed back. True residuals use the field as it was given, so they do not depend on any of this.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, loop
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block
from hpcflow.qcd.fermions.dslash.clover_term import CHIRAL, MATRICES
from hpcflow.qcd.fermions.dslash.simd_layout import SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import Components, Site
from hpcflow.qcd.plain_layout import each_site, launch_on_sites, link


def compute_transform(block: Block, transform: Array, gauge: Array) -> None:
    """A phase that fills in g on a block, in the plain layout."""
    launch_on_sites(block.device, _along_time, math.prod(gauge.shape[1:4]), transform, gauge, len(gauge))


def _along_time(thread: Thread, count: Value, transform: Buffer, gauge: Buffer, times: Value) -> None:
    for index, _ in each_site(thread, count):
        g = su3.MatrixVar(np.eye(3, dtype=complex).tolist())
        for position in (index + t * count for t in loop(times)):
            su3.store(transform.at(position * su3.ELEMENTS), g.get())
            g.set(su3.unitarise(*su3.multiply(g.get()[:2], link(gauge, position, 3))))


def lay_out(site: Site, out: Buffer, transform: Buffer) -> None:
    """Copy g from the plain layout into the SIMD layout."""
    plain = transform.at(site.plain_index() * su3.ELEMENTS)
    site.shared(out, su3.ELEMENTS).overwrite([plain[k] for k in range(su3.ELEMENTS)])


def transformed(
    site: Site, transform: Buffer | None, psi: Sequence[Complex] | Components, back: bool = False
) -> Iterator[Complex]:
    """The components of g psi, or with `back` of g^dagger psi. Without a `transform`, g is one."""
    for first in range(0, SPINOR, 3):
        colours: su3.Vector = [psi[first + c] for c in range(3)]
        if transform is not None:
            g = _matrix_at(site, transform)
            colours = su3.apply(su3.dagger(g) if back else g, colours)
        yield from colours


def transform_diagonal(site: Site, out: Buffer, diagonal: Buffer, transform: Buffer | None) -> None:
    """g A g^dagger, for each pair of spins."""
    for chirality, s, t in product(range(2), repeat=3):
        source, target = site.shared(diagonal, MATRICES), site.shared(out, MATRICES)
        places = [[CHIRAL * (CHIRAL * chirality + 3 * s + a) + 3 * t + b for b in range(3)] for a in range(3)]
        m: su3.Matrix = [[source[k] for k in row] for row in places]
        if transform is not None:
            m = su3.multiply(su3.multiply(g := _matrix_at(site, transform), m), su3.dagger(g))
        for a, b in product(range(3), repeat=2):
            target[places[a][b]] = m[a][b]


def _matrix_at(site: Site, transform: Buffer) -> su3.Matrix:
    here = site.shared(transform, su3.ELEMENTS)
    return [[here[3 * a + b] for b in range(3)] for a in range(3)]
