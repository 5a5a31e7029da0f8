"""The argument types, sketches and base classes that the lattice ops share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

from pydantic import Field, GetPydanticSchema

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.core.arguments import Takes, Unkeyed, UnkeyedAtDefault
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.program import Resources
from hpcflow.program.spreading import Spread
from hpcflow.qcd import argument_rules
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import KAPPA, NU, POLICIES, XI, NumberRange, TimeBoundary
from hpcflow.qcd.io.propagator_headers import QUARK_AXES
from hpcflow.qcd.quark_compatibility import QuarkFacts
from hpcflow.validation import Arguments, Count, Real

GaugeField: TypeAlias = Annotated[Sketch, Takes("gauge")]
Quark: TypeAlias = Annotated[Sketch, Takes("propagator")]
QuarkOrSource: TypeAlias = Annotated[Sketch, Takes("source", "propagator")]
Three: TypeAlias = Annotated[list[Real], Field(min_length=3, max_length=3)]
Four: TypeAlias = Annotated[list[Count], Field(min_length=4, max_length=4)]

GAUGE_FILES = (".ildg", ".lime", ".nersc", ".openqcd")
QUARK_FILES = (".scidac", ".lime")


def within(bounds: NumberRange, number: Any = Real) -> GetPydanticSchema:
    """Makes an argument a `number` within the library's bounds.

    The bounds go before the number's own validators, because only there does pydantic put them in the JSON schema.
    """
    base, *validators = get_args(number)
    bounded = Annotated[base, Field(ge=bounds.ge, gt=bounds.gt, le=bounds.le, lt=bounds.lt), *validators]  # type: ignore[valid-type]
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(bounded))


def dims_of(field: Sketch) -> tuple[int, ...] | None:
    return field.shape and field.shape[3::-1]


def sites_of(field: Sketch) -> int:
    return math.prod(dims_of(field) or [0])


def gauge_sketch(dims: Sequence[int] | None) -> Sketch:
    shape = None if dims is None else (*reversed(dims), 4, 3, 3)
    return Sketch("gauge", shape, "complex128", {}, ("t", "z", "y", "x", "mu", "row", "column"))


def quark_sketch(dims: Sequence[int] | None) -> Sketch:
    parts = {"iterations": Sketch.number("int64"), "residual": Sketch.number()}
    return Sketch(
        "propagator", None if dims is None else (*reversed(dims), 4, 4, 3, 3), "complex128", parts, QUARK_AXES
    )


class _SourceSketch(Sketch):
    """A source has the shape of a propagator, but holds only one time slice."""

    @property
    def nbytes(self) -> int:
        return super().nbytes // self.shape[0] if self.shape else 0


def source_sketch(dims: Sequence[int] | None) -> Sketch:
    return _SourceSketch("source", quark_sketch(dims).shape, "complex128", {}, QUARK_AXES)


def known(argument: Any) -> Any:
    """An argument's value, or None if it waits for another step."""
    items = argument.values() if isinstance(argument, dict) else argument if isinstance(argument, list) else [argument]
    return None if any(isinstance(item, Sketch) for item in items) else argument


def gauge_facts(gauge: Sketch) -> Mapping[str, Any]:
    """What the planner knows of which configuration a gauge field is.

    `links` is the key of the step that made the unsmeared field. `configuration` is the same, or None if a user's own
    code made the field, which may be a copy of another. `open_time` is true if the field is known to be open.
    """
    open_time = (gauge.parts or {}).get("open_time", Sketch()).value
    return gauge.facts or {"links": gauge.origin, "configuration": links_key(gauge), "open_time": open_time}


def links_key(gauge: Sketch) -> str | None:
    """The key of the step that made these very links, or None if a user's own code did."""
    return gauge.origin if gauge.kind == "gauge" else None


def quark_facts(quark: Sketch) -> QuarkFacts:
    return QuarkFacts(*(quark.facts.get(fact.name) for fact in fields(QuarkFacts)))


class GivesGauge(HasPlannerHooks):
    """An op whose result is a gauge field, which an output can write as a gauge file."""

    @classmethod
    def export(cls, result: Any, path: Path, extension: str) -> None:
        from hpcflow.program.driver.in_process import run_inline
        from hpcflow.qcd import save

        run_inline(save.job(result, path, "ildg" if extension == ".lime" else extension[1:]))


class GivesQuark(HasPlannerHooks):
    """An op whose result is a propagator, which an output can write as a SciDAC file."""

    @classmethod
    def export(cls, result: Any, path: Path, extension: str) -> None:
        from hpcflow.program.driver.in_process import run_inline
        from hpcflow.qcd import save_propagator

        run_inline(save_propagator.job(result, path, "scidac"))


class Clover(Arguments):
    spatial: Real
    temporal: Real


class Anisotropy(Arguments):
    xi: Annotated[float, within(XI)]
    nu: Annotated[float, within(NU)]


class WithAction(GivesQuark):
    gauge: GaugeField
    kappa: Annotated[float, within(KAPPA)] | None = None
    """The hopping parameter. Give this or `mass`."""
    mass: Real | None = None
    """The bare mass, 1/(2 kappa) - 4."""
    csw: Real | Clover = 0.0
    """The clover coefficient, or `{spatial, temporal}`."""
    twisted_mass: Real = 0.0
    """Adds i twisted_mass g5."""
    anisotropy: Anisotropy | None = None
    """`{xi, nu}`: the bare anisotropy and the speed of light."""
    time_boundary: TimeBoundary = "antiperiodic"
    """The hop across it is multiplied by -1, 1 or 0. With `openqcd`, quarks vanish on the first and last slices."""
    cf: UnkeyedAtDefault[Real] = 1.0
    """openQCD's boundary coefficient cF, for `time_boundary: openqcd`."""
    boundary_twist: UnkeyedAtDefault[Three | None] = None
    """Three numbers that add to the quark's momentum, in units of 2 pi / L. The fields stay periodic in space."""
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into."""
    policy: Unkeyed[str] = "auto"
    """How the halo is exchanged: `fused`, `threaded`, `by-dimension` or `blocking`, with an optional `/TRANSPORT`."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        quark = arguments["source" if "source" in arguments else "quark"]
        action = {name: known(cls._given(arguments, name)) for name in ("time_boundary", "twisted_mass")}
        solve = {"action": cls._action_of(arguments), "solved_on": links_key(arguments["gauge"]), "smeared": None}
        return {**quark.facts, **gauge_facts(arguments["gauge"]), **action, **solve}

    @classmethod
    def _action_of(cls, arguments: Mapping[str, Any]) -> Action | None:
        """None while one of its parameters waits for another step."""
        given = {part.name: cls._given(arguments, part.name) for part in fields(Action)}
        given = {name: dict(value) if isinstance(value, Arguments) else value for name, value in given.items()}
        return Action(**given) if all(value is None or known(value) is not None for value in given.values()) else None

    @classmethod
    def version_for(cls, arguments: Mapping[str, Any]) -> int:
        """Version 2 changed only the clover term's temporal planes at an open boundary."""
        csw = cls._given(arguments, "csw")
        temporal = dict(csw)["temporal"] if isinstance(csw, Clover | dict) else csw
        return 2 if known(cls._given(arguments, "time_boundary")) in ("open", None) and temporal != 0 else 1

    @classmethod
    def _given(cls, arguments: Mapping[str, Any], name: str) -> Any:
        return arguments.get(name, cls.model_fields[name].default)

    def action(self) -> Action:
        csw = (self.csw.spatial, self.csw.temporal) if isinstance(self.csw, Clover) else self.csw
        anisotropy = (self.anisotropy.xi, self.anisotropy.nu) if self.anisotropy else None
        twist = tuple(self.boundary_twist) if self.boundary_twist else None
        return Action(self.kappa, self.mass, csw, self.twisted_mass, anisotropy, self.time_boundary, self.cf, twist)

    def spread(self, resources: Resources) -> Spread:
        """What the Dirac operator takes of these workers, for twelve right-hand sides."""
        from hpcflow.qcd.fermions.operator import decompose, dirac_work

        if (dims := dims_of(self.gauge)) is None:
            return Spread(1, 1)
        return dirac_work(dims, 12, resources.device).spread(resources, decompose(dims, self.blocks, resources, 12))

    def _mistakes(self, name: str, quark: Sketch) -> Iterator[Mistake]:
        yield from (found := list(checked("mass" if self.mass is not None else None, self.action)))
        yield from checked(name, argument_rules.check_same_lattice, gauge=dims_of(self.gauge), **{name: dims_of(quark)})
        yield from checked("policy", argument_rules.check_choice, "policy", self.policy, POLICIES)
        if dims := dims_of(self.gauge):
            yield from checked("gauge", extents.check_even, dims, "the Dirac operator")
            yield from checked("blocks", extents.check_blocks, self.blocks or [1] * 4, dims)
            if not found:
                is_open = bool(gauge_facts(self.gauge).get("open_time"))
                yield from checked("gauge", self.action().check_lattice, dims[3], is_open)

    def sketch(self) -> Sketch:
        return quark_sketch(dims_of(self.gauge))

    def arguments(self) -> dict[str, Any]:
        action = self.action()
        others = {name: value for name, value in super().arguments().items() if name not in vars(action)}
        return others | {"action": action}
