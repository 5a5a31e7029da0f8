"""The site-diagonal part A of the Dirac operator: the mass, the twisted mass and the clover term.

A never mixes the upper two spins with the lower two. A kernel gets it in one of three forms: a real mass, a complex
mass that the lower spins take conjugated, or a field of two 6 x 6 matrices a site.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import add
from typing import TypeAlias

from hpcflow.kernel import Buffer, Complex, Value, loop, select
from hpcflow.lattice.geometry import PLANES
from hpcflow.lattice.kernels import su3
from hpcflow.qcd.fermions.dslash.site_kernel import CacheLines, Components, Site
from hpcflow.qcd.gamma import GAMMA

Diagonal: TypeAlias = Value | Complex | Buffer

CHIRAL = 6
"""The components of one chirality: two spins times three colours."""
MATRICES = 2 * CHIRAL * CHIRAL


def next_lines(site: Site, diagonal: Diagonal) -> CacheLines:
    """The cache lines of the next site's matrices, if A has any."""
    return site.next_lines(diagonal, MATRICES) if isinstance(diagonal, Buffer) else []


def multiply(site: Site, diagonal: Diagonal, psi: Sequence[Complex] | Components, dagger: bool) -> Iterator[Complex]:
    """The components of A psi, or of A^dagger psi, one by one."""
    for chirality in range(2):
        half = range(CHIRAL * chirality, CHIRAL * (chirality + 1))
        if isinstance(diagonal, Buffer):
            stored, vector = site.shared(diagonal, MATRICES), [psi[k] for k in half]
            matrix = [[stored[CHIRAL * row + k] for k in range(CHIRAL)] for row in half]
            yield from su3.apply(su3.dagger(matrix) if dagger else matrix, vector)
        else:
            factor = diagonal.conj() if isinstance(diagonal, Complex) and dagger != chirality else diagonal
            yield from (psi[k] * factor for k in half)


def clover(
    site: Site,
    out: Buffer,
    strength: Buffer,
    mass: Complex,
    coefficients: tuple[Value, Value],
    ends: Sequence[Value],
    boundary_mass: Value,
) -> None:
    """A = mass - (csw / 2) sum_{mu < nu} g_mu g_nu F_mu_nu, with the mass's imaginary part times g5.

    `boundary_mass` is added on the two time slices `ends`, which count from the start of the block.
    """
    mass = Complex(mass.re + select((site.time() == ends[0]) | (site.time() == ends[1]), boundary_mass, 0.0), mass.im)
    stored, here = site.shared(out, MATRICES), strength.at(site.plain_index() * (su3.ELEMENTS * len(PLANES)))
    for a, b in product(range(3), repeat=2):
        terms = [
            here[su3.ELEMENTS * k + 3 * a + b] * (coefficients[nu == 3] * -0.5) for k, (_, nu) in enumerate(PLANES)
        ]
        for s, t in product(range(4), repeat=2):
            if s // 2 == t // 2:
                phases = [complex((GAMMA[mu] @ GAMMA[nu])[s, t]) for mu, nu in PLANES]
                entry = reduce(add, (term * phase for term, phase in zip(terms, phases, strict=True) if phase))
                if (s, a) == (t, b):
                    entry += mass if s < 2 else mass.conj()
                stored[CHIRAL * (3 * s + a) + 3 * (t % 2) + b] = entry


def invert(site: Site, out: Buffer, diagonal: Buffer, *, scale: float) -> None:
    """`scale` / A, by Gauss-Jordan elimination. The mass dominates A, so there is no need to pivot."""
    for chirality in loop(2):
        offset = chirality * site.layout.reals(CHIRAL * CHIRAL)
        source, target = (site.shared(field.at(offset), MATRICES) for field in (diagonal, out))
        m = [[source[CHIRAL * i + j] for j in range(CHIRAL)] for i in range(CHIRAL)]
        for k in range(CHIRAL):
            pivot = m[k][k].conj() * (1 / m[k][k].norm2())
            m[k] = [pivot if j == k else z * pivot for j, z in enumerate(m[k])]
            for i in set(range(CHIRAL)) - {k}:
                factor = -m[i][k]
                m[i] = [factor * pivot if j == k else z.plus(factor, m[k][j]) for j, z in enumerate(m[i])]
        for i, j in product(range(CHIRAL), repeat=2):
            target[CHIRAL * i + j] = m[i][j] * scale
