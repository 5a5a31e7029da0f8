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
from hpcflow.stencil.codegen.register_tiles import Geometry
from hpcflow.stencil.schedule.padding import Padding
from hpcflow.stencil.schedule.tuning import Trials, threads_for
from hpcflow.stencil.schedule.work_table import (
    BOX,
    DETAIL,
    LEVEL,
    STEP,
    TASK,
    Cells,
    Pass,
    Task,
    Tiling,
    Wave,
    strides_of,
)

NEVER = np.iinfo(np.int64).max
_REMEMBERED_PASSES = 64
_CELLS_A_GROUP = {"cpu": 2**18, "gpu": 2**12}
_MOST_GROUPS = 8192

Launch = Callable[[], None]


class Stepper:
    """The buffers are values of their own, which exchanges can name. `goal` is the step of the next look at them."""

    def __init__(
        self, block: Block, layout: Padding, step: int, sources: Cells, signals: NDArray[Any], receivers: Cells
    ) -> None:
        rules, device = layout.rules, block.device
        self.layout, self.index, self.first, self.step, self.goal = layout, block.index, step, step, step
        self.sources, self.receivers = sources, receivers
        self.signals = device.asarray(signals)
        self.traces = device.empty((rules.steps - step, len(receivers.fields)), rules.dtype)
        self.clock = device.zeros(1, np.int64)
        self.failures = device.asarray(np.full((device.threads, len(rules.names)), NEVER))
        self.trials = Trials(layout, block)
        periods = tuple(length * wraps for length, wraps in zip(rules.shape, layout.wraps, strict=True))
        self.geometry = Geometry(rules.dtype, strides_of(layout.shape(block.index)), periods)
        self.origin = tuple(Pass(layout, block.index, 0, range(0)).origin.tolist())
        self._waves: dict[object, Any] = {}
        self._launches: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_launches": {}}

    def copy(self) -> Stepper:
        return copy.deepcopy(self, {id(each): each for each in (self.layout, self.signals, self._waves)})

    def work(self, device: Device, buffers: tuple[Array, ...], leg: int, part: int) -> None:
        """Part 0 of a pass runs while the leg's exchange travels, and part 1 after it."""
        steps, tiling = self.pass_steps, self.trials.tiling
        key = steps, leg, part, tiling, *map(id, buffers)
        if (launch := self._launches.get(key)) is None:
            launch = _remember(self._launches, key, self._prepare(device, buffers, steps, leg, part, tiling))
        self.clock.fill(self.step)
        self.trials.time(device, launch)

    @property
    def pass_steps(self) -> int:
        return min(self.layout.depth, self.goal - self.step)

    def finish_pass(self, buffers: tuple[Array, ...]) -> list[Array]:
        """The buffers by their new slots."""
        steps = self.pass_steps
        self.step += steps
        self.trials.passed(steps, self.layout.rules.steps - self.step)
        return [buffers[slot] for slot in self.layout.rules.scheme.frame(steps)]

    def reduce(self, device: Device, buffers: tuple[Array, ...]) -> NDArray[np.float64]:
        """Rows of partial results of the scheme's reductions, over this block's updated cells."""
        key = "reduce", *map(id, buffers)
        launch, partials = self._launches.get(key) or _remember(self._launches, key, self._reducer(device, buffers))
        self.clock.fill(self.step - 1)
        launch()
        return to_host(partials)

    def _reducer(self, device: Device, buffers: tuple[Array, ...]) -> tuple[Launch, Array]:
        scheme = self.layout.rules.scheme
        lower, upper = Pass(self.layout, self.index, 1, range(1)).box(0)
        groups = min(1 + math.prod((upper - lower).tolist()) // _CELLS_A_GROUP[device.kind], _MOST_GROUPS)
        partials = device.empty((groups, len(scheme.reductions)), np.float64)
        arguments = partials, buffers, (*lower.tolist(), *upper.tolist()), self.origin, self.clock
        spec = par(groups, con(device.lanes(np.float32)))
        static = {"tape": scheme.reduced, "kinds": scheme.reductions, "geometry": self.geometry}
        return device.bind(kernels.reduce_box, spec, *arguments, **static), partials

    def _prepare(
        self, device: Device, buffers: tuple[Array, ...], steps: int, leg: int, part: int, tiling: Tiling
    ) -> Launch:
        if (parts := self._waves.get(key := (steps, leg, tiling))) is None:
            work = Pass(self.layout, self.index, steps, self.layout.legs[leg].stages)
            threads = threads_for(device, steps * math.prod(self.layout.distribution.block_shape(self.index)))
            parts = _remember(self._waves, key, work.waves(self.sources, self.receivers, tiling, threads))
        bind = self._on_cpu if device.kind == "cpu" else self._on_gpu
        launches = [launch for wave in parts[part] for launch in bind(device, buffers, wave, steps, tiling)]
        return device.replayer(launches) if launches else lambda: None

    def _series(self) -> list[tuple[Array, int, int] | None]:
        return [(each, each.shape[1], self.first) if each.size else None for each in (self.signals, self.traces)]

    def _on_cpu(
        self, device: Device, buffers: Sequence[Array], wave: Wave, steps: int, tiling: Tiling
    ) -> Iterator[Launch]:
        scheme = self.layout.rules.scheme
        frames = np.array([scheme.frame(step) for step in range(steps)])
        yield device.bind(
            kernels.sweep,
            par(len(wave.starts) - 1, con(self.layout.vector)),
            *(buffers, wave.table, wave.starts, frames, self.origin, self.clock, self.failures, *self._series()),
            scheme=scheme,
            geometry=self.geometry,
            brick=tiling.brick,
            lead=tiling.lead,
        )

    def _on_gpu(
        self, device: Device, buffers: Sequence[Array], wave: Wave, steps: int, tiling: Tiling
    ) -> Iterator[Launch]:
        scheme, brick, (rows, lanes) = self.layout.rules.scheme, tiling.brick, tiling.team
        bind = partial(device.bind, geometry=self.geometry)
        covered = np.multiply(brick, (1, 1, rows, lanes)[-len(brick) :])
        for table in np.split(
            wave.table, 1 + np.flatnonzero(np.diff(wave.table[:, [TASK, LEVEL]], axis=0).any(axis=1))
        ):
            if table[0, TASK] == Task.COPY:
                yield bind(kernels.copy_boxes, par(), buffers, device.asarray(table), len(table))
            elif table[0, TASK] != Task.UPDATE:
                arguments = buffers, device.asarray(table), len(table), self.clock, *self._series()
                yield bind(kernels.touch_cells, par(len(table)), *arguments)
            else:
                for row in table.tolist():
                    lower, upper = np.split(np.array(row[BOX:]), 2)
                    lower[-1] &= -kernels.ROW_ALIGNMENT
                    counts = (-((lower - upper) // covered)).tolist()
                    slots = [buffers[slot] for slot in scheme.frame(row[STEP])]
                    yield bind(
                        kernels.update,
                        par(math.prod(counts), par(rows, par(lanes))),
                        *(slots, row[BOX:], counts, row[STEP], self.origin, self.clock, self.failures),
                        stage=scheme.stages[row[DETAIL]],
                        brick=brick,
                    )


def _remember(cache: dict[object, Any], key: object, value: Any) -> Any:
    if len(cache) >= _REMEMBERED_PASSES:
        del cache[next(iter(cache))]
    return cache.setdefault(key, value)
