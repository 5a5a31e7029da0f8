"""Between passes, the blocks stop for a **look**: at the reductions, the snapshots and whether to go on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Region
from hpcflow.kernel import Array, to_host
from hpcflow.program import Block
from hpcflow.stencil.frontend.problem import Rules
from hpcflow.stencil.frontend.sources_receivers import Snapshot
from hpcflow.stencil.frontend.statements import STEP
from hpcflow.stencil.frontend.terms import value_of
from hpcflow.stencil.schedule.padding import Padding
from hpcflow.stencil.stepping.stepper import NEVER, Stepper

_UPDATES_A_LOOK = {"cpu": 2**27, "gpu": 2**34}
_CELLS_A_STEP_COSTS = 2**11
_COMBINE = {"sum": np.add, "mean": np.add, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Verdict:
    """The same on every block, and true at the end. `failure` is a step and a field that was not finite."""

    step: int
    ended: bool = False
    met: bool = False
    reductions: dict[str, float] = field(default_factory=dict)
    failure: tuple[int, str] | None = None

    def __bool__(self) -> bool:
        return self.ended


def set_goal(block: Block, stepper: Stepper) -> bool:
    """Fix the step of the next look, which is never so far off that a pause would have to wait. Gives False."""
    layout, step = stepper.layout, stepper.step
    updates = layout.depth * (math.prod(layout.rules.shape) // len(layout.distribution) + _CELLS_A_STEP_COSTS)
    stretch = layout.depth * (1 + _UPDATES_A_LOOK[block.device.kind] // updates)
    stepper.goal = min(step + stretch, layout.rules.steps, *(step + n - step % n for n in layout.rules.intervals))
    return False


def measure(block: Block, stepper: Stepper, buffers: tuple[Array, ...]) -> Array:
    """A row for each block, all zeros but for this block's first failures and its reductions."""
    rules = stepper.layout.rules
    row = list(to_host(stepper.failures).min(axis=0))
    if rules.scheme.reductions and _reduces(rules, stepper.step):
        partials = stepper.reduce(block.device, buffers).T
        row += [_COMBINE[kind].reduce(each) for kind, each in zip(rules.scheme.reductions, partials, strict=True)]
    rows = np.zeros((len(stepper.layout.distribution), len(rules.names) + len(rules.scheme.reductions)))
    rows[block.index, : len(row)] = row
    return block.device.asarray(rows)


def judge(block: Block, stepper: Stepper, measures: Array) -> tuple[Verdict, int]:
    """From the sum of all blocks' measures, the verdict and the step."""
    rules, step, rows = stepper.layout.rules, stepper.step, to_host(measures)
    failures = rows[:, : len(rules.names)].min(axis=0)
    if failures.min() < NEVER:
        return Verdict(step, True, failure=(int(failures.min()), rules.names[failures.argmin()])), step
    names: dict[str, Any] = {**rules.scope, STEP: step}
    if not _reduces(rules, step):
        return Verdict(step), step
    cells = math.prod(span.stop - span.start for span in rules.updated)
    for number, kind in enumerate(rules.scheme.reductions):
        names[str(number)] = _COMBINE[kind].reduce(rows[:, len(rules.names) + number]) / (
            cells if kind == "mean" else 1
        )
    for name, expression in rules.reduce.items():
        names[name] = np.float64(value_of(expression, names))
    met = rules.until is not None and bool(value_of(rules.until, names))
    reductions = {name: float(names[name]) for name in rules.reduce}
    hopeless = any(map(math.isnan, reductions.values()))
    return Verdict(step, met or hopeless or step == rules.steps, met, reductions), step


def _reduces(rules: Rules, step: int) -> bool:
    return step == rules.steps or (rules.until is not None and step % rules.every == 0)


def slice_in(snapshot: Snapshot, region: Region) -> tuple[int | slice, ...] | None:
    """The index of a snapshot in the block that holds `region`, or None if that has no part of it."""
    pairs = list(zip(snapshot.at, region, strict=True))
    if all(index is None or span.start <= index < span.stop for index, span in pairs):
        return tuple(slice(None) if index is None else index - span.start for index, span in pairs)
    return None


def blocks_in(snapshot: Snapshot, distribution: Distribution) -> list[int]:
    """The blocks that hold a part of a snapshot."""
    return [block for block in range(len(distribution)) if slice_in(snapshot, distribution.region(block))]


def new_film(block: Block, layout: Padding, snapshot: Snapshot, every: int, first: int) -> Array:
    """Room for a block's frames from step `first` on."""
    frames = layout.rules.steps // every - first // every
    return block.device.empty(
        (frames, *snapshot.shape(layout.distribution.block_shape(block.index))), layout.rules.dtype
    )


def expose(block: Block, stepper: Stepper, snapshot: Snapshot, every: int, film: Array, buffer: Array) -> None:
    if stepper.step % every == 0:
        index = slice_in(snapshot, stepper.layout.distribution.region(block.index))
        frame = stepper.step // every - stepper.first // every - 1
        film[frame] = buffer[stepper.layout.shadow.owned(block.index)][index]


def wind_up(block: Block, stepper: Stepper, every: int, film: Array) -> Array:
    return film[: stepper.step // every - stepper.first // every]
