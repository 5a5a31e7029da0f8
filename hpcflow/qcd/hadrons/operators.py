"""The hadrons' interpolating operators and spin projectors, and the rules for the arguments that choose them."""

from __future__ import annotations

from collections.abc import Mapping
from math import sqrt
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.lattice.extents import momenta
from hpcflow.qcd.argument_rules import check_choice, check_counts
from hpcflow.qcd.gamma import GAMMA, GAMMA5
from hpcflow.qcd.quark_compatibility import (
    QuarkFacts,
    Sequential,
    carry_no_momentum,
    check_baryon,
    check_basis,
    check_pair,
)

Quark = TypeVar("Quark")

FLAVOURS = ("u", "d", "s")

MESONS = {"pion": "ud", "kaon": "us"}
"""The flavours of the quark and of the antiquark, which are joined by g5."""

OCTET: dict[str, dict[str, float]] = {
    "proton": {"uud": 1},
    "neutron": {"ddu": 1},
    "lambda": {"sud": 2 / sqrt(6), "dus": 1 / sqrt(6), "uds": -1 / sqrt(6)},
    "lambda_naive": {"sud": 1},
    "sigma_plus": {"uus": 1},
    "sigma_zero": {"uds": 1 / sqrt(2), "dus": 1 / sqrt(2)},
    "sigma_minus": {"dds": 1},
    "xi_zero": {"ssu": 1},
    "xi_minus": {"ssd": 1},
}
"""The weight of each epsilon_abc p_a (q_b^T C g5 r_c), under the flavours "pqr"."""
OCTET |= {"nucleon": OCTET["proton"], "sigma": OCTET["sigma_plus"], "xi": OCTET["xi_zero"]}


def _two_and_one(twice: str, once: str) -> dict[str, float]:
    return {twice + twice + once: 2 / sqrt(3), once + twice + twice: 1 / sqrt(3)}


DECUPLET: dict[str, dict[str, float]] = {
    "delta_plus_plus": {"uuu": 1},
    "delta_plus": _two_and_one("u", "d"),
    "delta_zero": _two_and_one("d", "u"),
    "delta_minus": {"ddd": 1},
    "sigma_star_plus": _two_and_one("u", "s"),
    "sigma_star_zero": dict.fromkeys(["uds", "dsu", "sud"], sqrt(2 / 3)),
    "sigma_star_minus": _two_and_one("d", "s"),
    "xi_star_zero": _two_and_one("s", "u"),
    "xi_star_minus": _two_and_one("s", "d"),
    "omega": {"sss": 1},
}
"""As `OCTET`, with a diquark of spin 1."""
DECUPLET |= {
    "delta": DECUPLET["delta_plus_plus"],
    "sigma_star": DECUPLET["sigma_star_plus"],
    "xi_star": DECUPLET["xi_star_zero"],
}
BARYONS = OCTET | DECUPLET


class Projector(NamedTuple):
    """A `parity`, and the weights of the states whose spin is `up` and `down` along an `axis`."""

    parity: int
    axis: int
    up: int
    down: int


UNPOLARISED = "unpolarised"
PROJECTORS = {
    UNPOLARISED: Projector(1, 2, 1, 1),
    **{f"polarised_{letter}": Projector(1, axis, 1, -1) for axis, letter in enumerate("xyz")},
    "mixed": Projector(1, 2, 2, 0),
    "negative_parity": Projector(-1, 2, 1, 1),
}


def spin_matrices(hadron: str, projector: str) -> list[tuple[NDArray[Any], NDArray[Any]]]:
    """The pairs of a diquark's matrix and a projector, over which a baryon's correlator is summed.

    In the decuplet the diquark's spin is parallel to the third quark's, which leaves no part of spin 1/2.
    """
    parity, axis, up, down = PROJECTORS[projector]
    one, charge_conjugation = np.eye(4), GAMMA[1] @ GAMMA[3]
    first, second = GAMMA[(axis + 1) % 3], GAMMA[(axis + 2) % 3]
    states = {
        sign: weight * (one + parity * GAMMA[3]) @ (one - 1j * sign * first @ second) / 4
        for sign, weight in ((1, up), (-1, down))
        if weight
    }
    if hadron in OCTET:
        return [(charge_conjugation @ GAMMA5, np.sum(list(states.values()), axis=0))]
    return [(charge_conjugation @ (second + 1j * sign * first) / 2, state) for sign, state in states.items()]


def valence(hadron: str) -> str:
    """A letter for each of its quarks and antiquarks."""
    return MESONS.get(hadron) or next(iter(BARYONS[hadron]))


def quarks_of(hadron: str, quarks: Quark | Mapping[str, Quark], with_mesons: bool = False) -> dict[str, Quark]:
    """The hadron's quarks by flavour, from a mapping that may have more, or from one quark that stands for all."""
    check_choice("hadron", hadron, (*BARYONS, *(MESONS if with_mesons else ())))
    if not isinstance(quarks, Mapping):
        return dict.fromkeys(valence(hadron), quarks)
    for flavour in quarks:
        check_choice("flavour", flavour, FLAVOURS)
    if missing := [flavour for flavour in dict.fromkeys(valence(hadron)) if flavour not in quarks]:
        raise InputError(
            f"the {hadron} is made of {valence(hadron)}, but quarks has no {' and no '.join(missing)}: "
            "give a propagator for each flavour, which may be the same for several"
        )
    return {flavour: quarks[flavour] for flavour in valence(hadron)}


def sequential_kind(
    hadron: str, quarks: Mapping[str, QuarkFacts], flavour: str, separation: int, projector: str, momentum: ArrayLike
) -> Sequential:
    """Check the arguments of a sequential source, and give its kind. The `quarks` are the hadron's."""
    if flavour not in tuple(quarks):
        raise InputError(
            f"the flavour that meets the current is {' or '.join(quarks)} in the {hadron}, not {flavour!r}"
        )
    check_counts(separation=separation)
    check_choice("projector", projector, tuple(PROJECTORS))
    if (sink_momentum := momenta(momentum)).ndim != 1:
        raise InputError("a sequential source has one momentum, of three integers: make a source for each")
    if hadron in BARYONS:
        check_baryon(hadron, quarks)
    else:
        if projector != UNPOLARISED:
            raise InputError(f"the {hadron} has no spin: leave projector out")
        check_pair(*quarks.values())
        try:
            check_basis("g5", *quarks.values())  # type: ignore[arg-type]
        except InputError:
            raise InputError(
                f"g5 makes the {hadron} only of twisted masses of one sign, since the antiquark g5 A^dagger g5 has the "
                "opposite twist to A: solve both flavours with one sign"
            ) from None
    recorded = tuple(sink_momentum.tolist()) if carry_no_momentum(*quarks.values()) else None
    return Sequential(hadron in MESONS and flavour == MESONS[hadron][1], quarks[flavour].source, recorded)
