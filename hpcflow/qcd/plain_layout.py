"""How a kernel finds a site's neighbours and links in the plain layout.

The plain layout is that of the fields' own arrays, with x running fastest. The solver has another: see simd_layout.py.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from hpcflow.field import Distribution
from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import Array, Buffer, Device, Thread, Value, con, constant, loop, par, select, when
from hpcflow.kernel.language.tracer import Kernel
from hpcflow.lattice.geometry import PLANES
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Part, Phase, Run, read

# A row of the site table has four steps to the neighbours above, four to those below, the site's position in the
# padded block, and its number in the whole lattice.
_UP, _DOWN, _POSITION, _NUMBER, _ROW = 0, 4, 8, 9, 10

Factors: TypeAlias = tuple[su3.Matrix, su3.Matrix]


def launch_on_sites(device: Device, kernel: Kernel, count: int, *args: Any, **static: Hashable) -> None:
    """Run `kernel(thread, count, *args)`, which shares out its `count` sites with `each_site`."""
    if count:
        lanes = device.lanes(np.float64) if device.kind == "cpu" else 128
        device.launch(kernel, par(0, con(lanes)), count, *args, **static)


def each_site(thread: Thread, count: Value) -> Iterator[tuple[Value, Value]]:
    """Yield each index below `count`, with whether this thread owns it.

    Lanes that are left over at the end repeat the last index, so that no masked copy of the kernel has to be compiled.
    A kernel that updates in place must therefore store only at the indices that it owns.
    """
    lanes = thread.innermost
    for tile in thread.tiles((count + (lanes.size - 1)) // lanes.size):
        index = tile * lanes.size + lanes.rank
        yield select(own := index < count, index, count - 1), own


@dataclass(frozen=True)
class Lattice:
    """Blocks with a shadow of one site along the axes that are cut. The other axes wrap around inside the block."""

    distribution: Distribution

    @cached_property
    def shadow(self) -> Shadow:
        return Shadow(self.distribution, [int(count > 1) for count in self.distribution.grid])

    def reflect(self, name: str, mu: int | None = None) -> tuple[Phase, ...]:
        """Phases that bring a shadow up to date: of all the links, or of those along `mu`."""
        whole = self._schedule.exchange(name)
        return (whole if mu is None else whole.with_parts(partial(_links_along, mu))).phases

    @cached_property
    def _schedule(self) -> Schedule:
        return Schedule(self.shadow, boundary="periodic")

    def prepare(self, plain: str) -> list[Phase]:
        """Phases that make the values "sites" and "padded", which is `plain` with its shadow filled."""
        padding = Run(self.shadow.pad if len(self.distribution) > 1 else _same, read(plain), makes="padded")
        return [Run(self.sites, makes="sites"), padding, *self.reflect("padded")]

    def sites(self, block: Block) -> Array:
        """A phase that makes the site table: a row for each of a block's own sites, which `PlainSite` reads."""
        xp, padded = block.device.xp, self.shadow.shape(block.index)
        table = block.device.zeros((*self.distribution.block_shape(block.index), _ROW), np.int64)
        for axis, (own, start) in enumerate(zip(self.shadow.owned(block.index), self.origin(block), strict=True)):
            k, stride, mu = np.arange(own.start, own.stop), math.prod(padded[axis + 1 :]), 3 - axis
            along = np.zeros((len(k), _ROW), np.int64)
            along[:, _UP + mu] = ((k + 1) % padded[axis] - k) * stride
            along[:, _DOWN + mu] = ((k - 1) % padded[axis] - k) * stride
            along[:, _POSITION] = k * stride
            along[:, _NUMBER] = (k - own.start + start) * math.prod(self.distribution.shape[axis + 1 :])
            table += xp.asarray(along).reshape(len(k), *[1] * mu, _ROW)
        return table.reshape(-1, _ROW)

    def checkerboard(self, block: Block) -> tuple[Array, Array]:
        """A phase that makes the site table's rows for the even sites, and those for the odd ones."""
        table, axes = self.sites(block), np.indices(self.distribution.block_shape(block.index), sparse=True)
        odd = block.device.asarray(np.ravel(sum(axes, sum(self.origin(block))) % 2 == 1))
        return table[~odd], table[odd]

    def origin(self, block: Block) -> tuple[int, ...]:
        return self.distribution.origin(block.index)


def _links_along(mu: int, part: Part) -> Part:
    return replace(part, region=(*part.region, slice(mu, mu + 1)))


def _same(block: Block, array: Array) -> Array:
    return array


class PlainSite:
    """A site in the plain layout, inside a kernel.

    `position` is its index in the padded block. Add `up(mu)` or `down(mu)` to reach a neighbour. Steps along different
    axes may be added together.
    """

    def __init__(self, sites: Buffer, index: Value) -> None:
        self._row = sites.at(index * _ROW)
        self.position: Value = self._row[_POSITION]

    @property
    def number(self) -> Value:
        """The site's place in the whole lattice, with x running fastest."""
        return self._row[_NUMBER]  # type: ignore[no-any-return]

    def up(self, mu: Value) -> Value:
        return self._row[mu + _UP]  # type: ignore[no-any-return]

    def down(self, mu: Value) -> Value:
        return self._row[mu + _DOWN]  # type: ignore[no-any-return]


def link_at(links: Buffer, position: Value, mu: Value | int) -> Buffer:
    """Where the link U_mu of the site at `position` is stored."""
    return links.at(position * (4 * su3.ELEMENTS) + mu * su3.ELEMENTS)


def link(links: Buffer, position: Value, mu: Value | int) -> su3.Matrix:
    return su3.load(link_at(links, position, mu))


def staple_above(links: Buffer, site: PlainSite, ends: tuple[Value, Value], mu: Value, nu: Value) -> Factors:
    """The path nu, mu, -nu between the two `ends` of a link U_mu that touches the site, as two factors."""
    first_two = su3.multiply(link(links, ends[0], nu), link(links, ends[0] + site.up(nu), mu))
    return first_two, su3.dagger(link(links, ends[1], nu))


def staple_below(links: Buffer, site: PlainSite, ends: tuple[Value, Value], mu: Value, nu: Value) -> Factors:
    """The path -nu, mu, nu between the same ends, as two factors."""
    start, end = (position + site.down(nu) for position in ends)
    return su3.multiply(su3.dagger(link(links, start, nu)), link(links, start, mu)), link(links, end, nu)


def staples(links: Buffer, site: PlainSite, mu: Value, axes: Value | int = 0b1111) -> su3.Matrix:
    """The sum of the staples of a site's U_mu, along the other axes whose bit is set in `axes`."""
    total, ends = su3.MatrixVar(), (site.position, site.position + site.up(mu))
    for nu in loop(4):
        with when((nu != mu) & ((axes >> nu) & 1 == 1)):
            total.add_product(*staple_above(links, site, ends, mu, nu))
            total.add_product(*staple_below(links, site, ends, mu, nu))
    return total.get()


def plane_axes(plane: Value) -> tuple[Value, Value]:
    """`PLANES[plane]`, for a plane that is only known as the kernel runs."""
    mu, nu = (constant(axis, np.int64) for axis in PLANES[0])
    for k, axes in enumerate(PLANES[1:], 1):
        mu, nu = select(plane == k, axes[0], mu), select(plane == k, axes[1], nu)
    return mu, nu
