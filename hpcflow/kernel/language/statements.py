"""Loops, conditions and variables inside a kernel.

Python's own `for` and `if` run while tracing, and so unroll. These run in the compiled kernel, each thread going
its own way.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel.ir.form import BOOL, I64, Instruction
from hpcflow.kernel.ir.recorder import TraceError, begin, current_form, emit, end, last_op
from hpcflow.kernel.ir.values import Operand, Value, as_index, as_value
from hpcflow.kernel.language.complex import Complex
from hpcflow.kernel.language.python_guards import guarding

N = TypeVar("N", Value, Complex)

step_check: ContextVar[Callable[[Value], Value] | None] = ContextVar("step_check", default=None)
"""If it is set, each traced step of a loop is passed through this. A checked launch refuses steps below 1 with it."""


def _in_place(function: Callable[[Value, Operand], Value]) -> Callable[[Var, Operand], Var]:
    def method(self: Var, other: Operand) -> Var:
        return self.set(function(self, other))

    return method


class Var(Value):
    """A value that `set` and `+=` change, and so carries a result out of a loop or a condition."""

    __slots__ = ()

    def __init__(self, initial: Operand, dtype: DTypeLike | None = None) -> None:
        value = as_value(initial, dtype)
        super().__init__(emit("var", value.dtype, value.op))

    @property
    def op(self) -> Instruction:
        return emit("get", self.dtype, self._op)

    def get(self) -> Value:
        """The value as it is now, whatever is set later."""
        return Value(self.op)

    def set(self, value: Operand) -> Var:
        if isinstance(value, Value | float | np.floating) and self.dtype.kind != as_value(value).dtype.kind == "f":
            raise TraceError(f"a Var of {self.dtype} cannot hold a real: start it as Var(0.0), or use .astype")
        emit("set", self.dtype, self._op, as_value(value, self.dtype).op)
        return self

    __iadd__, __isub__, __imul__ = _in_place(operator.add), _in_place(operator.sub), _in_place(operator.mul)
    __itruediv__, __ifloordiv__ = _in_place(operator.truediv), _in_place(operator.floordiv)
    __imod__, __ipow__ = _in_place(operator.mod), _in_place(operator.pow)
    __iand__, __ior__, __ixor__ = _in_place(operator.and_), _in_place(operator.or_), _in_place(operator.xor)
    __ilshift__, __irshift__ = _in_place(operator.lshift), _in_place(operator.rshift)


@contextmanager
def when(condition: Operand) -> Iterator[None]:
    """`with when(x > 0):` runs its block in the threads where the condition holds."""
    op = emit("if", BOOL, as_value(condition, BOOL).op)
    op.body = body = begin()
    with guarding(sys._getframe(2)):
        yield
    end(body)


@contextmanager
def otherwise() -> Iterator[None]:
    """Directly after a `when` block, runs in the other threads."""
    op = last_op()
    if op is None or op.name != "if" or op.other:
        raise TraceError("`with otherwise():` must come directly after a `with when(...):` block")
    op.other = other = begin()
    with guarding(sys._getframe(2)):
        yield
    end(other)


def choose(condition: Operand, if_true: Callable[[], Sequence[N]], if_false: Callable[[], Sequence[N]]) -> list[N]:
    """The numbers that one of two functions gives. Unlike with `select`, the other's work is not done."""

    def reals(numbers: Sequence[N]) -> list[Value]:
        return [x for z in numbers for x in ((z.re, z.im) if isinstance(z, Complex) else (z,))]

    def record(side: Callable[[], Sequence[N]]) -> tuple[list[Instruction], Sequence[N], list[Instruction]]:
        region = begin()
        numbers = side()
        ops = [x.op for x in reals(numbers)]
        end(region)
        return region, numbers, ops

    holds = as_value(condition, BOOL).op
    (body, numbers, first), (other, _, second) = record(if_true), record(if_false)
    results = [Var(0, op.type) for op in first]
    for var, a, b in zip(results, first, second, strict=True):
        if a.type != b.type:
            raise TraceError(f"both sides of a choice must give one type, but they give {a.type} and {b.type}")
        body.append(Instruction("set", a.type, (var._op, a)))
        other.append(Instruction("set", b.type, (var._op, b)))
    branch = emit("if", BOOL, holds)
    branch.body, branch.other = body, other
    values = (var.get() for var in results)
    return [Complex(next(values), next(values)) if isinstance(z, Complex) else next(values) for z in numbers]


def loop(start: Operand, stop: Operand | None = None, step: Operand = 1) -> Iterator[Value]:
    """`for i in loop(...)` counts up as `range` does."""
    if isinstance(step, int | np.integer) and step < 1:
        raise TraceError(f"a loop's step must be positive, but it is {step}")
    if isinstance(step, Value) and (check := step_check.get()):
        step = check(step)
    bounds = (0, start, step) if stop is None else (start, stop, step)
    op = emit("for", I64, *(as_index(bound).op for bound in bounds))
    op.body = body = begin()
    with guarding(sys._getframe(1)):
        yield Value(op)
    end(body, op)


def loop_while(condition: Callable[[], Operand]) -> Iterator[None]:
    """`for _ in loop_while(lambda: x > 1):` repeats while the condition, on `Var`s or memory, holds."""
    op = emit("while")
    op.other = test = begin()
    op.args = (as_value(condition(), BOOL).op,)
    end(test)
    op.body = body = begin()
    with guarding(sys._getframe(1)):
        yield
    end(body)


def flush_denormals() -> None:
    """Let this kernel treat subnormal reals as zero, as processors can be many times slower on them.

    A GPU does so in single precision only.
    """
    current_form().flush_denormals = True


def limit_registers(count: int) -> None:
    """Ask a GPU's compiler for at most this many registers a thread, so that more threads fit."""
    current_form().registers = count
