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
from hpcflow.tensor.equation_systems.dataflow import Node, Stage, copying
from hpcflow.tensor.equation_systems.system import Compiled, System
from hpcflow.tensor.execution.schedule import Placed, allocate, schedule
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.operands import SMALL_BYTES
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Strategy, choose, everywhere

PASSES, VERDICT, GRAM = ":passes", ":verdict", "gram"
GOING, CONVERGED, NOT_A_NUMBER = range(3)
_NOT_WORTH_SHARING = 1e-3


def _judge(
    block: Block, passes: int, times: int | None, test: Array | None, scalars: tuple[Array, ...]
) -> tuple[Any, ...]:
    numbers = [scalar.item() for scalar in scalars]
    verdict = int(passes + 1 == times if test is None else bool(test))
    if any(number != number for number in [*numbers, 0 if test is None else test.item()]):
        verdict = NOT_A_NUMBER
    return passes + 1, block.device.asarray(np.array([verdict])), *numbers


def _nothing(block: Block, count: int) -> tuple[None, ...]:
    return (None,) * count


def _unfinished(block: Block, verdict: Array) -> bool:
    return bool(verdict != CONVERGED)


class Lowering:
    """Gives `phases`, the `strategies` of each stage, and a worker's peak `memory`, or `resident` without buffers.

    `given` has the layout of each tensor by name, and `restored` that of each item of a checkpoint.
    """

    def __init__(
        self,
        system: System,
        compiled: Compiled,
        machine: Machine,
        given: Mapping[str, Placement],
        restored: Mapping[str, Placement],
        passes: int = 0,
    ) -> None:
        self.system, self.compiled, self.machine, self.nodes = system, compiled, machine, compiled.nodes
        self.restored = {name: Placed(f"restored:{name}", layout) for name, layout in restored.items()}
        self.inputs = {k: name for k in compiled.live if (name := self.nodes[k].name) and not self.nodes[k].stage}
        self.placed = {k: Placed(f"given:{name}", given[name]) for k, name in self.inputs.items()}
        self.held = {
            each.name: each.layout.share(machine.workers) for each in (*self.placed.values(), *self.restored.values())
        }
        self.state: dict[str, Placed] = {}
        self.strategies: dict[Stage, list[Strategy]] = {stage: [] for stage in Stage}
        self.memory = self.resident = sum(self.held.values())
        self._phases: dict[Stage, list[Phase]] = {stage: [] for stage in Stage}
        self._uses = Counter(need for k in compiled.live for need in self.nodes[k].needs)
        self._uses.update([*compiled.results.values(), *compiled.watched.values(), compiled.test])  # type: ignore[list-item]
        self._uses.update(k for each in compiled.variables.values() for k in (each.end, each.initial))  # type: ignore[misc]
        self._unread = self._uses.copy()
        self._homes = self._homes_of_variables()
        self._lower(Stage.BEFORE)
        self._begin_loop()
        self._lower(Stage.LOOP)
        self._end_pass()
        self._lower(Stage.AFTER)
        self.phases = self._assembled(passes)

    def _home(self, node: Node) -> Placement:
        small = Placement.whole("copied", node.shape, node.dtype)
        is_small = small.nbytes <= SMALL_BYTES or self.machine.workers == 1
        return small if is_small else Placement.even(node.shape, node.dtype, self.machine.workers)

    def _in_place(self, node: Node) -> bool:
        """Whether a sum may be added to its base, which nothing else then needs."""
        if node.base is None:
            return False
        base = self.nodes[node.base]
        return not base.name and self._uses[node.base] == 1 and (base.stage, base.dtype) == (node.stage, node.dtype)

    def _homes_of_variables(self) -> dict[int, Placement]:
        """A variable ends each pass as it began it, and so must each sum that grows into it."""
        homes = {}
        for name, variable in self.compiled.variables.items():
            home, value = self._home(self.nodes[variable.final]), variable.end
            self.placed[variable.start] = self.placed[variable.final] = Placed(f"state:{name}", home)
            while self._in_place(self.nodes[value]):
                value = self.nodes[value].base  # type: ignore[assignment]
            homes[value] = home
        return homes

    def _lower(self, stage: Stage) -> None:
        for k in self.compiled.live:
            if (node := self.nodes[k]).stage != stage or node.product is None:
                continue
            home = self._homes.get(k) or (usual if (usual := self._home(node)).kind == "copied" else None)
            out: Placed | str = f"v{k}"
            if node.base is not None:
                base = self.placed[node.base]
                out = base if self._in_place(node) else self._copy(stage, base, f"v{k}", home, node.dtype)
            constant = frozenset(
                n for n, each in enumerate(node.operands) if self.nodes[each].stage < stage == Stage.LOOP
            )
            self.placed[k] = self._emit(
                stage, node.product, [self.placed[each] for each in node.operands], out, home, constant
            )
            for need in node.operands if self._in_place(node) else node.needs:
                self._unread[need] -= 1
                if not self._unread[need] and self.nodes[need].product and self.nodes[need].stage == stage:
                    self._drop(stage, self.placed[need])

    def _drop(self, stage: Stage, placed: Placed) -> None:
        """Within a loop nothing is freed unasked. Small values are not worth the phase."""
        if placed.layout.nbytes > SMALL_BYTES:
            del self.held[placed.name]
            self._phases[stage].append(Run(_nothing, len(placed.values), makes=tuple(placed.values), label="free"))

    def _copy(self, stage: Stage, source: Placed, name: str, home: Placement | None, dtype: np.dtype[Any]) -> Placed:
        return self._emit(stage, copying(source.layout.cut.shape, dtype), [source], name, home)

    def _emit(
        self,
        stage: Stage,
        product: Product,
        operands: Sequence[Placed],
        out: Placed | str,
        home: Placement | None,
        constant: frozenset[int] = frozenset(),
    ) -> Placed:
        """Add to a tensor, or make one of this name."""
        machine, layouts = self.machine, tuple(operand.layout for operand in operands)
        accumulate, home = (True, out.layout) if isinstance(out, Placed) else (False, home)
        held = sum(self.held.values()) + (home.share(machine.workers) if home and not accumulate else 0)
        reserved = held + machine.libraries
        options = []
        if home and all(layout.kind == "copied" for layout in (*layouts, home)):
            options.append(everywhere(product, layouts, machine))
        if not options or (machine.workers > 1 and options[0].tree.total_seconds > _NOT_WORTH_SHARING):
            options.append(choose(product, (*layouts, home), machine, reserved, constant=constant))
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
            out if isinstance(out, Placed) else Placed(out, strategy.home),
            f"s{sum(map(len, self.strategies.values()))}",
        )
        made = schedule(strategy, operands, out, machine.workers, accumulate, tag, constant)
        self.held |= {out.name: out.layout.share(machine.workers), tag: made.lasting}
        self._phases[Stage.BEFORE] += made.layout
        self._phases[stage] += [phase for step in made.steps for phase in step]
        if made.buffers:
            self._phases[stage].append(Run(_nothing, len(made.buffers), makes=tuple(made.buffers), label="free"))
        return out

    def _begin_loop(self) -> None:
        for name, variable in self.compiled.variables.items():
            if variable.initial is not None and variable.start in self.compiled.live:
                state = self.state[f"state:{name}"] = self.placed[variable.start]
                source = self.restored.get(state.name) or self.placed[variable.initial]
                self._copy(Stage.BEFORE, source, state.name, state.layout, state.layout.dtype)
        count = self.system.history
        for name in self.system.diis:
            home = self.state[f"state:{name}"].layout
            self._begin(f"history:{name}", replace(home, cut=Distribution(((2,), (count,), *home.cut.chunks))))
        if self.system.diis:
            self._begin(GRAM, Placement.whole("copied", (count, count), np.dtype(np.float64)))

    def _begin(self, name: str, home: Placement) -> None:
        placed = self.state[name] = Placed(name, home)
        if name in self.restored:
            self._copy(Stage.BEFORE, self.restored[name], name, home, home.dtype)
            return
        self.held[name] = home.share(self.machine.workers)
        for block in range(len(home.cut)):
            shape, holders = home.cut.block_shape(block), placed.holders(block, self.machine.workers)
            self._phases[Stage.BEFORE].append(
                Run(allocate, shape, home.dtype, 0, makes=placed.value(block), only=holders)
            )

    def _end_pass(self) -> None:
        compiled, placed = self.compiled, self.placed
        test = None if compiled.test is None else read(placed[compiled.test].value())
        tested = () if compiled.test is None else self.nodes[compiled.test].operands
        scalars = {name: placed[k] for name, k in compiled.watched.items()}
        scalars |= {f":{k}": placed[k] for k in tested if not self.nodes[k].shape}
        uses = tuple(read(each.value()) for each in scalars.values())
        judge = Run(
            _judge, read(PASSES), self.system.times, test, uses, makes=(PASSES, VERDICT, *scalars), label="test"
        )
        pairs = ((placed[each.end], placed[each.final]) for each in compiled.variables.values())
        renamed = {old: new for end, final in pairs for old, new in zip(end.values, final.values, strict=True)}
        self._phases[Stage.LOOP] += [judge, AllReduce(VERDICT, "maximum"), *self._diis(), Rename(renamed)]

    def _diis(self) -> Iterator[Phase]:
        second: list[Phase] = []
        for worker in range(self.machine.workers if self.system.diis else 0):
            mine = [
                name for name in self.system.diis if worker in (self.state[f"state:{name}"].layout.holders or [worker])
            ]
            histories = [self.state[f"history:{name}"].value() for name in mine]
            variables, gram = [self.compiled.variables[name] for name in mine], self.state[GRAM].value()
            new, old = ([self.placed[getattr(each, which)].value() for each in variables] for which in ("end", "start"))
            counts = [worker == 0 or self.placed[each.end].layout.kind == "spread" for each in variables]
            tensors = (tuple(map(update, histories)), tuple(map(read, new)), tuple(map(read, old)))
            yield Run(
                diis.record, read(PASSES), read(gram), *tensors, counts, makes=":row", only=[worker], label="diis"
            )
            known = (read(PASSES), read(VERDICT), read(":row"), update(gram), tuple(map(read, histories)))
            second.append(Run(diis.extrapolate, *known, tuple(map(update, new)), only=[worker], label="diis"))
        yield from [AllReduce(":row"), *second] if second else []

    def _assembled(self, passes: int) -> list[Phase]:
        before, body, after = self._phases.values()
        if not self.system.repeat:
            return before
        limit = max((self.system.times or self.system.max_iterations) - passes, 1)
        loop: list[Phase] = [
            Run(allocate, (1,), np.dtype(int), GOING, makes=VERDICT),
            Repeat(body, VERDICT, limit, pausable=True),
        ]
        ending: list[Phase] = [
            Run(_unfinished, read(VERDICT), makes=":unfinished"),
            Repeat(after, ":unfinished", limit=1),
        ]
        return [*before, *loop, *ending * bool(after)]

    def seconds(self, stage: Stage) -> float:
        return math.fsum(strategy.tree.total_seconds for strategy in self.strategies[stage])
