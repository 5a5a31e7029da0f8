"""Gaussian smearing of quark fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, Numbers, compute, covariant_shift, inner, norm2, shift, stored, trace, where
from hpcflow.lattice.algebra.loops import applied
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import check_same_lattice, check_smearing
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gauge.paths import Links
from hpcflow.qcd.quark_compatibility import differ

_LEAST_ALIGNMENT = 0.1
"""`_alignment` is zero for unrelated links, and above this for a quark's own links and for smeared copies.

The exception is a nearly static quark from a wall or from noise, whose neighbouring sites owe little to each other.
"""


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
    yield from _check_sink_links(gauge, quark)
    smeared = plain_array(gaussian(gauge, quark.as_expression(), width, steps, momentum))
    return replace(quark, values=(yield from compute.job(smeared, "smear")), smeared=True)


def are_unit_links(U: Links) -> Numbers:
    """Whether the spatial links are identities. Those belong to no configuration, and smear as in Coulomb gauge."""
    return trace(U[0] + U[1] + U[2]).real.mean() / 9 >= 1 - 1e-12  # type: ignore[no-any-return]


def _alignment(U: Gauge, S: Expression, mu: int) -> Numbers:
    """The modulus of the mean cosine between S(x) and U_mu(x) S(x + mu). Sites where either vanishes do not count."""
    size = np.sqrt(norm2(S))
    sizes = size * shift(size, mu)
    cosines = where(sizes > 0, inner(S, U[mu] @ shift(S, mu)) / sizes)
    pairs = (sizes > 0).sum()
    return np.where(pairs > 0, abs(cosines.sum()) / np.maximum(pairs, 1), 1)  # type: ignore[return-value]


def _check_sink_links(gauge: Gauge, quark: Propagator) -> Job[None]:
    """Refuse links of another configuration, or in another gauge, than those on which the quark was solved.

    A smeared copy from a file or from a user's code has a fingerprint of its own, so the quark itself is asked: its
    colours at neighbouring sites are aligned by its own links.
    """
    if not differ(gauge.configuration, quark.configuration):
        return
    alignment = sum(_alignment(gauge, quark.as_expression(), mu) for mu in range(3)) / 3
    alignment, is_unit = yield from compute.job([alignment, are_unit_links(gauge)], "smear")
    if alignment < _LEAST_ALIGNMENT and not is_unit:
        raise InputError(
            "the quark was solved on another gauge configuration than `gauge`, or in another gauge: give the field on "
            "which it was solved, or a smeared copy of that. If this is such a copy, say so with "
            "qcd.Gauge(links, configuration=original.configuration)"
        )
