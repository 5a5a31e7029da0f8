"""Turns pydantic's errors into mistakes that say what was found, what was expected and what to do."""

from __future__ import annotations

import re
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hpcflow.errors import Mistake, Place
from hpcflow.formula import suggest
from hpcflow.ops import Sketch
from hpcflow.ops.core.arguments import QUOTE_NUMBER
from hpcflow.ops.core.sketch import shown

_EXPECTED = {
    **dict.fromkeys(("int_type", "int_from_float", "int_parsing", "int_parsing_size"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing", "complex_type"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("list_type", "tuple_type", "set_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "a mapping of names to values"),
    "string_type": "text",
    "finite_number": "a finite number",
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of at least {ge}",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of at most {le}",
    "too_short": "at least {min_length} items",
    "too_long": "at most {max_length} items",
    "literal_error": "{expected}",
}


def validation_mistakes(
    error: ValidationError, model: type[BaseModel], data: Any, also: tuple[str, ...] = ()
) -> list[Mistake]:
    """One finding for each wrong value. A value that waits for a step, and could turn out right, is not wrong.

    `also` lists keys that are valid beside the model's own.
    """
    groups: dict[Place, list[tuple[Place, ErrorDetails]]] = {}
    for details in error.errors(include_url=False):
        place, choice = _locate(details, data)
        groups.setdefault(choice, []).append((place, details))
    found: list[Mistake] = []
    for group in groups.values():
        # Of a union's branches, the one that went deepest is the one that was meant.
        depth = max(len(place) for place, _ in group)
        for place in dict.fromkeys(place for place, _ in group if len(place) == depth):
            here = [details for other, details in group if other == place]
            if not any(map(_may_be_valid_later, here)):
                found.append(_mistake(place, here, model, also))
    meant = {(*mistake.at[:-1], mistake.message.partition("did you mean '")[2][:-2]) for mistake in found}
    return [mistake for mistake in found if not (mistake.at_key and mistake.at in meant)]


def _locate(details: ErrorDetails, data: Any) -> tuple[Place, Place]:
    """An error's place without the labels of unions' branches, and the place of the outermost union."""
    place: Place = ()
    choice = None
    for position, word in enumerate(details["loc"], 1):
        if (isinstance(data, dict) and word in data) or (isinstance(data, list) and word in range(len(data))):
            place, data = (*place, word), data[word]  # type: ignore[index]
        elif details["type"] == "missing" and position == len(details["loc"]):
            place = (*place, word)
        elif choice is None:
            choice = place
    return place, place if choice is None else choice


def _may_be_valid_later(details: ErrorDetails) -> bool:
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


def _mistake(place: Place, errors: list[ErrorDetails], model: type[BaseModel], also: tuple[str, ...]) -> Mistake:
    kinds = {details["type"] for details in errors}
    name = next((word for word in reversed(place) if isinstance(word, str)), "")
    if "extra_forbidden" in kinds:
        known = [*_keys(model, place[:-1]), *(also if len(place) == 1 else ())]
        return Mistake(f"unknown key '{name}'{suggest(name, known)}", place, at_key=True)
    if "missing" in kinds:
        message = f"'{name}' is missing" if place[-1] == name else f"{name}: found {place[-1]} items, and expected more"
        return Mistake(message, place, at_key=True)
    given, wanted, advice = errors[0]["input"], [], ""
    for details in errors:
        context, text = details.get("ctx", {}), details["msg"].removeprefix("Value error, ")
        if details["type"] in _EXPECTED:
            wanted.append(_EXPECTED[details["type"]].format(**context))
            if details["type"] == "literal_error":
                advice = suggest(given, re.findall("'(.*?)'", wanted[-1]))
        elif len(errors) > 1 and (alternative := re.fullmatch("expected (.*?), but found .*", text)):
            wanted.append(alternative[1])
        else:
            return Mistake(f"{name}: {text}" if name else text, place, getattr(context.get("error"), "offset", 0))
    if "string_type" in kinds and isinstance(given, int | float):
        advice = f"; {QUOTE_NUMBER}"
    expected = " or ".join(dict.fromkeys(wanted))
    advice = "" if advice.startswith("; expected") else advice
    return Mistake(f"{name}: " * bool(name) + f"expected {expected}, but found {shown(given)}{advice}", place)


def _keys(annotation: Any, place: Place) -> Iterator[str]:
    """The keys that the models at a place accept."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field for name, field in annotation.model_fields.items()}
        if not place:
            yield from fields
        elif place[0] in fields:
            yield from _keys(fields[str(place[0])].annotation, place[1:])
    else:
        container = typing.get_origin(annotation) in (list, dict, tuple)
        for inner in typing.get_args(annotation):
            yield from _keys(inner, place[1:] if container else place)
