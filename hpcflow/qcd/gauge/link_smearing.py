"""Stout and APE smearing of the links."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hpcflow.lattice import Expression, adj, exp, project_su3, traceless_antihermitian, where
from hpcflow.lattice.algebra.loops import applied
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import ALPHA, RHO, check_counts, smeared_axes
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.paths import Links, before_last_time, gauge_from, staples


def _smeared(
    gauge: Gauge, steps: int, axes: Sequence[int], rule: Callable[[Expression, Expression], Expression]
) -> Job[Gauge]:
    """`rule` gives a new link from the old one and the sum of its staples."""
    gauge = yield from accept_gauge(gauge)
    check_counts(steps=steps)

    def step(U: Links) -> list[Expression]:
        new = [rule(U[mu], staples(U, mu, axes)) if mu in axes else U[mu] for mu in range(4)]
        return [*new[:3], where(before_last_time(U), new[3])] if gauge.open_time else new

    return (yield from gauge_from(applied(step, list(gauge), steps), gauge, "smear_links"))


@job
def stout(gauge: Gauge, rho: float, steps: int = 1, directions: str | Sequence[str | int] = "all") -> Job[Gauge]:
    """Morningstar and Peardon's smearing. Links and staples outside `directions` take no part."""
    RHO.check(rho)

    def rule(link: Expression, around: Expression) -> Expression:
        return exp(rho * traceless_antihermitian(around @ adj(link))) @ link

    return (yield from _smeared(gauge, steps, smeared_axes(directions), rule))


@job
def ape(gauge: Gauge, alpha: float, steps: int = 1, directions: str | Sequence[str | int] = "all") -> Job[Gauge]:
    """Replace U by (1 - alpha) U plus alpha times the mean of its staples, projected to SU(3)."""
    ALPHA.check(alpha)
    axes = smeared_axes(directions)

    def rule(link: Expression, around: Expression) -> Expression:
        return project_su3((1 - alpha) * link + alpha / (2 * len(axes) - 2) * around)

    return (yield from _smeared(gauge, steps, axes, rule))
