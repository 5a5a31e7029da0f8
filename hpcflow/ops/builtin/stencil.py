"""Users' own stencils."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import BeforeValidator, PrivateAttr, StrictBool

from hpcflow.errors import InputError, Mistake
from hpcflow.field import Field
from hpcflow.formula.functions import ENTRIES
from hpcflow.ops.core.arguments import Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.stencil.frontend.problem import STEPS_TAKEN, Rules, describe
from hpcflow.stencil.frontend.statements import INDICES, STEP
from hpcflow.validation import Arguments, Count, FormulaText, Natural, Positive, Real

_BYTES_A_SECOND = 2e11
"""Of the operands that a core works through."""
_USUAL_STEPS = 1000
_FLOPS = {op: entry.flops for op, entry in ENTRIES.items()} | {"fma": 2}

FormulaOrArray = Annotated[Sketch, Takes("array", "text")]


class FieldArguments(Arguments):
    init: FormulaOrArray = sketch_of(0.0)
    """A number, an array, or a formula of the indices `i`, `j`, `k` and `l`."""
    boundary: Any = None
    """The value outside, `periodic`, `edge`, `symmetric` or `antisymmetric`; or a list by axis, of those or pairs.

    By default it follows from the other fields' boundaries.
    """
    _is_as_in_version_1: bool = PrivateAttr(default=False)


class Receiver(Arguments):
    field: str | None = None
    """By default the first that the update evolves."""
    at: Any
    """A position in cells, which may lie between them; a list of positions; or a line {from, to, count}."""


class SourceArguments(Receiver):
    signal: FormulaOrArray
    """What is added after each step: a formula of `n`, or an array by step and perhaps by point."""


class SnapshotArguments(Arguments):
    field: str | None = None
    """By default the first that the update evolves."""
    every: Count | None = None
    """The steps between two frames. Without it there is one, of the end."""
    at: list[Natural | None] | None = None
    """A slice: an index for each axis to fix, and null for the others."""


class Coordinate(Arguments):
    name: Annotated[str, pydantic.Field(min_length=1)]
    """What outputs call the axis, such as `depth (m)`."""
    start: Real = 0.0
    """Its value at index 0."""
    step: Positive = 1.0
    """The distance between two indices."""

    def at(self, indices: Iterable[float]) -> list[float]:
        """Without the noise of rounding, which would show in a table."""
        return [float(f"{self.start + self.step * index:.14g}") for index in indices]


class Evolve(
    HasPlannerHooks,
    name="stencil.evolve",
    runs="hpcflow.stencil:evolve",
    gives="record",
    version=2,
    bulky=True,
    formulas=("fields", "update", "reduce", "until", "sources"),
):
    """Step fields through time. Gives each field, reduction, receiver and snapshot by name, and the `.steps` taken."""

    shape: list[Count] | None = None
    """One to four lengths. By default the shape of an `init` array."""
    dtype: Literal["float32", "float64"] | None = None
    """By default float64, unless every `init` array is float32."""
    fields: dict[
        str,
        Annotated[FieldArguments, BeforeValidator(lambda given: given if isinstance(given, dict) else {"init": given})],
    ]
    """Each field's `init` and `boundary`, or just its init."""
    update: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
    """The statements of one step, such as `u = u + 0.1 * laplace(u)`."""
    interior: StrictBool = False
    """Leave the cells from which any statement would reach outside as they are."""
    reduce: dict[str, FormulaText] = pydantic.Field(default={})
    """Formulas around `sum`, `mean`, `max` and `min` over the updated cells, taken after the last step."""
    steps: Natural | None = None
    """How many steps to take or, with `until`, the most."""
    until: FormulaText | None = None
    """Stop when this holds. It is an error if it never does."""
    every: Count = 1
    """The steps between two tests of `until`."""
    sources: list[SourceArguments] = pydantic.Field(default=[])
    receivers: dict[str, Receiver] = pydantic.Field(default={})
    """Each gives its points' values after every step."""
    snapshots: dict[str, SnapshotArguments] = pydantic.Field(default={})
    axes: dict[Literal["i", "j", "k", "l", "n", "receiver"], Coordinate] = pydantic.Field(default={})
    """The coordinates that stand for indices in outputs and plots. Formulas and `at` still count cells."""
    blocks: Unkeyed[list[Count] | None] = None
    """How many blocks to cut each axis into."""

    @cached_property
    def _rules(self) -> Rules | None:
        """None while the shape waits for another step's result."""
        inits = [field.init for field in self.fields.values()]
        if self.shape is None and any(init.kind != "text" and init.shape is None for init in inits):
            return None

        def outlined(value: Sketch) -> Any:
            return value.value if value.kind == "text" else value

        given = self.arguments()
        given["fields"] = {name: dict(field, init=outlined(field.init)) for name, field in self.fields.items()}
        given["sources"] = [dict(source, signal=outlined(source.signal)) for source in self.sources]
        return describe(**given).rules

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        given["params"] = given.pop("scope")
        del given["axes"]
        return given

    def mistakes(self) -> Iterator[Mistake]:
        try:
            if self._rules:
                self._keep_key_of_version_1(self._rules)
        except InputError as error:
            yield from error.mistakes
        names = [*(axis.name for axis in self.axes.values()), *{*INDICES, STEP, "receiver"} - self.axes.keys()]
        if len(set(names)) < len(names):
            yield Mistake("two axes have the same name", ("axes",))

    def _keep_key_of_version_1(self, rules: Rules) -> None:
        """Version 1 took the first field for the one that evolves, and 0.0 for a missing boundary, also in its key.

        Where both are right, the fields are marked for `version_for`, which sees neither the rules nor the params.
        """
        fields = self.fields.values()
        implied = (found for field, found in zip(fields, rules.boundaries, strict=True) if field.boundary is None)
        if rules.main == rules.names[0] and all(pair == (0, 0) for boundary in implied for pair in boundary):
            for name, field in self.fields.items():
                self.fields[name] = field.model_copy(update={"boundary": 0.0} if field.boundary is None else {})
                self.fields[name]._is_as_in_version_1 = True

    @classmethod
    def version_for(cls, arguments: Mapping[str, Any]) -> int:
        fields = arguments["fields"].values() if isinstance(arguments["fields"], dict) else [None]
        return 1 if all(isinstance(each, FieldArguments) and each._is_as_in_version_1 for each in fields) else 2

    def sketch(self) -> Sketch:
        numbers = dict.fromkeys(self.reduce, Sketch.number()) | {STEPS_TAKEN: Sketch.number("int64")}
        if (rules := self._rules) is None:
            return Sketch.record(
                **dict.fromkeys([*self.fields, *self.receivers, *self.snapshots], Sketch("array")), **numbers
            )
        settled = self.dtype or all(f.init.kind == "text" or f.init.dtype for f in self.fields.values())
        dtype, cells = rules.dtype.name if settled else None, dict(zip(INDICES, map(range, rules.shape), strict=False))

        def array(along: Mapping[str, Sequence[float]], every: int | None = None) -> Sketch:
            """`along` has the positions on each axis. With `every`, the steps come before those."""
            if every:
                along = {STEP: () if self.until else range(every, rules.steps + 1, every), **along}
            shape = None if every and self.until else tuple(map(len, along.values()))
            labels = {STEP: along[STEP]} if along.get(STEP) and STEP not in self.axes else {}
            labels |= {axis.name: axis.at(along[index]) for index, axis in self.axes.items() if along.get(index)}
            names = tuple(self.axes[index].name if index in self.axes else index for index in along)
            return Sketch("array", shape, dtype, axes=names, labels=labels)

        parts = dict.fromkeys((rules.main, *rules.names), array(cells))
        for name, points in rules.receivers.items():
            parts[name] = array({"receiver": range(*points.shape)} if points.shape else {}, 1)
        for name, snapshot in rules.snapshots.items():
            free = {index: cells[index] for index, k in zip(cells, snapshot.at, strict=True) if k is None}
            parts[name] = array(free, snapshot.every)
        return Sketch.record(**parts, **numbers)

    def cost(self, workers: int) -> Cost:
        if (rules := self._rules) is None:
            return Cost()
        stages = rules.scheme.stages
        instructions = [instruction for stage in stages for instruction in stage.tape.instructions]
        updates = math.prod(rules.shape) * (self.steps or _USUAL_STEPS)
        flops = updates * sum(_FLOPS.get(each.op, 0) for each in instructions) * (self.until is None)
        note = f"buffers: {len(rules.scheme.models)}, sweeps a step: {len(stages)}"
        return Cost(
            updates * len(instructions) * rules.dtype.itemsize / _BYTES_A_SECOND, rules.nbytes, note, flops=flops
        )

    @classmethod
    def plot(cls, result: Any) -> str:
        """The first field, which is the one that the update evolves."""
        return next(str(name) for name, part in result.items() if isinstance(part, Field | np.ndarray))
