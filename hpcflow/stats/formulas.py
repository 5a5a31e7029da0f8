"""Evaluates a formula of `derive` on all resamples at once.

Each array has the resamples along a last axis, of length one if it is a constant. Indices and broadcasting then work
on the other axes as they would for a single resample.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np

from hpcflow.formula import CONSTANTS, Expression, FormulaError, Index, Name, evaluate, suggest, walk
from hpcflow.formula.functions import ELEMENTWISE, with_arity
from hpcflow.stats.autocorrelation import Numbers

_LONGEST_RANGE = 100_000


def exact_values(scope: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The params and axes that a formula may use, by dotted names. Lists become arrays."""
    found: dict[str, Any] = {}
    for name, value in scope.items():
        if isinstance(value, Mapping):
            found |= exact_values(value, f"{prefix}{name}.")
        else:
            with suppress(ValueError):  # A ragged list is no array, and its name stays unknown.
                found[f"{prefix}{name}"] = np.asarray(value) if isinstance(value, list | tuple) else value
    return found


def check_names(expression: Expression, known: Collection[str]) -> None:
    """Refuse a name that is not known, and say which parts a result has."""
    for node in walk(expression):
        if isinstance(node, Name | Index) and node.name not in known and node.name not in CONSTANTS:
            owner = node.name.partition(".")[0]
            if parts := [name for name in known if name.startswith(f"{owner}.")]:
                raise FormulaError(f"a formula cannot use '{node.name}'; use {', '.join(parts)}", node.offset)
            raise FormulaError(f"unknown name '{node.name}'{suggest(node.name, known)}", node.offset)


def evaluate_resampled(
    expression: Expression, resampled: Mapping[str, Numbers], constants: Mapping[str, Any]
) -> Numbers:
    """The formula's values [resample, ...], from the arrays [resample, ...] in `resampled`."""
    names = {name: np.asarray(x)[..., None] if np.ndim(x) else x for name, x in constants.items()}
    names |= {name: np.moveaxis(rows, 0, -1) for name, rows in resampled.items()}

    def value(node: Expression) -> Any:
        return evaluate(node, names, _FUNCTIONS, operators=_OPERATORS, special=indexed)

    def indexed(node: Expression) -> Any:
        if not isinstance(node, Index):
            return NotImplemented
        array = np.atleast_1d(value(Name(node.name, offset=node.offset)))
        if len(node.indices) >= array.ndim:
            raise IndexError(f"'{node.name}' has the shape {list(array.shape[:-1])}, so this is too many indices")
        indices = map(value, node.indices)
        taken = array[tuple(index if isinstance(index, slice) else _integers(index) for index in indices)]
        if not taken.size:
            raise IndexError(f"'{node.name}' has the shape {list(array.shape[:-1])}, so this slice of it is empty")
        return taken

    with np.errstate(all="ignore"):
        result = np.atleast_1d(value(expression))
    count = len(next(iter(resampled.values())))
    return np.moveaxis(np.broadcast_to(result, (*result.shape[:-1], count)), -1, 0).astype(np.result_type(result, 1.0))


def _integers(value: Any) -> Any:
    """An index, or an array of them, which must be the same in every resample."""
    array = np.atleast_1d(value)
    if array.dtype.kind not in "iu" or array.shape[-1] != 1:
        raise TypeError("expected integers that have no error")
    return array[..., 0][()]


def _whole(function: Callable[..., Any], x: Any) -> Any:
    """A reduction over all of an array's own axes."""
    return function(x, axis=tuple(range(np.ndim(x) - 1))) if np.ndim(x) else x


def _extreme(of_all: Callable[..., Any], of_two: Callable[..., Any], first: Any, *rest: Any) -> Any:
    return reduce(of_two, rest, first) if rest else _whole(of_all, first)


def _array(x: Any) -> Any:
    if np.ndim(x) < 2:
        raise TypeError("expected an array, but found one number")
    return x


def _range(*ends: Any) -> Numbers:
    numbers = range(*(operator.index(_integers(end)) for end in ends))
    if not 0 < len(numbers) <= _LONGEST_RANGE:
        raise ValueError(f"expected from 1 to {_LONGEST_RANGE:,} numbers, but found {len(numbers):,}")
    return np.array(numbers)[:, None]


def _slice(*ends: Any) -> slice:
    return slice(*(None if end is None else operator.index(_integers(end)) for end in ends))


def _combine(symbol: str, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """An operator whose error shows the shapes as the user knows them, without the resamples' axis."""
    try:
        np.broadcast_shapes(*(shapes := [np.shape(left)[:-1], np.shape(right)[:-1]]))
    except ValueError:
        raise ValueError(f"'{symbol}' cannot combine the shapes {list(shapes[0])} and {list(shapes[1])}") from None
    return function(left, right)


_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    **{name: entry.evaluate for name, entry in ELEMENTWISE.items()},
    "min": partial(_extreme, np.min, np.minimum),
    "max": partial(_extreme, np.max, np.maximum),
    "sum": with_arity(1, partial(_whole, np.sum)),
    "mean": with_arity(1, partial(_whole, np.mean)),
    "len": with_arity(1, lambda x: len(_array(x))),
    "roll": with_arity(2, lambda x, n: np.roll(_array(x), operator.index(_integers(n)), axis=-2)),
    "range": _range,
}
_OPERATORS: Mapping[str, Callable[..., Any]] = {
    "list": lambda *items: np.stack(np.broadcast_arrays(*map(np.atleast_1d, items))),
    "slice": _slice,
    "omitted": lambda: None,
    **{
        symbol: partial(_combine, symbol, function)
        for symbol, function in {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}.items()
    },
}
