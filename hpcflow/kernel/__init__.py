"""Kernels: Python functions over traced numbers, compiled for SIMD cores and for GPUs."""

from hpcflow.kernel import functions
from hpcflow.kernel.arrays import Array, to_host
from hpcflow.kernel.backends import get_device
from hpcflow.kernel.checked_launch import OutOfBounds, launch
from hpcflow.kernel.device import Device
from hpcflow.kernel.ir.hierarchy import Spec, con, hw_scope, mem, par
from hpcflow.kernel.ir.recorder import TraceError
from hpcflow.kernel.ir.values import Value, constant, fma, select
from hpcflow.kernel.language.buffers import Buffer, pick
from hpcflow.kernel.language.complex import Complex
from hpcflow.kernel.language.statements import (
    Var,
    choose,
    flush_denormals,
    limit_registers,
    loop,
    loop_while,
    otherwise,
    when,
)
from hpcflow.kernel.language.thread import Thread
from hpcflow.kernel.tuner import tune

__all__ = [
    "Array",
    "Buffer",
    "Complex",
    "Device",
    "OutOfBounds",
    "Spec",
    "Thread",
    "TraceError",
    "Value",
    "Var",
    "choose",
    "con",
    "constant",
    "flush_denormals",
    "fma",
    "functions",
    "get_device",
    "hw_scope",
    "launch",
    "limit_registers",
    "loop",
    "loop_while",
    "mem",
    "otherwise",
    "par",
    "pick",
    "select",
    "to_host",
    "tune",
    "when",
]
