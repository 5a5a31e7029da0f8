"""The scales t0 and w0, from the flows of an ensemble."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import CubicSpline

from hpcflow import stats
from hpcflow.errors import InputError
from hpcflow.qcd.argument_rules import check_counts
from hpcflow.qcd.gauge.argument_rules import REFERENCE
from hpcflow.qcd.gauge.flow.integration import Flow

_FEWEST_STEPS = 3
"""A cubic needs four points."""


@dataclass(frozen=True, eq=False)
class Scales:
    """`t0` and `w0` in lattice units, and the mean of t^2 E at each flow `time`, from which they come."""

    t0: stats.Estimate
    w0: stats.Estimate
    time: NDArray[np.float64]
    t2_energy: stats.Estimate

    def __str__(self) -> str:
        return f"t0 {self.t0}, w0 {self.w0}"


def scales(
    flow: Sequence[Flow] | stats.Samples, reference: float = 0.3, margin: int | None = None, **sampling: Any
) -> Scales:
    """Where t^2 <E> reaches the `reference`, t is t0. Where t d/dt of that does, t is w0^2.

    `flow` has a flow for each configuration, in the order of their Markov chain. `margin` time slices are left out at
    each end: by default a quarter of an open lattice, and none of a periodic one. The other arguments are those of
    `stats.mean`.
    """
    REFERENCE.check(reference)
    check_counts(margin=margin or 0)
    flows = np.array(flow.values if isinstance(flow, stats.Samples) else flow, object)
    if not (flows.ndim and flows.size and all(isinstance(each, Flow) for each in flows.flat)):
        raise InputError("flow is a list of results of qcd.flow, one for each configuration: gather them with `over`")
    if min(len(each.time) for each in flows.flat) <= _FEWEST_STEPS:
        raise InputError(f"a flow needs {_FEWEST_STEPS} steps to be interpolated: take a longer time or a shorter step")
    # Adaptive flows each have their own times. All are interpolated to those of the one that ends first.
    time = min((each.time for each in flows.flat), key=lambda time: (time[-1], -len(time)))
    curves = [time**2 * CubicSpline(each.time, _bulk_energy(each, margin))(time) for each in flows.flat]
    values = np.reshape(curves, (*flows.shape, -1))

    def of_mean(curve: NDArray[np.float64]) -> dict[str, Any]:
        t0 = _crossing(time, curve, reference, "t0", "t^2 E")
        slope = time * CubicSpline(time, curve)(time, 1)
        return {"t0": t0, "w0": math.sqrt(_crossing(time, slope, reference, "w0", "t d(t^2 E)/dt"))}

    samples = replace(flow, values=values) if isinstance(flow, stats.Samples) else values
    found = stats.derive(of_mean, {"curve": samples}, **sampling)
    return Scales(found["t0"], found["w0"], time, stats.mean(samples, **sampling))


def _bulk_energy(flow: Flow, margin: int | None) -> NDArray[np.float64]:
    """The mean energy between the margins. An open field is known by having none on its boundaries."""
    slices: int = flow.energy_by_time.shape[1]
    is_open = bool(flow.energy.all() and not flow.energy_by_time[:, [0, -1]].any())
    margin = is_open * max(1, slices // 4) if margin is None else margin
    if not is_open <= margin < slices / 2:
        raise InputError(f"margin is from {int(is_open)} to {(slices - 1) // 2} on this lattice, but got {margin}")
    if not (margin and flow.energy.all()):
        return flow.energy
    return flow.energy * flow.energy_by_time[:, margin:-margin].mean(1) / flow.energy_by_time.mean(1)  # type: ignore[no-any-return]


def _crossing(time: NDArray[np.float64], curve: NDArray[np.float64], reference: float, scale: str, name: str) -> float:
    """The first time at which a curve reaches the reference."""
    if not len(roots := CubicSpline(time, curve).solve(reference, extrapolate=False)):
        raise InputError(
            f"the flow is too short for {scale}: up to the time {time[-1]:g}, {name} reaches only {curve.max():.3g} "
            f"and not {reference:g}, in the mean or in one of its resamples. Flow for a longer time, on a lattice "
            "that is several times as wide as sqrt(8 t)"
        )
    return float(roots.min())
