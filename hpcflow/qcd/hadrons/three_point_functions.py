"""Three-point functions, from a forward and a backward propagator."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, compute, covariant_shift, inner
from hpcflow.lattice.extents import momenta
from hpcflow.program import Job, job
from hpcflow.qcd import gamma
from hpcflow.qcd.argument_rules import CONSERVED, adds_axis, channels_of, check_same_lattice
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator, links_fingerprint
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gamma import GAMMA5
from hpcflow.qcd.hadrons.correlators import mean_of, origin_of
from hpcflow.qcd.quark_compatibility import (
    Sequential,
    check_basis,
    check_current_links,
    check_insertion_momentum,
    check_three_point,
)


def _conserved(U: Any, forward: Propagator, backward: Propagator, mu: int) -> Expression:
    """[qbar(x + mu) (1 + g_mu) U^dagger q(x) - qbar(x) (1 - g_mu) U q(x + mu)] / 2, with the action's factors on U.

    If the boundary twists of the two quarks differ, each acts over half of the link.
    """
    if forward.action is None or backward.action is None:
        raise InputError(
            "a conserved current depends on the action, which this propagator does not know: "
            "make it with qcd.Propagator(array, origin, action=action)"
        )
    S, B, g = forward.as_expression(), gamma.five @ backward @ gamma.five, gamma.directions[mu]
    angles = [action.link_angles(forward.dims)[mu] for action in (forward.action, backward.action)]
    twist, hop = cmath.exp(0.5j * sum(angles)), forward.action.spatial_hop if mu < 3 else 1
    along = inner(twist * covariant_shift(list(U), B, mu), (1 + g) @ S)
    against = inner(B, twist * covariant_shift(list(U), (1 - g) @ S, mu))
    return hop / 2 * (along - against)


@job
def three_point(
    forward: Propagator,
    backward: Propagator,
    current: str | Sequence[str] = "gt",
    momentum: ArrayLike = (0, 0, 0),
    gauge: Gauge | None = None,
) -> Job[NDArray[Any]]:
    """C(t) = sum_x exp(-i q.(x - x_source)) tr[g5 backward^dagger g5 current forward], with t from the source.

    A `current` is the name of a gamma matrix, or "conserved_x" to "conserved_t", which need the solver's `gauge`.
    A list of currents and a list of momenta each add a leading axis, in that order.
    """
    forward = yield from accept_propagator(forward, "forward")
    backward = yield from accept_propagator(backward, "backward")
    check_same_lattice(forward=forward.dims, backward=backward.dims)
    pair, channels, links = (forward.for_contraction, backward.for_contraction), channels_of(current, "current"), None
    check_three_point(*pair)
    check_basis(current, *pair, "current")
    check_insertion_momentum(momentum, pair[1])
    if gauge is not None:
        gauge = yield from accept_gauge(gauge)
        check_same_lattice(gauge=gauge.dims, forward=forward.dims)
        links = yield from links_fingerprint(gauge)
    check_current_links(current, gauge is not None, links, *pair)
    if (sequential := Sequential.named(backward.source)) is None:
        raise InputError(
            "the propagator in `backward` does not know its source, which says whether the current meets a quark or an "
            'antiquark: make it with qcd.Propagator(array, source="sequential"), or "sequential antiquark"'
        )
    # On an antiquark, a current G is the conjugate of the current g5 G^dagger g5 on a quark, at the opposite momentum.
    is_antiquark, origin = sequential.is_antiquark, origin_of(forward, backward)
    n = momenta(momentum) * (-1 if is_antiquark else 1)
    S, B, sums = forward.as_expression(), gamma.five @ backward @ gamma.five, []
    for name, matrices in channels:
        if name in CONSERVED:
            mu = CONSERVED.index(name)
            to_middle = np.exp(-1j * np.pi * n[..., mu, None] / forward.dims[mu]) if mu < 3 else 1
            density = _conserved(gauge, forward, backward, mu) * (-1 if is_antiquark else 1)
            sums.append(density.by_time(n, origin) * to_middle)
        else:
            on_quark = [GAMMA5 @ G.conj().T @ GAMMA5 for G in matrices] if is_antiquark else matrices
            sums.append(mean_of(inner(B, G @ S) for G in on_quark).by_time(n, origin))
    found = np.array((yield from compute.job(sums, "contract")))
    found = found.conj() if is_antiquark else found
    return found if adds_axis(current) else found[0]
