"""A whole contraction on a cluster: its plan, and the program that follows it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.program import Job, Phase, Program, Repeat, Survey, run
from hpcflow.tensor.contraction_path import PathStep
from hpcflow.tensor.execution.schedule import DistributedTensor, schedule
from hpcflow.tensor.operands import SMALL_BYTES, DiskArray, is_lazy, locate, operand_of
from hpcflow.tensor.planning.calibration import Machine, calibrated
from hpcflow.tensor.planning.cost_model import Level, size_text
from hpcflow.tensor.planning.hosts import on_fewest_hosts
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Constraints, Strategy, choose
from hpcflow.tensor.request import Request

_START_SECONDS = 0.02
"""What it takes to start a program on the workers."""
_BRIEF_SECONDS = 5e-3
"""Work that takes one core less than this runs on one worker, without measuring the cluster's rates."""
_UNINTERRUPTED_SECONDS = 1.0
"""About how long a product runs before more urgent work can take its workers."""


@dataclass(frozen=True)
class Plan:
    """A tree of levels for each step of a contraction. `memory` is the peak bytes on a worker, operands included."""

    steps: tuple[PathStep, ...]
    placements: tuple[Placement, ...]
    strategies: tuple[Strategy, ...]
    machine: Machine
    memory: int

    @classmethod
    def of(
        cls, steps: Sequence[PathStep], placements: Sequence[Placement], machine: Machine, constraints: Constraints
    ) -> Plan:
        """Choose a strategy for each step. `placements` are those of the operands and of `into`."""
        known, strategies, peak = dict(enumerate(placements)), [], 0
        for step in steps:
            reserved = machine.libraries + sum(placement.share(machine.workers) for placement in known.values())
            given = (*(known[number] for number in step.operands), known[step.result] if step.accumulate else None)
            strategies.append(
                choose(step.product, given, machine, reserved, Constraints() if step.accumulate else constraints)
            )
            peak = max(peak, reserved + strategies[-1].tree.total_memory)
            known = {k: placement for k, placement in known.items() if k < len(placements) or k not in step.operands}
            known[step.result] = strategies[-1].result_placement
        return cls(tuple(steps), tuple(placements), tuple(strategies), machine, peak)

    @property
    def trees(self) -> tuple[Level, ...]:
        return tuple(strategy.tree for strategy in self.strategies)

    @property
    def seconds(self) -> float:
        return _START_SECONDS + sum(tree.total_seconds for tree in self.trees)

    @property
    def flops(self) -> int:
        return sum(step.product.flops for step in self.steps)

    @property
    def bytes_moved(self) -> float:
        """The bytes that the busiest worker receives."""
        return sum(tree.total_moved for tree in self.trees)

    def __str__(self) -> str:
        head = (
            f"{self.flops:.3g} flops in {self.seconds:.3g} s on {self.machine.workers} x {self.machine.device}; "
            f"each holds {size_text(self.memory)} and receives {size_text(self.bytes_moved)}"
        )
        return "\n".join([head, *(f"{m.product} ({m.product.semiring.name})\n{m.tree}" for m in self.strategies)])

    def run(self, *operands: Any, into: Any = None, lowering: str = "auto") -> Field:
        """Contract operands of the planned shapes and types on the current cluster, where a large result stays."""
        given = [computed_operand(operand) for operand in (*operands, *[into] * (into is not None))]
        found, planned = (
            [(x.shape, x.dtype.name) for x in given],
            [(x.cut.shape, x.dtype.name) for x in self.placements],
        )
        if found != planned:
            raise InputError(f"this plan is for {planned}, but the operands are {found}: make another plan")

        def start() -> Job[Field]:
            return (yield from self.job((yield from locate(given, self.machine.workers))))

        return run(start, lowering, "contract")

    def job(self, operands: Sequence[tuple[Placement, Sequence[Any]]]) -> Job[Field]:
        """Run the plan on operands that are each a placement and its blocks."""
        workers, inputs = self.machine.workers, dict[str, list[Any]]()
        for k in {number for step in self.steps for number in step.operands}.intersection(range(len(operands))):
            inputs |= DistributedTensor(f"x{k}", operands[k][0]).inputs(operands[k][1], workers)
        phases, out = _phases_of(self, tuple(placement for placement, _ in operands))
        if out.placement.nbytes <= SMALL_BYTES:  # A small result returns with the outcome, saving a round of tasks.
            return out.field((yield Program("contract", workers, phases, inputs, scalars=out.values)).scalars)
        return out.field((yield Program("contract", workers, phases, inputs, outputs=out.values)).outputs)


@lru_cache(16)
def _phases_of(plan: Plan, placements: tuple[Placement, ...]) -> tuple[list[Phase], DistributedTensor]:
    """A plan's phases for operands with these placements, and the tensor that they leave the result in."""
    phases, values = list[Phase](), {k: DistributedTensor(f"x{k}", placement) for k, placement in enumerate(placements)}
    for number, (step, strategy) in enumerate(zip(plan.steps, plan.strategies, strict=True)):
        out = values[step.result] = DistributedTensor(f"x{step.result}", strategy.result_placement)
        given = [values[k] for k in step.operands]
        made = schedule(strategy, given, out, plan.machine.workers, step.accumulate, f"s{number}")
        phases += _interruptible(made.steps, strategy.tree.total_seconds)
    return phases, out


def _interruptible(steps: Sequence[list[Phase]], seconds: float) -> Iterator[Phase]:
    """The phases of a product that takes `seconds`, in a form that more urgent work can interrupt.

    A gang can pause only between the passes of a loop, so each stretch of a long product becomes a loop of one pass.
    """
    length = math.ceil(len(steps) * _UNINTERRUPTED_SECONDS / max(seconds, _UNINTERRUPTED_SECONDS))
    for start in range(0, len(steps), length):
        phases = [phase for step in steps[start : start + length] for phase in step]
        yield from (
            [Repeat(phases, limit=1)] if seconds - start / len(steps) * seconds > 2 * _UNINTERRUPTED_SECONDS else phases
        )


def plan_and_run(request: Request) -> Job[Field]:
    """Plan a contraction for the cluster as it is now, and run it."""
    machine = yield from machine_for(request.steps, request.arrays)
    located = yield from locate(request.arrays, machine.workers)
    plan = Plan.of(request.steps, [placement for placement, _ in located], machine, Constraints())
    return (yield from plan.job(located))


def computed_operand(value: Any) -> Any:
    """An operand that a job can use. A Dask array is computed now, and stays on its workers."""
    return Field.from_dask(operand) if is_lazy(operand := operand_of(value)) else operand


def machine_for(steps: Sequence[PathStep], operands: Sequence[Any]) -> Job[Machine]:
    """The machine to plan for. Brief work gets one worker, and other work the hosts that are worth using."""
    resources, products = (yield Survey()), [step.product for step in steps]
    if core_seconds(steps, operands) < _BRIEF_SECONDS:
        return replace(Machine.of(resources), workers=1)
    tensors = [*(x for x in operands if not isinstance(x, DiskArray)), *products]
    held = sum(math.prod(x.shape) * x.dtype.itemsize for x in tensors)
    return on_fewest_hosts((yield from calibrated(resources)), resources, products, held, operands)


def core_seconds(steps: Sequence[PathStep], operands: Sequence[Any]) -> float:
    """Roughly how long one worker would take, including the time to fetch the operands and return the results."""
    rates, fetched = Machine().rates, sum(math.prod(x.shape) * x.dtype.itemsize for x in operands)
    made = sum(math.prod(step.product.shape) * step.product.dtype.itemsize for step in steps)

    return sum(step.product.flops for step in steps) / rates.flops + (fetched + made) / rates.read
