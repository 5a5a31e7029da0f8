"""The arithmetic of a form, as LLVM IR text.

A value whose lanes are equal or evenly spaced is held as one scalar. Any other is "wide", and is held as a vector.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection
from itertools import count

import numpy as np

from hpcflow.kernel.ir.form import BOOL, F16, F32, I32, I64, Form, Instruction, Type
from hpcflow.kernel.ir.lane_strides import Strides

# By the operands' kind: real, signed, unsigned.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint", "fma": "fma"}
_REALS = {2: "half", 4: "float", 8: "double"}
_WORD_PERMUTATIONS = {8: ("+avx2", "llvm.x86.avx2.permd"), 16: ("+avx512f", "llvm.x86.avx512.permvar.si.512")}
"""By the 32-bit words of a vector: the feature that has an instruction to permute them, and its intrinsic."""


def scalar_type(dtype: Type) -> str:
    return "i1" if dtype == BOOL else _REALS[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"


def _literal(number: float, dtype: Type) -> str:
    if dtype == F16:
        return f"0xH{np.float16(number).view(np.uint16):04X}"
    return "0x" + struct.pack(">d", number).hex() if dtype.kind == "f" else str(int(number))


def _conversion(source: Type, target: Type) -> str:
    if "f" in (source.kind, target.kind):
        if source.kind == target.kind:
            return "fpext" if target.itemsize > source.itemsize else "fptrunc"
        return {"if": "sitofp", "uf": "uitofp", "bf": "uitofp", "fi": "fptosi", "fu": "fptoui"}[
            source.kind + target.kind
        ]
    if target.itemsize > source.itemsize or source == BOOL:
        return "sext" if source.kind == "i" else "zext"
    return "trunc" if target.itemsize < source.itemsize else "bitcast"


class ValueWriter:
    def __init__(self, form: Form, features: Collection[str]) -> None:
        self.lanes, self.strides, self.features = form.lanes, Strides(form), features
        self.lines: list[str] = []
        self.declarations: dict[str, str] = {}
        self.names: dict[Instruction, str] = {}
        self.serial = count()

    def emit(self, instruction: str) -> str:
        name = f"%v{next(self.serial)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, function: str, *args: str) -> str:
        """Call and declare a function. Each argument is its type, a space and its name."""
        types = (arg[: arg.index(">") + 1] if arg[0] == "<" else arg.split()[0] for arg in args)
        self.declarations.setdefault(function, f"declare {result} @{function}({', '.join(types)})")
        instruction = f"call {result} @{function}({', '.join(args)})"
        if result != "void":
            return self.emit(instruction)
        self.lines.append(f"  {instruction}")
        return ""

    def type(self, dtype: Type, wide: bool = True) -> str:
        return f"<{self.lanes} x {scalar_type(dtype)}>" if wide else scalar_type(dtype)

    def suffix(self, dtype: Type, wide: bool = True) -> str:
        """How an intrinsic's name spells a type."""
        return f"v{self.lanes}" * wide + (f"f{8 * dtype.itemsize}" if dtype.kind == "f" else scalar_type(dtype))

    def is_wide(self, op: Instruction) -> bool:
        return self.strides[op] is None

    def name(self, op: Instruction) -> str:
        """A value as it is held: a vector if it is wide, or else the first lane's."""
        if op.name == "const":
            return _literal(op.attr, op.type)
        return f"%p{op.attr}" if op.name == "param" else self.names[op]

    def vector(self, op: Instruction) -> str:
        stride, wide, narrow = self.strides[op], self.type(op.type), scalar_type(op.type)
        if stride is None:
            return self.name(op)
        first = self.emit(f"insertelement {wide} poison, {narrow} {self.name(op)}, i32 0")
        same = self.emit(f"shufflevector {wide} {first}, {wide} poison, {self.type(I32)} zeroinitializer")
        steps = ", ".join(f"{narrow} {lane * stride}" for lane in range(self.lanes if stride else 0))
        return self.emit(f"add {wide} {same}, <{steps}>") if stride else same

    def operand(self, op: Instruction, wide: bool) -> str:
        return self.vector(op) if wide else self.name(op)

    def typed(self, op: Instruction, wide: bool) -> str:
        return f"{self.type(op.type, wide)} {self.operand(op, wide)}"

    def in_lane(self, op: Instruction, lane: int) -> str:
        stride = self.strides[op]
        if period := self.strides.period(op):
            if op.name == "and":
                return str(lane % period)
            return self.emit(f"add {scalar_type(op.type)} {', '.join(self.in_lane(arg, lane) for arg in op.args)}")
        if stride is None:
            return self.emit(f"extractelement {self.typed(op, True)}, i32 {lane}")
        return self.emit(f"add {self.typed(op, False)}, {lane * stride}") if lane * stride else self.name(op)

    def by_lane(self, dtype: Type, element: Callable[[int], str]) -> str:
        vector = "poison"
        for lane in range(self.lanes):
            value = f"{scalar_type(dtype)} {element(lane)}"
            vector = self.emit(f"insertelement {self.type(dtype)} {vector}, {value}, i32 {lane}")
        return vector

    def arithmetic(self, op: Instruction) -> str:
        wide, args = self.is_wide(op), op.args
        result = self.type(op.type, wide)
        if op.name in _BINARY:
            instruction = _BINARY[op.name][{"f": 0, "i": 1}.get(args[0].type.kind, 2)]
            return self.emit(f"{instruction} {self.typed(args[0], wide)}, {self.operand(args[1], wide)}")
        if op.name in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[op.name]}.{self.suffix(op.type, wide)}"
            return self.call(result, function, *(self.typed(arg, wide) for arg in args))
        match op.name:
            case "group" | "slot":
                return f"%{op.name}"
            case "lane":
                return "0"
            case "neg":
                return self.emit(f"fneg {self.typed(args[0], wide)}")
            case "select":
                choices = ", ".join(self.typed(arg, wide) for arg in args[1:])
                return self.emit(f"select {self.typed(args[0], self.strides[args[0]] != 0)}, {choices}")
            case "cast" | "bitcast":
                instruction = _conversion(args[0].type, op.type) if op.name == "cast" else "bitcast"
                converted = self.emit(f"{instruction} {self.typed(args[0], wide)} to {result}")
                # A NaN gives poison, which would let the optimiser drop the check of an index made from it.
                return self.emit(f"freeze {result} {converted}") if instruction.startswith("fpto") else converted
            case "pick":
                chosen = self.name(args[1])
                for k, buffer in enumerate(args[2:], 1):
                    wanted = self.emit(f"icmp eq i64 {self.name(args[0])}, {k}")
                    chosen = self.emit(f"select i1 {wanted}, ptr {self.name(buffer)}, ptr {chosen}")
                return chosen
            case "opaque":
                return self.emit(f'call i64 asm sideeffect "", "=r,0"(i64 {self.name(args[0])})')
            case "uniform":
                return self.in_lane(args[0], 0)
            case "permute":
                return self._permuted(op)
            case "call":
                real, function = scalar_type(op.type), op.attr + "f" * (op.type == F32)
                return self._each(
                    op, lambda k: self.call(real, function, *(f"{real} {self.in_lane(x, k)}" for x in args))
                )
        raise AssertionError(op.name)

    def _permuted(self, op: Instruction) -> str:
        """LLVM often misses that lanes which are picked one by one make a permutation, and goes through memory."""
        (value, source), per_lane = op.args, op.type.itemsize // 4
        whole, words = self.typed(value, True), f"<{self.lanes * per_lane} x i32>"
        feature, intrinsic = _WORD_PERMUTATIONS.get(self.lanes * per_lane, ("none", ""))
        if feature not in self.features or not self.is_wide(source):
            return self._each(op, lambda k: self.emit(f"extractelement {whole}, i32 {self.in_lane(source, k)}"))
        picks = self.name(source)
        if per_lane == 2:  # Lane k is the words 2 k and 2 k + 1.
            pairs = self.type(I64)
            picks = self.emit(f"zext {self.typed(source, True)} to {pairs}")
            picks = self.emit(f"mul {pairs} {picks}, splat (i64 {2 + (2 << 32)})")
            picks = self.emit(f"add {pairs} {picks}, splat (i64 {1 << 32})")
            picks = self.emit(f"bitcast {pairs} {picks} to {words}")
        moved = self.call(words, intrinsic, f"{words} {self.emit(f'bitcast {whole} to {words}')}", f"{words} {picks}")
        return self.emit(f"bitcast {words} {moved} to {self.type(op.type)}")

    def _each(self, op: Instruction, element: Callable[[int], str]) -> str:
        return self.by_lane(op.type, element) if self.is_wide(op) else element(0)
