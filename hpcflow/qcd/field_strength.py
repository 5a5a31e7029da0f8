"""The clover-leaf field strength."""

from __future__ import annotations

from dataclasses import replace

from hpcflow.field import Field
from hpcflow.kernel import Array, Buffer, Thread, Value, loop, select
from hpcflow.program import Block, Job, Program, Run, job, read
from hpcflow.qcd import su3
from hpcflow.qcd.fields import COMPLEX, Gauge
from hpcflow.qcd.sites import Lattice, Site, each_site, launch_on_sites, plane_axes


def clover_leaves(thread: Thread, count: Value, strength: Buffer, links: Buffer, sites: Buffer) -> None:
    for index, _ in each_site(thread, count):
        site = Site(sites, index, links)
        for plane in loop(6):
            (mu, nu), leaves = plane_axes(plane), su3.MatrixCell()
            for turn in loop(4):
                # Quarter turns: (mu, nu), (nu, -mu), (-mu, -nu), (-nu, mu).
                a, b = (select(k & 1, nu, mu) + (k & 2) * 2 for k in (turn, turn + 1))
                leaves.add_product(site.link(a), su3.dagger(su3.multiply(*site.staple(a, b))))
            su3.store(strength.at(index * 54 + plane * 9), su3.antihermitian(leaves.get(), 1 / 8))


def _field_strength(block: Block, lattice: Lattice, links: Array, sites: Array) -> Array:
    strength = block.device.empty((*lattice.distribution.block_shape(block.index), 6, 3, 3), COMPLEX)
    launch_on_sites(block.device, clover_leaves, len(sites), strength, links, sites)
    return strength


@job
def field_strength(gauge: Gauge) -> Job[Field]:
    """F = (Q - Q^dagger)/8, where Q sums the four plaquettes around a site, in the planes xy, xz, xt, yz, yt, zt."""
    links, lattice = gauge.links, Lattice(gauge.links.distribution)
    phases = [*lattice.prepare("links"), Run(_field_strength, lattice, read("padded"), read("sites"), makes="F")]
    outcome = yield Program("field_strength", len(links.blocks), phases, {"links": links.blocks}, outputs=["F"])
    return replace(links, blocks=outcome.outputs["F"], cell=(6, 3, 3))
