"""The statements that ask a CPU for what a later tile will load or store.

A formula has too many streams for the CPU to follow by itself. The parameters are an address, the doubles of a site,
and an offset along t, z, y and x. The offset does not wrap around, since any address is safe to ask for.
"""

from __future__ import annotations

import numpy as np

from hpcflow.kernel import Buffer, Value, fma
from hpcflow.lattice.kernels.su3 import Matrix
from hpcflow.lattice.kernels.templates import TILES_AHEAD, Site
from hpcflow.lattice.kernels.tiles import ravelled

_LINE = 8
"""The doubles of a cache line."""


def _offset(parameters: Buffer) -> list[Value]:
    return [parameters[2 + axis] for axis in range(4)]


def _ask_for(site: Site, address: Value, doubles: int) -> None:
    later = site.memory.at(address)
    for first in range(0, doubles, _LINE):
        later.prefetch(first)


def prefetch_plain(site: Site, parameters: Buffer, doubles: int) -> Matrix:
    if not site.on_gpu:
        position = site.later_position + ravelled(_offset(parameters), site.block.extents)
        addresses = fma(position, parameters[1], parameters[0]).astype(np.int64)
        for lane in range(site.lanes):
            _ask_for(site, site.thread.broadcast(addresses, lane), doubles)
    return []


def prefetch_tiled(site: Site, parameters: Buffer, doubles: int) -> Matrix:
    if not site.on_gpu:
        tile = site.tile_at(_offset(parameters)) + TILES_AHEAD * site.block.step
        _ask_for(site, fma(tile, doubles * site.lanes, parameters[0]).astype(np.int64), doubles * site.lanes)
    return []
