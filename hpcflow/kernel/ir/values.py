"""Traced numbers. Types combine as in NumPy, and a Python number takes the type of what it meets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel.ir.form import BOOL, F16, F32, F64, I64, Instruction, Type
from hpcflow.kernel.ir.recorder import TraceError, emit

Operand: TypeAlias = "Value | float | np.number[Any] | np.bool_"


def _operator(function: Callable[[Value, Value], Value], reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        if not isinstance(other, Value | int | float | complex | np.number | np.bool_):
            return NotImplemented
        return function(*(unify(other, self) if reflected else unify(self, other)))

    return method


def _primitive(name: str, kinds: str, result: Type | None = None) -> Callable[[Value, Value], Value]:
    def apply(a: Value, b: Value) -> Value:
        if a.dtype.kind not in kinds:
            raise TraceError(f"'{name}' is not defined for {a.dtype} values: convert them with .astype")
        return Value(emit(name, result or a.dtype, a.op, b.op))

    return apply


_add, _sub, _mul, _quotient = (_primitive(name, "iuf") for name in ("add", "sub", "mul", "div"))
_and, _or, _xor = (_primitive(name, "biu") for name in ("and", "or", "xor"))
_shl, _shr, _rem = (_primitive(name, "iu") for name in ("shl", "shr", "rem"))
_lt, _le, _eq, _ne = (_primitive(name, "biuf", BOOL) for name in ("lt", "le", "eq", "ne"))


def _divide(a: Value, b: Value) -> Value:
    return _quotient(real(a), real(b))


def _floor_divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        # a / b may round up to a whole number, as 1 / 0.1 does, so the remainder is subtracted first.
        rest = call("fmod", a, b)
        whole = Value(emit("rint", a.dtype, ((a - rest) / b).op))
        return select(b == 0, a / b, whole - ((rest != 0) & ((rest < 0) != (b < 0))))
    if b.op.name == "const" and b.op.attr > 0:
        if b.op.attr.bit_count() == 1:
            return a >> (int(b.op.attr).bit_length() - 1)
        return _quotient(a, b) - (_rem(a, b) < 0)
    # The processor traps on a zero divisor even in an idle lane, and on the lowest integer over -1.
    traps = (b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0
    safe = select(traps, 1, b)
    rest = _rem(a, safe)
    return select(traps, a * b, _quotient(a, safe) - ((rest != 0) & ((rest < 0) != (safe < 0))))


def _modulo(a: Value, b: Value) -> Value:
    if a.dtype.kind != "f":
        rest = a - _floor_divide(a, b) * b
        return rest if b.op.name == "const" and b.op.attr else select(b == 0, 0, rest)
    rest = call("fmod", a, b)
    return select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _shift(left: bool) -> Callable[[Value, Value], Value]:
    """NumPy's shift, where a count of the whole width or more moves every bit out. Processors leave that undefined."""

    def apply(a: Value, b: Value) -> Value:
        bits, move = 8 * a.dtype.itemsize, _shl if left else _shr
        if a.dtype.kind not in "iu" or (b.op.name == "const" and 0 <= b.op.attr < bits):
            return move(a, b)
        beyond = a >> (bits - 1) if a.dtype.kind == "i" and not left else 0
        return select((b >= 0) & (b < bits), move(a, b & (bits - 1)), beyond)

    return apply


class Value:
    """One number in each thread."""

    __slots__ = ("_op",)
    __array_ufunc__ = None

    def __init__(self, op: Instruction) -> None:
        self._op = op

    @property
    def op(self) -> Instruction:
        return self._op

    @property
    def dtype(self) -> Type:
        return self._op.type

    def astype(self, dtype: DTypeLike) -> Value:
        target = np.dtype(dtype)
        if target == self.dtype:
            return Value(self.op)
        if F16 in (target, self.dtype) and F32 not in (target, self.dtype):
            return self.astype(F32).astype(target)
        return self != 0 if target == BOOL else Value(emit("cast", target, self.op))

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as another type of the same size."""
        if np.dtype(dtype).itemsize != self.dtype.itemsize:
            raise TraceError(f"cannot view {self.dtype} as {np.dtype(dtype)}: their sizes differ")
        return Value(emit("bitcast", np.dtype(dtype), self.op))

    def __neg__(self) -> Value:
        return Value(emit("neg", (x := real(self)).dtype, x.op)) if self.dtype.kind == "f" else 0 - self

    def __pos__(self) -> Value:
        return Value(self.op)

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return Value(emit("abs", (x := real(self)).dtype, x.op))
        return select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ constant(~np.zeros((), self.dtype), self.dtype)

    def __pow__(self, exponent: Operand) -> Value:
        if isinstance(exponent, int) and 1 <= exponent <= 64:
            half = self ** (exponent // 2) if exponent > 1 else None
            return +self if half is None else half * half * self if exponent % 2 else half * half
        return call("pow", self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return call("pow", base, self)

    def __bool__(self) -> bool:
        raise TraceError("a traced value has no truth while tracing: use `with when(...)`, `select`, `&` or `|`")

    def __float__(self) -> float:
        raise TraceError("a traced value is no Python number: take functions from hpcflow.kernel.functions")

    def __index__(self) -> int:
        raise TraceError("a traced value is no Python integer: use `loop` for `range`, or pass it by keyword")

    __add__, __radd__ = _operator(_add), _operator(_add, True)
    __sub__, __rsub__ = _operator(_sub), _operator(_sub, True)
    __mul__, __rmul__ = _operator(_mul), _operator(_mul, True)
    __truediv__, __rtruediv__ = _operator(_divide), _operator(_divide, True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, True)
    __mod__, __rmod__ = _operator(_modulo), _operator(_modulo, True)
    __and__, __rand__ = _operator(_and), _operator(_and, True)
    __or__, __ror__ = _operator(_or), _operator(_or, True)
    __xor__, __rxor__ = _operator(_xor), _operator(_xor, True)
    __lshift__, __rlshift__ = _operator(_shift(True)), _operator(_shift(True), True)
    __rshift__, __rrshift__ = _operator(_shift(False)), _operator(_shift(False), True)
    __lt__, __gt__ = _operator(_lt), _operator(_lt, True)
    __le__, __ge__ = _operator(_le), _operator(_le, True)
    __eq__, __ne__ = _operator(_eq), _operator(_ne)  # type: ignore[assignment]


def constant(number: Any, dtype: DTypeLike) -> Value:
    if np.dtype(dtype).kind == "c":
        raise TraceError("a traced value is real: write Complex(re, im), and give each part its own Var")
    try:
        return Value(Instruction("const", np.dtype(dtype), attr=np.dtype(dtype).type(number).item()))
    except OverflowError:
        raise TraceError(f"{number} does not fit in the {np.dtype(dtype)} that it meets: use .astype") from None


def as_value(operand: Operand, dtype: DTypeLike | None = None) -> Value:
    if isinstance(operand, Value):
        return operand.astype(operand.dtype if dtype is None else dtype)
    if not isinstance(operand, int | float | np.integer | np.floating | np.bool_):
        raise TraceError(
            f"expected one real or integer, but got a {type(operand).__name__}: "
            "an array takes one flat index, and a complex number is a Complex of two reals"
        )
    return constant(operand, np.result_type(operand) if dtype is None else dtype)


def unify(*operands: Operand) -> list[Value]:
    """The operands in their common type. Half precision is only for storage, so it widens."""
    common = np.result_type(*(x.dtype if isinstance(x, Value) else x for x in operands))
    return [as_value(x, F32 if common == F16 else common) for x in operands]


def as_index(operand: Operand) -> Value:
    value = as_value(operand)
    if value.dtype.kind not in "iu":
        raise TraceError(f"an index or a loop bound must be an integer, but this one is {value.dtype}")
    return constant(value.op.attr, I64) if value.op.name == "const" else value.astype(I64)


def real(x: Value) -> Value:
    return x.astype(F32 if x.dtype in (F16, F32) else F64)


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    a, b = unify(if_true, if_false)
    return Value(emit("select", a.dtype, as_value(condition, BOOL).op, a.op, b.op))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c with one rounding. Nothing else is ever fused."""
    x, y, z = unify(a, b, c)
    return Value(emit("fma", x.dtype, x.op, y.op, z.op)) if x.dtype.kind == "f" else x * y + z


def call(function: str, *operands: Operand) -> Value:
    """A function of the C library, by the name of its double-precision form."""
    values = [real(value) for value in unify(*operands)]
    return Value(emit("call", values[0].dtype, *(value.op for value in values), attr=function))
