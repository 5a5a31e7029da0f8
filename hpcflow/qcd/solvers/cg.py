"""Conjugate gradients on S S^dagger y = r with e = S^dagger y (Craig's method).

    p = S^dagger r + beta p,   alpha = |r|^2 / |p|^2,   e += alpha p,   r -= alpha S p,   beta = |r|^2 / |r before|^2

The residual that it iterates is that of S itself, and all its vector work fits inside its four Dslashes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hpcflow.kernel import Buffer, Complex, Value, constant
from hpcflow.program import Phase, read, update
from hpcflow.qcd.fermions.dslash.clover_term import Diagonal
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.schur import Inputs, dirac_components
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, SINGLE, SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import Site, Sum
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.solvers.krylov import KrylovMethod, apply_schur, count_iteration, direction_after_update, on_even
from hpcflow.qcd.solvers.solver_scalars import RhsScalars, reduce_and_update


def _iterate(operator: DiracOperator, max_iterations: int) -> Iterator[Phase]:
    yield from apply_schur(operator, _cg_direction, "r", update("p"), read("r"), dagger=True)
    yield from reduce_and_update(_cg_alpha, 1, EVEN)
    yield from apply_schur(operator, _cg_step, "p", update("e"), update("r"), read("p"))
    yield from reduce_and_update(_cg_beta, 1, EVEN, max_iterations, flag="done")


def _cg_direction(
    site: Site, inputs: Inputs, diagonal: Diagonal, scalars: Buffer, p: Buffer, r: Buffer, *, links: Links, dagger: bool
) -> list[Sum]:
    """p = S^dagger r + beta p, and the sum |p|^2."""
    direction, norm, beta = site.spinor(p), Sum(), RhsScalars(scalars, site.rhs)["beta"].astype(SINGLE)
    for k, z in enumerate(dirac_components(site, inputs, r, diagonal, links, dagger, direction)):
        direction[k] = new = z.plus(beta, direction[k])
        norm.add_real_part(new, new)
    return [norm]


def _cg_step(
    site: Site,
    inputs: Inputs,
    diagonal: Diagonal,
    scalars: Buffer,
    e: Buffer,
    r: Buffer,
    p: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    """e += alpha p and r -= alpha S p, and the sum |r|^2."""
    solution, residual, direction = site.spinor(e), site.spinor(r), site.spinor(p)
    norm, alpha = Sum(), RhsScalars(scalars, site.rhs)["alpha"].astype(SINGLE)
    for k, z in enumerate(dirac_components(site, inputs, p, diagonal, links, dagger, solution, residual)):
        solution[k] = solution[k].plus(alpha, direction[k])
        residual[k] = new = residual[k].plus(-alpha, z)
        norm.add_real_part(new, new)
    return [norm]


def _cg_alpha(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    rhs.set_while_active("alpha", rhs["r2"] / sums[0])


def _cg_beta(rhs: RhsScalars, sums: Sequence[Value], max_iterations: Value) -> Value:
    beta = sums[0] / rhs["r2"]
    goes_on = count_iteration(rhs, sums[0], max_iterations)
    rhs.set_while_active("beta", beta)
    return goes_on


def _cg_resume(site: Site, p: Buffer, scalars: Buffer) -> None:
    direction, zero = site.spinor(p), constant(0, SINGLE)
    for k in range(SPINOR):
        direction[k] = direction_after_update(site, scalars, direction[k], Complex(zero, zero))


CG = KrylovMethod("cg", lambda _: iter(()), lambda: iter([on_even(_cg_resume, update("p"), read("scalars"))]), _iterate)
