"""The clover-leaf field strength."""

from __future__ import annotations

import math

from hpcflow.field import Distribution
from hpcflow.kernel import Array, Buffer, Complex, Thread, Value, loop, otherwise, select, when
from hpcflow.lattice.geometry import PLANES
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Phase, Run, create_field, read
from hpcflow.qcd.fields import COMPLEX
from hpcflow.qcd.plain_layout import (
    Lattice,
    PlainSite,
    each_site,
    launch_on_sites,
    link,
    plane_axes,
    staple_above,
    staple_below,
)

STRENGTH_CELL = (6, 3, 3)


def clover_leaves(
    thread: Thread,
    count: Value,
    strength: Buffer,
    links: Buffer,
    sites: Buffer,
    open_bounds: tuple[Value, Value] | None,
) -> None:
    """The field strength in each plane, from the four leaves of the clover.

    With D the staple above minus the staple below, this sums U D^dagger at x and D^dagger U at x - mu. That differs
    from Q in that two leaves are reversed and negated, which leaves Q - Q^dagger as it is.

    Leaves that cross an open time boundary are dropped. With such a boundary, `open_bounds` has the number of the first
    site of the second time slice, and that of the last time slice.
    """
    for index, _ in each_site(thread, count):
        site = PlainSite(sites, index)
        for plane in loop(len(PLANES)):
            (mu, nu), leaves = plane_axes(plane), su3.MatrixVar()
            for behind in loop(2):
                ends = site.position + behind * site.down(mu), site.position + (1 - behind) * site.up(mu)
                above, below = (su3.multiply(*path(links, site, ends, mu, nu)) for path in (staple_above, staple_below))
                if open_bounds is not None:
                    above = _unless((nu == 3) & (site.number >= open_bounds[1]), above)
                    below = _unless((nu == 3) & (site.number < open_bounds[0]), below)
                difference, u = su3.dagger(su3.each(Complex.__sub__, above, below)), link(links, ends[0], mu)
                with when(behind):
                    leaves.add_product(difference, u)
                with otherwise():
                    leaves.add_product(u, difference)
            su3.store(
                strength.at(index * math.prod(STRENGTH_CELL) + plane * su3.ELEMENTS),
                su3.antihermitian(leaves.get(), 1 / 8),
            )


def _unless(crosses: Value, staple: su3.Matrix) -> su3.Matrix:
    return su3.each(lambda z: z * select(crosses, 0.0, 1.0), staple)


def _field_strength(
    block: Block, strength: Array, lattice: Lattice, links: Array, sites: Array, open_in_time: bool
) -> None:
    times, *space = lattice.distribution.shape
    open_bounds = (math.prod(space), (times - 1) * math.prod(space)) if open_in_time else None
    launch_on_sites(block.device, clover_leaves, len(sites), strength, links, sites, open_bounds)


def strength_phases(distribution: Distribution, open_in_time: bool) -> list[Phase]:
    """Phases that compute the value "F" from the value "links".

    F = (Q - Q^dagger)/8, where Q sums the four plaquettes around a site, in the planes xy, xz, xt, yz, yt, zt.
    If the lattice is `open_in_time`, Q lacks the plaquettes that hold a link from the last time slice to the first.
    """
    lattice, strength = Lattice(distribution), create_field("F", distribution, COMPLEX, STRENGTH_CELL)
    return [
        *lattice.prepare("links"),
        Run(_field_strength, strength, lattice, read("padded"), read("sites"), open_in_time),
    ]
