"""The GPU back end: a form as CUDA C that needs no headers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import count

import numpy as np

from hpcflow.kernel.ir.form import BOOL, F16, F32, Form, Instruction, Type, walk
from hpcflow.kernel.ir.recorder import TraceError

WARP = 32

PRELUDE = """\
extern __shared__ __align__(16) unsigned char scratch[];
__device__ inline float widen(unsigned short h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f; }
__device__ inline unsigned short narrow(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
"""
"""The part of the source that only a GPU's compiler understands."""

_TEMPLATES = """\
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T item[N]; };
template <class To, class From> __device__ inline To bits(From x) { union { From a; To b; } u = {x}; return u.b; }
"""
_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "rint": "rint", "fma": "fma"}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}


def c_type(dtype: Type) -> str:
    if dtype.kind == "f":
        return {2: "unsigned short", 4: "float", 8: "double"}[dtype.itemsize]
    return "bool" if dtype == BOOL else ("signed " if dtype.kind == "i" else "unsigned ") + _INTEGERS[dtype.itemsize]


def entry(form: Form) -> str:
    return f"hpcflow_{form.name}"


def options(form: Form) -> tuple[str, ...]:
    """The compiler's options. It must not fuse operations by itself, so that results have the same bits as on a CPU."""
    return ("--std=c++17", "--fmad=false", f"--ftz={str(form.flush_denormals).lower()}")


def shared_bytes(form: Form) -> int:
    """A block's shared memory: its scratch, plus a word a thread if a permute reaches beyond a warp."""
    staged = not _in_warp(form) and any(op.name == "permute" for op in walk(form.body))
    return form.scratch_bytes + 8 * form.slots * form.lanes * staged


def cuda_source(form: Form, disjoint: bool = True) -> str:
    """The kernel, to follow `PRELUDE`. `disjoint` says that no written buffer overlaps another."""
    writer = _CudaWriter(form)
    writer.region(form.body, "  ")
    # Threads that synchronise see each other's stores, which `restrict` would deny.
    alone = disjoint and not any(op.name in ("sync", "atomic") for op in walk(form.body))

    def declare(k: int, dtype: Type, is_buffer: bool) -> str:
        pointer = f"{'' if k in form.written else ' const'}*{' __restrict__' * alone}"
        return f"{c_type(dtype)}{pointer * is_buffer} p{k}"

    threads = form.slots * form.lanes
    resident = f", {max(1, min(65536 // form.registers, 2048) // max(threads, 2 * WARP))}" if form.registers else ""
    parameters = ", ".join(declare(k, *parameter) for k, parameter in enumerate(form.parameters))
    header = f'extern "C" __global__ void __launch_bounds__({threads}{resident}) {entry(form)}({parameters}) {{'
    return "\n".join([_TEMPLATES, header, *writer.lines, "}", ""])


def _in_warp(form: Form) -> bool:
    return WARP % form.lanes == 0


def _literal(number: float, dtype: Type) -> str:
    if dtype.kind != "f":
        return f"(({c_type(dtype)}){int(number) % 2**64}ULL)"
    if dtype == F16 or not math.isfinite(number):
        word = np.dtype(f"u{dtype.itemsize}")
        return f"bits<{c_type(dtype)}>({_literal(dtype.type(number).view(word), word)})"
    return f"({number.hex()}{'f' * (dtype == F32)})"


class _CudaWriter:
    def __init__(self, form: Form) -> None:
        self.form, self.serial = form, count()
        self.lines: list[str] = []
        self.names: dict[Instruction, str] = {}

    def name(self, op: Instruction) -> str:
        if op.name == "const":
            return _literal(op.attr, op.type)
        if op.name == "scratch":
            return f"(scratch + {op.attr})"
        return f"p{op.attr}" if op.name == "param" else self.names[op]

    def region(self, ops: Sequence[Instruction], indent: str) -> None:
        for op in ops:
            self.names[op] = name = f"v{next(self.serial)}"
            if op.name in ("if", "for", "while"):
                self.control(op, indent)
                continue
            args = [self.name(arg) for arg in op.args]
            match op.name:
                case "var":
                    line = f"{c_type(op.type)} {name} = {args[0]};"
                case "set":
                    line = f"{args[0]} = {args[1]};"
                case "store":
                    line = f"{self.place(op, '')} = {args[2] if len(args) == 3 else '{{' + ', '.join(args[2:]) + '}}'};"
                case "load":
                    line = f"const auto {name} = {self.place(op, 'const ')};"
                case "pick":
                    choices = "".join(f"{args[0]} == {k} ? {buffer} : " for k, buffer in enumerate(args[2:], 1))
                    line = f"const auto {name} = {choices}{args[1]};"
                case "sync":
                    line = self.barrier(op.attr)
                case "permute" if not _in_warp(self.form):
                    words, barrier = (
                        f"(({c_type(op.type)}*)(scratch + {self.form.scratch_bytes}))",
                        self.barrier("lanes"),
                    )
                    line = (
                        f"{words}[threadIdx.x] = {args[0]}; {barrier} const auto {name} = {words}[{args[1]}]; {barrier}"
                    )
                case "prefetch" | "pause":
                    continue
                case _:
                    line = f"const {c_type(op.type)} {name} = {self.expression(op, args)};"
            self.lines.append(indent + line)

    def control(self, op: Instruction, indent: str) -> None:
        inside = indent + "  "
        if op.name == "while":
            self.lines.append(f"{indent}while (true) {{")
            self.region(op.other, inside)
            self.lines.append(f"{inside}if (!{self.name(op.args[0])}) break;")
        elif op.name == "for":
            i, start, stop, step = map(self.name, (op, *op.args))
            self.lines.append(f"{indent}for (long long {i} = {start}; {i} < {stop}; {i} += {step}) {{")
        else:
            self.lines.append(f"{indent}if ({self.name(op.args[0])}) {{")
        self.region(op.body, inside)
        if op.name == "if" and op.other:
            self.lines.append(f"{indent}}} else {{")
            self.region(op.other, inside)
        self.lines.append(f"{indent}}}")

    def place(self, op: Instruction, const: str) -> str:
        element = c_type(op.type)
        address = f"(({const}{element}*){self.name(op.args[0])} + {self.name(op.args[1])} + {op.attr.offset})"
        return f"*{address}" if op.attr.length == 1 else f"*({const}Pack<{element}, {op.attr.length}>*){address}"

    def row_mask(self) -> str:
        """The threads of this warp that are in this thread's row."""
        return f"{2**self.form.lanes - 1}u << (threadIdx.x & {WARP - self.form.lanes})"

    def barrier(self, among: str) -> str:
        if among == "lanes" and _in_warp(self.form):
            return f"__syncwarp({self.row_mask()});"
        if among == "lanes" and self.form.slots > 1:
            raise TraceError(
                f"inside a middle level, a GPU can sync 1, 2, 4, 8, 16 or 32 threads, not {self.form.lanes}"
            )
        return "__syncthreads();"

    def expression(self, op: Instruction, args: list[str]) -> str:
        kind, lanes = c_type(op.type), self.form.lanes
        if op.name in ("add", "sub", "mul", "shl") and op.type.kind == "i" and op.type.itemsize == 4:
            return f"(int)((unsigned){args[0]} {_OPERATORS[op.name]} (unsigned){args[1]})"  # Wraps, as on a CPU.
        if op.name in _OPERATORS:
            return f"{args[0]} {_OPERATORS[op.name]} {args[1]}"
        if op.name in _FUNCTIONS or op.name == "call":
            return f"{_FUNCTIONS.get(op.name, op.attr)}{'f' * (op.type == F32)}({', '.join(args)})"
        match op.name:
            case "group":
                return "blockIdx.x"
            case "slot":
                return f"threadIdx.x / {lanes}"
            case "lane":
                return f"threadIdx.x % {lanes}"
            case "get" | "uniform" | "opaque":
                return args[0]
            case "item":
                return f"{args[0]}.item[{op.attr}]"
            case "neg":
                return f"-{args[0]}"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "cast":
                return (
                    f"{'narrow' if op.type == F16 else 'widen' if op.args[0].type == F16 else f'({kind})'}({args[0]})"
                )
            case "bitcast":
                return f"bits<{kind}>({args[0]})"
            case "permute":
                return f"__shfl_sync({self.row_mask()}, {args[0]}, {args[1]}, {lanes})"
            case "atomic":
                word = "unsigned long long" if op.type.kind != "f" and op.type.itemsize == 8 else kind
                add = f"atomicAdd(({word}*){args[0]} + {args[1]}, ({word}){args[2]})"
                return f"[&] {{ __threadfence(); const {kind} old = {add}; __threadfence(); return old; }}()"
        raise AssertionError(op.name)
