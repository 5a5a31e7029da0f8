"""The ops that contract propagators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeAlias

from pydantic import Field, ValidationInfo

from hpcflow.errors import InputError, Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd.arguments import (
    GaugeField,
    Quark,
    dims_of,
    gauge_facts,
    known,
    links_key,
    quark_facts,
    sites_of,
    source_sketch,
)
from hpcflow.ops.builtin.qcd.quarks import Smearing
from hpcflow.ops.core.arguments import Takes, UnkeyedAtDefault
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd import argument_rules, quark_compatibility
from hpcflow.qcd.hadrons import operators
from hpcflow.qcd.quark_compatibility import QuarkFacts, Sequential
from hpcflow.validation import Integer, Natural


class TakesByFlavour(Takes):
    """As `Takes`, but it also allows a mapping of such results."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return super().__get_pydantic_json_schema__(schema, handler) | {"x-takes": [*self.kinds, "mapping"]}

    def _check(self, value: Any, info: ValidationInfo) -> Any:
        check = super()._check
        return {name: check(x, info) for name, x in value.items()} if isinstance(value, dict) else check(value, info)


Quarks: TypeAlias = Annotated[Sketch | dict[str, Sketch], TakesByFlavour("propagator")]
Gammas: TypeAlias = str | Integer | list[str | Integer]


def _facts_of(quarks: Mapping[str, Sketch]) -> dict[str, QuarkFacts]:
    return {flavour: quark_facts(quark) for flavour, quark in quarks.items()}


def _distinct(quarks: Quarks) -> list[Sketch]:
    """The propagators that a step holds in memory."""
    given = quarks.values() if isinstance(quarks, dict) else [quarks]
    return list({quark.origin or id(quark): quark for quark in given}.values())


def _lattice_mistakes(argument: str, **fields: Sketch | None) -> Iterator[Mistake]:
    dims = {name: dims_of(field) for name, field in fields.items() if field}
    return checked(argument, argument_rules.check_same_lattice, **dims)


def _correlator_sketch(quark: Sketch, momentum: Any, **names: Any) -> Sketch:
    """`names` has the arguments that add an axis if they name several things."""
    labels: dict[str, list[str]] = {}
    for argument, given in names.items():
        if given is not None and argument_rules.adds_axis(given):
            is_spin = argument != "hadron"
            labels[argument] = [name for name, _ in argument_rules.channels_of(given, argument)] if is_spin else given
    if (momenta := extents.momenta(momentum)).ndim == 2:
        labels["momentum"] = [" ".join(map(str, n)) for n in momenta.tolist()]
    shape = quark.shape and (*map(len, labels.values()), quark.shape[0])
    return Sketch("array", shape, "complex128", axes=(*labels, "t"), labels=labels)


class _Correlator(Op):
    quark: Quark
    momentum: list[Integer] | list[list[Integer]] = Field([0, 0, 0])
    """Three integers n, for exp(-2 pi i n.(x - x_source)/L). A list of such adds a dimension before time."""

    def _momentum_mistakes(self, *quarks: Sketch) -> Iterator[Mistake]:
        return checked("momentum", quark_compatibility.check_momentum, self.momentum, *map(quark_facts, quarks))


class Meson(_Correlator, name="qcd.meson", runs="hpcflow.qcd:meson", gives="array"):
    """The complex correlator C(t) of antiquark Gamma quark, with t counted from the source."""

    antiquark: Quark | None = None
    """Another propagator from the same source and gauge configuration. By default the quark."""
    gamma: Gammas = "g5"
    """`g5`, `identity`, `gx`, `gxg5`, `gxgy` and so on, or `gi` for the mean over x, y and z. A list, or `all`
    for the 16 channels, adds a first dimension. A channel that a twisted mass changes is written as `twisted_gi`,
    which says that it is in the twisted basis."""
    source_gamma: UnkeyedAtDefault[Gammas | None] = None
    """The matrix at the source, which by default is `gamma`. A list adds a dimension after that of `gamma`."""

    def mistakes(self) -> Iterator[Mistake]:
        quarks = self.quark, self.antiquark or self.quark
        facts = list(map(quark_facts, quarks))
        yield from self._momentum_mistakes(*quarks)
        yield from (found := list(checked("gamma", quark_compatibility.check_basis, self.gamma, *facts)))
        if self.source_gamma is not None and not found:
            found = list(checked("source_gamma", argument_rules.meson_channels, self.gamma, self.source_gamma))
            yield from found or checked("source_gamma", quark_compatibility.check_basis, self.source_gamma, *facts)
        yield from checked("antiquark" if self.antiquark else "quark", quark_compatibility.check_pair, *facts)
        yield from _lattice_mistakes("antiquark", quark=self.quark, antiquark=self.antiquark)

    def sketch(self) -> Sketch:
        return _correlator_sketch(self.quark, self.momentum, gamma=self.gamma, source_gamma=self.source_gamma)

    def cost(self, workers: int) -> Cost:
        channels = argument_rules.meson_channels(self.gamma, self.source_gamma)
        matrices = sum(len(sink.matrices) for row in channels for sink, _ in row)
        return Cost(sites_of(self.quark) * (2 + matrices) * 1e-7, self.quark.nbytes * (2 if self.antiquark else 1))


class Nucleon(_Correlator, name="qcd.nucleon", runs="hpcflow.qcd:nucleon", gives="array"):
    """The complex correlator C(t) of u (u^T C g5 d) with positive parity, with t counted from the source."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from self._momentum_mistakes(self.quark)
        yield from checked("quark", quark_compatibility.check_baryon, "nucleon", {"u": quark_facts(self.quark)})

    def sketch(self) -> Sketch:
        return _correlator_sketch(self.quark, self.momentum)

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.quark) * 2e-6, self.quark.nbytes)


class Baryon(Op, name="qcd.baryon", runs="hpcflow.qcd:baryon", gives="array"):
    """The complex correlator C(t) of a baryon of the octet or the decuplet, with t counted from the source."""

    quarks: Quarks
    """The propagators by flavour, as `{u, d, s}`, or one for all flavours."""
    hadron: str | list[str] = "nucleon"
    """`nucleon`, `lambda`, `sigma`, `xi`, `delta`, `sigma_star`, `xi_star` or `omega`, or one charge state such as
    `neutron` or `sigma_zero`. A list adds a first dimension."""
    projector: str = operators.UNPOLARISED
    """`unpolarised`, `polarised_x`, `polarised_y`, `polarised_z`, `mixed` or `negative_parity`."""
    momentum: list[Integer] | list[list[Integer]] = Field([0, 0, 0])
    """Three integers n, for exp(-2 pi i n.(x - x_source)/L). A list of such adds a dimension before time."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked("projector", argument_rules.check_choice, "projector", self.projector, operators.PROJECTORS)
        yield from (found := list(checked("hadron", argument_rules.listed_names, "hadron", self.hadron)))
        for name in [] if found else argument_rules.listed_names("hadron", self.hadron):
            if found := list(self._mistakes_of(name)):
                yield from found
                return

    def _mistakes_of(self, hadron: str) -> Iterator[Mistake]:
        argument = "quarks" if hadron in operators.BARYONS else "hadron"
        yield from (found := list(checked(argument, operators.quarks_of, hadron, self.quarks)))
        if not found:
            facts = _facts_of(own := operators.quarks_of(hadron, self.quarks))
            yield from _lattice_mistakes("quarks", **own)
            yield from checked("quarks", quark_compatibility.check_baryon, hadron, facts)
            yield from checked("momentum", quark_compatibility.check_momentum, self.momentum, *facts.values())

    def sketch(self) -> Sketch:
        return _correlator_sketch(_distinct(self.quarks)[0], self.momentum, hadron=self.hadron)

    def cost(self, workers: int) -> Cost:
        quarks, names = _distinct(self.quarks), argument_rules.listed_names("hadron", self.hadron)
        terms = sum(len(operators.BARYONS[name]) for name in names)
        return Cost(sites_of(quarks[0]) * terms * 2e-6, sum(quark.nbytes for quark in quarks))


class SequentialSource(
    HasPlannerHooks, name="qcd.sequential_source", runs="hpcflow.qcd:sequential_source", gives="source", bulky=True
):
    """The source at a hadron's sink, from which `qcd.propagator` solves for a three-point function's backward quark."""

    quarks: Quarks
    """The forward propagators by flavour, as `{u, d, s}`, or one for all flavours. None is smeared at the sink."""
    hadron: str
    """`pion`, `kaon`, or a baryon of `qcd.baryon`, such as `nucleon`."""
    flavour: str
    """`u`, `d` or `s`: the flavour that meets the current."""
    separation: Natural
    """The sink's time, counted from the source."""
    projector: str = operators.UNPOLARISED
    """A baryon's, as in `qcd.baryon`."""
    momentum: list[Integer] = Field([0, 0, 0])
    """The hadron's momentum at the sink."""
    smear: Smearing | None = None
    """`{width, steps}` of the sink's smearing, with a `momentum` for momentum smearing."""
    gauge: GaugeField | None = None
    """The links for `smear`."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        defaults = {"projector": operators.UNPOLARISED, "momentum": [0, 0, 0]}
        hadron, flavour, projector, momentum = (
            known((defaults | dict(arguments))[name]) for name in ("hadron", "flavour", *defaults)
        )
        with suppress(InputError):  # An argument waits for another step.
            own = operators.quarks_of(hadron, arguments["quarks"], with_mesons=True)
            kind = operators.sequential_kind(hadron, _facts_of(own), flavour, 0, projector, momentum)
            return {**own[flavour].facts, "source": str(kind)}
        return {"source": str(Sequential())}

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked("smear", argument_rules.smearing_of, self.smear and dict(self.smear), bool(self.gauge))
        argument = "quarks" if self.hadron in (*operators.BARYONS, *operators.MESONS) else "hadron"
        yield from (found := list(checked(argument, operators.quarks_of, self.hadron, self.quarks, True)))
        if found:
            return
        facts = _facts_of(own := operators.quarks_of(self.hadron, self.quarks, with_mesons=True))
        sink = self.flavour, self.separation, self.projector, self.momentum
        yield from checked(None, operators.sequential_kind, self.hadron, facts, *sink)
        yield from _lattice_mistakes("quarks", gauge=self.gauge, **own)
        dims = dims_of(_distinct(own)[0])
        yield from checked(None, quark_compatibility.check_sink, facts, self.separation, dims[3] if dims else None)
        if self.gauge:
            configuration = gauge_facts(self.gauge).get("configuration")
            yield from checked("gauge", quark_compatibility.check_same_configuration, configuration, *facts.values())

    def sketch(self) -> Sketch:
        return source_sketch(dims_of(_distinct(self.quarks)[0]))

    def cost(self, workers: int) -> Cost:
        quarks = _distinct(self.quarks)
        times, steps = (dims_of(quarks[0]) or [1])[-1], (self.smear and self.smear.steps) or 0
        inputs = sum(quark.nbytes for quark in quarks) + (self.gauge.nbytes if self.gauge else 0)
        slices = len(quarks) + (3 if steps else 1)
        seconds = sites_of(quarks[0]) / times * (6 + steps * (len(quarks) + 1)) * 1e-6
        return Cost(seconds, inputs + slices * quarks[0].nbytes // times)


class ThreePoint(Op, name="qcd.three_point", runs="hpcflow.qcd:three_point", gives="array"):
    """The complex three-point function at each time of the current, counted from the source."""

    forward: Quark
    """The propagator of the flavour that meets the current."""
    backward: Quark
    """The propagator that was solved from a `qcd.sequential_source`."""
    current: Gammas = "gt"
    """A matrix as `qcd.meson` names it, or `conserved_x`, `conserved_y`, `conserved_z` or `conserved_t`. A list, or
    `all` for the 16 local currents, adds a first dimension."""
    momentum: list[Integer] | list[list[Integer]] = Field([0, 0, 0])
    """Three integers n, for exp(-2 pi i n.(x - x_source)/L) at the current. A list adds a dimension before time."""
    gauge: GaugeField | None = None
    """The field on which the quarks were solved, for a conserved current."""

    def mistakes(self) -> Iterator[Mistake]:
        pair = quark_facts(self.forward), quark_facts(self.backward)
        yield from (found := list(checked(None, quark_compatibility.check_three_point, *pair)))
        yield from _lattice_mistakes("backward", forward=self.forward, backward=self.backward, gauge=self.gauge)
        yield from checked("momentum", quark_compatibility.check_insertion_momentum, self.momentum, pair[1])
        if not found:
            links = bool(self.gauge), links_key(self.gauge) if self.gauge else None
            found = list(checked("current", quark_compatibility.check_basis, self.current, *pair, "current"))
            yield from found or checked("gauge", quark_compatibility.check_current_links, self.current, *links, *pair)

    def sketch(self) -> Sketch:
        return _correlator_sketch(self.forward, self.momentum, current=self.current)

    def cost(self, workers: int) -> Cost:
        channels = argument_rules.channels_of(self.current, "current")
        work = sum(8 if name in argument_rules.CONSERVED else len(matrices) for name, matrices in channels)
        memory = self.forward.nbytes + self.backward.nbytes + (self.gauge.nbytes if self.gauge else 0)
        return Cost(sites_of(self.forward) * (4 + work) * 1e-7, memory)
