"""A family of ops from "another package": small jobs whose fields, checkpoints and failures tests can watch."""

import os
import signal
import time
import weakref
from pathlib import Path

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.ops import Array, Cost, FormulaText, InputPath, Integer, Op, Sketch, Unkeyed
from hpcflow.program import Checkpoint, Program, Repeat, Restore, Run, Survey, gather, read, redistribute, update

CELLS = 20_000
ALIVE = weakref.WeakSet()
PEAKS = []


def install(folder):
    """Make the folder, once it is on the path, hold a distribution with this family."""
    info = Path(folder, "toy-1.0.dist-info")
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[hpcflow.ops]\ntoy = {__name__}\n")


class Fill(Op, name="toy.fill", runs=f"{__name__}:fill", gives="record", bulky=True):
    value: Integer
    memory: Unkeyed[int] = 0

    def sketch(self):
        return Sketch.record(field=Sketch("array", (CELLS,), "float64", axes=("x",)), value=Sketch.number())

    def cost(self, workers):
        return Cost(2.0, self.memory, "a note", flops=1e6)


def _full(block, cut, value):
    return np.full(cut.block_shape(block.index), float(value))


def fill(value, memory):
    cut = Distribution.even([CELLS], [2])
    outcome = yield Program("fill", 2, [Run(_full, cut, value, makes="x")], outputs=["x"])
    ALIVE.add(field := Field(cut, outcome.outputs["x"], np.dtype(float)))
    PEAKS.append(len(ALIVE))
    return {"field": field, "value": value}


class Mean(Op, name="toy.mean", runs=f"{__name__}:mean", gives="array", formulas=("plus",)):
    array: Array
    plus: FormulaText = "0"


def mean(array, plus, scope):
    from hpcflow.formula import evaluate, parse

    values = (yield from gather.job(array)) if isinstance(array, Field) else array
    return values.mean() + evaluate(parse(plus), scope)


class Size(Op, name="toy.size", runs=f"{__name__}:size"):
    path: InputPath


def size(path):
    return path.stat().st_size


class Add(Op, name="toy.add", runs=f"{__name__}:add", gives="record"):
    """Adds 1 to an array, `steps` times. Its first try at the step `kill_at` kills the worker, and makes `marker`."""

    array: Array
    steps: Integer
    pause: Unkeyed[float] = 0.0
    kill_at: Unkeyed[int] = -1
    marker: Unkeyed[str] = ""


def _counter(block, step):
    return np.array([step])


def _increment(block, values, step, pause, kill_at, marker):
    if step[0] == kill_at and block.index == 0 and not Path(marker).exists():
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(pause)
    values += 1
    step += 1


def add(array, steps, pause, kill_at, marker):
    state = (yield Restore()) or {"field": array, "step": 0}
    field, step = state["field"], (first := state["step"])
    while step < steps:
        cut = Distribution.even(field.shape, [(yield Survey()).workers])
        field = yield from redistribute.job(field, cut)
        body = [Run(_increment, update("x"), update("step"), pause, kill_at, marker)]
        phases = [Run(_counter, step, makes="step"), Repeat(body, limit=min(steps - step, 5), pausable=True)]
        phases.append(Run(lambda block, step: step[0], read("step"), makes="at"))
        outcome = yield Program("add", len(cut), phases, {"x": field.blocks}, ["x"], ["at"], ["step"])
        field, step = Field(cut, outcome.outputs["x"], field.dtype), int(outcome.scalars["at"][0])
        yield Checkpoint({"field": field, "step": step})
    return {"field": field, "first": first}
