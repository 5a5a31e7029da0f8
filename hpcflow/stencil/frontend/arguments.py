"""The arguments of an evolution, with their types and defaults. Workflows and Python callers are both checked by these.

The op `stencil.evolve` narrows the arguments that hold arrays to what a workflow can give. The texts under the
arguments are its manual. Their order counts in a step's key, so it must not change.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hpcflow.validation import Arguments, Boolean, Count, FormulaText, Natural, shown


def _in_order(lengths: Any) -> Any:
    if isinstance(lengths, Set):
        raise ValueError(f"expected a list, but found {shown(lengths)}")
    return lengths


_TypeName = BeforeValidator(lambda given: given if isinstance(given, str) else str(getattr(given, "__name__", given)))
InitAlone = BeforeValidator(lambda given: given if isinstance(given, Mapping) else {"init": given})
"""Lets anything but a mapping stand for {init: it}."""
OneOrList = BeforeValidator(lambda given: [given] if isinstance(given, str) or callable(given) else given)
"""Lets one statement stand for a list of it."""


class FieldArguments(Arguments):
    init: Any = 0.0
    """A number, an array, or a formula of the indices `i`, `j`, `k` and `l`."""
    boundary: Any = None
    """The value outside, `periodic`, `edge`, `symmetric` or `antisymmetric`; or a list by axis, of those or pairs.

    By default it follows from the other fields' boundaries.
    """


class ReceiverArguments(Arguments):
    field: str | None = None
    """By default the first that the update evolves."""
    at: Any
    """A position in cells, which may lie between them; a list of positions; or a line {from, to, count}."""


class SourceArguments(ReceiverArguments):
    signal: Any
    """What is added after each step: a formula of `n`, or an array by step and perhaps by point."""


class LineArguments(Arguments):
    """Evenly spaced positions of sources or receivers, with both ends among them."""

    first: Any = Field(alias="from")
    last: Any = Field(alias="to")
    count: Count


class SnapshotArguments(Arguments):
    field: str | None = None
    """By default the first that the update evolves."""
    every: Count | None = None
    """The steps between two frames. Without it there is one, of the end."""
    at: list[Natural | None] | None = None
    """A slice: an index for each axis to fix, and null for the others."""


class EvolveArguments(Arguments):
    shape: Annotated[list[Count], BeforeValidator(_in_order)] | None = None
    """One to four lengths. By default the shape of an `init` array."""
    dtype: Annotated[Literal["float32", "float64"], _TypeName] | None = None
    """By default float64, unless every `init` array is float32."""
    fields: dict[str, Annotated[FieldArguments, InitAlone]]
    """Each field's `init` and `boundary`, or just its init."""
    update: Annotated[list[Any], OneOrList, BeforeValidator(_in_order)]
    """The statements of one step, such as `u = u + 0.1 * laplace(u)`."""
    interior: Boolean = False
    """Leave the cells from which any statement would reach outside as they are."""
    reduce: dict[str, FormulaText] = Field(default={})
    """Formulas around `sum`, `mean`, `max` and `min` over the updated cells, taken after the last step."""
    steps: Natural | None = None
    """How many steps to take or, with `until`, the most."""
    until: FormulaText | None = None
    """Stop when this holds. It is an error if it never does."""
    every: Count = 1
    """The steps between two tests of `until`."""
    sources: list[SourceArguments] = Field(default=[])
    receivers: dict[str, ReceiverArguments] = Field(default={})
    """Each gives its points' values after every step."""
    snapshots: dict[str, SnapshotArguments] = Field(default={})


class PythonArguments(EvolveArguments):
    blocks: Any = None
    """How many blocks to cut each axis into, or a `Distribution`."""
    params: dict[str, Any] = Field(default={})
    """The values that formulas and functions may use by name."""
