"""The mistakes in a step's arguments, apart from those that another step's result may still put right."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hpcflow.errors import Mistake
from hpcflow.ops import Sketch
from hpcflow.ops.core.sketch import shown
from hpcflow.validation import explain


def validation_mistakes(
    error: ValidationError, model: type[BaseModel], data: Any, also: tuple[str, ...] = ()
) -> list[Mistake]:
    """One mistake for each wrong value. A step's result that could still turn out to be valid is not reported.

    `also` lists keys that are valid beside the model's own.
    """
    return explain(error, model, data, other_keys=also, show=shown, excuse=_may_be_valid_later)


def _may_be_valid_later(details: ErrorDetails) -> bool:
    """Whether the error arose only because a sketch stands in for a result that is not yet computed."""
    given, kind = details["input"], details["type"]
    if kind in ("missing", "extra_forbidden", "kind"):
        return False
    if isinstance(given, list):
        return kind == "value_error" and any(isinstance(item, Sketch) for item in given)
    if not isinstance(given, Sketch):
        return False
    if kind.startswith(("int_", "float_", "bool_")):
        return given.kind in ("any", "array") and not given.shape
    return given.kind in ("any", "array", "text", "file", "list", "record")
