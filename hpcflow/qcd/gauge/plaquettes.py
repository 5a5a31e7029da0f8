"""The plaquette and the link trace."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from hpcflow.kernel import Array, Buffer, Thread, Value, Var, loop, select
from hpcflow.lattice.geometry import PLANES
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Job, Program, Run, job, read
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.plain_layout import (
    Lattice,
    PlainSite,
    each_site,
    launch_on_sites,
    link,
    link_at,
    plane_axes,
    staple_above,
)


@dataclass(frozen=True)
class Plaquette:
    """Averages of Re tr / 3: over all plaquettes, those in space, those that reach along time, and the links."""

    mean: float
    spatial: float
    temporal: float
    link_trace: float


def plaquette_traces(thread: Thread, count: Value, traces: Buffer, links: Buffer, sites: Buffer) -> None:
    for index, _ in each_site(thread, count):
        site, spatial, temporal = PlainSite(sites, index), Var(0.0), Var(0.0)
        for plane in loop(len(PLANES)):
            mu, nu = plane_axes(plane)
            staple = su3.multiply(*staple_above(links, site, (site.position, site.position + site.up(mu)), mu, nu))
            trace = su3.real_inner(link(links, site.position, mu), staple)
            spatial += select(nu == 3, 0.0, trace)
            temporal += select(nu == 3, trace, 0.0)
        own = link_at(links, site.position, 0)
        traces[index], traces[count + index] = spatial, temporal
        traces[2 * count + index] = sum(own[su3.ELEMENTS * mu + 3 * a + a].re for mu in range(4) for a in range(3))


def _plaquette(block: Block, links: Array, sites: Array) -> Array:
    traces = block.device.empty((3, len(sites)), np.float64)
    launch_on_sites(block.device, plaquette_traces, len(sites), traces, links, sites)
    return traces.sum(axis=1)


@job
def plaquette(gauge: Gauge) -> Job[Plaquette]:
    """The average plaquettes and link trace, each 1 on a field of identities."""
    gauge = yield from accept_gauge(gauge)
    links = gauge.links
    phases = [
        *Lattice(links.distribution).prepare("links"),
        Run(_plaquette, read("padded"), read("sites"), makes="sums"),
    ]
    outcome = yield Program("plaquette", len(links.blocks), phases, {"links": links.blocks}, scalars=["sums"])
    spatial, temporal, link_trace = (
        np.sum(outcome.scalars["sums"], axis=0) / [9, 9, 12] / math.prod(gauge.dims)
    ).tolist()
    return Plaquette((spatial + temporal) / 2, spatial, temporal, link_trace)
