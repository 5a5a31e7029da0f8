"""The ops of the gradient flow."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd.arguments import Four, GaugeField, dims_of, gauge_facts, gauge_sketch, sites_of, within
from hpcflow.ops.builtin.qcd.gauge import Generate
from hpcflow.ops.builtin.stats_arguments import Resampled, estimate_sketch
from hpcflow.ops.core.arguments import Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.plots import Plot, Series
from hpcflow.ops.core.sketch import ADAPTIVE_STEP, Sketch
from hpcflow.qcd.gauge.argument_rules import FLOW_STEP, FLOW_TIME, REFERENCE, FlowAction, count_flow_steps
from hpcflow.validation import Natural

_SECONDS = {"wilson": 4e-6, "symanzik": 1.8e-5, "zeuthen": 2e-5}
"""For a step at one site."""
_FIELDS = {"wilson": 3.5, "symanzik": 3.5, "zeuthen": 3.9}
"""The memory of a flow in gauge fields, with its input."""


class GradientFlow(Op, name="qcd.flow", runs="hpcflow.qcd:flow", gives="flow", bulky=True):
    """The gradient flow, with the `.time`, `.energy`, `.charge` and `.plaquette` at its start and after each step.

    `.energy_by_time` and `.charge_by_time` are sums over each time slice, as `[step, t]`. `.gauge` is the flowed field,
    which only those get that name it, and which an output can write as a gauge file.
    """

    exported_as: ClassVar[Mapping[str, type[Op]]] = {"gauge": Generate}

    gauge: GaugeField
    time: Annotated[float, within(FLOW_TIME)]
    """The flow time t/a^2 at the end. With 0, the field is only measured."""
    step: Annotated[float, within(FLOW_STEP)] | None = None
    """A fixed step of Luescher's third-order scheme. Without it, steps adapt to keep the energy within 1e-5."""
    action: FlowAction = "wilson"
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into. The flowed field does not depend on it."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.step:
            yield from checked("step", count_flow_steps, self.time, self.step)
        if self.blocks and (dims := dims_of(self.gauge)):
            yield from checked("blocks", extents.check_blocks, self.blocks, dims)

    def sketch(self) -> Sketch:
        dims, shape = dims_of(self.gauge), (count_flow_steps(self.time, self.step) + 1,) if self.step else None
        step = ADAPTIVE_STEP if self.time and not self.step else "step"
        each_step = Sketch("array", shape, "float64", axes=(step,))
        each_slice = Sketch("array", shape and dims and (*shape, dims[3]), "float64", axes=(step, "t"))
        parts = dict.fromkeys(("time", "energy", "charge", "plaquette"), each_step)
        parts |= dict.fromkeys(("energy_by_time", "charge_by_time"), each_slice)
        flowed = replace(gauge_sketch(dims), facts=gauge_facts(self.gauge), on_request=True)
        return Sketch("flow", parts=parts | {"gauge": flowed})

    def cost(self, workers: int) -> Cost:
        adaptive = 30 * math.log1p(10 * self.time) + 8 * self.time
        steps = count_flow_steps(self.time, self.step) if self.step else adaptive
        seconds = sites_of(self.gauge) * (1e-6 + steps * _SECONDS[self.action])
        return Cost(seconds, round(self.gauge.nbytes * (_FIELDS[self.action] if self.time else 1)))

    @classmethod
    def plot(cls, result: Any) -> Plot:
        curve = Series(result.time**2 * result.energy, result.time, style="line")
        return Plot([curve], x_label="flow time t", y_label="t² E")


class SetScales(Resampled, name="qcd.scales", runs="hpcflow.qcd:scales", gives="scales"):
    """The scales `.t0` and `.w0` of an ensemble in lattice units, each with a `.value` and an `.error`.

    `.t2_energy` is the mean of t^2 E at each `.time`. `stats.derive` takes these with all their correlations.
    """

    argument: ClassVar[str] = "flow"

    flow: Annotated[Sketch, Takes("list")]
    """The results of `qcd.flow`, gathered with `over`. Their steps may differ."""
    reference: Annotated[float, within(REFERENCE)] = 0.3
    """The value of t^2 E at t0, and of t d(t^2 E)/dt at w0^2."""
    margin: Natural | None = None
    """The time slices to leave out at each end: by default a quarter of an open lattice, and none of a periodic one."""

    def sketch(self) -> Sketch:
        scale, curve = estimate_sketch(Sketch.number()), Sketch("array", None, "float64", axes=("step",))
        return Sketch("scales", parts={"t0": scale, "w0": scale, "time": curve, "t2_energy": estimate_sketch(curve)})

    @classmethod
    def plot(cls, result: Any) -> Plot:
        import numpy as np

        time, curve = result.time, result.t2_energy
        slope = time * np.gradient(curve.value, time, edge_order=2)
        at_t0, at_w0 = [result.t0.value], [result.w0.value**2]
        series = [
            Series(curve.value, time, curve.error, "t² E", "line"),
            Series(slope, time, label="t d(t² E)/dt", style="line"),
            Series(np.interp(at_t0, time, curve.value), at_t0, label=f"t0 = {result.t0}"),
            Series(np.interp(at_w0, time, slope), at_w0, label=f"w0², with w0 = {result.w0}"),
        ]
        return Plot(series, x_label="flow time t")
