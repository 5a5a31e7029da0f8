"""Meson and baryon two-point functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, compute, inner
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import (
    Channel,
    adds_axis,
    check_choice,
    check_same_lattice,
    listed_names,
    meson_channels,
)
from hpcflow.qcd.field_arguments import accept_propagator
from hpcflow.qcd.fields import Coordinates, Propagator
from hpcflow.qcd.gamma import GAMMA5
from hpcflow.qcd.hadrons.operators import PROJECTORS, UNPOLARISED, quarks_of
from hpcflow.qcd.hadrons.wick import baryon_density
from hpcflow.qcd.quark_compatibility import check_baryon, check_basis, check_momentum, check_pair


def origin_of(*quarks: Propagator) -> Coordinates:
    """The site of their source, which each of them must know."""
    origins = [quark.origin for quark in quarks if quark.origin is not None]
    if len(origins) < len(quarks):
        raise InputError(
            "a correlator counts time and phases from the source, but this propagator does not know where that stood, "
            "as when it comes from a bare array or from sources at several sites: make it with "
            "qcd.Propagator(array, origin, time_boundary), "
            "or give qcd.Propagator the dataset of an .h5 output itself, and not its numbers"
        )
    return origins[0]


def accept_flavours(quarks: Mapping[str, Propagator]) -> Job[dict[str, Propagator]]:
    """As `accept_propagator`, for quarks by flavour. Flavours that share a propagator still do afterwards."""
    accepted: dict[int, Propagator] = {}
    for flavour, quark in quarks.items():
        if id(quark) not in accepted:
            accepted[id(quark)] = yield from accept_propagator(quark, f"the {flavour} quark")
    check_same_lattice(**{flavour: quark.dims for flavour, quark in quarks.items()})
    return {flavour: accepted[id(quark)] for flavour, quark in quarks.items()}


def mean_of(densities: Iterable[Expression]) -> Expression:
    each = list(densities)
    return reduce(add, each) / len(each)


@job
def meson(
    quark: Propagator,
    antiquark: Propagator | None = None,
    gamma: str | Sequence[str] = "g5",
    momentum: ArrayLike = (0, 0, 0),
    source_gamma: str | Sequence[str] | None = None,
) -> Job[NDArray[Any]]:
    """C(t) = sum_x exp(-i p.(x - x_source)) tr[g5 antiquark^dagger g5 gamma quark source_gamma].

    Time counts from the source. By default `source_gamma` is `gamma`. Lists of gammas, of source gammas and of momenta
    each add a leading axis, in that order.
    """
    quark = yield from accept_propagator(quark)
    antiquark = quark if antiquark is None else (yield from accept_propagator(antiquark, "antiquark"))
    check_same_lattice(quark=quark.dims, antiquark=antiquark.dims)
    pair, channels = (quark.for_contraction, antiquark.for_contraction), meson_channels(gamma, source_gamma)
    check_pair(*pair)
    check_basis(gamma, *pair)
    check_basis(gamma if source_gamma is None else source_gamma, *pair)
    check_momentum(momentum, *pair)
    origin, S = origin_of(quark, antiquark), quark.as_expression()

    def density(sink: Channel, source: Channel) -> Expression:
        ends = zip(sink.matrices, source.matrices, strict=True)
        return mean_of(inner(antiquark, (GAMMA5 @ G) @ S @ (H @ GAMMA5)) for G, H in ends)

    sums = [[density(*ends).by_time(momentum, origin) for ends in row] for row in channels]
    found = np.array((yield from compute.job(sums, "contract")))
    found = found if source_gamma is not None and adds_axis(source_gamma) else found[:, 0]
    return found if adds_axis(gamma) else found[0]


@job
def baryon(
    quarks: Propagator | Mapping[str, Propagator],
    hadron: str | Sequence[str] = "nucleon",
    projector: str = UNPOLARISED,
    momentum: ArrayLike = (0, 0, 0),
) -> Job[NDArray[Any]]:
    """The correlator of a baryon of the octet or the decuplet, with t from the source.

    `quarks` has a propagator for each of the flavours "u", "d" and "s" that is needed, or is one for all. A list of
    hadrons and a list of momenta each add a leading axis, in that order. Times that lie across an antiperiodic boundary
    get its sign back, so that the source's time does not matter.
    """
    check_choice("projector", projector, tuple(PROJECTORS))
    sums = []
    for name in listed_names("hadron", hadron):
        own = yield from accept_flavours(quarks_of(name, quarks))
        facts = {flavour: quark.for_contraction for flavour, quark in own.items()}
        check_baryon(name, facts)
        check_momentum(momentum, *facts.values())
        density = baryon_density(name, projector, {flavour: quark.as_expression() for flavour, quark in own.items()})
        sums.append(density.by_time(momentum, origin_of(*own.values())))
    found = []
    for each in sums:  # One kernel for all would be slow to compile, and would not serve any other list.
        found.append((yield from compute.job(each, "contract")))
    return np.array(found if adds_axis(hadron) else found[0])


@job
def nucleon(quark: Propagator, momentum: ArrayLike = (0, 0, 0)) -> Job[NDArray[Any]]:
    """The `baryon` epsilon_abc u_a (u_b^T C g5 d_c) of equal quarks, projected by (1 + g_t)/2."""
    return (yield from baryon.job((yield from accept_propagator(quark)), momentum=momentum))
