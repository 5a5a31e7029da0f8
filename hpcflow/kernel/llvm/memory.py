"""A form's loads and stores, as LLVM IR text."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from hpcflow.kernel.ir.form import BOOL, Form, Instruction, Type
from hpcflow.kernel.llvm.arithmetic import ValueWriter, scalar_type

_BYTE = np.dtype(np.uint8)
_UNROLLED_LANES = 16


def _stored(dtype: Type) -> Type:
    return _BYTE if dtype == BOOL else dtype


class MemoryWriter(ValueWriter):
    """`mask` is the typed vector of the lanes that are active, or None if all are. At least one always is."""

    def __init__(self, form: Form, features: Collection[str]) -> None:
        super().__init__(form, features)
        self.mask: str | None = None
        self.loaded: dict[Instruction, list[str]] = {}

    def active(self) -> str:
        return self.mask or f"{self.type(BOOL)} splat (i1 true)"

    def load(self, op: Instruction) -> str:
        if self._is_scattered_run(op):
            self.loaded[op] = self._load_runs(op)
        else:
            self.loaded[op] = [self._load(op, op.attr.offset + k) for k in range(op.attr.length)]
        if op.type == BOOL:
            stored = self.type(_BYTE, self.is_wide(op))
            self.loaded[op] = [self.emit(f"icmp ne {stored} {raw}, zeroinitializer") for raw in self.loaded[op]]
        return self.loaded[op][0]

    def _load(self, op: Instruction, offset: int) -> str:
        dtype, stride = _stored(op.type), self.strides[op.args[1]]
        narrow, wide, size = scalar_type(dtype), self.type(dtype), dtype.itemsize
        if stride == 0 or (stride == 1 and not self.mask):
            return self.emit(f"load {wide if stride else narrow}, {self._address(op, offset)}, align {size}")
        if not self.mask and 0 < (period := self.strides.period(op.args[1])) < self.lanes:
            run = self.emit(f"load <{period} x {narrow}>, {self._address(op, offset)}, align {size}")
            return self._shuffle(run, "poison", period, [k % period for k in range(self.lanes)], narrow)
        if not self.mask and self.lanes <= _UNROLLED_LANES:
            return self.by_lane(
                dtype, lambda k: self.emit(f"load {narrow}, {self._address(op, offset, k)}, align {size}")
            )
        function, where = self._masked(op, offset, "load" if stride == 1 else "gather")
        return self.call(wide, function, where, f"i32 {size}", self.active(), f"{wide} zeroinitializer")

    def _is_scattered_run(self, op: Instruction) -> bool:
        """Whether each lane has two or four adjacent doubles of its own, which one instruction can move."""
        whole = not self.mask and self.lanes in (2, 4, 8, 16) and self.strides[op.args[1]] not in (0, 1)
        return whole and op.attr.length in (2, 4) and op.attr.length <= self.lanes and op.type == np.float64

    def _shuffle(self, a: str, b: str, length: int, picks: Sequence[int], element: str = "double") -> str:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        return self.emit(f"shufflevector <{length} x {element}> {a}, <{length} x {element}> {b}, {mask}")

    def _transposed(self, rows: Sequence[str]) -> list[str]:
        """Transpose each square of as many lanes as there are vectors."""
        rows, n = list(rows), self.lanes
        for step in (1, 2)[: len(rows) // 2]:
            for k in (k for k in range(len(rows)) if not k & step):
                picks = ([i - (i & step) + part + n * bool(i & step) for i in range(n)] for part in (0, step))
                rows[k], rows[k + step] = [self._shuffle(rows[k], rows[k + step], n, each) for each in picks]
        return rows

    def _load_runs(self, op: Instruction) -> list[str]:
        length = op.attr.length

        def joined(lanes: range) -> str:
            if (n := len(lanes)) == 1:
                return self.emit(f"load <{length} x double>, {self._address(op, op.attr.offset, lanes[0])}, align 8")
            halves = joined(lanes[: n // 2]), joined(lanes[n // 2 :])
            return self._shuffle(*halves, n * length // 2, range(n * length))

        return self._transposed([joined(range(k, self.lanes, length)) for k in range(length)])

    def _store_runs(self, op: Instruction) -> None:
        length, wide = op.attr.length, self.type(op.type)
        # Without the fence, LLVM shuffles each lane's run by itself, at twice the instructions.
        rows = [
            self.call(wide, f"llvm.arithmetic.fence.{self.suffix(op.type)}", f"{wide} {row}")
            for row in self._transposed([*map(self.vector, op.args[2:])])
        ]
        for lane in range(self.lanes):
            first = lane - lane % length
            run = self._shuffle(rows[lane % length], "poison", self.lanes, range(first, first + length))
            self.lines.append(f"  store <{length} x double> {run}, {self._address(op, op.attr.offset, lane)}, align 8")

    def store(self, op: Instruction) -> None:
        if self._is_scattered_run(op):
            self._store_runs(op)
            return
        for k, value in enumerate(op.args[2:]):
            self._store(op, value, op.attr.offset + k)

    def _store(self, op: Instruction, value: Instruction, offset: int) -> None:
        dtype, stride = _stored(op.type), self.strides[op.args[1]]
        is_wide, size = stride != 0 or self.strides[value] != 0, dtype.itemsize
        typed = self.typed(value, is_wide)
        if op.type == BOOL:
            typed = f"{self.type(dtype, is_wide)} {self.emit(f'zext {typed} to {self.type(dtype, is_wide)}')}"
        if not is_wide or (stride == 1 and not self.mask):
            streamed = op.attr.stream and is_wide
            how = f"{min(64, size * (self.lanes & -self.lanes))}, !nontemporal !{{i32 1}}" if streamed else size
            self.lines.append(f"  store {typed}, {self._address(op, offset)}, align {how}")
        elif not self.mask and self.lanes <= _UNROLLED_LANES:
            for lane in range(self.lanes):
                element = f"{scalar_type(dtype)} {self.emit(f'extractelement {typed}, i32 {lane}')}"
                self.lines.append(f"  store {element}, {self._address(op, offset, lane)}, align {size}")
        else:
            function, where = self._masked(op, offset, "store" if stride == 1 else "scatter")
            self.call("void", function, typed, where, f"i32 {size}", self.active())

    def prefetch(self, op: Instruction) -> None:
        self.call("void", "llvm.prefetch.p0", self._address(op, op.attr.offset), "i32 0", "i32 3", "i32 1")

    def atomic(self, op: Instruction) -> str:
        """An atomic add, lane by lane. Inactive lanes add to a spare word, which saves a branch for each."""
        narrow, instruction = scalar_type(op.type), "fadd" if op.type.kind == "f" else "add"

        def add(lane: int) -> str:
            where = self._address(op, 0, lane)
            if self.mask:
                active = self.emit(f"extractelement {self.mask}, i32 {lane}")
                where = "ptr " + self.emit(f"select i1 {active}, {where}, ptr %spare")
            return self.emit(f"atomicrmw {instruction} {where}, {narrow} {self.in_lane(op.args[2], lane)} seq_cst")

        return self._each(op, add)

    def _base(self, buffer: Instruction) -> str:
        return (
            self.emit(f"getelementptr i8, ptr %scratch, i64 {buffer.attr}")
            if buffer.name == "scratch"
            else self.name(buffer)
        )

    def _address(self, op: Instruction, offset: int, lane: int = 0) -> str:
        element, (buffer, index) = scalar_type(_stored(op.type)), op.args[:2]
        where = self.emit(f"getelementptr {element}, ptr {self._base(buffer)}, i64 {self.in_lane(index, lane)}")
        return "ptr " + (self.emit(f"getelementptr {element}, ptr {where}, i64 {offset}") if offset else where)

    def _masked(self, op: Instruction, offset: int, access: str) -> tuple[str, str]:
        """The intrinsic for a masked access, and its address."""
        dtype, (buffer, index) = _stored(op.type), op.args[:2]
        function = f"llvm.masked.{access}.{self.suffix(dtype)}"
        if access in ("load", "store"):
            return f"{function}.p0", self._address(op, offset)
        first = self.emit(f"getelementptr {scalar_type(dtype)}, ptr {self._base(buffer)}, i64 {offset}")
        each = self.emit(f"getelementptr {scalar_type(dtype)}, ptr {first}, {self.typed(index, True)}")
        return f"{function}.v{self.lanes}p0", f"<{self.lanes} x ptr> {each}"
