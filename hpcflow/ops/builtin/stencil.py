"""The op `stencil.evolve`, which runs users' own stencils."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from hpcflow.errors import InputError, Mistake
from hpcflow.field import Distribution, Field
from hpcflow.formula.functions import ENTRIES
from hpcflow.ops.core.arguments import Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.stencil.frontend.arguments import EvolveArguments, FieldArguments, InitAlone, OneOrList, SourceArguments
from hpcflow.stencil.frontend.problem import STEPS_TAKEN, Problem
from hpcflow.stencil.frontend.problem_builder import build_problem
from hpcflow.stencil.frontend.statements import INDICES, STEP
from hpcflow.stencil.schedule.tuning import cell_seconds, stencil_work
from hpcflow.validation import Arguments, Count, Positive, Real

_USUAL_STEPS = 1000
"""What the cost estimate assumes if only `until` says when to stop."""
_FLOPS = {op: entry.flops for op, entry in ENTRIES.items()} | {"fma": 2}

FormulaOrArray = Annotated[Sketch, Takes("array", "text")]


class StepField(FieldArguments):
    init: FormulaOrArray = sketch_of(0.0)


class StepSource(SourceArguments):
    signal: FormulaOrArray


class Coordinate(Arguments):
    name: Annotated[str, pydantic.Field(min_length=1)]
    """What outputs call the axis, such as `depth (m)`."""
    start: Real = 0.0
    """Its value at index 0."""
    step: Positive = 1.0
    """The distance between two indices."""

    def at(self, indices: Iterable[float]) -> list[float]:
        """The coordinates of some indices, rounded so that a table shows 0.3 and not 0.30000000000000004."""
        return [float(f"{self.start + self.step * index:.14g}") for index in indices]


class Evolve(
    HasPlannerHooks,
    EvolveArguments,
    name="stencil.evolve",
    runs="hpcflow.stencil:evolve",
    gives="record",
    version=2,
    bulky=True,
    formulas=("fields", "update", "reduce", "until", "sources"),
):
    """Step fields through time. Gives each field, reduction, receiver and snapshot by name, and the `.steps` taken."""

    fields: dict[str, Annotated[StepField, InitAlone]]  # type: ignore[assignment]
    update: Annotated[list[str], OneOrList]
    sources: list[StepSource] = pydantic.Field(default=[])  # type: ignore[assignment]
    axes: dict[Literal["i", "j", "k", "l", "n", "receiver"], Coordinate] = pydantic.Field(default={})
    """The coordinates that stand for indices in outputs and plots. Formulas and `at` still count cells."""
    blocks: Unkeyed[list[Count] | None] = None
    """How many blocks to cut each axis into."""

    @cached_property
    def _problem(self) -> Problem | None:
        """The compiled problem, or None while its shape depends on another step's result."""
        inits = [field.init for field in self.fields.values()]
        if self.shape is None and any(init.kind != "text" and init.shape is None for init in inits):
            return None

        def unwrapped(value: Sketch) -> Any:
            """A formula as its text. An array stays a sketch, which has a shape and a dtype as the array would."""
            return value.value if value.kind == "text" else value

        fields = {name: each.model_copy(update={"init": unwrapped(each.init)}) for name, each in self.fields.items()}
        sources = [each.model_copy(update={"signal": unwrapped(each.signal)}) for each in self.sources]
        given = self.model_copy(update={"fields": fields, "sources": sources})
        return build_problem(given, self.scope, self.blocks).problem

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        given["params"] = given.pop("scope")
        del given["axes"]
        return given

    def mistakes(self) -> Iterator[Mistake]:
        try:
            _ = self._problem  # Compiling it finds the mistakes.
        except InputError as error:
            yield from error.mistakes
        names = [*(axis.name for axis in self.axes.values()), *{*INDICES, STEP, "receiver"} - self.axes.keys()]
        if len(set(names)) < len(names):
            yield Mistake("two axes have the same name", ("axes",))

    def as_earlier_version(self) -> tuple[int, Mapping[str, Any]] | None:
        """Version 1 took the first field to be the one that evolves, and 0.0 for a missing boundary."""
        if (problem := self._problem) is None or problem.main != problem.names[0]:
            return None
        fields = dict(self.fields)
        for (name, field), boundary in zip(self.fields.items(), problem.boundaries, strict=True):
            if field.boundary is None:
                if any(pair != (0, 0) for pair in boundary):
                    return None
                fields[name] = field.model_copy(update={"boundary": 0.0})
        return 1, {"fields": fields}

    def sketch(self) -> Sketch:
        numbers = dict.fromkeys(self.reduce, Sketch.number()) | {STEPS_TAKEN: Sketch.number("int64")}
        if (problem := self._problem) is None:
            return Sketch.record(
                **dict.fromkeys([*self.fields, *self.receivers, *self.snapshots], Sketch("array")), **numbers
            )
        settled = self.dtype or all(f.init.kind == "text" or f.init.dtype for f in self.fields.values())
        dtype, cells = (
            problem.dtype.name if settled else None,
            dict(zip(INDICES, map(range, problem.shape), strict=False)),
        )

        def array(along: Mapping[str, Sequence[float]], every: int | None = None) -> Sketch:
            """`along` has the indices on each axis. With `every`, an axis for the time steps comes first."""
            if every:
                along = {STEP: () if self.until else range(every, problem.steps + 1, every), **along}
            shape = None if every and self.until else tuple(map(len, along.values()))
            labels = {STEP: along[STEP]} if along.get(STEP) and STEP not in self.axes else {}
            labels |= {axis.name: axis.at(along[index]) for index, axis in self.axes.items() if along.get(index)}
            names = tuple(self.axes[index].name if index in self.axes else index for index in along)
            return Sketch("array", shape, dtype, axes=names, labels=labels)

        parts = dict.fromkeys((problem.main, *problem.names), array(cells))
        for name, points in problem.receivers.items():
            parts[name] = array({"receiver": range(*points.shape)} if points.shape else {}, 1)
        for name, snapshot in problem.snapshots.items():
            free = {index: cells[index] for index, k in zip(cells, snapshot.at, strict=True) if k is None}
            parts[name] = array(free, snapshot.every)
        return Sketch.record(**parts, **numbers)

    def cost(self, workers: int) -> Cost:
        if (problem := self._problem) is None:
            return Cost()
        stages = problem.scheme.stages
        instructions = [instruction for stage in stages for instruction in stage.tape.instructions]
        updates = math.prod(problem.shape) * (self.steps or _USUAL_STEPS)
        flops = updates * sum(_FLOPS.get(each.op, 0) for each in instructions) * (self.until is None)
        note = f"buffers: {len(problem.scheme.models)}, sweeps a step: {len(stages)}"
        chosen = Distribution.even(problem.shape, self.blocks) if self.blocks else None
        return Cost(
            updates * cell_seconds(problem),
            problem.nbytes,
            note,
            flops,
            iterations=(self.steps or _USUAL_STEPS) if self.until else 0,
            counted_by=STEPS_TAKEN,
            spread=lambda resources: stencil_work(problem, resources).spread(resources, chosen),
        )

    @classmethod
    def plot(cls, result: Any) -> str:
        """The first field, which is the one that the update evolves."""
        return next(str(name) for name, part in result.items() if isinstance(part, Field | np.ndarray))
