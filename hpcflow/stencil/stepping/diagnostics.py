"""The phases of the stops between passes: they take the reductions and the snapshots, and decide whether to go on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Region
from hpcflow.formula.functions import ENTRIES
from hpcflow.kernel import Array, to_host
from hpcflow.program import Block
from hpcflow.stencil.frontend.injection_sampling import Snapshot
from hpcflow.stencil.frontend.problem import Problem
from hpcflow.stencil.frontend.statements import REDUCTIONS, STEP
from hpcflow.stencil.frontend.terms import value_of
from hpcflow.stencil.schedule.halo_layout import HaloLayout
from hpcflow.stencil.stepping.stepper import NEVER, Stepper

_UPDATES_BETWEEN_STOPS = {"cpu": 2**27, "gpu": 2**34}
_STEP_OVERHEAD_IN_CELLS = 2**11
_COMBINE = {kind: getattr(np, ENTRIES[op].numpy_name) for kind, (op, _) in REDUCTIONS.items()}


@dataclass(frozen=True)
class Diagnostics:
    """What a stop found, which is the same on every block. It is true if the evolution has ended.

    `met` says whether `until` holds. `failure` is the first step in which a field was not finite, and that field's
    name.
    """

    step: int
    ended: bool = False
    met: bool = False
    reductions: dict[str, float] = field(default_factory=dict)
    failure: tuple[int, str] | None = None

    def __bool__(self) -> bool:
        return self.ended


def set_next_stop(block: Block, stepper: Stepper) -> bool:
    """Choose the step of the next stop, soon enough that a request to pause never waits long.

    It returns False, as the first value of the flag that says whether that step has been reached.
    """
    layout, step = stepper.layout, stepper.step
    updates = layout.depth * (math.prod(layout.problem.shape) // len(layout.distribution) + _STEP_OVERHEAD_IN_CELLS)
    stretch = layout.depth * (1 + _UPDATES_BETWEEN_STOPS[block.device.kind] // updates)
    stepper.next_stop = min(
        step + stretch, layout.problem.steps, *(step + n - step % n for n in layout.problem.intervals)
    )
    return False


def measure(block: Block, stepper: Stepper, buffers: tuple[Array, ...]) -> tuple[Array, Array]:
    """This block's measures that are added over the blocks, and those of which the least is taken.

    Both have a place for each reduction, with a maximum negated. The second also has each field's first failure.
    """
    problem = stepper.layout.problem
    kinds, row = problem.scheme.reductions, np.zeros(len(problem.scheme.reductions))
    if kinds and _reduces(problem, stepper.step):
        partials = stepper.reduce(block.device, buffers).T
        row[:] = [_COMBINE[kind].reduce(each) for kind, each in zip(kinds, partials, strict=True)]
    minima = np.concatenate(
        [np.where([kind == "max" for kind in kinds], -row, row), to_host(stepper.failures).min(axis=0)]
    )
    return block.device.asarray(row), block.device.asarray(minima)


def combine(block: Block, stepper: Stepper, sums: Array, minima: Array) -> tuple[Diagnostics, int]:
    """The diagnostics and the step, from the measures of all blocks."""
    problem, step, sums, minima = stepper.layout.problem, stepper.step, to_host(sums), to_host(minima)
    failures = minima[len(sums) :]
    if failures.min() < NEVER:
        return Diagnostics(step, True, failure=(int(failures.min()), problem.names[failures.argmin()])), step
    names: dict[str, Any] = {**problem.scope, STEP: step}
    if not _reduces(problem, step):
        return Diagnostics(step), step
    cells = math.prod(span.stop - span.start for span in problem.updated)
    for number, kind in enumerate(problem.scheme.reductions):
        total, least = sums[number], minima[number]
        names[str(number)] = {"sum": total, "mean": total / cells, "min": least, "max": -least}[kind]
    for name, expression in problem.reduce.items():
        names[name] = np.float64(value_of(expression, names))
    met = problem.until is not None and bool(value_of(problem.until, names))
    reductions = {name: float(names[name]) for name in problem.reduce}
    is_undefined = any(map(math.isnan, reductions.values()))
    return Diagnostics(step, met or is_undefined or step == problem.steps, met, reductions), step


def _reduces(problem: Problem, step: int) -> bool:
    return step == problem.steps or (problem.until is not None and step % problem.every == 0)


def slice_in(snapshot: Snapshot, region: Region) -> tuple[int | slice, ...] | None:
    """The index that takes a snapshot from the block that holds `region`, or None if that block has no part of it."""
    pairs = list(zip(snapshot.at, region, strict=True))
    if all(index is None or span.start <= index < span.stop for index, span in pairs):
        return tuple(slice(None) if index is None else index - span.start for index, span in pairs)
    return None


def blocks_in(snapshot: Snapshot, distribution: Distribution) -> list[int]:
    """The blocks that hold a part of a snapshot."""
    return [block for block in range(len(distribution)) if slice_in(snapshot, distribution.region(block))]


def allocate_frames(block: Block, layout: HaloLayout, snapshot: Snapshot, every: int, first: int) -> Array:
    """An array for a block's frames of a snapshot, from step `first` on."""
    count = layout.problem.steps // every - first // every
    return block.device.empty(
        (count, *snapshot.shape(layout.distribution.block_shape(block.index))), layout.problem.dtype
    )


def take_snapshot(block: Block, stepper: Stepper, snapshot: Snapshot, every: int, frames: Array, buffer: Array) -> None:
    if stepper.step % every == 0:
        index = slice_in(snapshot, stepper.layout.distribution.region(block.index))
        frame = stepper.step // every - stepper.first // every - 1
        frames[frame] = buffer[stepper.layout.shadow.owned(block.index)][index]


def frames_taken(block: Block, stepper: Stepper, every: int, frames: Array) -> Array:
    """The frames that are filled, which are not all if the loop stopped early."""
    return frames[: stepper.step // every - stepper.first // every]
