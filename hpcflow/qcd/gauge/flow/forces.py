"""The right-hand sides Z of the flow equations dU/dt = Z U, and the densities that are measured along a flow."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from hpcflow.lattice import Expression, Numbers, adj, profile, shift, trace, traceless_antihermitian
from hpcflow.lattice.geometry import PLANES
from hpcflow.qcd.gauge.field_strength import clover_leaves
from hpcflow.qcd.gauge.paths import Links, staple_below

Hop: TypeAlias = tuple[int, int]
"""A direction, and 1 or -1."""

_PLAQUETTE, _RECTANGLE = 5 / 3, -1 / 12
"""The weights in Luescher and Weisz's action at tree level."""


def _staple_above(U: Links, mu: int, nu: int) -> Expression:
    """The path nu, mu, -nu. It shares the product of its last two links with the path mu, nu, -mu."""
    low, high = sorted((mu, nu))
    corner = shift(U[low], high) @ adj(shift(U[high], low))
    return U[nu] @ (corner if mu == low else adj(corner))


def _plaquette_staples(U: Links, mu: int, nu: int) -> Expression:
    return _staple_above(U, mu, nu) + staple_below(U, mu, nu)


def _link(U: Links, mu: int, sign: int) -> Expression:
    return U[mu] if sign > 0 else adj(shift(U[mu], mu, -1))


def _detour(U: Links, path: Expression, along: Hop, aside: Hop) -> Expression:
    """A hop `aside`, then the `path`, which ends one hop `along`, and then the hop back."""
    side = _link(U, *aside)
    return side @ shift(path, *aside) @ adj(shift(side, *along))


def _symanzik_staples(U: Links, mu: int, nu: int) -> Expression:
    """The two plaquettes and the six rectangles that hold U_mu in one plane, each without that link."""

    def towards(aside: Hop) -> Expression:
        side, opposite = _link(U, *aside), shift(U[mu], *aside)
        tall = _PLAQUETTE * U[mu] + _RECTANGLE * _detour(U, U[mu], (mu, 1), aside)
        forward = side @ opposite @ adj(shift(_detour(U, side, aside, (mu, 1)), mu))
        backward = _detour(U, side, aside, (mu, -1)) @ opposite @ adj(shift(side, mu))
        return _detour(U, tall, (mu, 1), aside) + _RECTANGLE * (forward + backward)

    return towards((nu, 1)) + towards((nu, -1))


def force(U: Links, mu: int, action: str, open_time: bool) -> Expression:
    """Z_mu, in the Lie algebra.

    On an open boundary, openQCD halves the weight of the spatial loops and doubles the force on the spatial links. So
    the loops that reach along time count twice for those links.
    """
    staples = _plaquette_staples if action == "wilson" else _symanzik_staples
    planes = [staples(U, mu, nu) for nu in range(4) if nu != mu]
    if open_time and mu != 3:
        planes[-1] = profile(U[mu], 3, 2 - _interior(U)) * planes[-1]
    Z = traceless_antihermitian(sum(planes) @ adj(U[mu]))
    if action != "zeuthen":
        return Z
    neighbours = U[mu] @ shift(Z, mu) @ adj(U[mu]) + shift(adj(U[mu]) @ Z @ U[mu], mu, -1)
    return traceless_antihermitian(Z + (neighbours - 2 * Z) / 12)


def _interior(U: Links) -> np.typing.NDArray[np.float64]:
    """For each time slice, 0 if it is the first or the last, and otherwise 1."""
    times = np.arange(U[3].lattice[3])
    return np.where((times > 0) & (times < times[-1]), 1.0, 0.0)


def densities(U: Links, open_time: bool) -> Numbers:
    """The sums over each time slice of the energy, the charge and the mean plaquette, as [3, t].

    On an open boundary the first two are zero, as in openQCD, since half of a clover is missing there.
    """
    above = {plane: _staple_above(U, *plane) for plane in PLANES}
    xy, xz, xt, yz, yt, zt = F = [
        traceless_antihermitian(clover_leaves(U, *plane, above[plane])) / 4 for plane in PLANES
    ]
    energy = -trace(sum(f @ f for f in F)).real.by_time()
    charge = -trace(xy @ zt - xz @ yt + xt @ yz).real.by_time() / (4 * math.pi**2)
    plaquette = trace(sum(U[mu] @ adj(above[mu, nu]) for mu, nu in PLANES)).real.by_time() / 18
    inside = _interior(U) if open_time else 1
    return np.stack([inside * energy, inside * charge, plaquette])  # type: ignore[return-value]
