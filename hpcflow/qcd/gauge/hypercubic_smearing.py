"""Hasenfratz and Knechtli's HYP smearing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpcflow.lattice import Expression, compute, project_su3, stored, where
from hpcflow.lattice.geometry import PLANES
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import check_counts
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.argument_rules import HYP_ALPHAS, check_alphas
from hpcflow.qcd.gauge.paths import before_last_time, gauge_from, staples


@job
def hyp(gauge: Gauge, alpha: Sequence[float] = HYP_ALPHAS, steps: int = 1) -> Job[Gauge]:
    """Three nested APE steps that stay inside the hypercubes which touch a link. `alpha` starts with the outermost."""
    check_alphas(alpha)
    check_counts(steps=steps)
    gauge = yield from accept_gauge(gauge)
    for _ in range(steps):
        gauge = yield from _step(gauge, alpha)
    return gauge


def _step(U: Gauge, alpha: Sequence[float]) -> Job[Gauge]:
    """The planes are computed in turn, since all 24 decorated links together would take six gauge fields."""

    def projected(mu: int, around: Expression, directions: int) -> Expression:
        weight = alpha[3 - directions]
        link = project_su3((1 - weight) * U[mu] + weight / (2 * directions) * around)
        return where(before_last_time(U), link) if U.open_time and mu == 3 else link

    def decorated(mu: int, others: set[int]) -> Expression:
        """U_mu, smeared along the `others` with links that are smeared along the rest of them."""
        if not others:
            return U[mu]
        around = (_staples(decorated(mu, others - {nu}), decorated(nu, others - {nu}), mu, nu) for nu in sorted(others))
        return projected(mu, sum(around), len(others))  # type: ignore[arg-type]

    sums: list[Any] = [0] * 4
    for mu, nu in PLANES:
        a = yield from compute.job(decorated(mu, others := {0, 1, 2, 3} - {mu, nu}), "hyp")
        b = stored(decorated(nu, others))
        sums[mu], sums[nu] = yield from compute.job(
            [sums[mu] + _staples(a, b, mu, nu), sums[nu] + _staples(b, a, nu, mu)], "hyp"
        )
        del a, b
    return (yield from gauge_from([projected(mu, sums[mu], 3) for mu in range(4)], U, "hyp"))


def _staples(link: Expression, side: Expression, mu: int, nu: int) -> Expression:
    """The two staples of a `link` along mu, whose sides run along nu."""
    return staples([link if rho == mu else side for rho in range(4)], mu, [nu])
