"""The types of arguments that workflows, profiles and Python callers share, and pydantic's errors as sentences.

>>> class Smearing(Arguments):
...     steps: Count
>>> validated(Smearing, {"steps": 2.5})
Traceback (most recent call last):
hpcflow.errors.InputError: steps: expected a whole number, but found 2.5
"""

from __future__ import annotations

import json
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError
from pydantic_core import ErrorDetails

from hpcflow.errors import InputError, Mistake, Place
from hpcflow.formula import suggest

M = TypeVar("M", bound=BaseModel)

QUOTE_NUMBER = 'put it in quotes, or write "${name}" for a param or an axis'

_EXPECTED = {
    **dict.fromkeys(("int_type", "int_from_float", "int_parsing", "int_parsing_size"), "a whole number"),
    **dict.fromkeys(("float_type", "float_parsing", "complex_type"), "a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("list_type", "tuple_type", "set_type"), "a list"),
    **dict.fromkeys(("dict_type", "model_type"), "a mapping of names to values"),
    "string_type": "text",
    "path_type": "a path",
    "finite_number": "a finite number",
    "greater_than": "a number above {gt}",
    "greater_than_equal": "a number of at least {ge}",
    "less_than": "a number below {lt}",
    "less_than_equal": "a number of at most {le}",
    "too_short": "at least {min_length} items",
    "too_long": "at most {max_length} items",
    "literal_error": "{expected}",
}


class Arguments(BaseModel):
    """Named values, as in `smear: {width: 2.0, steps: 5}`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def shown(value: Any, describe: Callable[[Any], object] = repr) -> str:
    """A value as a user would have typed it, cut short. `describe` is for values that cannot be typed in YAML."""
    if value is None:
        return "nothing"
    try:
        text = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    except (TypeError, ValueError):
        text = str(describe(value))
    return text if len(text) <= 60 else text[:57] + "..."


def _python_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


def _number(value: Any) -> Any:
    if isinstance(value := _python_scalar(value), bool | str):
        raise ValueError(f"expected a number, but found {shown(value)}")
    return value


def whole_number(value: Any) -> Any:
    if isinstance(value := _number(value), int) and value.bit_length() > 128:
        raise ValueError(f"expected a whole number of at most 128 bits, but found one of {value.bit_length()}")
    return value


Real: TypeAlias = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
"""A finite number. Unlike `float`, it refuses text and booleans."""
Positive: TypeAlias = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Integer: TypeAlias = Annotated[int, BeforeValidator(whole_number)]
"""A whole number: 7000.0 passes, and 6999.99 does not."""
Natural: TypeAlias = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]
Count: TypeAlias = Annotated[int, Field(ge=1), BeforeValidator(whole_number)]
Boolean: TypeAlias = Annotated[StrictBool, BeforeValidator(_python_scalar)]
"""True or false, of Python or NumPy. Unlike `bool`, it refuses text and numbers."""

FormulaText: TypeAlias = Annotated[
    str, BeforeValidator(lambda value: repr(value) if type(value) in (int, float) else value)
]
"""A formula, which may be a bare number."""


def validated(model: type[M], data: Any) -> M:
    """A Python caller's arguments as a model, or an `InputError` with all their mistakes."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError.of(explain(error, model, data, named=False)) from None


def explain(
    error: ValidationError,
    model: type[BaseModel],
    data: Any,
    *,
    named: bool = True,
    other_keys: tuple[str, ...] = (),
    show: Callable[[Any], str] = shown,
    excuse: Callable[[ErrorDetails], bool] = lambda _: False,
) -> list[Mistake]:
    """One mistake for each wrong value of `data`, which says what was expected and what was found.

    With `named`, a message starts with the value's key, for readers who see a line number instead of the place.
    `other_keys` are valid beside the model's own, and so may be suggested. A value is not reported if `excuse` holds
    for one of its errors.
    """
    by_union: dict[Place, list[tuple[Place, ErrorDetails]]] = {}
    for details in error.errors(include_url=False):
        place, union = _locate(details, data)
        by_union.setdefault(union, []).append((place, details))
    found: list[Mistake] = []
    for group in by_union.values():
        # Every branch of a union fails with errors of its own. The branch that went deepest is the one that was meant.
        depth = max(len(place) for place, _ in group)
        for place in dict.fromkeys(place for place, _ in group if len(place) == depth):
            errors = [details for other, details in group if other == place]
            if any(map(excuse, errors)):
                continue
            if not (mistake := _wrong_key(place, errors, model, other_keys)):
                mistake = _wrong_value(place, errors, show)
                if named and _last_key(place):
                    mistake = replace(mistake, message=f"{_last_key(place)}: {mistake.message}")
            found.append(mistake)
    # A key that is missing because it was misspelt is reported once, at the misspelling.
    meant = {(*mistake.at[:-1], mistake.message.partition("did you mean '")[2][:-2]) for mistake in found}
    return [mistake for mistake in found if not (mistake.at_key and mistake.at in meant)]


def _locate(details: ErrorDetails, data: Any) -> tuple[Place, Place]:
    """An error's place without pydantic's labels for the branches of unions, and the place of the outermost union."""
    place: Place = ()
    union = None
    for position, word in enumerate(details["loc"], 1):
        if word in (data if isinstance(data, Mapping) else range(len(data)) if isinstance(data, list | tuple) else ()):
            place, data = (*place, word), data[word]
        elif details["type"] == "missing" and position == len(details["loc"]):
            place = (*place, word)
        elif union is None:
            union = place
    return place, place if union is None else union


def _last_key(place: Place) -> str:
    return next((word for word in reversed(place) if isinstance(word, str)), "")


def _wrong_key(
    place: Place, errors: list[ErrorDetails], model: type[BaseModel], other_keys: tuple[str, ...]
) -> Mistake | None:
    kinds, name = {details["type"] for details in errors}, _last_key(place)
    if "extra_forbidden" in kinds:
        known = [*_keys(model, place[:-1]), *(other_keys if len(place) == 1 else ())]
        return Mistake(f"unknown key '{name}'{suggest(name, known)}", place, at_key=True)
    if "missing" in kinds:
        message = f"'{name}' is missing" if place[-1] == name else f"{name}: found {place[-1]} items, and expected more"
        return Mistake(message, place, at_key=True)
    return None


def _wrong_value(place: Place, errors: list[ErrorDetails], show: Callable[[Any], str]) -> Mistake:
    """Several errors come from the branches of a union, and their expectations are joined by "or"."""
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
            return Mistake(text, place, getattr(context.get("error"), "offset", 0))
    if isinstance(given, int | float) and any(details["type"] == "string_type" for details in errors):
        advice = f"; {QUOTE_NUMBER}"
    advice = "" if advice.startswith("; expected") else advice
    return Mistake(f"expected {' or '.join(dict.fromkeys(wanted))}, but found {show(given)}{advice}", place)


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
