"""Fixing to Coulomb or Landau gauge, by overrelaxation in the SU(2) subgroups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args

from hpcflow.errors import ConvergenceError
from hpcflow.kernel import Value
from hpcflow.kernel.functions import sqrt
from hpcflow.lattice import (
    Expression,
    Numbers,
    adj,
    compute,
    covariant_shift,
    identity,
    iterate,
    norm2,
    on_parity,
    ones,
    shift,
    stored,
    traceless_antihermitian,
)
from hpcflow.lattice.algebra.matrices import at_each_site
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.extents import check_even
from hpcflow.lattice.geometry import cut
from hpcflow.lattice.kernels.operations import operation
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.program import Checkpoint, Job, Restore, job
from hpcflow.qcd.argument_rules import check_choice, check_counts
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.argument_rules import GAUGE_TOLERANCE, OVERRELAXATION, GaugeCondition
from hpcflow.qcd.gauge.heatbath import Pair, in_subgroups

_SWEEPS_PER_TEST = 10
"""Testing the gauge condition costs most of a sweep."""


@operation(10)
def _overrelaxed(g: Matrix, around: Matrix, omega: Matrix) -> Matrix:
    """In each subgroup, `omega` times the turn that maximises Re tr(g around^dagger), to first order in its angle."""

    def further(subgroup: Value, best: Pair, size: Value) -> Pair:
        share = omega[0][0].re - 1
        a, b = best[0] * share + (1 - share), best[1] * share
        scale = 1 / sqrt(a.norm2() + b.norm2() + 1e-300)
        return a * scale, b * scale

    return in_subgroups(g, around, further)


@job
def fix_gauge(
    gauge: Gauge,
    kind: GaugeCondition,
    tolerance: float = 1e-14,
    max_sweeps: int = 100_000,
    overrelaxation: float | None = None,
    blocks: Sequence[int] | None = None,
) -> Job[Gauge]:
    """The field in "coulomb" or "landau" gauge, at a local maximum of the trace of its spatial links or of all.

    `tolerance` bounds the mean of tr(D D^dagger)/3, where D is the backward divergence of the traceless part of
    (U - U^dagger)/2i. The result is a configuration of its own, since its quarks do not fit those of the original.
    """
    check_choice("kind of gauge", kind, get_args(GaugeCondition))
    GAUGE_TOLERANCE.check(tolerance)
    check_counts(1, max_sweeps=max_sweeps)
    U, axes = (yield from accept_gauge(gauge)), range(3 if kind == "coulomb" else 4)
    check_even(U.dims, "gauge fixing")
    omega = max(1.7, 2 / (1 + 3 / max(U.dims[mu] for mu in axes))) if overrelaxation is None else overrelaxation
    OVERRELAXATION.check(omega)
    sweeps_per_test = min(_SWEEPS_PER_TEST, max_sweeps)
    in_tiles = [stored(U[mu]) for mu in axes]  # Every sweep reads them, one parity at a time.

    def around(g: Expression) -> Expression:
        """g times this is the sum of the transformed links that leave a site, in both senses."""
        first, *others = (covariant_shift(in_tiles, adj(g), mu, n) for mu in axes for n in (1, -1))
        return sum(others, first)

    def violation(g: Expression) -> Numbers:
        return norm2(traceless_antihermitian(g @ around(g))).mean() / 3  # type: ignore[no-any-return]

    def sweep(g: Expression) -> Expression:
        for parity in range(2):
            g = on_parity(parity, at_each_site(_overrelaxed, (3, 3), g, adj(around(g)), omega), g)
        return g

    def step(state: dict[str, Any]) -> dict[str, Any]:
        g = iterate(sweep, state["g"], sweeps_per_test)
        return {"g": g, "sweep": state["sweep"] + sweeps_per_test, "violation": violation(g)}

    state: dict[str, Any] = {"g": (g := ones(U) * identity), "sweep": 0, "violation": violation(g)}
    if saved := (yield Restore()):
        state = {"g": saved["g"], "sweep": int(saved["sweep"]), "violation": float(saved["violation"])}
    while True:
        tests = (max_sweeps - state["sweep"]) // sweeps_per_test
        last = iterate(step, state, tests, until=lambda state: state["violation"] <= tolerance, pausable=True)
        distribution = yield from cut(U.dims, blocks)
        state = yield from compute.job(last | {"g": plain_array(last["g"])}, "fix_gauge", distribution)
        if state["violation"] <= tolerance:
            break
        if state["sweep"] + sweeps_per_test > max_sweeps:
            raise ConvergenceError(
                f"the {kind} gauge condition is still violated by {state['violation']:.2g} after {state['sweep']} "
                f"sweeps, and the tolerance is {tolerance:g}: raise max_sweeps, or try another overrelaxation than "
                f"{omega:.3g}"
            )
        yield Checkpoint(state)
    links = plain_array([state["g"] @ U[mu] @ adj(shift(state["g"], mu)) for mu in range(4)])
    fixed = yield from compute.job(links, "fix_gauge", distribution)
    return (yield from accept_gauge(Gauge(fixed, open_time=U.open_time)))
