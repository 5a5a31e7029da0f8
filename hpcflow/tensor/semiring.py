"""What "sum" and "product" mean in a contraction."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.formula import Expression, evaluate, names_in, parse, suggest
from hpcflow.formula.functions import LOGIC, implemented_by
from hpcflow.kernel import Array, Buffer, Device, Thread, Value, functions, get_device, par, select
from hpcflow.kernel.language.tracer import result_of

Operation = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Semiring:
    """Two functions of two traced numbers, and the identity of `add`.

    `add` must be associative and commutative. With three or more operands, or with `alpha`, `multiply` must be so
    too, and distribute over `add`. For integers an infinite `zero` stands for the type's largest or smallest value.
    """

    add: Operation
    multiply: Operation
    zero: float
    name: str = "user-defined"

    def zero_of(self, dtype: np.dtype[Any]) -> Any:
        """The identity of `add`, as a number of this type."""
        if dtype.kind in "iu" and math.isinf(self.zero):
            return dtype.type(np.iinfo(dtype).max if self.zero > 0 else np.iinfo(dtype).min)
        return dtype.type(self.zero > 0 if dtype.kind == "b" else self.zero)

    def result_type(self, *operands: Any) -> np.dtype[Any]:
        """The type in which to contract operands of these types, or an error if the semiring cannot."""
        dtype = np.dtype(bool) if self == OR_AND else np.result_type(*operands)
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise InputError(f"cannot contract arrays of {dtype}: use booleans, integers, or reals of up to 64 bits")
        if dtype.kind == "c" and self != PLUS_TIMES:
            raise InputError(f"the {self.name} semiring needs real operands, but these are {dtype}")
        if dtype.kind in "biu" and self not in SEMIRINGS.values():
            whole = np.dtype(np.int64) if dtype.kind == "b" else dtype.newbyteorder("=")
            if any(result_of(operation, whole, whole).kind == "f" for operation in (self.add, self.multiply)):
                return np.dtype(np.float64)
        return np.dtype(np.int64) if dtype.kind == "b" and self in _NUMERIC else dtype.newbyteorder("=")

    def plus(self, device: Device, x: Array, y: Array) -> Array:
        """`add` on arrays, which broadcast."""
        return x + y if self in _NATIVE else _pairwise(device, self.add, x, y)

    def times(self, device: Device, x: Array, y: Array) -> Array:
        """`multiply` on arrays, which broadcast."""
        return x * y if self in _NATIVE else _pairwise(device, self.multiply, x, y)

    def total(self, device: Device, rows: Array) -> Array:
        """Reduce the first axis with `add`, by halves."""
        while len(rows) > 1:
            half = len(rows) // 2
            folded = self.plus(device, rows[:half], rows[half : 2 * half])
            if len(rows) % 2:
                folded[:1] = self.plus(device, folded[:1], rows[-1:])
            rows = folded
        return rows[0]

    def fast_variant(self, dtype: np.dtype[Any], a: Array, b: Array) -> Semiring:
        """A semiring that gives the same results on these operands with one instruction an operation, or else this one.

        The fast variants are not always right: a processor's own minimum drops NaNs, and its integer sum wraps around
        when it adds to the number that stands for infinity. So the operands' extremes decide.
        """
        if self not in _FAST_VARIANTS:
            return self
        ends = [end.item() for array in (a, b) for end in (array.min(), array.max())]
        if dtype.kind != "f":
            return self if self.zero_of(dtype) in ends else _FAST_VARIANTS[self]
        risky = any(math.isnan(_FAST_VARIANTS[self].multiply(x, y)) for x in (0, *ends[:2]) for y in (0, *ends[2:]))
        return self if risky else _FAST_VARIANTS[self]


def _each_pair(thread: Thread, out: Buffer, x: Buffer, y: Buffer, size: Value, *, operation: Operation) -> None:
    for i in thread.partition(size):
        out[i] = operation(x[i], y[i])


def _pairwise(device: Device, operation: Operation, x: Array, y: Array) -> Array:
    x, y = map(device.asarray, device.xp.broadcast_arrays(x, y))
    out = device.empty(x.shape, x.dtype)
    device.launch(_each_pair, par(0 if out.size > 2**15 else 256), out, x, y, out.size, operation=operation)
    return out


def _path_length(x: Value, y: Value, unreachable: str) -> Value:
    """x + y, where an integer type's "max" or "min", as `unreachable` says, behaves as an infinity."""
    if x.dtype.kind == "f":
        return x + y
    end = getattr(np.iinfo(x.dtype), unreachable)
    return select((x == end) | (y == end), end, x + y)


def _shortest(x: Value, y: Value) -> Value:
    return _path_length(x, y, "max")


def _longest(x: Value, y: Value) -> Value:
    return _path_length(x, y, "min") if x.dtype.kind != "u" else x + y


def _smaller(x: Value, y: Value) -> Value:
    return select(x < y, x, y)


def _larger(x: Value, y: Value) -> Value:
    return select(x > y, x, y)


PLUS_TIMES = Semiring(operator.add, operator.mul, 0, "plus-times")
MIN_PLUS = Semiring(functions.minimum, _shortest, math.inf, "min-plus")
MAX_PLUS = Semiring(functions.maximum, _longest, -math.inf, "max-plus")
MAX_TIMES = Semiring(functions.maximum, operator.mul, -math.inf, "max-times")
OR_AND = Semiring(operator.or_, operator.and_, 0, "or-and")

SEMIRINGS = {each.name: each for each in (PLUS_TIMES, MIN_PLUS, MAX_PLUS, MAX_TIMES, OR_AND)}
_NATIVE = (PLUS_TIMES, OR_AND)
"""The semirings whose operations are NumPy's own + and *."""
_NUMERIC = (MIN_PLUS, MAX_PLUS, MAX_TIMES)
"""The semirings in which booleans count as the integers 0 and 1."""
_FAST_VARIANTS = {
    MIN_PLUS: Semiring(_smaller, operator.add, math.inf),
    MAX_PLUS: Semiring(_larger, operator.add, -math.inf),
    MAX_TIMES: Semiring(_larger, operator.mul, -math.inf),
}

_FUNCTIONS, _OPERATORS = implemented_by(functions), implemented_by(functions, LOGIC)


@dataclass(frozen=True)
class _Formula:
    expression: Expression

    def __call__(self, a: Value, b: Value) -> Any:
        return evaluate(self.expression, {"a": a, "b": b}, _FUNCTIONS, operators=_OPERATORS)


def on_numpy(operation: Operation, x: Any, y: Any) -> Any:
    """Apply an operation to NumPy arrays. A formula needs no compiler for that, so `hpcflow check` can try it."""
    if not isinstance(operation, _Formula):
        return _pairwise(get_device("cpu"), operation, x, y)
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(operation.expression, {"a": x * 1.0, "b": y * 1.0}, implemented_by(np)), x.dtype)


@cache
def operation_of(text: str) -> Operation:
    """An operation from its formula of `a` and `b`, such as "max(a, b)"."""
    expression = parse(text)
    if not {"a", "b"} <= set(names_in(expression)):
        raise InputError(f"a semiring's operation is a formula of both a and b, such as 'max(a, b)', not '{text}'")
    evaluate(expression, {"a": np.float64(1), "b": np.float64(2)}, dict.fromkeys(_FUNCTIONS, lambda *x: x[0]))
    return _Formula(expression)


def semiring_of(given: str | Semiring | Mapping[str, Any]) -> Semiring:
    """A semiring from its name, or from `add`, `multiply` and `zero`. The operations are functions or formulas."""
    if isinstance(given, Semiring):
        return given
    if isinstance(given, Mapping) and set(given) == {"add", "multiply", "zero"}:
        add, multiply = (operation_of(f) if isinstance(f, str) else f for f in (given["add"], given["multiply"]))
        if not (callable(add) and callable(multiply) and isinstance(given["zero"], int | float | np.number | np.bool_)):
            raise InputError(f"add and multiply are formulas or functions, and zero a number, but found {given!r:.200}")
        return Semiring(add, multiply, np.asarray(given["zero"]).item())
    if not isinstance(given, Hashable) or given not in SEMIRINGS:
        raise InputError(f"unknown semiring {given!r}{suggest(given, SEMIRINGS)}, or give add, multiply and zero")
    return SEMIRINGS[given]
