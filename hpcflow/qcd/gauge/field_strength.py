"""The clover-leaf field strength."""

from __future__ import annotations

from hpcflow.field import Distribution, Field
from hpcflow.lattice import Expression, adj, shift
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.evaluation import phases_of
from hpcflow.lattice.geometry import PLANES
from hpcflow.program import Phase
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, links_of
from hpcflow.qcd.gauge.paths import Links, before_last_time, staple_above, staple_below


def clover_leaves(U: Links, mu: int, nu: int, above: Expression | None = None) -> Expression:
    """A matrix with the antihermitian part of Q, which sums the four plaquettes mu, nu, -mu, -nu around a site.

    Two leaves are reversed and negated here, so that pairs of leaves can share a link. `above` is the upper staple
    of U_mu, if the caller has it already.
    """
    difference = adj((staple_above(U, mu, nu) if above is None else above) - staple_below(U, mu, nu))
    return U[mu] @ difference + shift(difference @ U[mu], mu, -1)


def field_strength(U: Links, mu: int, nu: int) -> Expression:
    """F = (Q - Q^dagger)/8, with its trace, as the clover term has it."""
    return ((leaves := clover_leaves(U, mu, nu)) - adj(leaves)) / 8


def strength_phases(distribution: Distribution, open_in_time: bool) -> list[Phase]:
    """Phases that compute the value "F" from the value "links", in the planes xy, xz, xt, yz, yt, zt.

    If the lattice is `open_in_time`, Q lacks the plaquettes that hold a link from the last time slice to the first.
    """
    U = links_of(links := Field(distribution, (), COMPLEX, GAUGE_CELL))
    if open_in_time:
        U[3] = before_last_time(U) * U[3]
    strength = plain_array([field_strength(U, mu, nu) for mu, nu in PLANES])
    return phases_of(strength, distribution, {links: "links"}, "F")
