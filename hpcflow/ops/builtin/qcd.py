"""Lattice QCD: gauge fields, quark propagators and hadron correlators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd_arguments import (
    GAUGE_FILES,
    QUARK_FILES,
    Four,
    GaugeField,
    GivesGauge,
    GivesQuark,
    Quark,
    QuarkOrSource,
    WithAction,
    dims_of,
    gauge_facts,
    gauge_sketch,
    known,
    quark_facts,
    quark_sketch,
    sites_of,
    within,
)
from hpcflow.ops.builtin.qcd_files import LoadGauge as LoadGauge
from hpcflow.ops.builtin.qcd_files import LoadPropagator as LoadPropagator
from hpcflow.ops.core.arguments import Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd import argument_rules, quark_compatibility
from hpcflow.qcd.argument_rules import ALPHA, MAX_ITERATIONS, RHO, TOLERANCE, WIDTH, Solver, SourceKind
from hpcflow.validation import Arguments, Integer, Natural, Real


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
        return Cost(sites_of(self.gauge) * 5e-7, 2 * self.gauge.nbytes)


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
        return Cost(sites_of(self.gauge) * (1 + 1.5 * self.steps) * 1e-6, 3 * self.gauge.nbytes)


class Stout(_SmearsLinks, name="qcd.stout", runs="hpcflow.qcd:stout", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Smear the links as Morningstar and Peardon do."""

    rho: Annotated[float, within(RHO)]
    """The weight of each staple, usually near 0.1."""


class Ape(_SmearsLinks, name="qcd.ape", runs="hpcflow.qcd:ape", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Replace each link U by (1 - alpha) U plus alpha times the mean of its staples, projected to SU(3)."""

    alpha: Annotated[float, within(ALPHA)]
    """The weight of all the staples together, usually near 0.5."""


Width: TypeAlias = Annotated[float, within(WIDTH)]


class Smearing(Arguments):
    width: Width
    steps: Natural | None = None


class MakeSource(HasPlannerHooks, name="qcd.source", runs="hpcflow.qcd:source", gives="source", bulky=True):
    """Twelve spin-colour sources on one time slice."""

    gauge: GaugeField
    at: Annotated[list[Natural], Field(min_length=4, max_length=4)] = Field([0, 0, 0, 0])
    """The site x, y, z, t. Correlators count their time and their phases from it."""
    smear: Smearing | None = None
    """`{width, steps}` of Gaussian smearing. Take at least 1.5 width^2 steps. A width of 0 smears nothing."""
    kind: SourceKind = "point"
    """A `wall` fills the time slice, and `z2` gives each of its sites a random sign."""
    seed: Natural | None = None
    """Of the `z2` noise."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        at, kind, seed = known(arguments.get("at", [0] * 4)), arguments.get("kind", "point"), arguments.get("seed")
        return {"origin": at and tuple(at), "source": known([kind, seed]) and argument_rules.source_name(kind, seed)}

    def mistakes(self) -> Iterator[Mistake]:
        if dims := dims_of(self.gauge):
            yield from checked("at", extents.site, self.at, dims)
        if self.smear:
            yield from checked("smear", argument_rules.check_smearing, self.smear.width, self.smear.steps)
        yield from checked("kind" if self.seed is None else "seed", argument_rules.check_source, self.kind, self.seed)

    def sketch(self) -> Sketch:
        return quark_sketch(dims_of(self.gauge), "source")

    def cost(self, workers: int) -> Cost:
        space = math.prod((dims_of(self.gauge) or [0])[:3])
        return Cost(
            space * (1 + 0.2 * ((self.smear and self.smear.steps) or 0)) * 1e-6, self.gauge.nbytes + space * 3500
        )


class SolvePropagator(
    WithAction,
    name="qcd.propagator",
    runs="hpcflow.qcd:propagator",
    gives="propagator",
    bulky=True,
    version=2,
    exports=QUARK_FILES,
):
    """Solve the Dirac equation for twelve sources. `.iterations` and `.residual` are the largest over them."""

    source: QuarkOrSource
    tolerance: Annotated[float, within(TOLERANCE)] = 1e-10
    """Bounds the true |M x - b| / |b| of every right-hand side, in double precision."""
    solver: Solver = "auto"
    """`auto` takes BiCGStab, and CG where that does not converge."""
    max_iterations: Unkeyed[Annotated[int, within(MAX_ITERATIONS, Integer)]] = 10_000
    """A solve that needs more fails."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from (found := list(self._mistakes("source", self.source)))
        if not found and (dims := dims_of(self.gauge)):
            yield from checked("gauge", self.action().check_lattice, dims[3])
            if dims[3] > 2 and self.source.kind == "source" and (origin := self.source.facts.get("origin")):
                yield from checked("source", self.action().check_source_time, origin[3], dims[3])

    def cost(self, workers: int) -> Cost:
        from hpcflow.qcd.solvers.solve import least_solve_bytes

        dims = dims_of(self.gauge)
        memory = self.gauge.nbytes + least_solve_bytes(dims, self.action(), self.solver) if dims else 0
        return Cost(sites_of(self.gauge) * 200 * 1e-6, memory, "at 200 iterations", iterations=200, spread=self.spread)


class Dslash(
    WithAction,
    name="qcd.dslash",
    runs="hpcflow.qcd:dslash",
    gives="propagator",
    bulky=True,
    version=2,
    exports=QUARK_FILES,
):
    """Apply the Dirac operator M to each of the twelve fields of a source or a propagator."""

    quark: QuarkOrSource

    def mistakes(self) -> Iterator[Mistake]:
        return self._mistakes("quark", self.quark)

    def cost(self, workers: int) -> Cost:
        from hpcflow.qcd.fermions.apply import dslash_bytes

        dims = dims_of(self.gauge)
        memory = self.gauge.nbytes + self.sketch().nbytes + dslash_bytes(dims, self.action()) if dims else 0
        return Cost(sites_of(self.gauge) * 8e-6, memory, spread=self.spread)


class Smear(
    GivesQuark, name="qcd.smear", runs="hpcflow.qcd:smear", gives="propagator", bulky=True, exports=QUARK_FILES
):
    """Smear a propagator at the sink by (1 + width^2/(4 steps) L)^steps, with L the covariant Laplacian in space."""

    gauge: GaugeField
    quark: Quark
    width: Width
    """A width of 0 smears nothing."""
    steps: Natural | None = None
    """Take at least 1.5 width^2."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return dict(arguments["quark"].facts)

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked("steps", argument_rules.check_smearing, self.width, self.steps)
        yield from checked(
            "quark", argument_rules.check_same_lattice, gauge=dims_of(self.gauge), quark=dims_of(self.quark)
        )

    def sketch(self) -> Sketch:
        return quark_sketch(dims_of(self.quark))

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.quark) * (2 + (self.steps or 0)) * 1e-6, self.gauge.nbytes + 2 * self.quark.nbytes)


class _Correlator(Op):
    quark: Quark
    momentum: list[Integer] | list[list[Integer]] = Field([0, 0, 0])
    """Three integers n, for exp(-2 pi i n.(x - x_source)/L). A list of such adds a dimension before time."""

    def _momentum_mistakes(self, *quarks: Sketch) -> Iterator[Mistake]:
        return checked("momentum", quark_compatibility.check_momentum, self.momentum, *map(quark_facts, quarks))

    def _sketch(self, **labels: list[Any]) -> Sketch:
        if (momenta := extents.momenta(self.momentum)).ndim == 2:
            labels["momentum"] = [" ".join(map(str, n)) for n in momenta.tolist()]
        shape = self.quark.shape and (*map(len, labels.values()), self.quark.shape[0])
        return Sketch("array", shape, "complex128", axes=(*labels, "t"), labels=labels)


class Meson(_Correlator, name="qcd.meson", runs="hpcflow.qcd:meson", gives="array"):
    """The complex correlator C(t) of antiquark Gamma quark, with t counted from the source."""

    antiquark: Quark | None = None
    """Another propagator from the same source and gauge configuration. By default the quark."""
    gamma: str | Integer | list[str | Integer] = "g5"
    """`g5`, `identity`, `gx`, `gxg5`, `gxgy` and so on, or `gi` for the mean over x, y and z. A list, or `all`
    for the 16 channels, adds a first dimension. A channel that a twisted mass changes is written as `twisted_gi`,
    which says that it is in the twisted basis."""

    def mistakes(self) -> Iterator[Mistake]:
        quarks = self.quark, self.antiquark or self.quark
        yield from self._momentum_mistakes(*quarks)
        yield from checked("gamma", quark_compatibility.check_basis, self.gamma, *map(quark_facts, quarks))
        yield from checked("antiquark", quark_compatibility.check_pair, *map(quark_facts, quarks))
        other = self.antiquark and dims_of(self.antiquark)
        yield from checked("antiquark", argument_rules.check_same_lattice, quark=dims_of(self.quark), antiquark=other)

    def sketch(self) -> Sketch:
        names = [name for name, _ in argument_rules.meson_channels(self.gamma)]
        return self._sketch(gamma=names) if isinstance(self.gamma, list) or len(names) > 1 else self._sketch()

    def cost(self, workers: int) -> Cost:
        matrices = sum(len(members) for _, members in argument_rules.meson_channels(self.gamma))
        return Cost(sites_of(self.quark) * (2 + matrices) * 1e-7, self.quark.nbytes * (2 if self.antiquark else 1))


class Nucleon(_Correlator, name="qcd.nucleon", runs="hpcflow.qcd:nucleon", gives="array"):
    """The complex correlator C(t) of u (u^T C g5 d) with positive parity, with t counted from the source."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from self._momentum_mistakes(self.quark)
        yield from checked("quark", quark_compatibility.check_nucleon, quark_facts(self.quark))

    def sketch(self) -> Sketch:
        return self._sketch()

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.quark) * 2e-6, self.quark.nbytes)
