"""Copying the faces of a field in tiles to plain arrays, from which its neighbours' ghost boxes are filled."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcflow.kernel import Array, Buffer, Thread, Value, con, loop, par
from hpcflow.kernel.functions import minimum
from hpcflow.lattice.kernels.accesses import runs
from hpcflow.lattice.kernels.site_kernel import distances
from hpcflow.lattice.kernels.tiles import TiledBlock, Tiling, unravelled
from hpcflow.program import Block

_ROW = 9
"""A face's row of the table has its address, its first site and its extents."""


def pack(
    block: Block, faces: Sequence[Array], array: Array, lanes: int, tiling: Tiling, boxes: Sequence[Sequence[int]]
) -> None:
    """A phase that fills the faces. One that goes into a box below another block is at the upper end of this one."""
    device, extents = block.device, tiling.distribution.block_shape(block.index)
    memory = device.empty(1, np.float64)
    table = [
        (
            address,
            *((n - m) * (side < 0) for n, m, side in zip(extents, face.shape, box, strict=False)),
            *face.shape[:4],
        )
        for address, face, box in zip(distances(device, memory, faces), faces, boxes, strict=True)
    ]
    arguments = memory, array, device.asarray(np.array(table, float)), len(table), tiling.arguments(block.index, lanes)
    device.launch(
        pack_faces,
        par(0, con(lanes)),
        *arguments,
        doubles=faces[0].shape[4],
        step=tiling.step,
        on_gpu=device.kind == "gpu",
    )


def pack_faces(
    thread: Thread,
    memory: Buffer,
    array: Buffer,
    table: Buffer,
    count: Value,
    geometry: tuple[Any, ...],
    *,
    doubles: int,
    step: int,
    on_gpu: bool,
) -> None:
    lanes = int(thread.innermost.size)
    block = TiledBlock(geometry, step, lanes)
    for row in loop(count):
        address, *face = (table[row * _ROW + k] for k in range(_ROW))
        sites = face[4] * face[5] * face[6] * face[7]
        for group in thread.tiles((sites.astype(np.int64) + (lanes - 1)) // lanes):
            index = minimum(group * lanes + thread.innermost.rank, sites - 1)
            tile, lane = block.place(list(map(operator.add, face[:4], unravelled(index, face[4:]))))
            source = array.at((tile * (doubles * lanes) + lane).astype(np.int64))
            target = memory.at((address + index * doubles).astype(np.int64))
            for run in runs(doubles, on_gpu):
                target.store(run[0], [source[k * lanes] for k in run])
