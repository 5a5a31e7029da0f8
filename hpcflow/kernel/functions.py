"""NumPy's element-wise functions, for traced numbers.

Each has the name that it has in NumPy, by which `hpcflow.formula.functions` finds it for stencils and semirings.
"""

from collections.abc import Callable
from functools import partial

from hpcflow.kernel.ir.recorder import emit
from hpcflow.kernel.ir.values import Operand, Value, as_value, call, real, select, unify


def _instruction(name: str, operand: Operand) -> Value:
    x = real(as_value(operand))
    return Value(emit(name, x.dtype, x.op))


def _library(name: str) -> Callable[..., Value]:
    return partial(call, name)


sqrt, floor, ceil, rint = (partial(_instruction, name) for name in ("sqrt", "floor", "ceil", "rint"))
exp, expm1, log, log1p, log2, log10 = map(_library, ("exp", "expm1", "log", "log1p", "log2", "log10"))
sin, cos, tan, sinh, cosh, tanh = map(_library, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
arcsin, arccos, arctan, arctan2 = map(_library, ("asin", "acos", "atan", "atan2"))
arcsinh, arccosh, arctanh = map(_library, ("asinh", "acosh", "atanh"))
cbrt, hypot, erf, erfc = map(_library, ("cbrt", "hypot", "erf", "erfc"))
absolute, where = abs, select


def sign(operand: Operand) -> Value:
    x = as_value(operand)
    return select(x > 0, 1, x if x.dtype.kind in "ub" else select(x < 0, -1, x))


def logical_and(a: Operand, b: Operand) -> Value:
    return as_value(a).astype(bool) & as_value(b).astype(bool)


def logical_or(a: Operand, b: Operand) -> Value:
    return as_value(a).astype(bool) | as_value(b).astype(bool)


def logical_not(operand: Operand) -> Value:
    return ~as_value(operand).astype(bool)


def isnan(operand: Operand) -> Value:
    x = as_value(operand)
    return x != x


def isfinite(operand: Operand) -> Value:
    return abs(real(as_value(operand))) < float("inf")


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is NaN. If neither can be NaN, `select(a < b, a, b)` is faster."""
    x, y = unify(a, b)
    return select((x < y) | isnan(x), x, y)


def maximum(a: Operand, b: Operand) -> Value:
    x, y = unify(a, b)
    return select((x > y) | isnan(x), x, y)
