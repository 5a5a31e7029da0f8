"""An evolution as a program, from some step until it ends or the driver pauses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.kernel import Array
from hpcflow.program import AllReduce, Block, Finish, Phase, Program, Repeat, Run, Start, read, update
from hpcflow.stencil.schedule.padding import Padding, slot_name
from hpcflow.stencil.schedule.work_table import Cells
from hpcflow.stencil.stepping import buffers, diagnostics
from hpcflow.stencil.stepping.stepper import Stepper


def build(
    layout: Padding, step: int, inits: Sequence[Any], sources: Cells, signals: NDArray[Any], receivers: Cells
) -> Program:
    """Each of `inits` is a number, a formula or a field cut as the layout is. `signals` starts at `step`.

    The outputs are each field's and each series of snapshots' blocks, by name with an "=" before it. The scalars are
    the `verdict`, and the `traces` of each block's own receivers.
    """
    rules, blocks = layout.rules, range(len(layout.distribution))
    inputs = {f"init{slot}": init.blocks for slot, init in enumerate(inits) if isinstance(init, Field)}
    slots = tuple(update(slot_name(slot)) for slot in range(len(rules.scheme.models)))
    begin: list[Phase] = []
    for slot, init in enumerate(inits):
        given = read(f"init{slot}") if isinstance(init, Field) else init
        begin += [Run(buffers.start, layout, slot, given, makes=slot_name(slot))]
        begin += layout.schedule(slot).exchange(slot_name(slot)).phases
    for slot, model in list(enumerate(rules.scheme.models))[len(inits) :]:
        begin += [Run(buffers.spare, layout, slot, read(slot_name(model)), makes=slot_name(slot))]
    begin += [Run(_begin, layout, step, sources, signals, receivers, makes=("stepper", "verdict", "step"))]

    look: list[Phase] = [*layout.refresh(rules.scheme.reduced).phases] if rules.scheme.reductions else []
    look += [
        Run(
            diagnostics.measure, update("stepper"), tuple(read(s.name) for s in slots), makes="measures", label="reduce"
        )
    ]
    look += [
        AllReduce("measures"),
        Run(diagnostics.judge, read("stepper"), read("measures"), makes=("verdict", "step")),
    ]
    end: list[Phase] = [Run(_traces, read("stepper"), makes="traces")]
    outputs = [f"={name}" for name in rules.names]
    for name, snapshot in rules.snapshots.items():
        if every := snapshot.every:
            only = diagnostics.blocks_in(snapshot, layout.distribution)
            film, buffer = f"={name}", read(slot_name(snapshot.field))
            begin += [Run(diagnostics.new_film, layout, snapshot, every, step, makes=film, only=only)]
            look += [Run(diagnostics.expose, read("stepper"), snapshot, every, update(film), buffer, only=only)]
            end += [Run(diagnostics.wind_up, read("stepper"), every, read(film), makes=film, only=only)]
            outputs += [film]
    end += [Run(buffers.compact, layout, slots[slot], makes=outputs[slot]) for slot in range(len(inits))]

    passes = Repeat(list(_one_pass(layout, slots)), until="arrived")
    lap = [Run(diagnostics.set_goal, update("stepper"), makes="arrived"), passes, *look]
    phases = [*begin, Repeat(lap, until="verdict", pausable=True), *end]
    return Program("evolve", len(blocks), phases, inputs, outputs, ["verdict", "traces"], watch=["step"])


def owned_by(layout: Padding, block: int, cells: Cells) -> NDArray[np.bool_]:
    origin = layout.distribution.origin(block)
    inside = (cells.places >= origin) & (cells.places < np.add(origin, layout.distribution.block_shape(block)))
    return np.asarray(inside.all(axis=1))


def _one_pass(layout: Padding, slots: tuple[Any, ...]) -> list[Phase]:
    phases: list[Phase] = []
    state, names = update("stepper"), tuple(slot.name for slot in slots)
    for leg, (exchange, _) in enumerate(layout.legs):
        inner = [Run(_work, state, slots, leg, 0, label="interior")] * layout.overlaps
        phases += [Start(exchange), *inner, Finish(exchange)] if exchange else inner
        phases += [Run(_work, state, slots, leg, 1, label="exterior" if inner else "update")]
    return [*phases, Run(_rotate, state, slots, makes=("arrived", *names))]


def _begin(
    block: Block, layout: Padding, step: int, sources: Cells, signals: NDArray[Any], receivers: Cells
) -> tuple[Stepper, diagnostics.Verdict, int]:
    mine = owned_by(layout, block.index, receivers)
    stepper = Stepper(block, layout, step, sources, signals, Cells(receivers.fields[mine], receivers.places[mine]))
    return stepper, diagnostics.Verdict(step, step == layout.rules.steps), step


def _work(block: Block, stepper: Stepper, slots: tuple[Array, ...], leg: int, part: int) -> None:
    stepper.work(block.device, slots, leg, part)


def _rotate(block: Block, stepper: Stepper, slots: tuple[Array, ...]) -> tuple[Any, ...]:
    rotated = stepper.finish_pass(slots)
    return stepper.step == stepper.goal, *rotated


def _traces(block: Block, stepper: Stepper) -> Array:
    return stepper.traces[: stepper.step - stepper.first]
