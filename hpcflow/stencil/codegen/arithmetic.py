"""Runs a tape on a kernel's traced numbers.

Arithmetic is in the fields' type, and in the order written. What depends only on constants, indices and the step is
computed in float64 until it meets a field, as Python's numbers are in NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from hpcflow import formula
from hpcflow.formula.functions import LOGIC, Table, implemented_by
from hpcflow.kernel import Value, constant, fma, functions, select
from hpcflow.stencil.frontend.expression_graph import Offset, Tape, TapeInstruction

Known = dict[tuple[int, Offset], Value]
"""The values computed so far, by their position on the tape and their cell."""

OPERATIONS: Table = {
    **formula.OPERATORS,
    **implemented_by(functions),
    **implemented_by(functions, LOGIC),
    "fma": fma,
    **{marker: lambda x: x for marker in ("widen", "narrow", "laplace")},
}


class _Precision(IntEnum):
    WEAK = 0
    FIELD = 1
    DOUBLE = 2


def evaluate(
    tape: Tape,
    dtype: np.dtype[Any],
    cells: Sequence[Offset],
    leaf: Callable[[TapeInstruction, Offset], Value | None],
    known: Known | None = None,
) -> Known:
    """The values in `known`, and all others that can be computed for the `cells` from the leaves that `leaf` gives.

    Each instruction is emitted for all the cells before the next, so that a load which they share frees its register
    soon.
    """
    values, precisions = dict(known or {}), list[_Precision]()
    for place, instruction in enumerate(tape.instructions):
        precisions.append(_precision(instruction, precisions))
        real = dtype if precisions[-1] == _Precision.FIELD else np.dtype(np.float64)
        for cell in cells:
            if (place, cell) in values or not all((arg, cell) in values for arg in instruction.args):
                continue
            if instruction.args:
                values[place, cell] = _apply(instruction.op, [values[arg, cell] for arg in instruction.args], real)
            elif instruction.op == "number":
                values[place, cell] = constant(float(instruction.attr), real)
            elif (value := leaf(instruction, cell)) is not None:
                values[place, cell] = value
    return values


def _precision(instruction: TapeInstruction, earlier: Sequence[_Precision]) -> _Precision:
    if instruction.op in ("load", "narrow"):
        return _Precision.FIELD
    if instruction.op == "widen":
        return _Precision.DOUBLE
    return max((earlier[arg] for arg in instruction.args), default=_Precision.WEAK)


def _apply(op: str, operands: list[Value], real: np.dtype[Any]) -> Value:
    if op == "if":
        return select(operands[0], operands[1].astype(real), operands[2].astype(real))
    if op == "**" and operands[1].op.name == "const":
        return _power(operands[0].astype(real), operands[1].op.attr)
    result: Value = OPERATIONS[op](*(operands if op in LOGIC else (x.astype(real) for x in operands)))
    return result


def _power(base: Value, exponent: float) -> Value:
    if exponent == 0.5:
        return functions.sqrt(base)
    if exponent == -1:
        return 1 / base
    return base ** (int(exponent) if exponent.is_integer() else exponent)
