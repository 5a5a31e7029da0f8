"""From compiled equations to one program, in which every value stays where it was made."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpcflow.errors import DeviceError
from hpcflow.field import Distribution
from hpcflow.kernel import Array
from hpcflow.program import AllReduce, Block, Phase, Rename, Repeat, Run, read, update
from hpcflow.tensor.equation_systems import diis
from hpcflow.tensor.equation_systems.dataflow import LoopStage, TensorNode, copying
from hpcflow.tensor.equation_systems.system import CompiledSystem, System
from hpcflow.tensor.execution.schedule import DistributedTensor, allocate, schedule
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.operands import SMALL_BYTES, default_placement
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Strategy, choose, replicated_strategy

PASSES, STATUS, GRAM = ":passes", ":status", "gram"
RUNNING, CONVERGED, NOT_A_NUMBER = range(3)
_LEAST_SHARED_SECONDS = 1e-3
"""A product of replicated tensors that takes less than this is repeated on every worker, rather than shared."""


def _test_convergence(
    block: Block, passes: int, times: int | None, test: Array | None, scalars: tuple[Array, ...]
) -> tuple[Any, ...]:
    """The number of passes, the loop's status and the scalars as numbers, at the end of a pass."""
    numbers = [scalar.item() for scalar in scalars]
    status = int(passes + 1 == times if test is None else bool(test))
    if any(number != number for number in [*numbers, 0 if test is None else test.item()]):
        status = NOT_A_NUMBER
    return passes + 1, block.device.asarray(np.array([status])), *numbers


def _free(block: Block, count: int) -> tuple[None, ...]:
    """Replace some values by None, which frees their memory."""
    return (None,) * count


def _unfinished(block: Block, status: Array) -> bool:
    return bool(status != CONVERGED)


class ProgramBuilder:
    """Builds the program of a compiled system.

    `given` has the placement of each input tensor by name, and `restored` that of each item of a checkpoint, which was
    taken after `passes` passes.

    The outcome is in `phases`, with the `strategies` of each stage's products. `memory` is a worker's peak bytes, and
    `resident` is the same without the buffers of panels.
    """

    def __init__(
        self,
        system: System,
        compiled: CompiledSystem,
        machine: Machine,
        given: Mapping[str, Placement],
        restored: Mapping[str, Placement],
        passes: int = 0,
    ) -> None:
        self.system, self.compiled, self.machine, self.nodes = system, compiled, machine, compiled.nodes
        self.restored = {name: DistributedTensor(f"restored:{name}", placement) for name, placement in restored.items()}
        self.inputs = {k: name for k in compiled.live if (name := self.nodes[k].name) and not self.nodes[k].stage}
        self.placed = {k: DistributedTensor(f"given:{name}", given[name]) for k, name in self.inputs.items()}
        self.held = {
            each.name: each.placement.share(machine.workers)
            for each in (*self.placed.values(), *self.restored.values())
        }
        self.state: dict[str, DistributedTensor] = {}
        self.strategies: dict[LoopStage, list[Strategy]] = {stage: [] for stage in LoopStage}
        self.memory = self.resident = sum(self.held.values())
        self._phases: dict[LoopStage, list[Phase]] = {stage: [] for stage in LoopStage}
        self._uses = Counter(need for k in compiled.live for need in self.nodes[k].needs)
        self._uses.update([*compiled.results.values(), *compiled.monitored.values(), compiled.test])  # type: ignore[list-item]
        self._uses.update(k for each in compiled.variables.values() for k in (each.end, each.initial))  # type: ignore[misc]
        self._unread = self._uses.copy()
        self._required = self._placements_of_variables()
        self._lower(LoopStage.BEFORE)
        self._begin_loop()
        self._lower(LoopStage.LOOP)
        self._end_pass()
        self._lower(LoopStage.AFTER)
        self.phases = self._assembled(passes)

    def _default_placement(self, node: TensorNode) -> Placement:
        return default_placement(node.shape, node.dtype, self.machine.workers)

    def _in_place(self, node: TensorNode) -> bool:
        """Whether a product may be added to its base in place, because nothing else needs the base."""
        if node.base is None:
            return False
        base = self.nodes[node.base]
        return not base.name and self._uses[node.base] == 1 and (base.stage, base.dtype) == (node.stage, node.dtype)

    def _placements_of_variables(self) -> dict[int, Placement]:
        """The placements that the loop's variables require of other values.

        A variable must end each pass in the placement that it began with. So its last value has that placement, and so
        has the base that this was accumulated in.
        """
        required = {}
        for name, variable in self.compiled.variables.items():
            target, value = self._default_placement(self.nodes[variable.final]), variable.end
            self.placed[variable.start] = self.placed[variable.final] = DistributedTensor(f"state:{name}", target)
            while self._in_place(self.nodes[value]):
                value = self.nodes[value].base  # type: ignore[assignment]
            required[value] = target
        return required

    def _lower(self, stage: LoopStage) -> None:
        """Add the phases of all values of one stage, and free each value after its last use."""
        for k in self.compiled.live:
            if (node := self.nodes[k]).stage != stage or node.product is None:
                continue
            target = self._required.get(k) or (
                usual if (usual := self._default_placement(node)).kind == "replicated" else None
            )
            out: DistributedTensor | str = f"v{k}"
            if node.base is not None:
                base = self.placed[node.base]
                out = base if self._in_place(node) else self._copy(stage, base, f"v{k}", target, node.dtype)
            constant = frozenset(
                n for n, each in enumerate(node.operands) if self.nodes[each].stage < stage == LoopStage.LOOP
            )
            self.placed[k] = self._emit(
                stage, node.product, [self.placed[each] for each in node.operands], out, target, constant
            )
            for need in node.operands if self._in_place(node) else node.needs:
                self._unread[need] -= 1
                if not self._unread[need] and self.nodes[need].product and self.nodes[need].stage == stage:
                    self._drop(stage, self.placed[need])

    def _drop(self, stage: LoopStage, placed: DistributedTensor) -> None:
        """Free a value, which a loop does not do by itself. A small one is not worth the extra phase."""
        if placed.placement.nbytes > SMALL_BYTES:
            del self.held[placed.name]
            self._phases[stage].append(Run(_free, len(placed.values), makes=tuple(placed.values), label="free"))

    def _copy(
        self, stage: LoopStage, source: DistributedTensor, name: str, target: Placement | None, dtype: np.dtype[Any]
    ) -> DistributedTensor:
        return self._emit(stage, copying(source.placement.cut.shape, dtype), [source], name, target)

    def _emit(
        self,
        stage: LoopStage,
        product: Product,
        operands: Sequence[DistributedTensor],
        out: DistributedTensor | str,
        target: Placement | None,
        constant: frozenset[int] = frozenset(),
    ) -> DistributedTensor:
        """Add the phases of one product.

        It is added to `out` if that is a tensor. If `out` is a name, it makes a new tensor with the placement `target`,
        or with any if that is None.
        """
        machine, placements = self.machine, tuple(operand.placement for operand in operands)
        accumulate, target = (True, out.placement) if isinstance(out, DistributedTensor) else (False, target)
        held = sum(self.held.values()) + (target.share(machine.workers) if target and not accumulate else 0)
        reserved = held + machine.libraries
        options = []
        if target and all(placement.kind == "replicated" for placement in (*placements, target)):
            options.append(replicated_strategy(product, placements, machine))
        if not options or (machine.workers > 1 and options[0].tree.total_seconds > _LEAST_SHARED_SECONDS):
            options.append(choose(product, (*placements, target), machine, reserved, constant=constant))
        strategy = min(options, key=lambda option: option.tree.total_seconds)
        self.strategies[stage].append(strategy)
        self.resident = max(self.resident, held)
        self.memory = max(self.memory, reserved + strategy.tree.total_memory)
        if self.memory > machine.memory:
            raise DeviceError(
                f"these equations need {self.memory:,} bytes on each of {machine.workers} workers, which can spare "
                f"{machine.memory:,}: use more workers"
            )
        out, tag = (
            out if isinstance(out, DistributedTensor) else DistributedTensor(out, strategy.result_placement),
            f"s{sum(map(len, self.strategies.values()))}",
        )
        made = schedule(strategy, operands, out, machine.workers, accumulate, tag, constant)
        self.held |= {out.name: out.placement.share(machine.workers), tag: made.setup_bytes}
        self._phases[LoopStage.BEFORE] += made.setup
        self._phases[stage] += [phase for step in made.steps for phase in step]
        if made.buffers:
            self._phases[stage].append(Run(_free, len(made.buffers), makes=tuple(made.buffers), label="free"))
        return out

    def _begin_loop(self) -> None:
        """Give the loop's variables and the histories of DIIS their first values, or those of the checkpoint."""
        for name, variable in self.compiled.variables.items():
            if variable.initial is not None and variable.start in self.compiled.live:
                state = self.state[f"state:{name}"] = self.placed[variable.start]
                source = self.restored.get(state.name) or self.placed[variable.initial]
                self._copy(LoopStage.BEFORE, source, state.name, state.placement, state.placement.dtype)
        count = self.system.history
        for name in self.system.diis:
            target = self.state[f"state:{name}"].placement
            self._begin(f"history:{name}", replace(target, cut=Distribution(((2,), (count,), *target.cut.chunks))))
        if self.system.diis:
            self._begin(GRAM, Placement.whole("replicated", (count, count), np.dtype(np.float64)))

    def _begin(self, name: str, target: Placement) -> None:
        """Start a tensor of the loop's state from the checkpoint, or else from zeros."""
        placed = self.state[name] = DistributedTensor(name, target)
        if name in self.restored:
            self._copy(LoopStage.BEFORE, self.restored[name], name, target, target.dtype)
            return
        self.held[name] = target.share(self.machine.workers)
        for block in range(len(target.cut)):
            shape, holders = target.cut.block_shape(block), placed.holders(block, self.machine.workers)
            self._phases[LoopStage.BEFORE].append(
                Run(allocate, shape, target.dtype, 0, makes=placed.value(block), only=holders)
            )

    def _end_pass(self) -> None:
        """Test the condition, extrapolate, and hand each variable's last value on to the next pass."""
        compiled, placed = self.compiled, self.placed
        test = None if compiled.test is None else read(placed[compiled.test].value())
        tested = () if compiled.test is None else self.nodes[compiled.test].operands
        scalars = {name: placed[k] for name, k in compiled.monitored.items()}
        scalars |= {f":{k}": placed[k] for k in tested if not self.nodes[k].shape}
        uses = tuple(read(each.value()) for each in scalars.values())
        check = Run(
            _test_convergence,
            read(PASSES),
            self.system.times,
            test,
            uses,
            makes=(PASSES, STATUS, *scalars),
            label="test",
        )
        pairs = ((placed[each.end], placed[each.final]) for each in compiled.variables.values())
        renamed = {old: new for end, final in pairs for old, new in zip(end.values, final.values, strict=True)}
        self._phases[LoopStage.LOOP] += [check, AllReduce(STATUS, "maximum"), *self._diis(), Rename(renamed)]

    def _diis(self) -> Iterator[Phase]:
        second: list[Phase] = []
        for worker in range(self.machine.workers if self.system.diis else 0):
            mine = [
                name
                for name in self.system.diis
                if worker in (self.state[f"state:{name}"].placement.holders or [worker])
            ]
            histories = [self.state[f"history:{name}"].value() for name in mine]
            variables, gram = [self.compiled.variables[name] for name in mine], self.state[GRAM].value()
            new, old = ([self.placed[getattr(each, which)].value() for each in variables] for which in ("end", "start"))
            is_counted = [worker == 0 or self.placed[each.end].placement.kind == "distributed" for each in variables]
            tensors = (tuple(map(update, histories)), tuple(map(read, new)), tuple(map(read, old)))
            yield Run(
                diis.record, read(PASSES), read(gram), *tensors, is_counted, makes=":row", only=[worker], label="diis"
            )
            known = (read(PASSES), read(STATUS), read(":row"), update(gram), tuple(map(read, histories)))
            second.append(Run(diis.extrapolate, *known, tuple(map(update, new)), only=[worker], label="diis"))
        yield from [AllReduce(":row"), *second] if second else []

    def _assembled(self, passes: int) -> list[Phase]:
        """All phases in order. Those after the loop run only if it converged."""
        before, body, after = self._phases.values()
        if not self.system.repeat:
            return before
        limit = max((self.system.times or self.system.max_iterations) - passes, 1)
        loop: list[Phase] = [
            Run(allocate, (1,), np.dtype(int), RUNNING, makes=STATUS),
            Repeat(body, STATUS, limit, pausable=True),
        ]
        ending: list[Phase] = [
            Run(_unfinished, read(STATUS), makes=":unfinished"),
            Repeat(after, ":unfinished", limit=1),
        ]
        return [*before, *loop, *ending * bool(after)]

    def seconds(self, stage: LoopStage) -> float:
        return math.fsum(strategy.tree.total_seconds for strategy in self.strategies[stage])
