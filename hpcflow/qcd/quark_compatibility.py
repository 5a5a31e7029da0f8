"""The rules for which propagators may be contracted. They serve both calls from Python and the check of a workflow."""

from __future__ import annotations

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.lattice.algebra.quark_traits import SAME_LINKS
from hpcflow.lattice.extents import momenta
from hpcflow.qcd.argument_rules import OPEN_BOUNDARIES, TWISTED, meson_channels


@dataclass(frozen=True)
class QuarkFacts:
    """What a contraction needs to know of a propagator. A fact that is None is unknown, and is not checked.

    `configuration` is the gauge field's fingerprint. While planning, it is the key of the step that makes the field.
    """

    origin: tuple[int, ...] | None = None
    source: str | None = None
    time_boundary: str | None = None
    twisted_mass: float | None = None
    configuration: float | str | None = None


def check_pair(quark: QuarkFacts, antiquark: QuarkFacts) -> None:
    """Refuse a quark and an antiquark that do not belong together."""
    if quark.origin and antiquark.origin and quark.origin != antiquark.origin:
        raise InputError(
            f"the quark starts at {list(quark.origin)} and the antiquark at {list(antiquark.origin)}: "
            "a meson needs both from one site"
        )
    sources = quark.source, antiquark.source
    if None not in sources and quark.source != antiquark.source and any(map(_is_noise, sources)):
        raise InputError(
            f"the quark's source is {quark.source} and the antiquark's is {antiquark.source}, so the signs of the "
            "noise would not cancel, and the meson would average to zero: solve both from one z2 source"
        )
    boundaries = quark.time_boundary, antiquark.time_boundary
    if None not in boundaries and any(boundaries.count(kind) == 1 for kind in OPEN_BOUNDARIES):
        raise InputError(
            f"the quark's time boundary is {quark.time_boundary} and the antiquark's is {antiquark.time_boundary}: "
            "a boundary is open to both or to neither, and in the same way"
        )
    match quark.configuration, antiquark.configuration:
        case float(one), float(other) if math.isclose(one, other, abs_tol=SAME_LINKS):
            pass
        case one, other if None not in (one, other) and one != other:
            raise InputError(
                "the quark and the antiquark were solved on different gauge configurations: "
                "a meson needs both on one, or on smeared copies of one. If you changed the links yourself, say whose "
                "they are with qcd.Gauge(array, configuration=original.configuration)"
            )


def check_momentum(momentum: ArrayLike, *quarks: QuarkFacts) -> None:
    """Refuse a momentum at the sink if all the sources fill their time slice, because those carry none."""
    if momenta(momentum).any() and all(quark.source == "wall" or _is_noise(quark.source) for quark in quarks):
        raise InputError(
            f"a {str(quarks[0].source).split()[0]} source has zero momentum, so a correlator at any other would "
            "average to zero: leave momentum out, or take a point source"
        )


def check_basis(gamma: object, quark: QuarkFacts, antiquark: QuarkFacts) -> None:
    """A channel that the twist turns into another must be named in the twisted basis.

    The antiquark g5 A^dagger g5 has the opposite twist to A. So twists of one sign leave the matrices that commute
    with g5 as they are, and twists of opposite signs leave the others.
    """
    channels = meson_channels(gamma)
    if quark.twisted_mass is None or antiquark.twisted_mass is None:
        return
    signs = [(twist > 0) - (twist < 0) for twist in (quark.twisted_mass, antiquark.twisted_mass)]
    for name, members in channels:
        commutes = members[0].bit_count() % 2 == 0
        if not name.startswith(TWISTED) and signs[0] != (signs[1] if commutes else -signs[1]):
            raise InputError(
                f"with these twisted masses, {name} is not the channel that it is without them: at maximal twist "
                f"it is {name} times g5, and in between a mixture. Write {TWISTED}{'all' if gamma == 'all' else name} "
                "for the correlator in the twisted basis, in which the quarks were solved"
            )


def check_nucleon(quark: QuarkFacts) -> None:
    if _is_noise(quark.source):
        raise InputError(
            "a nucleon has three quarks, so the signs of a z2 source would not cancel, and it would average to zero: "
            "take a point source"
        )
    if quark.twisted_mass:
        raise InputError(
            "a nucleon takes its one propagator as both u and d, but twisted u and d quarks have opposite twisted "
            "masses, and so different propagators: solve without twisted_mass"
        )


def _is_noise(source: str | None) -> bool:
    return source is not None and source.startswith("z2")
