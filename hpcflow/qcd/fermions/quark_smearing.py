"""Gaussian smearing of quark fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcflow.lattice import Expression, compute, covariant_shift, stored
from hpcflow.lattice.algebra.loops import applied
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import check_same_lattice, check_smearing
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gauge.paths import Links


def gaussian(
    U: Links, field: Expression, width: float, steps: int, momentum: Sequence[float] | None = None
) -> Expression:
    """(1 + width^2/(4 steps) L)^steps times a field, where L is the covariant Laplacian in space.

    With a `momentum` k, each U_mu in L takes the phase exp(-2 pi i k_mu / L_mu), so that waves near k are damped least.
    """
    weight = width**2 / (4 * steps)
    phases = np.ones(3) if momentum is None else np.exp(-2j * np.pi * np.divide(momentum, field.lattice[:3]))
    links = [stored(weight * phase * U[mu]) for mu, phase in enumerate(phases.tolist())]

    def step(psi: Expression) -> Expression:
        return sum((covariant_shift(links, psi, mu, n) for mu in range(3) for n in (1, -1)), (1 - 6 * weight) * psi)

    # A row in spin at a time keeps more neighbours in the cache, and needs a quarter of the spare memory.
    rows = (applied(step, replace(field, components=(row,)), steps) for row in field.components)
    return replace(field, components=tuple(row.components[0] for row in rows))


@job
def smear(
    gauge: Gauge, quark: Propagator, width: float, steps: int | None = None, momentum: Sequence[float] | None = None
) -> Job[Propagator]:
    """Apply (1 + width^2/(4 steps) L)^steps at the sink, where L is the covariant Laplacian in space.

    A `momentum` of three real numbers, in units of 2 pi / L, centres the smearing on that momentum of the quark.
    """
    gauge, quark = (yield from accept_gauge(gauge)), (yield from accept_propagator(quark))
    check_smearing(width, steps, momentum)
    check_same_lattice(gauge=gauge.dims, quark=quark.dims)
    if not (width and steps):
        return quark
    smeared = plain_array(gaussian(gauge, quark.as_expression(), width, steps, momentum))
    return replace(quark, values=(yield from compute.job(smeared, "smear")), smeared=True)
