"""Meson and nucleon two-point functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, as_expression, compute, diquark, inner, trace, trace_spin
from hpcflow.program import Job, job
from hpcflow.qcd import gamma as gammas
from hpcflow.qcd.argument_rules import check_same_lattice, meson_channels
from hpcflow.qcd.field_arguments import accept_propagator
from hpcflow.qcd.fields import Propagator
from hpcflow.qcd.quark_compatibility import check_basis, check_momentum, check_nucleon, check_pair


def _correlators(densities: Sequence[Expression], momentum: ArrayLike, *quarks: Propagator) -> Job[NDArray[Any]]:
    """The correlators as [density, momentum, time from the source]. A single momentum has no axis."""
    check_momentum(momentum, *(quark.for_contraction for quark in quarks))
    if any(quark.origin is None for quark in quarks):
        raise InputError(
            "a correlator counts time and phases from the source, but this propagator comes from a bare array, and "
            "does not know where that stood: make it with qcd.Propagator(array, origin, time_boundary), "
            "or give qcd.Propagator the dataset of an .h5 output itself, and not its numbers"
        )
    return np.array((yield from compute.job([density.by_time(momentum) for density in densities], "contract")))


@job
def meson(
    quark: Propagator,
    antiquark: Propagator | None = None,
    gamma: str | Sequence[str] = "g5",
    momentum: ArrayLike = (0, 0, 0),
) -> Job[NDArray[Any]]:
    """C(t) = sum_x exp(-i p.(x - x_source)) tr[g5 antiquark^dagger g5 Gamma quark Gamma], with t from the source.

    A list of gammas and a list of momenta each add a leading axis, in that order.
    """
    quark = yield from accept_propagator(quark)
    antiquark = quark if antiquark is None else (yield from accept_propagator(antiquark, "antiquark"))
    check_same_lattice(quark=quark.dims, antiquark=antiquark.dims)
    pair = quark.for_contraction, antiquark.for_contraction
    check_pair(*pair)
    check_basis(gamma, *pair)
    channels = meson_channels(gamma)

    def density(n: int) -> Expression:
        matrix = as_expression(gammas.product(n))
        return inner(antiquark, gammas.five @ matrix @ quark @ (matrix @ gammas.five))

    densities = [sum(map(density, members[1:]), density(members[0])) / len(members) for _, members in channels]
    means = yield from _correlators(densities, momentum, quark, antiquark)
    return means[0] if isinstance(gamma, str) and len(channels) == 1 else means


@job
def nucleon(quark: Propagator, momentum: ArrayLike = (0, 0, 0)) -> Job[NDArray[Any]]:
    """The correlator of epsilon_abc u_a (u_b^T C g5 d_c), projected by (1 + g_t)/2, with t from the source.

    Times that lie across an antiperiodic boundary get its sign back, so that the source's time does not matter.
    """
    quark = yield from accept_propagator(quark)
    check_nucleon(quark.for_contraction)
    spin, positive = gammas.x @ gammas.z, (1 + gammas.t) / 2
    pair, third = diquark(quark @ spin, spin @ quark), positive @ quark
    density = trace(trace_spin(third) @ trace_spin(pair)) + trace(third @ pair)
    return (yield from _correlators([density], momentum, quark))[0]  # type: ignore[no-any-return]
