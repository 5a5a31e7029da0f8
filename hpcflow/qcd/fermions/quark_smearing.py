"""Gaussian smearing of quark fields."""

from __future__ import annotations

from dataclasses import replace

from hpcflow.lattice import Expression, compute, covariant_shift
from hpcflow.lattice.algebra.loops import applied
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import check_same_lattice, check_smearing
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gauge.paths import Links


def gaussian(U: Links, field: Expression, width: float, steps: int) -> Expression:
    """(1 + width^2/(4 steps) L)^steps times a field, where L is the covariant Laplacian in space."""
    weight = width**2 / (4 * steps)

    def step(psi: Expression) -> Expression:
        hops = (covariant_shift(U, psi, mu, n) for mu in range(3) for n in (1, -1))  # type: ignore[arg-type]
        return sum((weight * hop for hop in hops), (1 - 6 * weight) * psi)

    return applied(step, field, steps)  # type: ignore[no-any-return]


@job
def smear(gauge: Gauge, quark: Propagator, width: float, steps: int | None = None) -> Job[Propagator]:
    """Apply (1 + width^2/(4 steps) L)^steps at the sink, where L is the covariant Laplacian in space."""
    gauge, quark = (yield from accept_gauge(gauge)), (yield from accept_propagator(quark))
    check_smearing(width, steps)
    check_same_lattice(gauge=gauge.dims, quark=quark.dims)
    if not (width and steps):
        return quark
    smeared = plain_array(gaussian(gauge, quark.as_expression(), width, steps))
    return replace(quark, values=(yield from compute.job(smeared, "smear")))
