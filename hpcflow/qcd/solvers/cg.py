"""Conjugate gradients on S S^dagger y = r with e = S^dagger y (Craig's method).

    p = S^dagger r + beta p,   alpha = |r|^2 / |p|^2,   e += alpha p,   r -= alpha S p,   beta = |r|^2 / |r before|^2

The residual that it iterates is that of S itself, and all its vector work fits inside its four hops.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hpcflow.kernel import Buffer, Complex, Value, constant
from hpcflow.program import Phase, read, update
from hpcflow.qcd.fermions.dslash.clover_term import Diagonal
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.schur import Inputs, applied
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, SINGLE, SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import Site, Sum
from hpcflow.qcd.fermions.operator import Operator
from hpcflow.qcd.solvers.krylov import Method, apply_schur, count_iteration, kept, on_even
from hpcflow.qcd.solvers.solver_scalars import Column, settle


def _iterate(operator: Operator, most: int) -> Iterator[Phase]:
    yield from apply_schur(operator, _cg_direction, "r", update("p"), read("r"), dagger=True)
    yield from settle(_cg_alpha, 1, EVEN)
    yield from apply_schur(operator, _cg_step, "p", update("e"), update("r"), read("p"))
    yield from settle(_cg_beta, 1, EVEN, most, flag="done")


def _cg_direction(
    site: Site, inputs: Inputs, diagonal: Diagonal, ledger: Buffer, p: Buffer, r: Buffer, *, links: Links, dagger: bool
) -> list[Sum]:
    direction, norm, beta = site.spinor(p), Sum(), Column(ledger, site.column)["beta"].astype(SINGLE)
    for k, z in enumerate(applied(site, inputs, r, diagonal, links, dagger, direction)):
        direction[k] = new = z.plus(beta, direction[k])
        norm.add_real_part(new, new)
    return [norm]


def _cg_step(
    site: Site,
    inputs: Inputs,
    diagonal: Diagonal,
    ledger: Buffer,
    e: Buffer,
    r: Buffer,
    p: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    solution, residual, direction = site.spinor(e), site.spinor(r), site.spinor(p)
    norm, alpha = Sum(), Column(ledger, site.column)["alpha"].astype(SINGLE)
    for k, z in enumerate(applied(site, inputs, p, diagonal, links, dagger, solution, residual)):
        solution[k] = solution[k].plus(alpha, direction[k])
        residual[k] = new = residual[k].plus(-alpha, z)
        norm.add_real_part(new, new)
    return [norm]


def _cg_alpha(column: Column, sums: Sequence[Value]) -> None:
    column.while_moving("alpha", column["norm"] / sums[0])


def _cg_beta(column: Column, sums: Sequence[Value], most: Value) -> Value:
    beta = sums[0] / column["norm"]
    goes_on = count_iteration(column, sums[0], most)
    column.while_moving("beta", beta)
    return goes_on


def _cg_resume(site: Site, p: Buffer, ledger: Buffer) -> None:
    direction, zero = site.spinor(p), constant(0, SINGLE)
    for k in range(SPINOR):
        direction[k] = kept(site, ledger, direction[k], Complex(zero, zero))


CG = Method("cg", lambda _: iter(()), lambda: iter([on_even(_cg_resume, update("p"), read("ledger"))]), _iterate)
