"""NumPy's element-wise functions, for traced numbers."""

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


def isnan(operand: Operand) -> Value:
    x = as_value(operand)
    return x != x


def isfinite(operand: Operand) -> Value:
    return abs(real(as_value(operand))) < float("inf")


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller, or NaN if either is. Where none can be, `select(a < b, a, b)` is a single instruction."""
    x, y = unify(a, b)
    return select((x < y) | isnan(x), x, y)


def maximum(a: Operand, b: Operand) -> Value:
    x, y = unify(a, b)
    return select((x > y) | isnan(x), x, y)
