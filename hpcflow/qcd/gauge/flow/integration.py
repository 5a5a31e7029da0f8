"""Integrating the gradient flow with Luescher's third-order scheme, with checkpoints."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import ConvergenceError
from hpcflow.lattice import Expression, Numbers, compute, exp, iterate, trace
from hpcflow.lattice.algebra.numbers import calculate
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.geometry import cut
from hpcflow.program import Checkpoint, Job, Restore, job
from hpcflow.qcd.argument_rules import check_choice
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.argument_rules import FLOW_STEP, FLOW_TIME, FlowAction, count_flow_steps
from hpcflow.qcd.gauge.flow.forces import densities, force
from hpcflow.qcd.gauge.flow.step_sizes import (
    FIRST_STEP,
    adaptive_time,
    magnifies_errors,
    next_step,
    passes_agree,
    stable_step,
)
from hpcflow.qcd.gauge.paths import Links

_STAGES = (1 / 4, 0), (8 / 9, -17 / 9), (3 / 4, -1)
"""A stage's exponent is the first number times h Z, plus the second times the exponent of the stage before."""


@dataclass(frozen=True, eq=False)
class Flow:
    """What was measured at each flow `time`, and the `gauge` field at the last.

    `energy` and `plaquette` are means over all sites, and `charge` is a sum. `energy_by_time` and `charge_by_time` are
    the sums over each time slice, as [step, t].
    """

    time: NDArray[np.float64]
    energy: NDArray[np.float64]
    charge: NDArray[np.float64]
    plaquette: NDArray[np.float64]
    energy_by_time: NDArray[np.float64]
    charge_by_time: NDArray[np.float64]
    gauge: Gauge = field(metadata={"is_part": False, "on_request": True})


@job
def flow(
    gauge: Gauge,
    time: float,
    step: float | None = None,
    action: FlowAction = "wilson",
    blocks: Sequence[int] | None = None,
) -> Job[Flow]:
    """The gradient flow from 0 to exactly `time`, measured after every step.

    Without a `step`, the steps adapt so that the energy stays within 1e-5 of its value. The flowed links are the same,
    bit for bit, however the lattice is cut.
    """
    FLOW_TIME.check(time)
    check_choice("action", action, get_args(FlowAction))
    if step is not None:
        FLOW_STEP.check(step)
    gauge = yield from accept_gauge(gauge)
    saved = (yield Restore()) if time else None
    halvings, coarser = (int(saved["halvings"]), np.array(saved["coarser"])) if saved else (0, np.empty((2, 0)))
    while True:
        equation = _Equation(action, gauge.open_time, float(time), step and float(step), halvings)
        found = yield from _one_pass(equation, gauge, blocks, saved, {"halvings": halvings, "coarser": coarser})
        curve = np.array([found.time, found.energy])
        if step or (passes_agree(coarser, curve) if halvings else not magnifies_errors(found.time, found.plaquette)):
            return found
        halvings, coarser, saved = halvings + 1, curve, None
        del found


def _one_pass(
    equation: _Equation,
    gauge: Gauge,
    blocks: Sequence[int] | None,
    saved: Mapping[str, Any] | None,
    earlier_passes: Mapping[str, Any],
) -> Job[Flow]:
    """Integrate from the start, or from a `saved` checkpoint. Checkpoints also keep what `earlier_passes` left."""
    times, sums, size = np.zeros(1), np.empty((0, 3, gauge.dims[3])), FIRST_STEP
    if not equation.end:
        last = yield from compute.job(densities(gauge, gauge.open_time), "flow", (yield from cut(gauge.dims, blocks)))
    elif saved:
        gauge = Gauge(saved["links"], gauge.configuration, gauge.open_time)
        times, sums, size = np.array(saved["times"]), np.array(saved["sums"]), float(saved["size"])
    while times[-1] < equation.end:
        lazy = equation.integrated(gauge, len(times) - 1, times[-1], size)
        links, size, last, history = yield from compute.job(lazy, "flow", (yield from cut(gauge.dims, blocks)))
        gauge = Gauge(links, gauge.configuration, gauge.open_time)
        times, sums = np.concatenate([times, history[0][1:]]), np.concatenate([sums, history[1][1:]])
        if times[-1] < equation.end:
            yield Checkpoint({"links": gauge.links, "times": times, "sums": sums, "size": size, **earlier_passes})
    energy, charge, plaquettes = np.concatenate([sums, [last]]).transpose(1, 0, 2).copy()
    sites = math.prod(gauge.dims)
    equation.require_stability(times, plaquette := plaquettes.sum(1) / sites)
    return Flow(times, energy.sum(1) / sites, charge.sum(1), plaquette, energy, charge, gauge)


@dataclass(frozen=True)
class _Equation:
    """A flow up to the time `end`, with a fixed `step` or else with adaptive ones, halved so many times."""

    action: str
    open_time: bool
    end: float
    step: float | None
    halvings: int

    def integrated(self, U: Gauge, done: int, now: float, size: float) -> list[Any]:
        """The formula that goes on after `done` steps, until the end or a pause.

        It gives the links, the next step's size, the last `densities`, and the history of the times and densities.
        """
        start = {"links": U, "step": done, "time": now, "size": size, "sums": np.zeros((3, U.dims[3]))}
        most = count_flow_steps(self.end, self.step) if self.step else math.ceil(self.end / FIRST_STEP) + 1
        last, history = iterate(
            self._advance,
            start,
            most - done,
            until=lambda state: state["time"] >= self.end,
            record=lambda state: [state["time"], state["sums"]],
            pausable=True,
        )
        return [plain_array(last["links"]), last["size"], densities(last["links"], self.open_time), history]

    def _advance(self, state: dict[str, Any]) -> dict[str, Any]:
        """One step. It measures the links that it starts from, whose staples its first stage needs anyway."""
        U, done, size = state["links"], state["step"] + 1, state["size"]
        if self.step:
            later: Any = np.where(done < count_flow_steps(self.end, self.step), done * self.step, self.end)
        else:
            later = calculate(adaptive_time, state["time"], size, self.end)
        links, exponents = self._runge_kutta(U, h := later - state["time"])
        if not self.step:
            size = calculate(next_step, _products(*exponents[:2]), h, later, self.end, self.action, self.halvings)
        return {"links": links, "step": done, "time": later, "size": size, "sums": densities(U, self.open_time)}

    def _runge_kutta(self, U: Links, h: Numbers) -> tuple[Links, list[list[Expression]]]:
        """The links after a step h, and the exponents of each stage."""
        X: list[Any] = [0] * 4
        exponents = []
        for new, old in _STAGES:
            X = [new * h * force(U, mu, self.action, self.open_time) + old * X[mu] for mu in range(4)]
            U = [exp(X[mu]) @ U[mu] for mu in range(4)]
            exponents.append(X)
        return U, exponents

    def require_stability(self, times: NDArray[Any], plaquette: NDArray[Any]) -> None:
        """A step that is too long for a free field may still serve a rough one, as long as it smooths that."""
        falls = ~(np.diff(plaquette) > -1e-14)
        if self.step and self.step > (longest := stable_step(self.action)) and falls.any():
            raise ConvergenceError(
                f"the {self.action} flow is unstable with a step of {self.step:g}: the plaquette falls after the time "
                f"{times[falls.argmax()]:g}. Take a step below {math.floor(100 * longest) / 100}, or leave it out"
            )


def _products(first: Sequence[Expression], second: Sequence[Expression]) -> Any:
    """What `next_step` needs to know of the exponents of the first two stages."""
    change = [b - 5 / 3 * a for a, b in zip(first, second, strict=True)]
    pairs = (first, first), (first, change), (change, change)
    return np.stack([-trace(sum(a @ b for a, b in zip(*pair, strict=True))).real.mean() for pair in pairs])
