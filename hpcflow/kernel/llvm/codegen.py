"""The CPU back end: a form as an LLVM function over a range of groups, with its lanes as one vector."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from hpcflow.kernel.ir.form import BOOL, Form, Instruction
from hpcflow.kernel.llvm.arithmetic import scalar_type
from hpcflow.kernel.llvm.memory import MemoryWriter

ENTRY = "kernel"
_X86_FLUSH, _ARM_FLUSH = 0x8040, 1 << 24
"""The bits that flush subnormals to zero: FTZ and DAZ in x86's MXCSR, and FZ in Arm's FPCR."""


def llvm_source(form: Form, triple: str, features: str, disjoint: bool = True) -> str:
    """`void kernel(parameters..., first group, last group)`. `disjoint` means no written buffer has an alias."""
    writer = _LlvmWriter(form, features.split(","))
    with writer.flushing(triple if form.flush_denormals else ""):
        writer.count("%group", "%first", "%last", lambda: writer.count("%slot", "0", str(form.slots), writer.whole))
    if form.streamed:
        writer.lines.append("  fence seq_cst")
    pointer = "ptr noalias" if disjoint else "ptr"
    types = [pointer if p.is_buffer else scalar_type(p.type) for p in form.parameters[:-1]] + ["ptr"]
    parameters = ", ".join(f"{kind} %p{k}" for k, kind in enumerate(types))
    return "\n".join([
        f'target triple = "{triple}"',
        f"define void @{ENTRY}({parameters}, i64 %first, i64 %last) nounwind #0 {{",
        "  %spare = alloca i64",
        f"  %scratch = alloca [{form.scratch_bytes} x i8], align 64",
        *writer.allocations,
        *writer.lines,
        "  ret void",
        "}",
        *writer.declarations.values(),
        'attributes #0 = { "stackrealign" "prefer-vector-width"="512" "min-legal-vector-width"="512" "no-builtins" }',
    ])  # fmt: skip


class _LlvmWriter(MemoryWriter):
    """Variables, counters and masks live on the stack, and LLVM lifts them into registers."""

    def __init__(self, form: Form, features: Collection[str]) -> None:
        super().__init__(form, features)
        self.form = form
        self.allocations: list[str] = []

    def whole(self) -> None:
        self.region(self.form.body)

    def region(self, ops: Sequence[Instruction]) -> None:
        for op in ops:
            match op.name:
                case "load":
                    self.names[op] = self.load(op)
                case "item":
                    self.names[op] = self.loaded[op.args[0]][op.attr]
                case "atomic":
                    self.names[op] = self.atomic(op)
                case "store":
                    self.store(op)
                case "prefetch":
                    self.prefetch(op)
                case "var":
                    self.names[op] = self.allocate(self.typed(op.args[0], self.is_wide(op)), self.held(op))
                case "get":
                    self.names[op] = self.emit(f"load {self.held(op)}, ptr {self.names[op.args[0]]}")
                case "set":
                    self.assign(*op.args)
                case "if":
                    self.condition(op)
                case "for":
                    self.counted(op)
                case "while":
                    self.conditional(op)
                case "pause":
                    self.call("i32", "sched_yield")
                case "sync":
                    pass  # Lanes run in lockstep.
                case _:
                    self.names[op] = self.arithmetic(op)

    def held(self, op: Instruction) -> str:
        return self.type(op.type, self.is_wide(op))

    def allocate(self, initial: str, kind: str) -> str:
        cell = f"%s{next(self.serial)}"
        self.allocations.append(f"  {cell} = alloca {kind}")
        self.lines.append(f"  store {initial}, ptr {cell}")
        return cell

    def assign(self, var: Instruction, value: Instruction) -> None:
        kind, cell, new = self.held(var), self.names[var], self.operand(value, self.is_wide(var))
        if self.mask and self.is_wide(var):
            new = self.emit(f"select {self.mask}, {kind} {new}, {kind} {self.emit(f'load {kind}, ptr {cell}')}")
        self.lines.append(f"  store {kind} {new}, ptr {cell}")

    @contextmanager
    def branch(self, condition: str, again: str | None = None) -> Iterator[None]:
        """Run what is written inside if `condition` holds, and then go on, or back to `again`. The mask is restored."""
        label, mask = f"b{next(self.serial)}", self.mask
        self.lines += [f"  br i1 {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self.lines += [f"  br label %{again or label + '.end'}", f"{label}.end:"]
        self.mask = mask

    def label(self) -> str:
        label = f"b{next(self.serial)}"
        self.lines += [f"  br label %{label}", f"{label}:"]
        return label

    @contextmanager
    def masked(self, condition: str, again: str | None = None) -> Iterator[None]:
        """As `branch`, but for the active lanes in which a vector of conditions holds. If none does, nothing runs."""
        kind = self.type(BOOL)
        # The condition may be poison in inactive lanes. A `select` hides that, and an `and` would not.
        mask = f"{kind} " + self.emit(f"select {self.active()}, {kind} {condition}, {kind} zeroinitializer")
        with self.branch(self.call("i1", f"llvm.vector.reduce.or.{self.suffix(BOOL)}", mask), again):
            self.mask = mask
            yield

    def condition(self, op: Instruction) -> None:
        diverges, holds = self.strides.diverges(op), self.name(op.args[0])
        if not diverges:
            label = f"b{next(self.serial)}"
            self.lines.append(f"  br i1 {holds}, label %{label}.body, label %{label}.other")
            for side, ops in (("body", op.body), ("other", op.other)):
                self.lines.append(f"{label}.{side}:")
                self.region(ops)
                self.lines.append(f"  br label %{label}")
            self.lines.append(f"{label}:")
            return
        with self.masked(holds):
            self.region(op.body)
        if op.other:
            with self.masked(self.emit(f"xor {self.type(BOOL)} {holds}, splat (i1 true)")):
                self.region(op.other)

    def count(self, name: str, start: str, stop: str, body: Callable[[], None]) -> None:
        cell = self.allocate(f"i64 {start}", "i64")
        top = self.label()
        self.lines.append(f"  {name} = load i64, ptr {cell}")
        with self.branch(self.emit(f"icmp slt i64 {name}, {stop}"), top):
            body()
            self.lines.append(f"  store i64 {self.emit(f'add i64 {name}, 1')}, ptr {cell}")

    def counted(self, op: Instruction) -> None:
        """A `for` loop. It takes whole vectors first, where the bounds allow it, and then the rest under a mask."""
        start, stop, step = op.args
        stride, wide, kind = self.strides[op], self.is_wide(op), self.held(op)
        cell = self.allocate(self.typed(start, wide), kind)

        def begin() -> str:
            top = self.label()
            self.names[op] = self.emit(f"load {kind}, ptr {cell}")
            return top

        def advance() -> None:
            self.region(op.body)
            following = self.emit(f"add nsw {kind} {self.names[op]}, {self.operand(step, wide)}")
            self.lines.append(f"  store {kind} {following}, ptr {cell}")

        if stride is not None and stride >= 0 and self.strides[stop] == 0:
            top = begin()
            with self.branch(self.emit(f"icmp slt i64 {self.in_lane(op, self.lanes - 1)}, {self.name(stop)}"), top):
                advance()
        if self.strides.diverges(op):
            top = begin()
            with self.masked(self.emit(f"icmp slt {self.typed(op, True)}, {self.vector(stop)}"), top):
                advance()

    def conditional(self, op: Instruction) -> None:
        if not self.strides.diverges(op):
            top = self.label()
            self.region(op.other)
            with self.branch(self.name(op.args[0]), top):
                self.region(op.body)
            return
        kind, outer = self.type(BOOL), self.mask
        running = self.allocate(self.active(), kind)
        top = self.label()
        self.mask = f"{kind} " + self.emit(f"load {kind}, ptr {running}")
        self.region(op.other)
        with self.masked(self.name(op.args[0]), top):
            self.lines.append(f"  store {self.mask}, ptr {running}")
            self.region(op.body)
        self.mask = outer

    @contextmanager
    def flushing(self, triple: str) -> Iterator[None]:
        """Flush subnormals to zero meanwhile, on the processors that have a switch for it."""
        if triple.startswith("x86"):
            cell = self.allocate("i32 0", "i32")
            self.call("void", "llvm.x86.sse.stmxcsr", f"ptr {cell}")
            flushed = self.emit(f"or i32 {self.emit(f'load i32, ptr {cell}')}, {_X86_FLUSH}")
            self.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {self.allocate(f'i32 {flushed}', 'i32')}")
            yield
            self.call("void", "llvm.x86.sse.ldmxcsr", f"ptr {cell}")
        elif triple.startswith(("aarch64", "arm64")):
            saved = self.call("i64", "llvm.aarch64.get.fpcr")
            self.call("void", "llvm.aarch64.set.fpcr", f"i64 {self.emit(f'or i64 {saved}, {_ARM_FLUSH}')}")
            yield
            self.call("void", "llvm.aarch64.set.fpcr", f"i64 {saved}")
        else:
            yield
