"""How each value of a form differs between the lanes of a vector."""

from __future__ import annotations

from collections.abc import Sequence

from hpcflow.kernel.ir.form import I32, I64, Form, Instruction

Stride = int | None
"""Lane k holds lane 0's value plus k times this. 0 means that all lanes agree, and None that there is no pattern."""


class Strides:
    """The stride of every instruction, found as a fixed point.

    A variable starts with the stride of its initial value, and loses it if it is assigned another or under a condition
    on which lanes differ. The form is scanned until nothing changes.
    """

    def __init__(self, form: Form) -> None:
        self._found: dict[Instruction, Stride] = {}
        self._depth: dict[Instruction, int] = {}
        self._vector = form.lanes > 1
        self._changed = self._vector
        while self._changed:
            self._changed = False
            self._sweep(form.body, 0)

    def __getitem__(self, op: Instruction) -> Stride:
        return self._found.get(op, 0)

    def diverges(self, op: Instruction) -> bool:
        """Whether lanes may part ways in this loop or condition."""
        return any(self[arg] != 0 for arg in op.args)

    def period(self, op: Instruction) -> int:
        """n if the value is a uniform one plus `lane & (n - 1)`, so that the lanes repeat a short run, or else 0."""
        match op.name, op.args:
            case "and", (Instruction(name="lane"), Instruction(name="const", attr=mask)) if (
                mask >= 0 and (mask + 1).bit_count() == 1
            ):
                return int(mask) + 1
            case "add", (a, b) if 0 in (self[a], self[b]):
                return self.period(b if self[a] == 0 else a)
        return 0

    def _sweep(self, ops: Sequence[Instruction], depth: int) -> None:
        for op in ops:
            if op.name == "var":
                self._depth[op] = depth
                self._found.setdefault(op, self[op.args[0]])
                self._assign(op, op.args[0], depth)
            elif op.name == "set":
                self._assign(*op.args, depth)  # type: ignore[call-arg, arg-type]
            else:
                self._found[op] = self._stride(op)
            if op.body or op.other:
                diverges = self.diverges(op)
                self._sweep(op.other, depth + diverges)
                self._sweep(op.body, depth + diverges)
                self._changed |= diverges != self.diverges(op)

    def _assign(self, var: Instruction, value: Instruction, depth: int) -> None:
        if self[var] is not None and (self[value] != self[var] or depth > self._depth[var]):
            self._found[var], self._changed = None, True

    def _stride(self, op: Instruction) -> Stride:
        strides = [self[arg] for arg in op.args]
        match op.name, strides:
            case "lane", _:
                return 1
            case "atomic", _:
                return None
            case "uniform", _:
                return 0
            case "for", [start, _, step]:
                return start if step == 0 else None
            case "get", [stride]:
                return stride
            case _ if all(stride == 0 for stride in strides):
                return 0
            case _ if op.type not in (I32, I64):
                return None
            case "cast", [stride] if op.args[0].type == I64:  # An I32 may have wrapped between two lanes.
                return stride
            case "add", [int(a), int(b)]:
                return a + b
            case "sub", [int(a), int(b)]:
                return a - b
            case "mul", [int(a), 0] if op.args[1].name == "const":
                return a * int(op.args[1].attr)
            case "mul", [0, int(b)] if op.args[0].name == "const":
                return b * int(op.args[0].attr)
        return None
