"""What is known of a value before it exists.

A **result** is made of None, booleans, numbers, text, NumPy arrays, `Field`s, lists, tuples, dicts with text keys,
and frozen dataclasses of those. The engine knows nothing else about the domains:

- The fields of a dataclass and the keys of a dict are its **parts**, which `$step.part` names. So is a property
  that the op's sketch lists among its parts. A field with the metadata `is_part: False` is only stored.
  One that has `on_request: True` as well is None for those who take the whole result, and is there for `$step.name`.
- A dataclass's **kind** is its class's name in lower case, or its class attribute `kind` if it has one.
- A dataclass with `__array__` stands for that array in `python` steps, `over` and outputs, and should have a `shape`.
  Its `Field`s are local by then, so `np.asarray(self.field)` does not block. Other dataclasses stand for a dict.
- The store keeps a dataclass by its import path and fields, and rebuilds it without calling `__init__`. Each
  `Field` comes back cut as it was, so a job must accept its inputs however they are cut.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcflow import validation

ADAPTIVE_STEP = "adaptive_step"
"""The axis of an adaptive flow's values, whose n-th step is at another time on each configuration."""
_DTYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


@dataclass(frozen=True)
class Sketch:
    """A value's kind, shape and type. None means not known yet; the checks run again when the value arrives.

    `kind` is "array" (a number has the shape ()), "text", "file", "list", "record", a dataclass's kind, or "any".
    `axes` names the dimensions, for .csv and .h5 outputs and for plots, and `labels` gives the values along those
    that do not simply count from 0. The first `gathered` dimensions came from `over`. `parts` lists every part.
    """

    kind: str = "any"
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    parts: Mapping[str, Sketch] | None = None
    axes: tuple[str, ...] = ()
    labels: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    gathered: int = 0
    value: Any = field(default=None, compare=False, repr=False)
    """The value itself, where it is known: a literal in the file, or anything once the step is about to run."""
    origin: str | None = field(default=None, compare=False, repr=False)
    """Set by the engine: what stands for another step's result in this step's key."""
    facts: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What later ops check while planning, such as a propagator's source. See planner_hooks.py."""
    on_request: bool = False
    """Whether it is a part that only its own name gives, and that so adds nothing to the size of its result."""

    @classmethod
    def number(cls, dtype: str = "float64") -> Sketch:
        return cls("array", (), dtype)

    @classmethod
    def record(cls, **parts: Sketch) -> Sketch:
        return cls("record", parts=parts)

    @property
    def nbytes(self) -> int:
        """The size, as far as it is known."""
        if self.shape is None:
            return sum(part.nbytes for part in (self.parts or {}).values() if not part.on_request)
        import numpy as np

        return math.prod(self.shape) * np.dtype(self.dtype or "float64").itemsize

    def __str__(self) -> str:
        if self.kind == "array" and self.shape == ():
            return "a number"
        name = {"any": "any value", "text": "text", "array": "an array", "integrals": "integrals"}.get(
            self.kind, f"a {self.kind}"
        )
        return name + (f" of shape {list(self.shape)}" if self.shape else "")


def sketch_of(value: Any) -> Sketch:
    """The sketch of a value that exists. Nested lists of numbers are an array."""
    if isinstance(value, Sketch):
        return value
    if type(value) in _DTYPES:
        return Sketch("array", (), _DTYPES[type(value)], value=value)
    if isinstance(value, str | Path):
        return Sketch("text" if isinstance(value, str) else "file", value=value)
    if isinstance(value, Mapping):
        return Sketch("record", parts={name: sketch_of(part) for name, part in value.items()}, value=value)
    if isinstance(value, list | tuple):
        return _sketch_of_list(value)
    shape, dtype = getattr(value, "shape", None), getattr(value, "dtype", None)
    kind, parts = ("nothing" if value is None else "array"), None
    if dataclasses.is_dataclass(value) and not hasattr(value, "assemble"):
        kind = getattr(type(value), "kind", type(value).__name__.lower())
        parts = {name: sketch_of(part) for name, part in _public_fields(value).items()}
    return Sketch(
        kind, None if shape is None else tuple(shape), None if dtype is None else str(dtype), parts, value=value
    )


def parts_of(value: Any) -> Mapping[str, Any] | None:
    """The parts of a dict, or of a dataclass that does not stand for an array."""
    if dataclasses.is_dataclass(value) and not hasattr(value, "__array__"):
        return _public_fields(value)
    return value if isinstance(value, Mapping) else None


def _public_fields(record: Any) -> dict[str, Any]:
    shown = (part.name for part in dataclasses.fields(record) if part.metadata.get("is_part", True))
    return {name: getattr(record, name) for name in shown}


def shown(value: Any) -> str:
    """A value for a message: as a user would have typed it, or else as its sketch."""
    return validation.shown(value, sketch_of)


def _sketch_of_list(items: Sequence[Any]) -> Sketch:
    inner = [sketch_of(item) for item in items]
    if any(item.kind not in ("array", "any") for item in inner):
        return Sketch("list", value=items)
    shapes = {item.shape for item in inner}
    if len(shapes - {None}) > 1:
        return Sketch("list", value=items)
    if None in shapes or any(item.dtype is None for item in inner):
        return Sketch("array", value=items)
    import numpy as np

    dtype = np.result_type(*{str(item.dtype) for item in inner} or ["float64"])
    return Sketch("array", (len(items), *(next(iter(shapes), None) or ())), str(dtype), value=items)
