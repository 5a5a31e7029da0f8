"""Choosing blocks, the depth of a pass and the tiling. None of them changes a field's bits.

Rules give a good start. A run that lasts then tries other tilings on its own passes, so that no work is thrown away.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

from hpcflow.field import Distribution
from hpcflow.kernel import Device
from hpcflow.kernel.tuner import remember, remembered
from hpcflow.program import Block, Resources
from hpcflow.stencil.layout import MAX_BRICK, Layout, round_up
from hpcflow.stencil.problem import Rules
from hpcflow.stencil.work import Tiling

PATIENCE = 1.5
"""The seconds that a run computes before it tries other tilings."""
_ROUNDS = 2
_CELLS_A_BLOCK = {"cpu": 2**16, "gpu": 2**24}
_UPDATES_A_BLOCK = {"cpu": 2**25, "gpu": 2**32}
_UPDATES_A_THREAD = 2**19
_LAYER_BYTES, _ROW_BYTES, _BOX_CELLS = 24 * 1024, 4096, 10_000
_MAX_DEPTH = 256


def choose_blocks(rules: Rules, resources: Resources) -> Distribution:
    """As many blocks as have enough to do, or as memory needs. Rows stay whole if they can."""
    cells = math.prod(rules.shape)
    busy = min(cells // _CELLS_A_BLOCK[resources.device], cells * rules.steps // _UPDATES_A_BLOCK[resources.device])
    count = min(resources.workers, max(busy, 1 + 2 * rules.nbytes // resources.memory))
    *leading, row = rules.shape
    if math.prod(leading) < 8 * count:
        return Distribution.balanced(rules.shape, count)
    return Distribution((*Distribution.balanced(leading, count).chunks, (row,)))


def choose_layout(rules: Rules, distribution: Distribution, resources: Resources) -> Layout:
    """A deeper pass spreads its fixed cost over more steps, but computes more of the shadow."""
    vector = resources.vector_bytes // rules.dtype.itemsize
    lengths = [max(chunks) for chunks in distribution.chunks]
    sides = zip(Layout(rules, distribution, 1, vector).exchanged, rules.scheme.radius, lengths, strict=True)
    waste = len(rules.scheme.stages) * sum(radius / length for far, radius, length in sides if far)
    # In steps: a pass's Python, and on a CPU its one trip to memory.
    fixed = 2**24 / math.prod(lengths) if resources.device == "gpu" else 2**18 / math.prod(lengths) + 1
    depth = round(math.sqrt(fixed / waste)) if waste else max(16, round(32 * fixed) if fixed > 1.1 else 0)
    return Layout(rules, distribution, max(1, min(depth, _MAX_DEPTH, rules.steps, *rules.intervals)), vector)


def threads_for(device: Device, updates: int) -> int:
    return min(device.threads, 1 + updates // _UPDATES_A_THREAD)


def tilings(layout: Layout, block: int, kind: str) -> list[Tiling]:
    """The candidates, with the likeliest first."""
    found = _on_cpu(layout, block) if kind == "cpu" else _on_gpu(layout)
    room = [min(length, MAX_BRICK) or 1 for length in layout.shadow.shape(block)[:-1]] + [MAX_BRICK]
    return list(dict.fromkeys(each._replace(brick=tuple(map(min, each.brick, room))) for each in found))


def _on_cpu(layout: Layout, block: int) -> Iterator[Tiling]:
    """A tile is a thin layer, so wide that the layers which its steps have in hand fit a core's own cache."""
    *leading, row = layout.distribution.block_shape(block)
    size, radius = layout.rules.dtype.itemsize, max(1, *layout.rules.scheme.radius)
    if not leading:
        yield from (Tiling(layout.depth, (factor * _LAYER_BYTES // size,), (1,)) for factor in (2, 1, 4))
        return
    piece = 0 if row * size <= 2 * _ROW_BYTES else _ROW_BYTES // size
    sweeps = -(-layout.depth // (8 if len(leading) > 1 else 16))
    for planes, wider, depth in (
        (2, 1, sweeps),
        (2, 1, 1),
        (2, 2, sweeps),
        (2, 0.5, sweeps),
        (4, 1, sweeps),
        (3, 1, 1),
        (1, 1, sweeps),
    ):
        rows = max(4 * radius, int(wider * radius * _LAYER_BYTES) // (max(piece or row, 1) * size))
        across = [
            min(rows, length) if len(leading) == 2 else max(4 * radius, math.isqrt(rows)) for length in leading[1:]
        ]
        thickness = round_up(1 + int(wider * _BOX_CELLS) // max(1, math.prod(across) * (piece or row)), planes)
        across = [width * (width < length) for width, length in zip(across, leading[1:], strict=True)]
        yield Tiling(-(-layout.depth // depth), (thickness, *across, piece), (planes, *[1] * len(leading)))


def _on_gpu(layout: Layout) -> Iterator[Tiling]:
    rank, run = len(layout.rules.shape), 16 // layout.rules.dtype.itemsize
    for planes, rows, team in ((4, 1, (8, 32)), (2, 2, (4, 32)), (8, 1, (4, 32)), (2, 1, (8, 32)), (1, 1, (4, 64))):
        brick = (1, planes, rows, run) if rank > 2 else (planes, run)
        yield Tiling(layout.depth, (0,) * rank, brick[-rank:], team if rank > 1 else (1, math.prod(team)))


class Trials:
    """The tiling for a block's next pass."""

    def __init__(self, layout: Layout, block: Block) -> None:
        rules, device = layout.rules, block.device
        self._candidates, self._depth = tilings(layout, block.index, device.kind), layout.depth
        loads = [stage.tape.loads for stage in rules.scheme.stages]
        self._key = device.name, device.threads, "stencil", loads, rules.dtype, layout.shape(block.index), layout.depth
        self._queue, self._best = self._candidates * _ROUNDS, dict[Tiling, float]()
        self._started, self._seconds, self._trying = time.monotonic(), 0.0, False
        if choice := remembered(self._key, self._candidates):
            self._queue = []
        self.tiling = choice or self._candidates[0]

    def time(self, device: Device, launch: Callable[[], None]) -> None:
        if not self._trying:
            launch()
            return
        device.synchronize()
        start = time.perf_counter()
        launch()
        device.synchronize()
        self._seconds += time.perf_counter() - start

    def passed(self, device: Device, steps: int) -> None:
        seconds, self._seconds = self._seconds, 0.0
        if self._trying and steps == self._depth:
            self._best[self.tiling] = min(seconds, self._best.get(self._queue.pop(), math.inf))
            if not self._queue:
                self.tiling = min(self._best, key=self._best.__getitem__)
                remember(self._key, self._candidates, self.tiling)
        self._trying = bool(self._queue) and time.monotonic() - self._started > PATIENCE
        if self._trying:
            self.tiling = self._queue[-1]
