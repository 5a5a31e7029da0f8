"""Values that are prepared once and then read by many programs, such as a Dirac operator's links."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hpcflow.errors import InputError
from hpcflow.program.device_values import borrowed
from hpcflow.program.phases import (
    Block,
    Outcome,
    Phase,
    Program,
    Rename,
    Run,
    flatten,
    mentioned,
    read,
    written_in_place,
)
from hpcflow.program.requests import Job
from hpcflow.program.scopes import scope


class Prepared:
    """The values with these `names`, which `phases` make from `inputs`. Whatever else the phases use is private.

    The first program that runs on them makes them too, which spares it a trip to the workers. From then on they lie
    there as one immutable value for each block, in `blocks`, and the inputs are let go.
    """

    def __init__(
        self, name: str, phases: Iterable[Phase], inputs: Mapping[str, Sequence[Any]], names: Iterable[str]
    ) -> None:
        self.name, self.names = name, tuple(names)
        self.blocks: Sequence[Any] | None = None
        self._phases = scope(name, phases, self.names)
        self._inputs = {key if key in self.names else f"{name}/{key}": blocks for key, blocks in inputs.items()}
        self._packed = f"{name}/"

    def once_before(self, program: Program) -> Program:
        """The program, preceded by the phases that make these values. They are freed after their last use in it."""
        return replace(program, phases=[*self._phases, *program.phases], inputs={**program.inputs, **self._inputs})

    def before(self, program: Program) -> Program:
        """The program, with the phases that give it these values and that keep them for later programs."""
        changed = written_in_place(program.phases).union(program.inputs)
        for phase in flatten(program.phases):
            if isinstance(phase, Run | Rename):
                changed |= phase.writes if isinstance(phase, Run) else mentioned(phase)
        for name in changed.intersection(self.names):
            raise InputError(
                f"the program '{program.name}' changes the prepared value '{name}': give the new one another name"
            )
        if self.blocks is not None:
            used = {*program.outputs, *program.scalars, *program.watch}.union(*map(mentioned, program.phases))
            needed = tuple(name for name in self.names if name in used)
            phases = [Run(_unpack, read(self._packed), needed, makes=needed, label="prepare"), *program.phases]
            return replace(program, phases=phases, inputs={**program.inputs, self._packed: self.blocks})
        packing = Run(_pack, self.names, tuple(map(read, self.names)), makes=self._packed, label="prepare")
        return self.once_before(
            replace(program, phases=[*program.phases, packing], outputs=[*program.outputs, self._packed])
        )

    def run(self, program: Program) -> Job[Outcome]:
        """Run a program that reads these values by their names."""
        outcome: Outcome = yield self.before(program)
        outputs = dict(outcome.outputs)
        if self.blocks is None:
            self.blocks, self._inputs = outputs.pop(self._packed), {}
        return replace(outcome, outputs=outputs)


def _pack(block: Block, names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _unpack(block: Block, values: Mapping[str, Any], names: Sequence[str]) -> tuple[Any, ...]:
    return tuple(borrowed(values[name], block.device) for name in names)
