"""Quark sources on one time slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice import Expression, adj, compute, coordinate, identity, ones, trace
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.algebra.random_fields import random_sign, two_uniform
from hpcflow.lattice.algebra.sites import site_number
from hpcflow.lattice.extents import site
from hpcflow.lattice.kernels.philox import key_for
from hpcflow.lattice.time_slices import time_slice
from hpcflow.program import Job, job
from hpcflow.qcd.argument_rules import check_source, smearing_name, smearing_of, source_name
from hpcflow.qcd.fermions.quark_smearing import are_unit_links, gaussian
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Coordinates, Gauge, Source, links_of

_LEAST_OVERLAP = 0.2
"""The mean Re tr(U V^dagger)/3 is zero for unrelated fields, and far above this for a field and a smeared copy."""


def _profile(space: Coordinates, at: Coordinates, kind: str, seed: int | None) -> Expression:
    if kind == "z2":
        return random_sign(two_uniform(key_for("z2", str(seed)), site_number(space), at[3]))
    if kind == "point":
        return (coordinate(space, 0) == at[0]) & (coordinate(space, 1) == at[1]) & (coordinate(space, 2) == at[2])
    return ones(space)


@job
def source(
    gauge: Gauge,
    at: Sequence[int] = (0, 0, 0, 0),
    smear: Mapping[str, Any] | None = None,
    kind: str = "point",
    seed: int | None = None,
) -> Job[Source]:
    """The identity in spin and colour: at a "point", on its whole time slice as a "wall", or there with "z2" signs.

    `smear` gives the `width` and `steps` of Gaussian smearing, and perhaps its `momentum`.
    """
    gauge = yield from accept_gauge(gauge)
    origin = site(at, gauge.dims)
    check_source(kind, seed)
    # The source's time slice is a lattice of its own, on which one colour matrix a site is enough to smear.
    colour = _profile((*gauge.dims[:3], 1), origin, kind, seed) * identity
    links = None
    if smearing := smearing_of(smear):
        links = yield from time_slice(gauge.links, origin[3])
        colour = gaussian(links_of(links), colour, **smearing)
    values = yield from compute.job(plain_array(colour @ np.eye(4)), "source")
    names = source_name(kind, seed), smearing_name(smear)
    return Source(values, (origin[3],), gauge.dims, origin, *names, smeared_with=links)


def check_smearing_links(source: Source, gauge: Gauge) -> Job[None]:
    """Refuse a source that was smeared on another configuration, or in another gauge, than that of the solve.

    The links themselves are compared, because a smeared copy from a file or from a user's code has a fingerprint of its
    own.
    """
    if source.smeared_with is None:
        return
    U, V = links_of((yield from time_slice(gauge.links, source.origin[3]))), links_of(source.smeared_with)
    overlap = trace(sum(V[mu] @ adj(U[mu]) for mu in range(3))).real.mean() / 9
    overlap, is_unit = yield from compute.job([overlap, are_unit_links(V)], "source")
    if overlap < _LEAST_OVERLAP and not is_unit:
        raise InputError(
            "the source was smeared on another gauge configuration than this solve's, or in another gauge: "
            "make it from the same `gauge`, or from a smeared copy of that"
        )
