"""The job that evolves fields: it plans, runs, checkpoints, follows a resize and gathers the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from inspect import Parameter, Signature
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import ConvergenceError, DeviceError, InputError
from hpcflow.field import Distribution, Field
from hpcflow.formula import Expression
from hpcflow.program import Block, Checkpoint, Job, Program, Restore, Run, Survey, as_field, job, read, redistribute
from hpcflow.stencil.frontend.arguments import PythonArguments
from hpcflow.stencil.frontend.injection_sampling import Points, Snapshot
from hpcflow.stencil.frontend.problem import STEPS_TAKEN, Problem, Setup
from hpcflow.stencil.frontend.problem_builder import describe
from hpcflow.stencil.schedule.tuning import choose_blocks, choose_layout
from hpcflow.stencil.schedule.work_table import Cells
from hpcflow.stencil.stepping import diagnostics, time_loop

_TRACES = "recorded traces"


@job
def evolve(**arguments: Any) -> Job[dict[str, Any]]:
    """Step fields through time. The keywords are those of the op `stencil.evolve`, and `params` for its formulas.

    `update` may hold functions as well as statements. Gives each field, reduction, receiver and snapshot by name,
    and the number of `steps` taken. Fields and snapshots are `Field`s, which `numpy.asarray` gathers.
    """
    setup = describe(**arguments)
    problem = setup.problem
    sources, signals = _merged_sources(setup)
    receivers = _cells(list(problem.receivers.values()), len(problem.shape))
    state: dict[str, Any] = {STEPS_TAKEN: 0, _TRACES: np.empty((0, len(receivers.fields)), problem.dtype)}
    state |= dict(zip(problem.names, setup.inits, strict=True)) | dict((yield Restore()) or {})
    while True:
        final = yield from _advance(setup, state, sources, signals, receivers)
        if final:
            break
        yield Checkpoint(dict(state))
    _check(problem, final)
    result, column = {name: state[name] for name in (problem.main, *problem.names)} | final.reductions, 0
    for name, points in problem.receivers.items():
        result[name] = points.interpolate(state[_TRACES][:, column : (column := column + len(points.cells))])
    for name, snapshot in problem.snapshots.items():
        result[name] = (
            state[name] if snapshot.every else (yield from _sliced(state[problem.names[snapshot.field]], snapshot))
        )
    return result | {STEPS_TAKEN: final.step}


vars(evolve)["__signature__"] = Signature(
    [
        Parameter(name, Parameter.KEYWORD_ONLY, default=Parameter.empty if field.is_required() else field.default)
        for name, field in PythonArguments.model_fields.items()
    ],
    return_annotation="dict[str, Any]",
)


@dataclass
class Stencil:
    """A function of one cell. Calling it calls the function, so that one stencil can use another."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def evolve(self, **arguments: Any) -> dict[str, Any]:
        """`evolve`, with this function as the update."""
        return evolve(update=self.function, **arguments)


def stencil(function: Callable[..., Any]) -> Stencil:
    """Make a function an update. Its parameters name fields, params, indices or the step `n`.

    It returns its first parameter's new value, or a dict of new values that are assigned together.
    """
    update_wrapper(decorated := Stencil(function), function)
    return decorated


def _advance(
    setup: Setup, state: dict[str, Any], sources: Cells, signals: NDArray[Any], receivers: Cells
) -> Job[diagnostics.Diagnostics]:
    """Advance the `state` on the present workers, until the evolution ends or is paused."""
    problem, resources, step = setup.problem, (yield Survey()), int(state[STEPS_TAKEN])
    if problem.nbytes > resources.workers * resources.memory:
        raise DeviceError(
            f"the fields and recordings need {problem.nbytes / 1e9:,.1f} GB, but the workers have "
            f"{resources.workers * resources.memory / 1e9:,.1f} GB: use more workers, float32 or fewer snapshots"
        )
    distribution = setup.distribution or choose_blocks(problem, resources)
    layout, inits = choose_layout(problem, distribution, resources, len(sources.fields) + len(receivers.fields)), []
    for name in problem.names:
        inits.append((yield from _distributed(state.pop(name), distribution)))
    outcome = yield time_loop.build(layout, step, inits, sources, signals[step:], receivers)
    final: diagnostics.Diagnostics = outcome.scalars["diagnostics"][0]
    state |= {name: Field(distribution, outcome.outputs[f"={name}"], problem.dtype) for name in problem.names}
    traces = np.empty((final.step - step, len(receivers.fields)), problem.dtype)
    for block, columns in enumerate(outcome.scalars["traces"]):
        traces[:, time_loop.owned_by(layout, block, receivers)] = columns
    state |= {STEPS_TAKEN: final.step, _TRACES: np.concatenate([state[_TRACES], traces])}
    for name, snapshot in problem.snapshots.items():
        if snapshot.every:
            frames, across = final.step // snapshot.every - step // snapshot.every, _across(snapshot, distribution)
            earlier, blocks = (
                (),
                tuple(outcome.outputs[f"={name}"][b] for b in diagnostics.blocks_in(snapshot, distribution)),
            )
            if name in state:
                earlier = state[name].distribution.chunks[0]
                blocks = (yield from redistribute.job(state[name], Distribution((earlier, *across)))).blocks + blocks
            state[name] = Field(Distribution(((*earlier, frames), *across)), blocks, problem.dtype)
    return final


def _distributed(init: Any, distribution: Distribution) -> Job[Any]:
    if isinstance(init, Expression | float):
        return init
    if not getattr(init, "shape", True):
        return float(np.asarray(init))
    return (yield from as_field.job(init, distribution))


def _across(snapshot: Snapshot, distribution: Distribution) -> list[tuple[int, ...]]:
    """How the axes that a snapshot keeps are cut into blocks."""
    return [chunks for chunks, index in zip(distribution.chunks, snapshot.at, strict=True) if index is None]


def _sliced(field: Field, snapshot: Snapshot) -> Job[Field]:
    distribution = field.distribution
    only = diagnostics.blocks_in(snapshot, distribution)
    phase = Run(_slice, distribution, snapshot, read("field"), makes="slice", only=only)
    outcome = yield Program("slice", len(distribution), [phase], {"field": field.blocks}, ["slice"])
    blocks = tuple(outcome.outputs["slice"][block] for block in only)
    return Field(Distribution(tuple(_across(snapshot, distribution))), blocks, field.dtype)


def _slice(block: Block, distribution: Distribution, snapshot: Snapshot, values: Any) -> Any:
    return values[diagnostics.slice_in(snapshot, distribution.region(block.index))].copy()


def _cells(points: Sequence[Points], rank: int) -> Cells:
    fields = np.repeat([each.field for each in points], [len(each.cells) for each in points]).astype(np.int64)
    return Cells(fields, np.concatenate([np.empty((0, rank), np.int64), *(each.cells for each in points)]))


def _merged_sources(setup: Setup) -> tuple[Cells, NDArray[Any]]:
    """The distinct cells of all sources, and the total that is added to each after each step."""
    problem = setup.problem
    cells = _cells([source.points for source in setup.sources], len(problem.shape))
    if not setup.sources:
        return cells, np.empty((0, 0), problem.dtype)
    distinct, columns = np.unique(np.column_stack([cells.fields, cells.places]), axis=0, return_inverse=True)
    amounts = np.hstack([source.amounts(problem.steps, problem.scope) for source in setup.sources])
    if len(bad := np.flatnonzero(~np.isfinite(amounts).all(axis=1))):
        raise InputError(f"a source's signal is not finite at n = {bad[0]}")
    signals = np.zeros((problem.steps, len(distinct)))
    np.add.at(signals.T, columns.reshape(-1), amounts.T)
    return Cells(distinct[:, 0], distinct[:, 1:]), signals.astype(problem.dtype)


def _check(problem: Problem, final: diagnostics.Diagnostics) -> None:
    """Raise if the evolution ended because a field was not finite, or without `until` holding."""
    if final.failure:
        step, name = final.failure
        raise ConvergenceError(
            f"the field '{name}' turned NaN or infinite in time step {step + 1} (n = {step}): "
            + ("look for a time step that is too long" if step else "look at its start, and for a division by zero")
        )
    if problem.until and not final.met:
        if undefined := [name for name, value in final.reductions.items() if np.isnan(value)]:
            raise ConvergenceError(
                f"the reduction '{undefined[0]}' is NaN after {final.step:,} steps, so 'until' cannot be tested: "
                "look for 0 / 0 in it"
            )
        values = "".join(f", with {name} = {value:.6g}" for name, value in final.reductions.items())
        raise ConvergenceError(
            f"'until' did not hold after {final.step:,} steps{values}: raise 'steps', "
            f"or add 'or n >= {final.step}' to 'until' to take the fields as they are then"
        )
