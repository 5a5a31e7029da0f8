"""The part A of the operator that stays on its site. It never mixes the upper two spins with the lower two.

A kernel gets it as a real, as a complex number that the lower spins take conjugated, or as two 6 x 6 matrices.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from operator import add
from typing import TypeAlias

from hpcflow.kernel import Buffer, Complex, Value, loop
from hpcflow.qcd import su3
from hpcflow.qcd.fermions.dslash.site_kernel import Components, Lines, Site
from hpcflow.qcd.gamma import GAMMA

Diagonal: TypeAlias = Value | Complex | Buffer

CHIRAL = 6
MATRICES = 2 * CHIRAL * CHIRAL
PLANES = tuple(combinations(range(4), 2))


def next_lines(site: Site, diagonal: Diagonal) -> Lines:
    return site.next_lines(diagonal, MATRICES) if isinstance(diagonal, Buffer) else []


def multiply(site: Site, diagonal: Diagonal, psi: Sequence[Complex] | Components, dagger: bool) -> Iterator[Complex]:
    """The components of A psi, or of its adjoint's, one by one."""
    for chirality in range(2):
        half = range(CHIRAL * chirality, CHIRAL * (chirality + 1))
        if isinstance(diagonal, Buffer):
            stored, vector = site.shared(diagonal, MATRICES), [psi[k] for k in half]
            matrix = [[stored[CHIRAL * row + k] for k in range(CHIRAL)] for row in half]
            yield from su3.apply(su3.dagger(matrix) if dagger else matrix, vector)
        else:
            factor = diagonal.conj() if isinstance(diagonal, Complex) and dagger != chirality else diagonal
            yield from (psi[k] * factor for k in half)


def clover(site: Site, out: Buffer, strength: Buffer, mass: Complex, coefficients: tuple[Value, Value]) -> None:
    """A = mass - (csw / 2) sum_{mu < nu} g_mu g_nu F_mu_nu, with the mass's imaginary part times g5."""
    stored, here = site.shared(out, MATRICES), strength.at(site.plain_index() * (9 * len(PLANES)))
    for a, b in product(range(3), repeat=2):
        terms = [here[9 * k + 3 * a + b] * (coefficients[nu == 3] * -0.5) for k, (_, nu) in enumerate(PLANES)]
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
