"""Arrays, as a kernel sees them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpcflow.kernel.ir.form import I64, Access, Instruction, Type
from hpcflow.kernel.ir.recorder import TraceError, current_form, emit
from hpcflow.kernel.ir.values import Operand, Value, as_index, as_value, constant
from hpcflow.kernel.language.complex import Complex


@dataclass(frozen=True, eq=False)
class Buffer:
    """A flat view of a C-contiguous array. No index is negative.

    A complex array gives and takes `Complex` values. On a CPU an access is one vector instruction when
    consecutive lanes touch consecutive reals, so build such an index from ranks with +, - and constant factors.
    A load is also one when the lanes repeat a short run, as with `start + (rank & 3)`.
    """

    op: Instruction
    is_complex: bool = False
    base: Value | None = None

    @property
    def dtype(self) -> Type:
        """The type of the stored reals or integers."""
        return self.op.type

    def at(self, index: Operand) -> Buffer:
        """The view that starts at `index`."""
        return replace(self, base=self._position(index))

    def afresh(self) -> Buffer:
        """The same view, hidden from a CPU's optimiser, so that values are loaded again and not held in registers."""
        return self.at(Value(emit("opaque", I64, constant(0, I64).op)))

    def __getitem__(self, index: Operand) -> Any:
        return Complex(*self.load(index, 2)) if self.is_complex else self.load(index, 1)[0]

    def __iter__(self) -> Iterator[Value]:
        raise TraceError("a kernel cannot iterate over an array: pass its size, and index it in `loop`")

    def __setitem__(self, index: Operand, value: Any) -> None:
        if isinstance(value, Complex | complex) and not self.is_complex:
            raise TraceError(f"an array of {self.dtype} cannot hold a complex number: store its .real")
        parts = [value.real, value.imag] if isinstance(value, Complex | complex) else [value, 0][: 1 + self.is_complex]
        self.store(index, parts)

    def load(self, index: Operand, length: int) -> list[Value]:
        """`length` adjacent reals in one access: 1, 2, 4 or 8 of them. On a GPU the address is a multiple of that."""
        position, offset = self._split(index)
        loaded = emit("load", self.dtype, self.op, position, attr=Access(offset, length))
        return [Value(emit("item", self.dtype, loaded, attr=k) if length > 1 else loaded) for k in range(length)]

    def store(self, index: Operand, values: Sequence[Operand], stream: bool = False) -> None:
        """The reverse of `load`. `stream` writes past the cache, and promises that whole vectors are aligned."""
        position, offset = self._split(index)
        stored = [as_value(value, self.dtype).op for value in values]
        emit("store", self.dtype, self.op, position, *stored, attr=Access(offset, len(stored), stream))
        self._mark_written(stream)

    def prefetch(self, index: Operand) -> None:
        """Ask a CPU for the cache line of the first lane's element. Any index is safe."""
        position, offset = self._split(index)
        emit("prefetch", self.dtype, self.op, position, attr=Access(offset))

    def atomic_add(self, index: Operand, value: Operand) -> Value:
        """Add, and return the old value. Threads take their turns in no fixed order."""
        self._mark_written(False)
        return Value(emit("atomic", self.dtype, self.op, self._position(index).op, as_value(value, self.dtype).op))

    def _among(self, buffers: Sequence[Buffer], index: Value) -> Buffer:
        return replace(self, op=emit("pick", self.dtype, index.op, *(buffer.op for buffer in buffers)))

    def _mark_written(self, stream: bool) -> None:
        for op in self.op.args[1:] if self.op.name == "pick" else [self.op]:
            if op.name == "param":
                current_form().written.add(op.attr)
                if stream:
                    current_form().streamed.add(op.attr)

    def _position(self, index: Operand) -> Value:
        position = as_index(index * 2 if self.is_complex else index)
        return position if self.base is None else self.base + position

    def _split(self, index: Operand) -> tuple[Instruction, int]:
        """A position as a traced part and a constant, so that neighbouring accesses share one address."""
        if isinstance(index, int) and self.base is not None:
            position, offset = self.base.op, index * (1 + self.is_complex)
        else:
            position, offset = self._position(index).op, 0
        while position.name in ("add", "sub") and position.args[1].name == "const":
            offset += position.args[1].attr * (1 if position.name == "add" else -1)
            position = position.args[0]
        return (constant(0, I64).op, offset + position.attr) if position.name == "const" else (position, offset)


def pick(buffers: Sequence[Buffer], index: Operand) -> Buffer:
    """One of a kernel's array arguments, all of one type, by an index that the lanes of a vector share."""
    first = buffers[0]
    if any(b.op.name != "param" or b.base is not None or b.dtype != first.dtype for b in buffers):
        raise TraceError("pick chooses among a kernel's own array arguments, which must be of one type")
    shared = emit("uniform", I64, as_index(index).op)
    return first._among(buffers, Value(shared))
