"""The ops for Wilson and Polyakov loops, HYP smearing and gauge fixing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd.arguments import (
    GAUGE_FILES,
    Four,
    GaugeField,
    GivesGauge,
    dims_of,
    gauge_facts,
    gauge_sketch,
    known,
    sites_of,
    within,
)
from hpcflow.ops.core.arguments import Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd.argument_rules import ALPHA
from hpcflow.qcd.gauge.argument_rules import GAUGE_TOLERANCE, HYP_ALPHAS, OVERRELAXATION, GaugeCondition, loop_sides
from hpcflow.validation import Count, Natural

_Sides: TypeAlias = Annotated[list[Count], Field(min_length=1)] | Count


class WilsonLoops(Op, name="qcd.wilson_loops", runs="hpcflow.qcd:wilson_loops", gives="array"):
    """Re tr / 3 of rectangles in space and time, as `[r, t]`: the mean over all places and the spatial directions."""

    gauge: GaugeField
    r: _Sides
    """The lengths in space."""
    t: _Sides
    """The lengths in time."""

    def mistakes(self) -> Iterator[Mistake]:
        if dims := dims_of(self.gauge):
            yield from checked("r", loop_sides, "r", self.r, min(dims[:3]))
            yield from checked("t", loop_sides, "t", self.t, dims[3])

    def sketch(self) -> Sketch:
        r, t = loop_sides("r", self.r, None), loop_sides("t", self.t, None)
        return Sketch("array", (len(r), len(t)), "float64", axes=("r", "t"), labels={"r": r, "t": t})

    def cost(self, workers: int) -> Cost:
        r, t = map(max, self.sketch().labels.values())
        return Cost(sites_of(self.gauge) * r * (t + 1) * 2e-7, round(1.75 * self.gauge.nbytes))


class PolyakovLoop(Op, name="qcd.polyakov_loop", runs="hpcflow.qcd:polyakov_loop", gives="array"):
    """The mean of tr / 3 of the line that winds once around the lattice: a complex number."""

    gauge: GaugeField
    direction: Literal["x", "y", "z", "t", 0, 1, 2, 3] = "t"

    def sketch(self) -> Sketch:
        return Sketch.number("complex128")

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.gauge) * 2e-8, round(1.05 * self.gauge.nbytes))


class Hyp(GivesGauge, name="qcd.hyp", runs="hpcflow.qcd:hyp", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Smear the links within their hypercubes, as Hasenfratz and Knechtli do."""

    gauge: GaugeField
    alpha: list[Annotated[float, within(ALPHA)]] = Field(list(HYP_ALPHAS), min_length=3, max_length=3)
    """The weights of the staples, from the outermost level to the innermost. HYP2 has `[1, 1, 0.5]`."""
    steps: Natural = 1
    """How many times to smear."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return gauge_facts(arguments["gauge"])

    def sketch(self) -> Sketch:
        return gauge_sketch(dims_of(self.gauge))

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.gauge) * self.steps * 2.5e-5, round((3.5 + (self.steps > 1)) * self.gauge.nbytes))


class FixGauge(
    GivesGauge, name="qcd.fix_gauge", runs="hpcflow.qcd:fix_gauge", gives="gauge", bulky=True, exports=GAUGE_FILES
):
    """Transform a field to Coulomb or Landau gauge. It is an error if that does not converge.

    Quarks on the result cannot be contracted with those on the original, but statistics count both as one sample.
    """

    gauge: GaugeField
    kind: GaugeCondition
    tolerance: Annotated[float, within(GAUGE_TOLERANCE)] = 1e-14
    """Bounds the mean of tr(D D^dagger)/3, where D is the divergence of the traceless part of (U - U^dagger)/2i."""
    max_sweeps: Count = 100_000
    overrelaxation: Annotated[float, within(OVERRELAXATION)] | None = None
    """From 1 to below 2. By default it is 1.7, and more on large lattices. Another may lead to another Gribov copy."""
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into. The field does not depend on it."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The `links` stay the original's, which makes it the same sample."""
        gauge = arguments["gauge"]
        settings = [known(arguments.get(name)) for name in ("kind", "tolerance", "overrelaxation")]
        return {**gauge_facts(gauge), "configuration": f"{gauge.origin} fixed with {settings}"}

    def mistakes(self) -> Iterator[Mistake]:
        if dims := dims_of(self.gauge):
            yield from checked("gauge", extents.check_even, dims, "gauge fixing")
            yield from checked("blocks", extents.check_blocks, self.blocks or [1] * 4, dims)

    def sketch(self) -> Sketch:
        return gauge_sketch(dims_of(self.gauge))

    def cost(self, workers: int) -> Cost:
        sweeps = min(self.max_sweeps, 60 * max((dims_of(self.gauge) or [0])[: 3 + (self.kind == "landau")]))
        return Cost(sites_of(self.gauge) * sweeps * 4e-7, round(2.25 * self.gauge.nbytes))
