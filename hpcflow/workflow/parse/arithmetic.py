"""Evaluates `$(...)`: formulas over numbers and whole arrays, with a limit on the size of what they make."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

from hpcflow import formula

MAX_ITEMS = 10_000_000
MAX_GROWTH = 16
"""A value may have `MAX_ITEMS` items, or this many times those of the largest input."""


def compute(expression: formula.Expression, names: Mapping[str, Any]) -> Any:
    """The formula's value. An operation whose result would be too large is refused before it allocates anything."""
    most = max([MAX_ITEMS, *(MAX_GROWTH * math.prod(_shape(value)) for value in names.values())])

    def bounded(name: str, function: Callable[..., Any], *operands: Any, **keywords: Any) -> Any:
        shape = _shape(list(operands))
        if (items := math.prod(shape if name == "list" else shape[1:])) > most:
            raise OverflowError(f"this would make {items:,} numbers; use a python step or tensor.contract")
        if name in ("+", "-", "neg") and all(_is_boolean(operand) for operand in operands):
            # Booleans count as 1 and 0, whereas NumPy would add two of them as `or`.
            operands = tuple(1 * operand for operand in operands)
        return function(*operands, **keywords)

    functions, operators = (
        {name: partial(bounded, name, function) for name, function in table.items()}
        for table in (formula.FUNCTIONS, formula.OPERATORS)
    )
    result = formula.evaluate(expression, names, functions, operators=operators)
    return result.item() if getattr(result, "shape", None) == () else result


def chosen(expression: formula.Expression, names: Mapping[str, Any], originals: Mapping[str, Any]) -> Any:
    """The item of `originals` that a formula such as `a[k]` or `a if c else b` selects, or None if it selects none.

    `names` has the values that the formula computes with, and `originals` has the same values as the user typed them.
    """
    match expression:
        case formula.Name(name=name):
            return originals.get(name)
        case formula.Index(name=name, indices=indices):
            item = originals.get(name)
            for index in (compute(index, names) for index in indices):
                item = item[index] if isinstance(item, list) and isinstance(index, int) else None
            return item
        case formula.Operation(operator="if", operands=(condition, yes, no)):
            if isinstance(truth := compute(condition, names), int | float):
                return chosen(yes if truth else no, names, originals)
    return None


def names_used_stepwise(expression: formula.Expression) -> set[str]:
    """The names of which a formula takes more than the first or the last item, the length or an extreme."""
    match expression:
        case formula.Name(name=name):
            return {name}
        case formula.Index(name=name, indices=indices):
            return set() if indices[:1] in ((formula.Number(0),), (formula.Number(-1),)) else {name}
        case formula.Call(function="len" | "min" | "max", arguments=[_]):
            return set()
        case formula.Call(arguments=operands) | formula.Operation(operands=operands):
            return set().union(*map(names_used_stepwise, operands))
    return set()


def _shape(value: Any) -> tuple[int, ...]:
    """An array's shape. For a list, it is the list's length and then the shape that its items would broadcast to."""
    if not isinstance(value, list | tuple):
        return getattr(value, "shape", ())
    items = {id(item): item for item in value}.values()
    lengths = zip_longest(*(_shape(item)[::-1] for item in items), fillvalue=1)
    return (len(value), *[max(along) for along in lengths][::-1])


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool) or getattr(value, "dtype", None) == "bool"
