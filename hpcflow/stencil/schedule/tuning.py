"""Choosing blocks, the depth of a pass and the tiling. None of them changes a field's bits.

Rules give a good start. A run that lasts then tries other tilings on its own passes, so that no work is thrown away.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator

from hpcflow.field import Distribution
from hpcflow.kernel import Device
from hpcflow.kernel.tuner import remember, remembered, winner
from hpcflow.program import Block, Resources
from hpcflow.stencil.frontend.problem import Rules
from hpcflow.stencil.schedule.padding import Padding, round_up
from hpcflow.stencil.schedule.work_table import Tiling

PATIENCE = 1.5
"""The seconds that a run computes before it tries other tilings."""
_REMATCHES = 2
_CELLS_A_BLOCK = {"cpu": 2**16, "gpu": 2**24}
_UPDATES_A_BLOCK = {"cpu": 2**25, "gpu": 2**32}
_CELLS_A_PASS = {"cpu": 2**19, "gpu": 2**25}
_UPDATES_A_THREAD = 2**19
_LAYER_BYTES, _ROW_BYTES, _SHORT_ROW_BYTES, _BOX_CELLS = 48 * 1024, 4096, 512, 8000
_IN_CACHE, _LEAD_BYTES = 2**22, 3200
_MAX_DEPTH, _POINTS_A_PASS = 64, 2**18


def choose_blocks(rules: Rules, resources: Resources) -> Distribution:
    """As many blocks as have enough to do, or as memory needs. Rows stay whole if they can."""
    cells = math.prod(rules.shape)
    busy = min(cells // _CELLS_A_BLOCK[resources.device], cells * rules.steps // _UPDATES_A_BLOCK[resources.device])
    count = min(resources.workers, max(busy, 1 + 2 * rules.nbytes // resources.memory))
    *leading, row = rules.shape
    if math.prod(leading) < 8 * count:
        return Distribution.balanced(rules.shape, count)
    return Distribution((*Distribution.balanced(leading, count).chunks, (row,)))


def choose_layout(rules: Rules, distribution: Distribution, resources: Resources, points: int) -> Padding:
    """A deeper pass spreads its fixed cost over more steps, but computes more of the shadow.

    Each of the `points` of sources and receivers is a row of its table in each step.
    """
    vector = resources.vector_bytes // rules.dtype.itemsize
    lengths = [max(chunks) for chunks in distribution.chunks]
    sides = zip(Padding(rules, distribution, 1, vector).exchanged, rules.scheme.radius, lengths, strict=True)
    waste = len(rules.scheme.stages) * sum(radius / length for far, radius, length in sides if far)
    # In steps: a pass's Python and, on a CPU, its one trip to memory, which a wide stencil hardly notices.
    cost, cells = max(1, *rules.scheme.radius), max(1, math.prod(lengths))
    python = _CELLS_A_PASS[resources.device] / (cost * cells)
    fixed = python + (resources.device == "cpu") * 1.3 / cost**2
    depth = round(math.sqrt(fixed / waste) if waste else max(16, 32 * python))
    depth = min(depth, _MAX_DEPTH, _POINTS_A_PASS // max(points, 1), rules.steps, *rules.intervals)
    return Padding(rules, distribution, max(depth, 1), vector)


def threads_for(device: Device, updates: int) -> int:
    return min(device.threads, 1 + updates // _UPDATES_A_THREAD)


def tilings(layout: Padding, block: int, kind: str) -> list[Tiling]:
    """The candidates, with the likeliest first."""
    found = _on_cpu(layout, block) if kind == "cpu" else _on_gpu(layout)
    room = [*layout.largest_brick(block), layout.vector]
    return list(dict.fromkeys(each._replace(brick=tuple(map(min, each.brick, room))) for each in found))


def _on_cpu(layout: Padding, block: int) -> Iterator[Tiling]:
    """A tile is a thin layer of long rows, so wide that the layers which its steps have in hand stay in cache.

    A wide stencil's layers outgrow the nearest caches anyway, so it takes few steps at once and prefetches just ahead.
    """
    *leading, row = (max(length, 1) for length in layout.distribution.block_shape(block))
    size, radius = layout.rules.dtype.itemsize, max(1, *layout.rules.scheme.radius)
    if not leading:
        yield from (Tiling(layout.depth, (factor * _LAYER_BYTES // size,), (1,)) for factor in (2, 1, 4))
        return
    flat = len(leading) == 1
    longest = (4 * _ROW_BYTES if flat else _ROW_BYTES) // size
    piece = longest if row > 2 * longest else 0
    bricks = [(2, 1), (4, 1), (2, 2), (3, 1), (1, 1)]
    usual = bricks[1 if flat else 0 if row * size > _SHORT_ROW_BYTES else 2 if radius == 1 else 1]
    streams = not flat and radius > 1 and math.prod(leading) * row * size > _IN_CACHE
    deep, lead = (2, _LEAD_BYTES // size) if streams else (16 // (1 if flat else radius), 0)
    variants = [(usual, 1, deep), (usual, 1, max(deep // 2, 4)), (usual, 2, deep), (usual, 0.5, deep)]
    for brick, wider, depth in variants + [(other, 1, deep) for other in bricks]:
        rows = round_up(max(4 * radius, int(wider * radius * _LAYER_BYTES) // ((piece or row) * size)), 2)
        across = [min(rows if len(leading) == 2 else max(4 * radius, math.isqrt(rows)), n) for n in leading[1:]]
        thickness = round_up(1 + int(wider * _BOX_CELLS) // (math.prod(across) * (piece or row)), brick[0])
        across = [width * (4 * width < 3 * length) for width, length in zip(across, leading[1:], strict=True)]
        depth = -(-layout.depth // -(-layout.depth // max(depth, 1)))
        yield Tiling(depth, (thickness, *across, piece), (*(*brick, 1)[: len(leading)], 1), lead=lead)


def _on_gpu(layout: Padding) -> Iterator[Tiling]:
    rank, run = len(layout.rules.shape), 16 // layout.rules.dtype.itemsize
    shapes = [(4, 1, (8, 32)), (2, 1, (8, 32)), (2, 2, (4, 32)), (8, 1, (4, 32)), (1, 1, (4, 64))]
    # A wide stencil has too many loads in flight for a deep brick.
    for planes, rows, team in [shapes[max(layout.rules.scheme.radius) > 1], *shapes]:
        brick = (1, planes, rows, run) if rank > 2 else (planes, run)
        yield Tiling(layout.depth, (0,) * rank, brick[-rank:], team if rank > 1 else (1, math.prod(team)))


class Trials:
    """The tiling for a block's next pass."""

    def __init__(self, layout: Padding, block: Block) -> None:
        rules, device = layout.rules, block.device
        self._candidates, self._depth = tilings(layout, block.index, device.kind), layout.depth
        loads = [stage.tape.loads for stage in rules.scheme.stages]
        self._key = device.name, device.threads, "stencil", loads, rules.dtype, layout.shape(block.index), layout.depth
        self._queue, self._times = self._candidates.copy(), dict[Tiling, list[float]]()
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

    def passed(self, steps: int, remaining: int) -> None:
        """Each candidate gets one pass. The best then has to beat the first clearly, in turns with it."""
        seconds, self._seconds, first = self._seconds, 0.0, self._candidates[0]
        if self._trying and steps == self._depth:
            self._times.setdefault(self._queue.pop(), []).append(seconds)
            if not self._queue:
                best = min(self._times, key=lambda tiling: min(self._times[tiling]))
                if best != first and len(self._times[first]) == 1:
                    self._queue = [first, best] * _REMATCHES
                else:
                    self.tiling = winner(first, {tiling: self._times[tiling] for tiling in (first, best)})
                    remember(self._key, self._candidates, self.tiling)
        elif not self._times and remaining < self._depth * (len(self._queue) + 2 * _REMATCHES):
            self._queue = []
        self._trying = bool(self._queue) and time.monotonic() - self._started > PATIENCE
        if self._trying:
            self.tiling = self._queue[-1]
