"""The time loop as a program, which runs from some step until the evolution ends or the driver pauses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.kernel import Array
from hpcflow.program import AllReduce, Block, Finish, Phase, Program, Repeat, Run, Start, read, update
from hpcflow.stencil.schedule.halo_layout import HaloLayout, slot_name
from hpcflow.stencil.schedule.work_table import Cells
from hpcflow.stencil.stepping import buffers, diagnostics
from hpcflow.stencil.stepping.stepper import Stepper


def build(
    layout: HaloLayout, step: int, inits: Sequence[Any], sources: Cells, signals: NDArray[Any], receivers: Cells
) -> Program:
    """The program that starts at `step`, as `signals` does. Each of `inits` is a number, a formula or a `Field`.

    Its outputs are the blocks of each field and of each series of snapshots, named with an "=" before the user's name.
    Its scalars are the `diagnostics`, and the `traces` of each block's own receivers.
    """
    problem, blocks = layout.problem, range(len(layout.distribution))
    inputs = {f"init{slot}": init.blocks for slot, init in enumerate(inits) if isinstance(init, Field)}
    slots = tuple(update(slot_name(slot)) for slot in range(len(problem.scheme.models)))
    begin: list[Phase] = []
    for slot, init in enumerate(inits):
        given = read(f"init{slot}") if isinstance(init, Field) else init
        begin += [Run(buffers.start, layout, slot, given, makes=slot_name(slot))]
        begin += layout.schedule(slot).exchange(slot_name(slot)).phases
    for slot, model in list(enumerate(problem.scheme.models))[len(inits) :]:
        begin += [Run(buffers.spare, layout, slot, read(slot_name(model)), makes=slot_name(slot))]
    begin += [Run(_begin, layout, step, sources, signals, receivers, makes=("stepper", "diagnostics", "step"))]

    at_stop: list[Phase] = [*layout.refresh(problem.scheme.reduced).phases] if problem.scheme.reductions else []
    at_stop += [
        Run(
            diagnostics.measure,
            update("stepper"),
            tuple(read(s.name) for s in slots),
            makes=("sums", "minima"),
            label="reduce",
        ),
        *[AllReduce("sums")] * bool({"sum", "mean"} & set(problem.scheme.reductions)),
        AllReduce("minima", "minimum"),
        Run(diagnostics.combine, read("stepper"), read("sums"), read("minima"), makes=("diagnostics", "step")),
    ]
    end: list[Phase] = [Run(_traces, read("stepper"), makes="traces")]
    outputs = [f"={name}" for name in problem.names]
    for name, snapshot in problem.snapshots.items():
        if every := snapshot.every:
            only = diagnostics.blocks_in(snapshot, layout.distribution)
            frames, buffer = f"={name}", read(slot_name(snapshot.field))
            begin += [Run(diagnostics.allocate_frames, layout, snapshot, every, step, makes=frames, only=only)]
            at_stop += [
                Run(diagnostics.take_snapshot, read("stepper"), snapshot, every, update(frames), buffer, only=only)
            ]
            end += [Run(diagnostics.frames_taken, read("stepper"), every, read(frames), makes=frames, only=only)]
            outputs += [frames]
    end += [Run(buffers.compact, layout, slots[slot], makes=outputs[slot]) for slot in range(len(inits))]

    passes = Repeat(list(_one_pass(layout, slots)), until="arrived")
    cycle = [Run(diagnostics.set_next_stop, update("stepper"), makes="arrived"), passes, *at_stop]
    phases = [*begin, Repeat(cycle, until="diagnostics", pausable=True), *end]
    scalars = ["diagnostics", "traces"]
    return Program("evolve", len(blocks), phases, inputs, outputs, scalars, ["step"], distribution=layout.distribution)


def owned_by(layout: HaloLayout, block: int, cells: Cells) -> NDArray[np.bool_]:
    """For each of the cells, whether it lies in the block."""
    origin = layout.distribution.origin(block)
    inside = (cells.places >= origin) & (cells.places < np.add(origin, layout.distribution.block_shape(block)))
    return np.asarray(inside.all(axis=1))


def _one_pass(layout: HaloLayout, slots: tuple[Any, ...]) -> list[Phase]:
    phases: list[Phase] = []
    state, names = update("stepper"), tuple(slot.name for slot in slots)
    for group, (exchange, _) in enumerate(layout.stage_groups):
        inner = [Run(_work, state, slots, group, 0, label="interior")] * layout.overlaps
        phases += [Start(exchange), *inner, Finish(exchange)] if exchange else inner
        phases += [Run(_work, state, slots, group, 1, label="exterior" if inner else "update")]
    return [*phases, Run(_rotate, state, slots, makes=("arrived", *names))]


def _begin(
    block: Block, layout: HaloLayout, step: int, sources: Cells, signals: NDArray[Any], receivers: Cells
) -> tuple[Stepper, diagnostics.Diagnostics, int]:
    mine = owned_by(layout, block.index, receivers)
    stepper = Stepper(block, layout, step, sources, signals, Cells(receivers.fields[mine], receivers.places[mine]))
    return stepper, diagnostics.Diagnostics(step, step == layout.problem.steps), step


def _work(block: Block, stepper: Stepper, slots: tuple[Array, ...], group: int, part: int) -> None:
    stepper.work(block.device, slots, group, part)


def _rotate(block: Block, stepper: Stepper, slots: tuple[Array, ...]) -> tuple[Any, ...]:
    rotated = stepper.finish_pass(slots)
    return stepper.step == stepper.next_stop, *rotated


def _traces(block: Block, stepper: Stepper) -> Array:
    return stepper.traces[: stepper.step - stepper.first]
