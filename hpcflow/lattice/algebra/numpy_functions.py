"""What NumPy's ufuncs and functions do with the fields of a formula."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.kernel import functions
from hpcflow.lattice.algebra.expression import OPERATORS, Expression, FieldOperators, as_expression, exp, real_function
from hpcflow.lattice.algebra.index_types import NUMBER
from hpcflow.lattice.algebra.sites import where
from hpcflow.lattice.evaluation import Lazy, leaves, map_leaves

_UFUNCS: dict[str, Callable[..., Expression]] = OPERATORS | {
    "square": lambda a: a**2,
    "negative": operator.neg,
    "absolute": abs,
    "conjugate": Expression.conj,
    "exp": exp,
    "invert": operator.invert,
}
_AT_EACH_SITE: dict[tuple[str, int], Callable[..., Expression]] = {
    ("real", 1): lambda a: a.real,
    ("imag", 1): lambda a: a.imag,
    ("angle", 1): lambda a: real_function("arctan2", a.imag, a.real),
    ("where", 3): where,
}
"""By a function's name and its number of arguments."""
_OVER_ALL_SITES = ("sum", "mean", "max", "min")
_OWN_FUNCTIONS = {
    "trace": "lattice.trace(f)",
    "roll": "lattice.shift(f, mu, n)",
    "transpose": "lattice.transpose(f)",
    "det": "lattice.det(f)",
    "inv": "lattice.inverse(f)",
    "norm": "lattice.norm2(f)",
    "vdot": "lattice.inner(a, b)",
    "dot": "a @ b",
    "einsum": "it with @ and lattice.trace",
    "where": "lattice.where(mask, a, b)",
    "clip": "numpy.minimum and numpy.maximum",
    "sum": "f.sum() or f.by_time()",
    "mean": "f.mean()",
    "max": "f.max()",
    "min": "f.min()",
}


def call_ufunc(
    field: FieldOperators, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    """NumPy gathers a computed field, unless that meets a lazy value, or a constant as in `np.sqrt(2) * field`."""
    name, follows_constant = ufunc.__name__, isinstance(inputs[0], np.ndarray | np.generic) and inputs[0].ndim < 4
    if not ((follows_constant and name in _UFUNCS) or any(isinstance(each, Lazy) for each in inputs)):
        return getattr(ufunc, method)(*(np.asanyarray(x) if x is field else x for x in inputs), **options)
    if method != "__call__" or not (name in _UFUNCS or hasattr(functions, name)):
        raise InputError(f"a formula of fields has no numpy.{name}{f'.{method}' * (method != '__call__')}")
    if any(isinstance(each, np.ndarray) for each in options.get("out", ())):
        raise InputError("a NumPy array cannot take a lazy field in place: write a = a + field")
    if "where" in options:
        raise InputError(f"numpy.{name} of a field takes no mask: write lattice.where(mask, a, b)")
    return _UFUNCS.get(name, partial(real_function, name))(*map(as_expression, inputs))


def call_function(function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A formula where the function means the same for a field as for its array. A constant in spin is a small array."""
    name, fields = function.__name__, [each for each in leaves([args, options]) if isinstance(each, Expression)]
    if fields and all(each.is_constant_in_spin for each in fields) and name != "where":
        args, options = map_leaves(lambda x: np.asarray(x) if isinstance(x, Expression) else x, [args, options])
        return function(*args, **options)
    if not options and (name, len(args)) in _AT_EACH_SITE:
        return _AT_EACH_SITE[name, len(args)](*map(as_expression, args))
    if not options and len(args) == 1 and name in _OVER_ALL_SITES and args[0].indices == NUMBER:
        return getattr(args[0], name)()
    advice = f"write {_OWN_FUNCTIONS[name]}, or " if name in _OWN_FUNCTIONS else ""
    raise InputError(
        f"numpy.{name} works on the axes of an array, which a lazy field does not have: "
        f"{advice}gather the field with numpy.asarray, as [t, z, y, x, ...]"
    )
