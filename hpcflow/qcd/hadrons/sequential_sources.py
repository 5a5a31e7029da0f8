"""Sequential sources through a hadron's sink."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.field import Field
from hpcflow.lattice import adj, as_expression, compute, plane_wave
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.algebra.quark_traits import QuarkTraits
from hpcflow.lattice.extents import momenta
from hpcflow.lattice.time_slices import time_slice
from hpcflow.program import Job, job
from hpcflow.qcd import gamma
from hpcflow.qcd.argument_rules import check_same_lattice, smearing_of
from hpcflow.qcd.fermions.quark_smearing import gaussian
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge, Propagator, Source, links_of
from hpcflow.qcd.hadrons.correlators import accept_flavours, origin_of
from hpcflow.qcd.hadrons.operators import MESONS, UNPOLARISED, quarks_of, sequential_kind, valence
from hpcflow.qcd.hadrons.wick import baryon_spectators
from hpcflow.qcd.quark_compatibility import check_same_configuration, check_sink


@job
def sequential_source(
    quarks: Propagator | Mapping[str, Propagator],
    hadron: str,
    flavour: str,
    separation: int,
    projector: str = UNPOLARISED,
    momentum: ArrayLike = (0, 0, 0),
    smear: Mapping[str, Any] | None = None,
    gauge: Gauge | None = None,
) -> Job[Source]:
    """The source of the backward propagator for a current on one `flavour`, `separation` time slices from the source.

    If the hadron's two-point function changes by tr(X dS) with that flavour's propagator S, this is g5 X^dagger g5.
    The `quarks` are not smeared at the sink: `smear` does that for all of them, with the links of `gauge`.
    """
    own = yield from accept_flavours(quarks_of(hadron, quarks, with_mesons=True))
    facts = {name: quark.for_contraction for name, quark in own.items()}
    kind = sequential_kind(hadron, facts, flavour, separation, projector, momentum)
    dims, origin, smearing = own[flavour].dims, origin_of(*own.values()), smearing_of(smear, gauge is not None)
    check_sink(facts, separation, dims[3])
    crossings, time = divmod(origin[3] + int(separation), dims[3])
    lines = (own[name].as_expression().quarks for name in valence(hadron))
    sign = reduce(QuarkTraits.times, lines).sign if crossings else 1
    if gauge is not None:
        gauge = yield from accept_gauge(gauge)
        check_same_lattice(gauge=gauge.dims, quarks=dims)
        check_same_configuration(gauge.configuration, *facts.values())
    # The sink's time slice is a lattice of its own.
    links = links_of((yield from time_slice(gauge.links, time))) if gauge is not None and smearing else []

    def smeared(values: Field, is_antiquark: bool) -> Job[Field]:
        """A meson's antiquark enters as a conjugate, so its smearing has the opposite momentum."""
        if not smearing:
            return values
        opposite = is_antiquark and smearing.get("momentum") is not None
        settings = smearing | ({"momentum": np.negative(smearing["momentum"])} if opposite else {})
        field = gaussian(links, as_expression(values), **settings)
        return (yield from compute.job(plain_array(field), "smear"))  # type: ignore[no-any-return]

    if hadron in MESONS:
        # A current on the antiquark is the conjugate of one on the quark of the antiparticle, of opposite momentum.
        other = own[MESONS[hadron].replace(flavour, "")]
        X = adj((yield from smeared((yield from time_slice(other.values, time)), not kind.is_antiquark)))
    else:
        at_sink: dict[Propagator, Field] = {}
        for quark in dict.fromkeys(own.values()):
            at_sink[quark] = yield from smeared((yield from time_slice(quark.values, time)), False)
        X = baryon_spectators(hadron, projector, {name: as_expression(at_sink[q]) for name, q in own.items()}, flavour)
    wave = plane_wave(X, momenta(momentum) * (-1 if kind.is_antiquark else 1), (*origin[:3], 0))
    values = yield from compute.job(plain_array(sign * wave * (gamma.five @ adj(X) @ gamma.five)), "source")
    values = yield from smeared(values, kind.is_antiquark)
    configuration = next((quark.configuration for quark in own.values() if quark.configuration is not None), None)
    return Source(
        values, (time,), dims, origin, str(kind), own[flavour].source_smearing, configuration, own[flavour].action
    )
