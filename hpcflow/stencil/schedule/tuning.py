"""Chooses the blocks, the depth of a pass and the tiling. None of them changes a field's bits.

Rules of thumb give a good start. A long run then times other tilings on its own passes, so that no work is wasted.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from functools import partial

from hpcflow.field import Distribution
from hpcflow.kernel import Device
from hpcflow.kernel.tuner import remember, remembered, winner
from hpcflow.program import Block, Resources
from hpcflow.program.spreading import HaloWork
from hpcflow.stencil.frontend.problem import Problem
from hpcflow.stencil.schedule.halo_layout import HaloLayout, round_up
from hpcflow.stencil.schedule.work_table import Tiling

SECONDS_BEFORE_TUNING = 1.5
"""The seconds that a run computes before it tries other tilings."""
_BYTES_PER_SECOND = 2e11
"""How many bytes of operands one core works through in a second."""
_USUAL_DEPTH = 4
"""How many time steps share the latency of one exchange."""
_REMATCHES = 2
_CELLS_PER_BLOCK = {"cpu": 2**16, "gpu": 2**24}
_UPDATES_PER_BLOCK = {"cpu": 2**25, "gpu": 2**32}
_CELLS_PER_PASS = {"cpu": 2**19, "gpu": 2**25}
_UPDATES_PER_THREAD = 2**19
_LAYER_BYTES, _ROW_BYTES, _SHORT_ROW_BYTES, _BOX_CELLS = 48 * 1024, 4096, 512, 8000
_IN_CACHE, _PREFETCH_BYTES = 2**22, 3200
_MAX_DEPTH, _POINTS_PER_PASS = 64, 2**18


def choose_blocks(problem: Problem, resources: Resources) -> Distribution:
    return stencil_work(problem, resources).distribution(resources)


def stencil_work(problem: Problem, resources: Resources) -> HaloWork:
    """One time step, in as many blocks as have enough work each, or as memory requires."""
    cells, scheme = math.prod(problem.shape), problem.scheme
    busy = min(
        cells // _CELLS_PER_BLOCK[resources.device], cells * problem.steps // _UPDATES_PER_BLOCK[resources.device]
    )
    most, memory = max(busy, 1 + 2 * problem.nbytes // resources.memory), 2 * problem.nbytes
    face_bytes = max(scheme.radius) * len(scheme.stages) * problem.dtype.itemsize
    return HaloWork(partial(_cut, problem.shape), most, memory, cell_seconds(problem), face_bytes, 1 / _USUAL_DEPTH)


def cell_seconds(problem: Problem) -> float:
    """Roughly how long a core takes for one cell and one time step."""
    instructions = sum(len(stage.tape.instructions) for stage in problem.scheme.stages)
    return instructions * problem.dtype.itemsize / _BYTES_PER_SECOND


def _cut(shape: tuple[int, ...], count: int) -> Distribution:
    """Rows are not cut if that can be avoided."""
    *leading, row = shape
    if math.prod(leading) < 8 * count:
        return Distribution.balanced(shape, count)
    return Distribution((*Distribution.balanced(leading, count).chunks, (row,)))


def choose_layout(problem: Problem, distribution: Distribution, resources: Resources, points: int) -> HaloLayout:
    """Choose the depth of a pass. A deeper one spreads its fixed cost over more steps, but computes more halo cells.

    `points` counts the cells of sources and receivers. Each adds a row to the work table in each step, which limits the
    depth.
    """
    vector = resources.vector_bytes // problem.dtype.itemsize
    lengths = [max(chunks) for chunks in distribution.chunks]
    sides = zip(HaloLayout(problem, distribution, 1, vector).exchanged, problem.scheme.radius, lengths, strict=True)
    waste = len(problem.scheme.stages) * sum(radius / length for far, radius, length in sides if far)
    # A pass's fixed cost, counted in steps, is its time in Python and, on a CPU, its one trip to memory.
    # A wide stencil computes so much in each step that it hardly notices either.
    cost, cells = max(1, *problem.scheme.radius), max(1, math.prod(lengths))
    python = _CELLS_PER_PASS[resources.device] / (cost * cells)
    fixed = python + (resources.device == "cpu") * 1.3 / cost**2
    depth = round(math.sqrt(fixed / waste) if waste else max(16, 32 * python))
    depth = min(depth, _MAX_DEPTH, _POINTS_PER_PASS // max(points, 1), problem.steps, *problem.intervals)
    return HaloLayout(problem, distribution, max(depth, 1), vector)


def threads_for(device: Device, updates: int) -> int:
    return min(device.threads, 1 + updates // _UPDATES_PER_THREAD)


def tilings(layout: HaloLayout, block: int, kind: str) -> list[Tiling]:
    """The tilings to try, with the one most likely to win first."""
    found = _on_cpu(layout, block) if kind == "cpu" else _on_gpu(layout)
    room = [*layout.largest_register_tile(block), layout.vector]
    return list(dict.fromkeys(each._replace(register_tile=tuple(map(min, each.register_tile, room))) for each in found))


def _on_cpu(layout: HaloLayout, block: int) -> Iterator[Tiling]:
    """A time tile is a thin layer of long rows, as wide as lets the layers that its steps work on stay in cache.

    A wide stencil's layers outgrow the nearest caches anyway, so it takes few steps at once and prefetches just ahead.
    """
    *leading, row = (max(length, 1) for length in layout.distribution.block_shape(block))
    size, radius = layout.problem.dtype.itemsize, max(1, *layout.problem.scheme.radius)
    if not leading:
        yield from (Tiling(layout.depth, (factor * _LAYER_BYTES // size,), (1,)) for factor in (2, 1, 4))
        return
    flat = len(leading) == 1
    longest = (4 * _ROW_BYTES if flat else _ROW_BYTES) // size
    piece = longest if row > 2 * longest else 0
    register_tiles = [(2, 1), (4, 1), (2, 2), (3, 1), (1, 1)]
    usual = register_tiles[1 if flat else 0 if row * size > _SHORT_ROW_BYTES else 2 if radius == 1 else 1]
    streams = not flat and radius > 1 and math.prod(leading) * row * size > _IN_CACHE
    deep, prefetch_distance = (2, _PREFETCH_BYTES // size) if streams else (16 // (1 if flat else radius), 0)
    variants = [(usual, 1, deep), (usual, 1, max(deep // 2, 4)), (usual, 2, deep), (usual, 0.5, deep)]
    for register_tile, wider, depth in variants + [(other, 1, deep) for other in register_tiles]:
        rows = round_up(max(4 * radius, int(wider * radius * _LAYER_BYTES) // ((piece or row) * size)), 2)
        across = [min(rows if len(leading) == 2 else max(4 * radius, math.isqrt(rows)), n) for n in leading[1:]]
        thickness = round_up(1 + int(wider * _BOX_CELLS) // (math.prod(across) * (piece or row)), register_tile[0])
        across = [width * (4 * width < 3 * length) for width, length in zip(across, leading[1:], strict=True)]
        depth = -(-layout.depth // -(-layout.depth // max(depth, 1)))
        yield Tiling(
            depth,
            (thickness, *across, piece),
            (*(*register_tile, 1)[: len(leading)], 1),
            prefetch_distance=prefetch_distance,
        )


def _on_gpu(layout: HaloLayout) -> Iterator[Tiling]:
    rank, run = len(layout.problem.shape), 16 // layout.problem.dtype.itemsize
    shapes = [(4, 1, (8, 32)), (2, 1, (8, 32)), (2, 2, (4, 32)), (8, 1, (4, 32)), (1, 1, (4, 64))]
    # A wide stencil has too many loads in flight for a deep register tile.
    for planes, rows, thread_block in [shapes[max(layout.problem.scheme.radius) > 1], *shapes]:
        register_tile = (1, planes, rows, run) if rank > 2 else (planes, run)
        yield Tiling(
            layout.depth, (0,) * rank, register_tile[-rank:], thread_block if rank > 1 else (1, math.prod(thread_block))
        )


class Trials:
    """The tiling for a block's next pass."""

    def __init__(self, layout: HaloLayout, block: Block) -> None:
        problem, device = layout.problem, block.device
        self._candidates, self._depth = tilings(layout, block.index, device.kind), layout.depth
        loads = [stage.tape.loads for stage in problem.scheme.stages]
        self._key = (
            device.name,
            device.threads,
            "stencil",
            loads,
            problem.dtype,
            layout.shape(block.index),
            layout.depth,
        )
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
        self._trying = bool(self._queue) and time.monotonic() - self._started > SECONDS_BEFORE_TUNING
        if self._trying:
            self.tiling = self._queue[-1]
