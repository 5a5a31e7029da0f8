"""One block's state while it evolves, and the phases that advance it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.kernel import Array, Device, con, par, to_host
from hpcflow.program import Block
from hpcflow.stencil.codegen import kernels
from hpcflow.stencil.codegen.register_tiles import BufferGeometry
from hpcflow.stencil.schedule.halo_layout import HaloLayout
from hpcflow.stencil.schedule.tuning import Trials, threads_for
from hpcflow.stencil.schedule.work_table import (
    BOX,
    DETAIL,
    KIND,
    LEVEL,
    STEP,
    BoxKind,
    Cells,
    Pass,
    Tiling,
    Wavefront,
    strides_of,
)

NEVER = np.iinfo(np.int64).max
_REMEMBERED_PASSES = 64
_CELLS_PER_GROUP = {"cpu": 2**18, "gpu": 2**12}
_MOST_GROUPS = 8192

Launch = Callable[[], None]


class Stepper:
    """One block's state in the time loop, apart from its buffers.

    Those are separate values of the program, so that exchanges can name them. `first` is the step at which the program
    began, and `next_stop` the step of the next diagnostics.
    """

    def __init__(
        self, block: Block, layout: HaloLayout, step: int, sources: Cells, signals: NDArray[Any], receivers: Cells
    ) -> None:
        problem, device = layout.problem, block.device
        self.layout, self.index, self.first, self.step, self.next_stop = layout, block.index, step, step, step
        self.sources, self.receivers = sources, receivers
        self.signals = device.asarray(signals)
        self.traces = device.empty((problem.steps - step, len(receivers.fields)), problem.dtype)
        self.clock = device.zeros(1, np.int64)
        self.failures = device.asarray(np.full((device.threads, len(problem.names)), NEVER))
        self.trials = Trials(layout, block)
        periods = tuple(length * wraps for length, wraps in zip(problem.shape, layout.wraps, strict=True))
        self.geometry = BufferGeometry(problem.dtype, strides_of(layout.shape(block.index)), periods)
        self.origin = tuple(Pass(layout, block.index, 0, range(0)).origin.tolist())
        self._wavefronts: dict[object, Any] = {}
        self._launches: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_launches": {}}

    def copy(self) -> Stepper:
        return copy.deepcopy(self, {id(each): each for each in (self.layout, self.signals, self._wavefronts)})

    def work(self, device: Device, buffers: tuple[Array, ...], group: int, part: int) -> None:
        """Run a stage group: part 0, the interior, during its exchange, and part 1, the exterior, after it."""
        steps, tiling = self.pass_steps, self.trials.tiling
        key = steps, group, part, tiling, *map(id, buffers)
        if (launch := self._launches.get(key)) is None:
            launch = _remember(self._launches, key, self._prepare(device, buffers, steps, group, part, tiling))
        self.clock.fill(self.step)
        self.trials.time(device, launch)

    @property
    def pass_steps(self) -> int:
        return min(self.layout.depth, self.next_stop - self.step)

    def finish_pass(self, buffers: tuple[Array, ...]) -> list[Array]:
        """Count the pass's steps, and give the buffers in the order of their new slots."""
        steps = self.pass_steps
        self.step += steps
        self.trials.passed(steps, self.layout.problem.steps - self.step)
        return [buffers[slot] for slot in self.layout.problem.scheme.buffer_order(steps)]

    def reduce(self, device: Device, buffers: tuple[Array, ...]) -> NDArray[np.float64]:
        """Rows of partial results of the scheme's reductions, over this block's updated cells."""
        key = "reduce", *map(id, buffers)
        launch, partials = self._launches.get(key) or _remember(self._launches, key, self._reducer(device, buffers))
        self.clock.fill(self.step - 1)
        launch()
        return to_host(partials)

    def _reducer(self, device: Device, buffers: tuple[Array, ...]) -> tuple[Launch, Array]:
        scheme = self.layout.problem.scheme
        lower, upper = Pass(self.layout, self.index, 1, range(1)).box(0)
        groups = min(1 + math.prod((upper - lower).tolist()) // _CELLS_PER_GROUP[device.kind], _MOST_GROUPS)
        partials = device.empty((groups, len(scheme.reductions)), np.float64)
        arguments = partials, buffers, (*lower.tolist(), *upper.tolist()), self.origin, self.clock
        spec = par(groups, con(device.lanes(np.float32)))
        static = {"tape": scheme.reduced, "kinds": scheme.reductions, "geometry": self.geometry}
        return device.bind(kernels.reduce_box, spec, *arguments, **static), partials

    def _prepare(
        self, device: Device, buffers: tuple[Array, ...], steps: int, group: int, part: int, tiling: Tiling
    ) -> Launch:
        if (parts := self._wavefronts.get(key := (steps, group, tiling))) is None:
            work = Pass(self.layout, self.index, steps, self.layout.stage_groups[group].stages)
            threads = threads_for(device, steps * math.prod(self.layout.distribution.block_shape(self.index)))
            parts = _remember(self._wavefronts, key, work.wavefronts(self.sources, self.receivers, tiling, threads))
        bind = self._on_cpu if device.kind == "cpu" else self._on_gpu
        launches = [launch for wavefront in parts[part] for launch in bind(device, buffers, wavefront, steps, tiling)]
        return device.replayer(launches) if launches else lambda: None

    def _series(self) -> list[tuple[Array, int, int] | None]:
        return [(each, each.shape[1], self.first) if each.size else None for each in (self.signals, self.traces)]

    def _on_cpu(
        self, device: Device, buffers: Sequence[Array], wavefront: Wavefront, steps: int, tiling: Tiling
    ) -> Iterator[Launch]:
        scheme = self.layout.problem.scheme
        buffer_orders = np.array([scheme.buffer_order(step) for step in range(steps)])
        yield device.bind(
            kernels.sweep,
            par(len(wavefront.starts) - 1, con(self.layout.vector)),
            *(
                buffers,
                wavefront.table,
                wavefront.starts,
                buffer_orders,
                self.origin,
                self.clock,
                self.failures,
                *self._series(),
            ),
            scheme=scheme,
            geometry=self.geometry,
            tile=tiling.register_tile,
            prefetch_distance=tiling.prefetch_distance,
        )

    def _on_gpu(
        self, device: Device, buffers: Sequence[Array], wavefront: Wavefront, steps: int, tiling: Tiling
    ) -> Iterator[Launch]:
        scheme, register_tile, (rows, lanes) = self.layout.problem.scheme, tiling.register_tile, tiling.thread_block
        bind = partial(device.bind, geometry=self.geometry)
        covered = np.multiply(register_tile, (1, 1, rows, lanes)[-len(register_tile) :])
        for table in np.split(
            wavefront.table, 1 + np.flatnonzero(np.diff(wavefront.table[:, [KIND, LEVEL]], axis=0).any(axis=1))
        ):
            if table[0, KIND] == BoxKind.COPY:
                yield bind(kernels.copy_boxes, par(), buffers, device.asarray(table), len(table))
            elif table[0, KIND] != BoxKind.UPDATE:
                arguments = buffers, device.asarray(table), len(table), self.clock, *self._series()
                yield bind(kernels.inject_and_record, par(len(table)), *arguments)
            else:
                for row in table.tolist():
                    lower, upper = np.split(np.array(row[BOX:]), 2)
                    lower[-1] &= -kernels.ROW_ALIGNMENT
                    counts = (-((lower - upper) // covered)).tolist()
                    slots = [buffers[slot] for slot in scheme.buffer_order(row[STEP])]
                    yield bind(
                        kernels.update,
                        par(math.prod(counts), par(rows, par(lanes))),
                        *(slots, row[BOX:], counts, row[STEP], self.origin, self.clock, self.failures),
                        stage=scheme.stages[row[DETAIL]],
                        tile=register_tile,
                    )


def _remember(cache: dict[object, Any], key: object, value: Any) -> Any:
    if len(cache) >= _REMEMBERED_PASSES:
        del cache[next(iter(cache))]
    return cache.setdefault(key, value)
