"""The statement that finds the site at some offset, for the loads that follow."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, choose, fma, select
from hpcflow.lattice.kernels.operations import number
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.lattice.kernels.templates import Site
from hpcflow.lattice.kernels.tiles import ravelled

NO_TILE = -1.0
WHOLE, PERMUTED, WITH_GHOSTS = 0.0, 1.0, 2.0
"""How a tile's neighbours are spread: as one tile in the same order, otherwise within the block, or beyond it too."""


def locate(site: Site, parameters: Buffer, in_tiles: bool) -> Matrix:
    """The neighbour at some offset: its position in the box that holds it, and that box's number.

    For each axis, the parameters are the offset, the extent of what lies beyond the block, and what leaving the block
    adds to the box's number. Along an axis that is not cut, the block itself lies beyond. For a field `in_tiles` there
    follow the neighbour's tile and lane, and what `summary_of` reads.
    """
    anywhere = partial(_anywhere, site, parameters, in_tiles)
    if site.on_gpu:
        return [anywhere()]
    offset = [parameters[3 * axis] for axis in range(4)]
    fits = ((least <= step) & (step <= most) for step, (least, most) in zip(offset, site.room, strict=True))
    return [choose(reduce(operator.and_, fits), partial(_in_whole_tile, site, offset, in_tiles), anywhere)]


def _in_whole_tile(site: Site, offset: Sequence[Value], in_tiles: bool) -> list[Complex]:
    place = number(site.position + ravelled(offset, site.block.extents))
    if not in_tiles:
        return [place]
    tile = site.tile_at(offset)
    return [place, Complex(tile, site.lane.astype(np.float64)), Complex(tile, number(WHOLE).re)]


def _anywhere(site: Site, parameters: Buffer, in_tiles: bool) -> list[Complex]:
    position, box, coordinates = number(0).re, number(0).re, []
    for axis, (here, extent) in enumerate(zip(site.coordinates, site.block.extents, strict=True)):
        there, beyond = here + parameters[3 * axis], parameters[3 * axis + 1]
        below, above = there < 0, there >= extent
        coordinates.append(select(below, there + beyond, select(above, there - extent, there)))
        position = fma(position, select(below | above, beyond, extent), coordinates[-1])
        box = box + select(below | above, parameters[3 * axis + 2], 0.0)
    if not in_tiles:
        return [Complex(position, box)]
    tile, lane = site.block.place(coordinates)
    tile, lane, summary = select(box == 0, tile, NO_TILE), select(box == 0, lane, 0.0), number(0)
    if not site.on_gpu:
        last = greatest(site, tile)
        spread = select(box != 0, WITH_GHOSTS, select((tile == last) & (lane == site.lane), WHOLE, PERMUTED))
        summary = Complex(last, greatest(site, spread))
    return [Complex(position, box), Complex(tile, lane), summary]


def summary_of(site: Site, neighbour: Matrix) -> tuple[Value, Value]:
    """On a CPU, the last tile that has a neighbour of some lane, and how the neighbours are spread."""
    summary = neighbour[0][2]
    return site.thread.broadcast(summary.re, 0), site.thread.broadcast(summary.im, 0)


def greatest(site: Site, value: Value) -> Value:
    """Over the lanes."""
    return site.thread.reduce(value, lambda a, b: select(a > b, a, b))
