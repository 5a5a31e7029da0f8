"""The rules for which propagators may be contracted. They serve both calls from Python and the check of a workflow."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.lattice.algebra.quark_traits import SAME_LINKS
from hpcflow.lattice.extents import momenta
from hpcflow.qcd.action import Action
from hpcflow.qcd.argument_rules import CONSERVED, OPEN_BOUNDARIES, TWISTED, channels_of
from hpcflow.qcd.gamma import GAMMA5

Fingerprint = float | str | None
"""What tells gauge fields apart. While planning, it is the key of the step that makes the field."""


@dataclass(frozen=True)
class QuarkFacts:
    """What a contraction needs to know of a `Propagator`. A fact that is None is unknown, and is not checked."""

    origin: tuple[int, ...] | None = None
    source: str | None = None
    time_boundary: str | None = None
    twisted_mass: float | None = None
    configuration: Fingerprint = None
    action: Action | None = None
    solved_on: Fingerprint = None
    smeared: bool | None = None
    source_smearing: str | None = None
    boundary_twist: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Sequential:
    """What the name of a sequential source says, as in "sequential antiquark from wall at momentum 1 0 0".

    `source` is that of the forward quark. The sink's `momentum` is recorded if the hadron's source carries none.
    """

    is_antiquark: bool = False
    source: str | None = None
    momentum: tuple[int, ...] | None = None

    @classmethod
    def named(cls, name: str | None) -> Sequential | None:
        """None for any other kind of source."""
        pattern = r"sequential( antiquark)?(?: from (.+?))?(?: at momentum (-?\d+ -?\d+ -?\d+))?"
        if not (parts := re.fullmatch(pattern, name or "")):
            return None
        return cls(bool(parts[1]), parts[2], tuple(map(int, parts[3].split())) if parts[3] else None)

    def __str__(self) -> str:
        source = f" from {self.source}" if self.source else ""
        momentum = f" at momentum {' '.join(map(str, self.momentum))}" if self.momentum else ""
        return f"sequential{' antiquark' * self.is_antiquark}{source}{momentum}"


def check_together(correlator: str, quarks: Mapping[str, QuarkFacts]) -> None:
    """Refuse forward quarks that do not belong together. They are listed by what a message calls them."""
    for name, quark in quarks.items():
        _check_forward(name, quark)
    for (name, quark), (other_name, other) in combinations(quarks.items(), 2):
        _check_lattice_and_site(correlator, name, quark, other_name, other)
        sources = quark.source, other.source
        if None not in sources and quark.source != other.source and any(map(_is_noise, sources)):
            raise InputError(
                f"the {name}'s source is {quark.source} and the {other_name}'s is {other.source}, so the signs of the "
                f"noise would not cancel, and the {correlator} would average to zero: solve both from one z2 source"
            )


def check_pair(quark: QuarkFacts, antiquark: QuarkFacts) -> None:
    check_together("meson", {"quark": quark, "antiquark": antiquark})


def _check_forward(name: str, quark: QuarkFacts) -> None:
    if Sequential.named(quark.source):
        raise InputError(
            f"the {name} was solved from a sequential source, so it is a backward propagator, which belongs only in "
            "`backward` of qcd.three_point: take a propagator that was solved from a qcd.source"
        )


def _check_lattice_and_site(correlator: str, name: str, quark: QuarkFacts, other_name: str, other: QuarkFacts) -> None:
    if quark.origin and other.origin and quark.origin != other.origin:
        raise InputError(
            f"the {name} starts at {list(quark.origin)} and the {other_name} at {list(other.origin)}: "
            f"a {correlator} needs both from one site"
        )
    boundaries = quark.time_boundary, other.time_boundary
    if None not in boundaries and any(boundaries.count(kind) == 1 for kind in OPEN_BOUNDARIES):
        raise InputError(
            f"the {name}'s time boundary is {quark.time_boundary} and the {other_name}'s is {other.time_boundary}: "
            "a boundary is open to both or to neither, and in the same way"
        )
    if differ(quark.configuration, other.configuration):
        raise InputError(
            f"the {name} and the {other_name} were solved on different gauge configurations: "
            f"a {correlator} needs both on one, or on smeared copies of one. If you changed the links yourself, say "
            "whose they are with qcd.Gauge(array, configuration=original.configuration)"
        )


def differ(one: Fingerprint, other: Fingerprint) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return not math.isclose(one, other, abs_tol=SAME_LINKS)
    return None not in (one, other) and one != other


def carry_no_momentum(*quarks: QuarkFacts) -> bool:
    """Whether all their sources fill their time slice."""
    return all(quark.source == "wall" or _is_noise(quark.source) for quark in quarks)


def check_momentum(momentum: ArrayLike, *quarks: QuarkFacts) -> None:
    if momenta(momentum).any() and carry_no_momentum(*quarks):
        raise InputError(
            f"a {str(quarks[0].source).split()[0]} source has zero momentum, so a correlator at any other would "
            "average to zero: leave momentum out, or take a point source"
        )


def check_basis(gamma: object, quark: QuarkFacts, antiquark: QuarkFacts, argument: str = "gamma") -> None:
    """A channel that the twist turns into another must be named in the twisted basis.

    The antiquark g5 A^dagger g5 has the opposite twist to A. So twists of one sign leave the matrices that commute
    with g5 as they are, and twists of opposite signs leave the others.
    """
    channels = channels_of(gamma, argument)
    if quark.twisted_mass is None or antiquark.twisted_mass is None:
        return
    signs = [(twist > 0) - (twist < 0) for twist in (quark.twisted_mass, antiquark.twisted_mass)]
    for name, (matrix, *_) in channels:
        commutes = np.array_equal(matrix @ GAMMA5, GAMMA5 @ matrix)
        if not name.startswith(TWISTED) and signs[0] != (signs[1] if commutes else -signs[1]):
            raise InputError(
                f"with these twisted masses, {name} is not the channel that it is without them: at maximal twist "
                f"it is {name} times g5, and in between a mixture. Write {TWISTED}{'all' if gamma == 'all' else name} "
                "for the correlator in the twisted basis, in which the quarks were solved"
            )


def check_baryon(hadron: str, quarks: Mapping[str, QuarkFacts]) -> None:
    """The `quarks` are those of the baryon, by flavour."""
    check_together(hadron, {f"{flavour} quark": quark for flavour, quark in quarks.items()})
    if any(_is_noise(quark.source) for quark in quarks.values()):
        raise InputError(
            f"a {hadron} has three quarks, so the signs of a z2 source would not cancel, and it would average to zero: "
            "take a point source"
        )
    if any(quark.twisted_mass for quark in quarks.values()):
        raise InputError(
            f"twisted u and d quarks have opposite twisted masses, and a {hadron} of them must be turned by the twist "
            "angle, which is not known here: solve without twisted_mass"
        )


def check_sink(quarks: Mapping[str, QuarkFacts], separation: int, extent: int | None) -> None:
    """Refuse a sequential source that cannot be made of these quarks, on a lattice with this `extent` in time."""
    if extent and separation >= extent:
        raise InputError(f"separation counts time slices from the source, up to {extent - 1}, but got {separation}")
    for flavour, quark in quarks.items():
        if quark.smeared:
            raise InputError(
                f"the {flavour} quark is already smeared at the sink: give it as it was solved, and the sink's "
                "smearing as `smear`, which then reaches the quark that meets the current too"
            )
        if extent and quark.origin and quark.action:
            quark.action.check_time((quark.origin[3] + separation) % extent, extent, "sink")


def check_same_configuration(gauge: Fingerprint, *quarks: QuarkFacts) -> None:
    if any(differ(gauge, quark.configuration) for quark in quarks):
        raise InputError(
            "the sequential source's quarks were solved on another gauge configuration than `gauge`: "
            "give the field on which they were solved"
        )


def check_backward_solve(source: QuarkFacts, action: Action, configuration: Fingerprint) -> None:
    """Refuse to solve from a sequential source on another configuration, or with another flavour's action."""
    if Sequential.named(source.source):
        check_same_configuration(configuration, source)
        _check_backward_action(source.action, action)


def _check_backward_action(forward: Action | None, backward: Action | None) -> None:
    """The boundary twists may differ, which is how a current gives a hadron any momentum."""
    if forward is None or backward is None:
        return

    def numbers(action: Action) -> Sequence[float]:
        return action.diagonal, action.spatial_hop, action.cf, *action.clover

    if forward.time_boundary != backward.time_boundary or not np.allclose(
        numbers(forward), numbers(backward), 1e-12, 0
    ):
        raise InputError(
            f"a backward propagator has the action of the flavour that meets the current, which is {forward}, "
            f"but this one has {backward}: give both solves the same parameters"
        )
    if backward.twisted_mass != -forward.twisted_mass:
        raise InputError(
            "a backward propagator enters as g5 B^dagger g5, which has the opposite twisted mass to B: solve it with "
            f"twisted_mass: {0 - forward.twisted_mass}, and not {backward.twisted_mass}"
        )


def check_three_point(forward: QuarkFacts, backward: QuarkFacts) -> None:
    _check_forward("propagator in `forward`", forward)
    if not (sequential := Sequential.named(backward.source)) and backward.source is not None:
        raise InputError(
            f"the propagator in `backward` was solved from a {backward.source.split()[0]} source, so it is a forward "
            "one: solve it from a qcd.sequential_source"
        )
    _check_lattice_and_site("three-point function", "forward quark", forward, "backward quark", backward)
    if sequential and None not in (sequential.source, forward.source) and sequential.source != forward.source:
        raise InputError(
            f"the forward quark's source is {forward.source}, but the sequential source was made for one from "
            f"{sequential.source}: take the quark of the flavour that meets the current"
        )
    if differ(forward.source_smearing, backward.source_smearing):
        raise InputError(
            f"the smearing of the forward quark's source is {forward.source_smearing}, but the sequential source was "
            f"made for one with {backward.source_smearing}: take the quark of the flavour that meets the current"
        )
    _check_backward_action(forward.action, backward.action)
    if differ(forward.solved_on, backward.solved_on):
        raise InputError(
            "the forward and the backward quark were solved on differently smeared links: give both solves one `gauge`"
        )
    if forward.smeared or backward.smeared:
        raise InputError(
            f"the {'forward' if forward.smeared else 'backward'} quark is smeared at its sink, which is where the "
            "current stands: give it as it was solved. The hadron's sink is smeared by qcd.sequential_source"
        )


def check_insertion_momentum(momentum: ArrayLike, backward: QuarkFacts) -> None:
    given, sequential = momenta(momentum), Sequential.named(backward.source)
    if sequential and sequential.momentum and (given + sequential.momentum).any():
        raise InputError(
            f"a {str(sequential.source).split()[0]} source has zero momentum, so the current must cancel the sink's, "
            f"or the result would average to zero: write momentum: {[-n for n in sequential.momentum]}, or take a "
            "point source"
        )


def check_current_links(current: object, has_gauge: bool, links: Fingerprint, *quarks: QuarkFacts) -> None:
    """A conserved current has the links of the Dirac operator."""
    if any(channel.name in CONSERVED for channel in channels_of(current, "current")):
        if not has_gauge:
            raise InputError("a conserved current has links in it: give the `gauge` on which the quarks were solved")
        if any(differ(links, quark.solved_on) for quark in quarks):
            raise InputError(
                "a current is conserved only with the links of the Dirac operator, but the quarks were solved on "
                "others: give the same `gauge` as to qcd.propagator"
            )


def _is_noise(source: str | None) -> bool:
    return source is not None and source.startswith("z2")
