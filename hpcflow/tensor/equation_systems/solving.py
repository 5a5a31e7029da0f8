"""Running a system of equations on the cluster."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.errors import ConvergenceError, DeviceError, InputError
from hpcflow.kernel.arrays import is_array
from hpcflow.program import Checkpoint, Job, Outcome, Program, Restore, Survey, job
from hpcflow.tensor.equation_systems.dataflow import LoopStage
from hpcflow.tensor.equation_systems.program_builder import CONVERGED, NOT_A_NUMBER, PASSES, STATUS, ProgramBuilder
from hpcflow.tensor.equation_systems.system import ITERATIONS, CompiledSystem, System, TensorType, real_type
from hpcflow.tensor.execution.schedule import DistributedTensor
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.operands import SMALL_BYTES, default_placement, is_lazy, locate, operand_of
from hpcflow.tensor.planning.calibration import Machine, Rates, calibrated
from hpcflow.tensor.planning.hosts import on_fewest_hosts
from hpcflow.tensor.request import check_keywords
from hpcflow.validation import Arguments, Count, validated

_LEAST_SHARED_PASS = 0.02
"""A loop whose pass takes one worker fewer seconds than this runs on one worker."""
_ROUND_TRIP_SECONDS = 0.02
"""What it takes to send a program to the workers and to hear back, without its data."""
USUAL_PASSES = 15
"""How many passes a loop with a condition is taken to need, in an estimate of its time."""


class _Sharing(Arguments):
    workers: Count | None


def parts_of(tensors: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors of a mapping or a dataclass by name. Those of an inner one get dotted names."""
    if not isinstance(tensors, Mapping):
        if not dataclasses.is_dataclass(tensors):
            raise InputError(f"expected tensors by name, as in {{'A': a}}, but found {tensors!r:.60}")
        tensors = {part.name: getattr(tensors, part.name) for part in dataclasses.fields(tensors)}
    for name, value in tensors.items():
        if isinstance(value, Mapping) or (dataclasses.is_dataclass(value) and not hasattr(value, "shape")):
            yield from parts_of(value, f"{prefix}{name}.")
        elif not (value is None or isinstance(value, str)):
            yield prefix + name, value


def _with_common_precision(tensors: Mapping[str, TensorType]) -> dict[str, TensorType]:
    """The same shapes and types, except that each lone number takes the precision of the tensors."""
    real = real_type(tensors)
    return {
        name: (shape, dtype if shape else np.result_type(real, 1j) if dtype.kind == "c" else real)
        for name, (shape, dtype) in tensors.items()
    }


def estimate(system: System, compiled: CompiledSystem, machine: Machine) -> ProgramBuilder:
    """The program as it would be if the tensors had their default placements, to estimate its cost from."""
    given = {
        node.name: default_placement(node.shape, node.dtype, machine.workers)
        for node in compiled.nodes
        if node.name and node.stage == LoopStage.BEFORE
    }
    return ProgramBuilder(system, compiled, machine, given, {})


def seconds_of(builder: ProgramBuilder) -> float:
    passes = builder.system.times or USUAL_PASSES
    return sum(builder.seconds(stage) * (passes if stage == LoopStage.LOOP else 1) for stage in LoopStage)


def main_products(builder: ProgramBuilder) -> list[Product]:
    """The products that decide how many hosts pay: those of the loop, if it has any."""
    everything = [each for stage in LoopStage for each in builder.strategies[stage]]
    return [each.product for each in builder.strategies[LoopStage.LOOP] or everything]


def compile_cached(system: System, tensors: Mapping[str, TensorType], scope: Mapping[str, Any]) -> CompiledSystem:
    """The system for tensors of these shapes and types, with the numbers in `scope` as constants."""
    numbers = _numbers_of(scope)
    return _compiled(system, tuple(_with_common_precision(tensors).items()), tuple(numbers.items()), repr(numbers))


@lru_cache(64)
def _compiled(system: System, types: tuple[Any, ...], numbers: tuple[Any, ...], _text: str) -> CompiledSystem:
    """`_text` spells the numbers out, so that the cache tells 1 from 1.0, and 0.0 from -0.0."""
    return system.compile(dict(types), dict(numbers))


@lru_cache(16)
def _seconds_alone(system: System, compiled: CompiledSystem, one: Machine) -> float:
    """The time of the longest stage on one worker, or infinity if the tensors do not fit there."""
    try:
        return max(map(estimate(system, compiled, one).seconds, LoopStage))
    except DeviceError:
        return math.inf


def _sending_seconds(given: Mapping[str, Any]) -> float:
    """What it takes to run anything on the workers: a round trip, and sending the tensors that are in this process."""
    blocks = (block for each in given.values() for block in getattr(each, "blocks", [each]))
    return _ROUND_TRIP_SECONDS + sum(block.nbytes for block in blocks if is_array(block)) / Rates.read


def _machine(system: System, compiled: CompiledSystem, least_shared: float, workers: int | None) -> Job[Machine]:
    """The machine with so many `workers`, or else with the hosts that are worth using.

    It has one worker if that takes less than `least_shared` seconds for any stage.
    """
    machine = Machine.of(resources := (yield Survey()))
    if (one := dataclasses.replace(machine, workers=1)) == machine or _seconds_alone(
        system, compiled, one
    ) < least_shared:
        return dataclasses.replace(one, workers=workers or 1)
    machine = yield from calibrated(resources)
    if workers or len(resources.hosts) < 2:
        return dataclasses.replace(machine, workers=workers or machine.workers)
    alone = estimate(system, compiled, Machine())
    return on_fewest_hosts(machine, resources, main_products(alone), alone.resident)


@job
def equations(
    tensors: Any, *, scope: Mapping[str, Any] | None = None, workers: int | None = None, **system: Any
) -> Job[dict[str, Any]]:
    """Run statements in index notation on named tensors. The other keywords are the fields of `System`.

    `scope` names numbers, and `workers` overrides how many share the work. Each result is a number, a NumPy array or,
    if large, a `Field`. A loop also gives `iterations`, and raises `ConvergenceError` if it reaches its bound.
    """
    check_keywords(system, ["scope", "workers", *System.model_fields])
    checked, workers = validated(System, system), validated(_Sharing, {"workers": workers}).workers
    given = {name: operand_of(value) for name, value in parts_of(tensors)}
    if lazy := [name for name, value in given.items() if is_lazy(value)]:
        raise InputError(
            f"{lazy[0]} is a Dask array: pass Field.from_dask({lazy[0]}), which computes it on the workers"
        )
    for name, value in given.items():
        if value.dtype.kind not in "biufc":
            raise InputError(f"{name} holds {value.dtype}, and not numbers")
    shapes = _with_common_precision({name: (value.shape, value.dtype) for name, value in given.items()})
    given |= {
        name: np.asarray(x, shapes[name][1]) for name, x in given.items() if isinstance(x, np.ndarray) and not x.shape
    }
    compiled = compile_cached(checked, shapes, scope or {})
    state, sending = dict((yield Restore()) or {}), _sending_seconds(given)
    while True:
        machine = yield from _machine(checked, compiled, _LEAST_SHARED_PASS if checked.repeat else sending, workers)
        passes = int(state.pop(ITERATIONS, 0))
        builder, outcome = yield from _run(checked, compiled, machine, given, state, passes, sending)
        passes = outcome.scalars[PASSES][0] if checked.repeat else 0
        if not outcome.paused:
            break
        state = {name: placed.field(outcome.outputs) for name, placed in builder.state.items()} | {ITERATIONS: passes}
        del outcome
        yield Checkpoint(dict(state))
    if checked.repeat and (status := outcome.scalars[STATUS][0].item()) != CONVERGED:
        last = ", ".join(f"{name} is {outcome.scalars[name][0]:.6g}" for name in compiled.monitored)
        trouble = "met a NaN in pass" if status == NOT_A_NUMBER else "is still false after max_iterations ="
        raise ConvergenceError(
            f"the loop did not converge: '{checked.until}' {trouble} {passes}" + f"; {last}" * bool(last)
        )
    results = {name: _result(builder.placed[value], outcome) for name, value in compiled.results.items()}
    return results | {ITERATIONS: passes} if checked.repeat else results


def _numbers_of(scope: Mapping[str, Any]) -> dict[str, Any]:
    plain = ((name, value.item() if isinstance(value, np.generic) else value) for name, value in parts_of(scope))
    return {name: value for name, value in plain if isinstance(value, int | float | complex)}


def _is_sent_to_caller(placed: DistributedTensor) -> bool:
    """Whether a result is small enough to come back as an array. A larger one stays on the workers as a field."""
    return placed.placement.kind == "replicated" and placed.placement.nbytes <= SMALL_BYTES


def _run(
    system: System,
    compiled: CompiledSystem,
    machine: Machine,
    given: Mapping[str, Any],
    state: Mapping[str, Any],
    passes: int,
    sending: float,
) -> Job[tuple[ProgramBuilder, Outcome]]:
    """Run the program from `state`, after `passes` passes, until it ends or pauses.

    It may run in the caller if it takes less than the `sending` seconds that going to the workers would.
    """
    workers = machine.workers
    located = yield from locate([*given.values(), *state.values()], workers)
    tensors, restored = dict(zip(given, located, strict=False)), dict(zip(state, located[len(given) :], strict=True))
    first, second = ({name: placement for name, (placement, _) in each.items()} for each in (tensors, restored))
    builder = ProgramBuilder(system, compiled, machine, first, second, passes)
    inputs: dict[str, Any] = {PASSES: [passes] * workers}
    for value, name in builder.inputs.items():
        inputs |= builder.placed[value].inputs(tensors[name][1], workers)
    for name, placed in builder.restored.items():
        inputs |= placed.inputs(restored[name][1], workers)
    results = [builder.placed[value] for value in compiled.results.values()]
    kept = [*builder.state.values(), *(each for each in results if not _is_sent_to_caller(each))]
    scalars = [each.value() for each in results if _is_sent_to_caller(each)]
    scalars += [PASSES, STATUS, *compiled.monitored] if system.repeat else []
    outputs = list(dict.fromkeys(name for each in kept for name in each.values))
    brief = workers == 1 and not system.until and seconds_of(builder) < sending
    program = Program(
        "equations", workers, builder.phases, inputs, outputs, scalars, [*compiled.monitored], brief=brief
    )
    return builder, (yield program)


def _result(placed: DistributedTensor, outcome: Outcome) -> Any:
    if not _is_sent_to_caller(placed):
        return placed.field(outcome.outputs)
    array = outcome.scalars[placed.value()][0]
    return array if array.shape else array.item()
