"""Compiling CUDA C with NVRTC, which needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cuda.bindings import nvrtc

from hpcflow.kernel.cuda.codegen import PRELUDE, cuda_source, options
from hpcflow.kernel.ir.form import Form


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    registers: int
    spilled_bytes: int


def compile_cuda(form: Form, architecture: str, disjoint: bool = True) -> Binary:
    """Compile for an architecture such as "sm_90"."""
    return compile_source(PRELUDE + cuda_source(form, disjoint), options(form), architecture)


def compile_source(source: str, given: Sequence[str], architecture: str) -> Binary:
    flags = [flag.encode() for flag in (*given, f"--gpu-architecture={architecture}", "--ptxas-options=-v")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(f"NVRTC could not compile a kernel for {architecture}:\n{log.decode()}")
        nvrtc.nvrtcGetCUBIN(program, cubin := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, spilled = (
        re.findall(pattern, log) for pattern in (rb"Used (\d+) registers", rb"(\d+) bytes spill stores")
    )
    return Binary(bytes(cubin), max(map(int, registers), default=0), sum(map(int, spilled)))


def version() -> tuple[int, ...]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def capabilities() -> list[int]:
    """The compute capabilities that it compiles for, such as 90 for sm_90."""
    return list(nvrtc.nvrtcGetSupportedArchs()[1])
