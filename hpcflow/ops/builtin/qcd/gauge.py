"""The ops that make, smear and measure gauge fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any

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
    sites_of,
    within,
)
from hpcflow.ops.core.arguments import Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd import argument_rules
from hpcflow.qcd.argument_rules import ALPHA, RHO
from hpcflow.validation import Natural, Real


class Generate(GivesGauge, name="qcd.generate", runs="hpcflow.qcd:generate", gives="gauge", exports=GAUGE_FILES):
    """Make a quenched gauge field: a start, and then heatbath sweeps with the Wilson action."""

    dims: Four | None = None
    """The extents x, y, z and t. Not needed if `start` is a field."""
    seed: Natural | None = None
    """Needed for anything random. Leave it out to go on with the random numbers of a `start` that this op made."""
    start: Annotated[Sketch, Takes("gauge", "text")] = Field("cold", validate_default=True)
    """`cold` (identities), `hot` (random), `weak` (near the identity), or a gauge field to go on from."""
    beta: Real | None = None
    """The coupling, 6/g^2."""
    sweeps: Natural | None = None
    """Needed with `beta`. Each updates every link once by heatbath, and then `overrelaxation` times by reflection."""
    overrelaxation: Natural = 4
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into. The field does not depend on it."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """Without sweeps, a field that goes on from another is the same configuration."""
        start = arguments.get("start")
        is_copy = isinstance(start, Sketch) and start.kind == "gauge" and not arguments.get("sweeps")
        return gauge_facts(arguments["start"]) if is_copy else {}

    def mistakes(self) -> Iterator[Mistake]:
        start = self.start.value if self.start.kind == "text" else dims_of(self.start) or self.dims
        if start is not None:
            settings = (self.dims, self.seed, start, self.beta, self.sweeps, self.overrelaxation)
            at = "start" if isinstance(start, str) and start not in argument_rules.STARTS else None
            yield from checked(at, argument_rules.check_generation, *settings)
        if self.start.kind == "gauge" and self.start.parts is not None:
            generated = "random_state" in self.start.parts
            yield from checked(None, argument_rules.check_continuation, self.seed, self.sweeps, generated)
        if self.blocks and (dims := dims_of(self.sketch())):
            yield from checked("blocks", extents.check_blocks, self.blocks, dims)

    def sketch(self) -> Sketch:
        return replace(gauge_sketch(self.dims or dims_of(self.start)), parts={"random_state": Sketch()})

    def cost(self, workers: int) -> Cost:
        field, sweeps = self.sketch(), (self.sweeps or 0) * (3 + self.overrelaxation)
        return Cost(sites_of(field) * (2 + 0.7 * sweeps) * 1e-6, field.nbytes * (3 if sweeps else 1))


class MeasurePlaquette(Op, name="qcd.plaquette", runs="hpcflow.qcd:plaquette", gives="plaquette"):
    """The averages of Re tr / 3: the plaquette's `.mean`, `.spatial` and `.temporal`, and the `.link_trace`."""

    gauge: GaugeField

    def sketch(self) -> Sketch:
        return Sketch("plaquette", parts=dict.fromkeys(("mean", "spatial", "temporal", "link_trace"), Sketch.number()))

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.gauge) * 5e-7, self.gauge.nbytes)


class _SmearsLinks(GivesGauge):
    gauge: GaugeField
    steps: Natural = 1
    """How many times to smear."""
    directions: str | list[str | Natural] = "all"
    """`all`, `spatial`, or a list such as `[x, y, t]`. The other links are neither changed nor used."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return gauge_facts(arguments["gauge"])

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked("directions", argument_rules.smeared_axes, self.directions)

    def sketch(self) -> Sketch:
        return gauge_sketch(dims_of(self.gauge))

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.gauge) * (1 + 1.5 * self.steps) * 1e-6, (2 + (self.steps > 1)) * self.gauge.nbytes)


class Stout(_SmearsLinks, name="qcd.stout", runs="hpcflow.qcd:stout", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Smear the links as Morningstar and Peardon do."""

    rho: Annotated[float, within(RHO)]
    """The weight of each staple, usually near 0.1."""


class Ape(_SmearsLinks, name="qcd.ape", runs="hpcflow.qcd:ape", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Replace each link U by (1 - alpha) U plus alpha times the mean of its staples, projected to SU(3)."""

    alpha: Annotated[float, within(ALPHA)]
    """The weight of all the staples together, usually near 0.5."""
