"""Temporal gauge, in which two of a site's eight legs need no link.

With the frame g(t) = U_t(0) ... U_t(t - 1), counted from the start of each block, the links
g(x) U_mu(x) g(x + mu)^dagger are one along t, but for those that leave the block. A Krylov method works on them and on
g r, and its solution is turned back. True residuals use the field as it was given, so they owe nothing to this.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, loop
from hpcflow.program import Block
from hpcflow.qcd import su3
from hpcflow.qcd.fermions.dslash.clover_term import CHIRAL, MATRICES
from hpcflow.qcd.fermions.dslash.simd_layout import SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import Components, Site
from hpcflow.qcd.geometry import each_site, launch_on_sites, link

FRAME = 9


def find(block: Block, frames: Array, gauge: Array) -> None:
    """A phase that fills in a plain block's frames."""
    launch_on_sites(block.device, _along_time, math.prod(gauge.shape[1:4]), frames, gauge, len(gauge))


def _along_time(thread: Thread, count: Value, frames: Buffer, gauge: Buffer, times: Value) -> None:
    for index, _ in each_site(thread, count):
        frame = su3.MatrixCell(np.eye(3, dtype=complex).tolist())
        for position in (index + t * count for t in loop(times)):
            su3.store(frames.at(position * FRAME), frame.get())
            frame.set(su3.unitarise(*su3.multiply(frame.get()[:2], link(gauge, position, 3))))


def lay_out(site: Site, out: Buffer, frames: Buffer) -> None:
    plain = frames.at(site.plain_index() * FRAME)
    site.shared(out, FRAME).overwrite([plain[k] for k in range(FRAME)])


def turned(
    site: Site, frames: Buffer | None, psi: Sequence[Complex] | Components, back: bool = False
) -> Iterator[Complex]:
    """The components of g psi, or of g^dagger psi. Without frames, g is one."""
    for first in range(0, SPINOR, 3):
        colours: su3.Vector = [psi[first + c] for c in range(3)]
        if frames is not None:
            g = _frame(site, frames)
            colours = su3.apply(su3.dagger(g) if back else g, colours)
        yield from colours


def turn_diagonal(site: Site, out: Buffer, diagonal: Buffer, frames: Buffer | None) -> None:
    """g A g^dagger, for each pair of spins."""
    for chirality, s, t in product(range(2), repeat=3):
        source, target = site.shared(diagonal, MATRICES), site.shared(out, MATRICES)
        places = [[CHIRAL * (CHIRAL * chirality + 3 * s + a) + 3 * t + b for b in range(3)] for a in range(3)]
        m: su3.Matrix = [[source[k] for k in row] for row in places]
        if frames is not None:
            m = su3.multiply(su3.multiply(g := _frame(site, frames), m), su3.dagger(g))
        for a, b in product(range(3), repeat=2):
            target[places[a][b]] = m[a][b]


def _frame(site: Site, frames: Buffer) -> su3.Matrix:
    here = site.shared(frames, FRAME)
    return [[here[3 * a + b] for b in range(3)] for a in range(3)]
