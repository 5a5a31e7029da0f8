"""The one table of the functions and operators that formulas may use.

An element-wise entry names its NumPy function. NumPy, CuPy and `hpcflow.kernel.functions` all use those names, so
`implemented_by` finds the entry in each of them. To add a function, add an entry here. Workflows and tensor equations
then have it, and stencils and semirings have it once `hpcflow.kernel.functions` defines its NumPy name.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from hpcflow.formula.integers import checked, exact, total

Table: TypeAlias = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Function:
    """An element-wise function or operator of `arity` arguments.

    `evaluate` computes it on Python's numbers and NumPy's arrays. `flops` is what a cost estimate counts for it.
    """

    numpy_name: str
    arity: int
    evaluate: Callable[..., Any]
    flops: int = 0


def with_arity(arity: int, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, refusing further arguments. NumPy would take one more as the array to overwrite."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError(f"expected no keywords, but found '{next(iter(keywords))}'")
        if len(arguments) != arity:
            raise TypeError(f"expected {arity} argument{'s' * (arity > 1)}, but found {len(arguments)}")
        return function(*arguments)

    return call


def _numpy(name: str, *arguments: Any) -> Any:
    """Call a NumPy function, and give a single number as Python's. NumPy is imported only if a formula needs it."""
    import numpy

    result = getattr(numpy, name)(*arguments)
    return result.item() if getattr(result, "shape", None) == () else result


def _in_floats(name: str, *arguments: Any) -> Any:
    """Integers are taken as float64. NumPy would compute short ones in float16, and refuse those beyond 64 bits."""
    import numpy

    if all(numpy.asarray(x).dtype.kind in "biuO" for x in arguments):
        arguments = tuple(numpy.asarray(x).astype(float) for x in arguments)
    return _numpy(name, *arguments)


def _without_overflow(name: str, x: Any) -> Any:
    return checked(name, partial(_numpy, name), [x])


def _to_integer(name: str, x: Any) -> Any:
    """A rounded number is an integer, so that it can be a count or an index. Arrays keep their type."""
    return x if isinstance(x, int) else int(_numpy(name, x)) if isinstance(x, float) else _numpy(name, x)


def _extreme(of_all: str, of_two: str, /) -> Function:
    """`min` or `max`. On numbers and NumPy arrays it takes any number of arguments, and reduces a single one."""

    def call(first: Any, *rest: Any) -> Any:
        for other in rest:
            both = type(first) is int and type(other) is int
            first = _numpy(of_all, exact([first, other])) if both else _numpy(of_two, first, other)
        return first if rest else _numpy(of_all, exact(first))

    return Function(of_two, 2, call)


def _entry(numpy_name: str, arity: int = 1, how: Callable[..., Any] = _numpy) -> Function:
    return Function(numpy_name, arity, with_arity(arity, partial(how, numpy_name)))


CONSTANTS: Mapping[str, float] = {"pi": math.pi, "inf": math.inf}

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")

ELEMENTWISE: Mapping[str, Function] = {
    **{name: _entry(name, how=_in_floats) for name in ("sqrt", "exp", "log", "log2", "log10")},
    "abs": _entry("absolute", how=_without_overflow),
    **{name: _entry(name) for name in ("sign", "real", "imag", "conj")},
    **{name: _entry(name, how=_in_floats) for name in (*_TRIGONOMETRIC, "expm1", "log1p")},
    **{f"a{name}": _entry(f"arc{name}", how=_in_floats) for name in _TRIGONOMETRIC},
    "atan2": _entry("arctan2", 2, _in_floats),
    "hypot": _entry("hypot", 2, _in_floats),
    "floor": _entry("floor", how=_to_integer),
    "ceil": _entry("ceil", how=_to_integer),
    "round": _entry("rint", how=lambda _, x: _to_integer("round", x)),  # Unlike rint, round keeps integer arrays.
    "min": _extreme("min", "minimum"),
    "max": _extreme("max", "maximum"),
    "where": _entry("where", 3),
}

ARITHMETIC: Mapping[str, Function] = {
    "+": Function("add", 2, operator.add, flops=1),
    "-": Function("subtract", 2, operator.sub, flops=1),
    "*": Function("multiply", 2, operator.mul, flops=1),
    "/": Function("divide", 2, operator.truediv, flops=1),
    "neg": Function("negative", 1, operator.neg),
    "//": Function("floor_divide", 2, operator.floordiv),
    "%": Function("remainder", 2, operator.mod),
    "**": Function("power", 2, operator.pow),
}
COMPARISONS: Mapping[str, Function] = {
    "<": Function("less", 2, operator.lt),
    "<=": Function("less_equal", 2, operator.le),
    ">": Function("greater", 2, operator.gt),
    ">=": Function("greater_equal", 2, operator.ge),
    "==": Function("equal", 2, operator.eq),
    "!=": Function("not_equal", 2, operator.ne),
}
LOGIC: Mapping[str, Function] = {
    "and": _entry("logical_and", 2),
    "or": _entry("logical_or", 2),
    "not": _entry("logical_not"),
    "if": ELEMENTWISE["where"],
}
"""The operators that Python lets no class overload, so that each kind of value needs its own functions for them."""

ENTRIES: Mapping[str, Function] = {**ELEMENTWISE, **ARITHMETIC, **COMPARISONS, **LOGIC}

FUNCTIONS: Table = {
    **{name: entry.evaluate for name, entry in ELEMENTWISE.items()},
    "sum": with_arity(1, total),
    "mean": with_arity(1, partial(_numpy, "mean")),
    "len": len,
    "float": float,
    "int": int,
}
"""The functions on Python's numbers and NumPy's arrays, with those that take a whole array."""

OPERATORS: Table = {
    **{symbol: entry.evaluate for symbol, entry in {**ARITHMETIC, **COMPARISONS, **LOGIC}.items()},
    "list": lambda *items: list(items),
}
"""The operators on Python's numbers and NumPy's arrays."""


def implemented_by(module: ModuleType, entries: Mapping[str, Function] = ELEMENTWISE) -> Table:
    """The entries that a module with NumPy's names has, as that module's functions."""
    return {
        name: with_arity(entry.arity, getattr(module, entry.numpy_name))
        for name, entry in entries.items()
        if hasattr(module, entry.numpy_name)
    }
