"""The statements that load and store a matrix.

Inputs, outputs and ghost boxes have the plain layout, [site][double], which a CPU transposes in its registers. Stored
fields have the layout of tiles.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from enum import Enum

import numpy as np

from hpcflow.kernel import Buffer, Complex, Value, Var, choose, fma, loop, loop_while, select
from hpcflow.lattice.kernels.neighbours import NO_TILE, WHOLE, WITH_GHOSTS, greatest, summary_of
from hpcflow.lattice.kernels.operations import number
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.lattice.kernels.templates import Shape, Site

STRIDE, BOXES, ADDRESSES = range(3)
"""A load's parameters: the doubles of a site, the number of boxes, and their addresses."""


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


def _in_plain(site: Site, parameters: Buffer, place: Complex, first_address: Value) -> Buffer:
    address = Var(first_address)
    for box in loop(1, parameters[BOXES].astype(np.int64)):
        address.set(select(place.im == box, parameters[box + ADDRESSES], address))
    return site.memory.at(fma(place.re, parameters[STRIDE], address.get()).astype(np.int64))


def _plain_doubles(site: Site, here: Buffer, doubles: int) -> list[Value]:
    return [value for run in runs(doubles, site.on_gpu) for value in here.load(run[0], len(run))]


def load_plain(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> Matrix:
    here = _in_plain(site, parameters, neighbour[0][0], parameters[ADDRESSES])
    return packing.unpacked(_plain_doubles(site, here, packing.doubles(shape)))


def _tile_address(site: Site, parameters: Buffer, tile: Value) -> Value:
    return fma(tile, parameters[STRIDE] * site.lanes, parameters[ADDRESSES]).astype(np.int64)


def find_tile(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> tuple[Value, Value]:
    """On a CPU, whether a load's result lies in memory just as it would in a slot, and its address there."""
    last_tile, spread = summary_of(site, neighbour)
    return (spread == WHOLE) & (packing is Packing.COMPLEX), _tile_address(site, parameters, last_tile)


def load_tiled(site: Site, parameters: Buffer, shape: Shape, packing: Packing, neighbour: Matrix) -> Matrix:
    place, tile, lane, doubles = neighbour[0][0], neighbour[0][1].re, neighbour[0][1].im, packing.doubles(shape)
    is_ghost = place.im != 0

    def from_tile(tile: Value, lane: Value) -> list[Value]:
        here = site.memory.at(_tile_address(site, parameters, tile) + lane)
        return [here[k * site.lanes] for k in range(doubles)]

    def from_box() -> list[Value]:
        only_ghosts = Complex(select(is_ghost, place.re, 0.0), place.im)
        return _plain_doubles(site, _in_plain(site, parameters, only_ghosts, number(0).re), doubles)

    if site.on_gpu:
        return packing.unpacked(choose(is_ghost, from_box, lambda: from_tile(tile, lane.astype(np.int64))))
    last_tile, spread = summary_of(site, neighbour)
    found = list(map(Var, choose(spread == WITH_GHOSTS, from_box, lambda: [number(0).re] * doubles)))
    current, source = Var(last_tile), lane.astype(np.int64)
    for _ in loop_while(lambda: current >= 0):
        for each, value in zip(found, from_tile(current.get(), site.lane), strict=True):
            each.set(select(tile == current, site.thread.permute(value, source), each))
        current.set(greatest(site, select(tile < current, tile, NO_TILE)))
    return packing.unpacked([each.get() for each in found])


def store_plain(site: Site, parameters: Buffer, packing: Packing, m: Matrix) -> Matrix:
    """The parameters are the doubles of a site, and the address."""
    address, doubles = fma(site.position, parameters[0], parameters[1]), packing.packed(m)
    here = site.memory.at(select(site.own, address, site.spare).astype(np.int64))
    for run in runs(len(doubles), site.on_gpu):
        here.store(run[0], doubles[run.start : run.stop])
    return []


def store_tiled(site: Site, parameters: Buffer, packing: Packing, m: Matrix) -> Matrix:
    """The parameters are those of `store_plain`."""
    doubles = packing.packed(m)
    here = site.memory.at(parameters[1].astype(np.int64) + site.tile * (len(doubles) * site.lanes) + site.lane)
    for k, value in enumerate(doubles):
        here[k * site.lanes] = value
    return []
