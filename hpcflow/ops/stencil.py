"""Users' own stencils."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import BeforeValidator, StrictBool

from hpcflow.field import Field
from hpcflow.ops.arguments import Arguments, Count, FormulaText, Natural, Takes, Unkeyed
from hpcflow.ops.declaration import Cost, Mistake, Op
from hpcflow.ops.plots import Plot, Series
from hpcflow.ops.sketch import Sketch, sketch_of
from hpcflow.stencil.faults import Refused
from hpcflow.stencil.problem import STEPS_TAKEN, Rules, describe
from hpcflow.stencil.statements import INDICES, STEP

_BYTES_A_SECOND = 2e11
"""Of the operands that a core works through."""
_USUAL_STEPS = 1000
_FLOPS = {"+": 1, "-": 1, "*": 1, "/": 1, "fma": 2}

FormulaOrArray = Annotated[Sketch, Takes("array", "text")]


class FieldArguments(Arguments):
    init: FormulaOrArray = sketch_of(0.0)
    """A number, an array, or a formula of the indices `i`, `j`, `k` and `l`."""
    boundary: Any = 0.0
    """The value outside, `periodic`, `edge`, `symmetric` or `antisymmetric`; or a list by axis, of those or pairs."""


class Receiver(Arguments):
    field: str | None = None
    """By default the first."""
    at: Any
    """A position in cells, which may lie between them; a list of positions; or a line {from, to, count}."""


class Source(Receiver):
    signal: FormulaOrArray
    """What is added after each step: a formula of `n`, or an array by step and perhaps by point."""


class Snapshot(Arguments):
    field: str | None = None
    """By default the first."""
    every: Count | None = None
    """The steps between two frames. Without it there is one, of the end."""
    at: list[Natural | None] | None = None
    """A slice: an index for each axis to fix, and null for the others."""


class Evolve(
    Op,
    name="stencil.evolve",
    runs="hpcflow.stencil:evolve",
    gives="record",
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
    sources: list[Source] = pydantic.Field(default=[])
    receivers: dict[str, Receiver] = pydantic.Field(default={})
    """Each gives its points' values after every step."""
    snapshots: dict[str, Snapshot] = pydantic.Field(default={})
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
        return given

    def mistakes(self) -> Iterator[Mistake]:
        try:
            _ = self._rules
        except Refused as error:
            yield from (Mistake(*fault) for fault in error.faults)

    def sketch(self) -> Sketch:
        numbers = dict.fromkeys(self.reduce, Sketch.number()) | {STEPS_TAKEN: Sketch.number("int64")}
        if (rules := self._rules) is None:
            return Sketch.record(
                **dict.fromkeys([*self.fields, *self.receivers, *self.snapshots], Sketch("array")), **numbers
            )
        settled = self.dtype or all(f.init.kind == "text" or f.init.dtype for f in self.fields.values())
        dtype, axes = rules.dtype.name if settled else None, tuple(INDICES[: len(rules.shape)])

        def series(every: int, shape: tuple[int, ...], across: tuple[str, ...]) -> Sketch:
            if self.until is not None:
                return Sketch("array", None, dtype, axes=(STEP, *across))
            after = range(every, rules.steps + 1, every)
            return Sketch("array", (len(after), *shape), dtype, axes=(STEP, *across), labels={STEP: after})

        parts = dict.fromkeys(rules.names, Sketch("array", rules.shape, dtype, axes=axes))
        for name, points in rules.receivers.items():
            parts[name] = series(1, points.shape, ("receiver",) * len(points.shape))
        for name, snapshot in rules.snapshots.items():
            shape, free = (
                snapshot.shape(rules.shape),
                tuple(a for a, k in zip(axes, snapshot.at, strict=True) if k is None),
            )
            parts[name] = (
                series(snapshot.every, shape, free) if snapshot.every else Sketch("array", shape, dtype, axes=free)
            )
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
    def plot(cls, result: Any) -> Plot:
        """The first field, sliced through the middle of its leading axes."""
        name, field = next((name, part) for name, part in result.items() if isinstance(part, Field | np.ndarray))
        values, axes = np.asarray(field), INDICES[: len(field.shape)]
        if values.ndim == 1:
            return Plot([Series(values, style="line")], x_label=axes, y_label=name)
        middle = tuple(length // 2 for length in values.shape[:-2])
        title = ", ".join([name, *(f"{axis} = {index}" for axis, index in zip(axes, middle, strict=False))])
        return Plot(picture=values[middle], x_label=axes[-1], y_label=axes[-2], title=title)
