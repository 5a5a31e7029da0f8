"""The ops that make sources and propagators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd.arguments import (
    QUARK_FILES,
    GaugeField,
    GivesQuark,
    Quark,
    QuarkOrSource,
    Three,
    WithAction,
    dims_of,
    gauge_facts,
    known,
    quark_facts,
    quark_sketch,
    sites_of,
    source_sketch,
    within,
)
from hpcflow.ops.core.arguments import Unkeyed, UnkeyedAtDefault
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd import argument_rules, quark_compatibility
from hpcflow.qcd.argument_rules import MAX_ITERATIONS, TOLERANCE, WIDTH, Solver, SourceKind
from hpcflow.validation import Arguments, Integer, Natural

Width: TypeAlias = Annotated[float, within(WIDTH)]


class Smearing(Arguments):
    width: Width
    steps: Natural | None = None
    momentum: Three | None = None


class MakeSource(HasPlannerHooks, name="qcd.source", runs="hpcflow.qcd:source", gives="source", bulky=True):
    """Twelve spin-colour sources on one time slice."""

    gauge: GaugeField
    at: Annotated[list[Natural], Field(min_length=4, max_length=4)] = Field([0, 0, 0, 0])
    """The site x, y, z, t. Correlators count their time and their phases from it."""
    smear: Smearing | None = None
    """`{width, steps}` of Gaussian smearing, with a `momentum` for momentum smearing. Take at least 1.5 width^2 steps.
    A width of 0 smears nothing."""
    kind: SourceKind = "point"
    """A `wall` fills the time slice, and `z2` gives each of its sites a random sign."""
    seed: Natural | None = None
    """Of the `z2` noise."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        at, kind, seed = known(arguments.get("at", [0] * 4)), arguments.get("kind", "point"), arguments.get("seed")
        smear = arguments.get("smear")
        is_known = smear is None or isinstance(smear, Smearing)  # It is neither while an argument waits for a step.
        return {
            "origin": at and tuple(at),
            "source": known([kind, seed]) and argument_rules.source_name(kind, seed),
            "source_smearing": argument_rules.smearing_name(smear and dict(smear)) if is_known else None,
        }

    def as_earlier_version(self) -> tuple[int, Mapping[str, Any]] | None:
        """A smearing without a momentum keeps the key that it had before it could have one."""
        if self.smear is None or self.smear.momentum is not None:
            return None
        return self.declared.version, {"smear": {"width": self.smear.width, "steps": self.smear.steps}}

    def mistakes(self) -> Iterator[Mistake]:
        if dims := dims_of(self.gauge):
            yield from checked("at", extents.site, self.at, dims)
        if self.smear:
            yield from checked("smear", argument_rules.check_smearing, **dict(self.smear))
        yield from checked("kind" if self.seed is None else "seed", argument_rules.check_source, self.kind, self.seed)

    def sketch(self) -> Sketch:
        return source_sketch(dims_of(self.gauge))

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
        if not found:
            solve = quark_facts(self.source), self.action(), gauge_facts(self.gauge).get("configuration")
            yield from checked("source", quark_compatibility.check_backward_solve, *solve)
            dims, origin = dims_of(self.gauge), self.source.facts.get("origin")
            if dims and origin and self.source.kind == "source":
                yield from checked("source", self.action().check_time, origin[3], dims[3])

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
    momentum: UnkeyedAtDefault[Three | None] = None
    """For momentum smearing: the quark's momentum that is damped least, in units of 2 pi / L."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        return dict(arguments["quark"].facts) | ({"smeared": True} if known(arguments["width"]) else {})

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked("steps", argument_rules.check_smearing, self.width, self.steps, self.momentum)
        yield from checked(
            "quark", argument_rules.check_same_lattice, gauge=dims_of(self.gauge), quark=dims_of(self.quark)
        )

    def sketch(self) -> Sketch:
        return quark_sketch(dims_of(self.quark))

    def cost(self, workers: int) -> Cost:
        steps = (self.steps or 0) if self.width else 0
        fields = 1 + min(steps, 2)  # The input, and the two fields between which the steps alternate.
        return Cost(sites_of(self.quark) * (2 + steps) * 1e-6, self.gauge.nbytes + fields * self.quark.nbytes)
