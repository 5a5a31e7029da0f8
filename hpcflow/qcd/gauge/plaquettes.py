"""The plaquette and the link trace."""

from __future__ import annotations

from dataclasses import dataclass

from hpcflow.lattice import compute, trace
from hpcflow.lattice.geometry import PLANES
from hpcflow.program import Job, job
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.gauge.paths import plaquette_loop


@dataclass(frozen=True)
class Plaquette:
    """Averages of Re tr / 3: over all plaquettes, those in space, those that reach along time, and the links."""

    mean: float
    spatial: float
    temporal: float
    link_trace: float


@job
def plaquette(gauge: Gauge) -> Job[Plaquette]:
    """The average plaquettes and link trace, each 1 on a field of identities."""
    U = yield from accept_gauge(gauge)
    in_space = [plaquette_loop(U, mu, nu) for mu, nu in PLANES if nu != 3]
    in_time = [plaquette_loop(U, mu, 3) for mu in range(3)]
    means = [trace(sum(loops)).real.mean() / (3 * len(loops)) for loops in (in_space, in_time, list(U))]
    spatial, temporal, link_trace = yield from compute.job(means, "plaquette")
    return Plaquette((spatial + temporal) / 2, spatial, temporal, link_trace)
