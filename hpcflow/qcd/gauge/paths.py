"""Products of links along short paths, as formulas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from hpcflow.lattice import Expression, adj, profile, shift
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.evaluation import compute
from hpcflow.program import Job
from hpcflow.qcd.fields import Gauge

Links: TypeAlias = Gauge | Sequence[Expression]


def staple_above(U: Links, mu: int, nu: int) -> Expression:
    """The path nu, mu, -nu from x to x + mu."""
    return U[nu] @ shift(U[mu], nu) @ adj(shift(U[nu], mu))


def staple_below(U: Links, mu: int, nu: int) -> Expression:
    """The path -nu, mu, nu from x to x + mu."""
    return shift(adj(U[nu]) @ U[mu] @ shift(U[nu], mu), nu, -1)


def staples(U: Links, mu: int, directions: Iterable[int] = range(4)) -> Expression:
    """The sum of the staples of U_mu, along those of the `directions` that are not mu."""
    first, *others = (staple(U, mu, nu) for nu in directions if nu != mu for staple in (staple_above, staple_below))
    return sum(others, first)


def plaquette_loop(U: Links, mu: int, nu: int) -> Expression:
    """The path mu, nu, -mu, -nu from x back to x."""
    return U[mu] @ shift(U[nu], mu) @ adj(U[nu] @ shift(U[mu], nu))


def before_last_time(U: Links) -> Expression:
    """The mask of the sites whose link U_t does not cross the time boundary."""
    times = U[3].lattice[3]
    return profile(U[3], 3, np.arange(times) < times - 1)


def gauge_from(links: Sequence[Expression], original: Gauge, name: str) -> Job[Gauge]:
    """The gauge field with these links, which are in SU(3) and are a smeared copy of the `original`'s."""
    return Gauge((yield from compute.job(plain_array(links), name)), original.configuration, original.open_time)
