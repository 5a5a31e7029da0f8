"""The statements that find a neighbour, and that load and store a matrix.

Inputs, outputs and ghost boxes have the plain layout, [site][double], which a CPU transposes in its registers. Stored
fields have the layout of tiles.py.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import reduce

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, Var, choose, fma, loop, select, when
from hpcflow.lattice.kernels.operations import number
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.lattice.kernels.templates import Shape, Site

STRIDE, LEADS, BOXES, ADDRESSES = range(4)
"""A load's parameters: the doubles of a site, whether to prefetch, the number of boxes, and their addresses."""

_SHIFTED, _SCATTERED, _OWN, _GHOST = 1, 2, 4, 8
"""The bits that say of a neighbouring tile whether it is one run of lanes, two, or more, and in which boxes it lies."""
_TILES_AHEAD = 2
_LINE = 8
"""The doubles of a cache line."""


class Packing(Enum):
    """Which doubles stand for a matrix. One of the Lie algebra is traceless and antihermitian, and takes eight."""

    COMPLEX = "complex"
    REAL = "real"
    ALGEBRA = "algebra"

    def doubles(self, shape: Shape) -> int:
        return 8 if self is Packing.ALGEBRA else shape[0] * shape[1] * (1 + (self is Packing.COMPLEX))

    def packed(self, m: Matrix) -> list[Value]:
        elements = [z for row in m for z in row]
        if self is Packing.ALGEBRA:
            elements = [m[0][1], m[0][2], m[1][2], Complex(m[0][0].im, m[1][1].im)]
        return [part for z in elements for part in (z.re, z.im)[: 1 if self is Packing.REAL else 2]]

    def unpacked(self, doubles: Sequence[Value]) -> Matrix:
        """All the elements, as one row."""
        elements = list(map(number, doubles) if self is Packing.REAL else map(Complex, doubles[::2], doubles[1::2]))
        if self is Packing.ALGEBRA:
            a, b, c, diagonal = elements
            i, j, k = (Complex(number(0).re, x) for x in (diagonal.re, diagonal.im, -diagonal.re - diagonal.im))
            elements = [i, a, b, -a.conj(), j, c, -b.conj(), -c.conj(), k]
        return [elements]


def runs(doubles: int, on_gpu: bool) -> Iterator[range]:
    """The accesses that move a site's adjacent doubles. Those of a GPU must be aligned."""
    longest = 1 if doubles % 2 else 2 if on_gpu else 4
    return (range(first, min(first + longest, doubles)) for first in range(0, doubles, longest))


def locate(site: Site, parameters: Buffer, in_tiles: bool) -> Matrix:
    """The neighbour at some offset: its position in the box that holds it, and that box's number.

    For each axis, the parameters are the offset, the extent of what lies beyond the block, and what leaving the block
    adds to the box's number. Along an axis that is not cut, the block itself lies beyond. For a field `in_tiles` there
    follow the neighbour's tile, how far its lane is from this one, and the bits that describe all lanes.
    """
    position, box, coordinates = number(0).re, number(0).re, []
    for axis, (here, extent) in enumerate(zip(site.coordinates, site.block.extents, strict=True)):
        there, beyond = here + parameters[3 * axis], parameters[3 * axis + 1]
        below, above = there < 0, there >= extent
        coordinates.append(select(below, there + beyond, select(above, there - extent, there)))
        position = fma(position, select(below | above, beyond, extent), coordinates[-1])
        box = box + select(below | above, parameters[3 * axis + 2], 0.0)
    if not in_tiles:
        return [[Complex(position, box)]]
    tile, lane = site.block.place(coordinates)
    distance, bits = lane - site.lane, number(0)
    if not site.on_gpu:
        key = fma(tile, 2 * site.lanes, distance)
        first, last = (key == site.thread.broadcast(key, k) for k in (0, site.lanes - 1))
        own = select(first, select(distance == 0, 0, _SHIFTED), select(last, _SHIFTED, _SCATTERED)) | _OWN
        bits = number(site.thread.reduce(select(box == 0, own, _GHOST), operator.or_))
    return [[Complex(position, box), Complex(tile, distance), bits]]


def _in_plain(site: Site, parameters: Buffer, place: Complex, first_address: Value) -> Buffer:
    address = Var(first_address)
    for box in loop(1, parameters[BOXES].astype(np.int64)):
        address.set(select(place.im == box, parameters[box + ADDRESSES], address))
    return site.memory.at(fma(place.re, parameters[STRIDE], address.get()).astype(np.int64))


def _plain_doubles(site: Site, here: Buffer, doubles: int) -> list[Value]:
    return [value for run in runs(doubles, site.on_gpu) for value in here.load(run[0], len(run))]


def _prefetch_plain(site: Site, here: Buffer, stride: Value, doubles: int) -> None:
    """Ask for the same matrix at the sites of a later tile. A formula has too many streams for a CPU to follow."""
    apart = stride.astype(np.int64) * site.block.step
    for lane in range(0 if site.on_gpu else site.lanes):
        later = here.at(apart * (_TILES_AHEAD * site.lanes + lane))
        for first in range(0, doubles, _LINE):
            later.prefetch(first)


def _prefetch_tile(site: Site, address: Value, doubles: int) -> None:
    later = site.memory.at(address + site.block.step * (_TILES_AHEAD * doubles * site.lanes))
    for first in range(0, 0 if site.on_gpu else doubles * site.lanes, _LINE):
        later.prefetch(first)


def load_plain(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> Matrix:
    here = _in_plain(site, parameters, neighbour[0][0], parameters[ADDRESSES])
    with when(parameters[LEADS] != 0):
        _prefetch_plain(site, here, parameters[STRIDE], packing.doubles(shape))
    return packing.unpacked(_plain_doubles(site, here, packing.doubles(shape)))


def _run_starts(site: Site, parameters: Buffer, neighbour: Matrix) -> Value:
    """For each lane, the address of a vector that has the neighbour's first double in that lane."""
    tile, distance = neighbour[0][1].re, neighbour[0][1].im
    return fma(tile, parameters[STRIDE] * site.lanes, distance + parameters[ADDRESSES])


def find_tile(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> tuple[Value, Value]:
    """On a CPU, whether a load's result lies in memory just as it would in a slot, and its address there."""
    address = site.thread.broadcast(_run_starts(site, parameters, neighbour), 0).astype(np.int64)
    with when(parameters[LEADS] != 0):
        _prefetch_tile(site, address, packing.doubles(shape))
    return (site.thread.broadcast(neighbour[0][2].re, 0) == _OWN) & (packing is Packing.COMPLEX), address


def load_tiled(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> Matrix:
    place, starts, doubles = neighbour[0][0], _run_starts(site, parameters, neighbour), packing.doubles(shape)
    is_ghost = place.im != 0

    def from_tile(start: Value) -> list[Value]:
        here = site.memory.at(start.astype(np.int64) + site.lane)
        return [here[k * site.lanes] for k in range(doubles)]

    def from_box() -> list[Value]:
        only_ghosts = Complex(select(is_ghost, place.re, 0.0), place.im)
        return _plain_doubles(site, _in_plain(site, parameters, only_ghosts, number(0).re), doubles)

    def merged(takes_first: Value, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        return [select(takes_first, a, b) for a, b in zip(first, second, strict=True)]

    def in_two_runs() -> list[Value]:
        first, last = (site.thread.broadcast(starts, k) for k in (0, site.lanes - 1))
        return merged(starts == first, from_tile(first), from_tile(last))

    def lane_by_lane() -> list[Value]:
        own = choose(bits & _OWN, lambda: from_tile(select(is_ghost, 0.0, starts)), lambda: [place.re] * doubles)
        return choose(bits & _GHOST, lambda: merged(is_ghost, from_box(), own), lambda: own)

    if site.on_gpu:
        return packing.unpacked(choose(is_ghost, from_box, lambda: from_tile(starts)))
    bits = site.thread.broadcast(neighbour[0][2].re, 0).astype(np.int64)
    return packing.unpacked(choose(bits & (_SCATTERED | _GHOST), lane_by_lane, in_two_runs))


def store_plain(site: Site, parameters: Buffer, packing: Packing, m: Matrix) -> Matrix:
    """The parameters are the doubles of a site, and the address."""
    axes = zip(site.coordinates[1:], site.block.extents[1:], strict=True)
    position = reduce(lambda index, axis: fma(index, axis[1], axis[0]), axes, site.coordinates[0])
    here = site.memory.at(select(site.own, fma(position, parameters[0], parameters[1]), site.spare).astype(np.int64))
    _prefetch_plain(site, here, parameters[0], len(doubles := packing.packed(m)))
    for run in runs(len(doubles), site.on_gpu):
        here.store(run[0], doubles[run.start : run.stop])
    return []


def store_tiled(site: Site, parameters: Buffer, packing: Packing, m: Matrix) -> Matrix:
    """The parameters are those of `store_plain`."""
    address = parameters[1].astype(np.int64) + site.tile * (len(doubles := packing.packed(m)) * site.lanes)
    _prefetch_tile(site, address, len(doubles))
    here = site.memory.at(address + site.lane)
    for k, value in enumerate(doubles):
        here[k * site.lanes] = value
    return []
