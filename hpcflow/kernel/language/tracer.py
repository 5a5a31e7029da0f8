"""Running a kernel once, to record its form."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import numpy as np

from hpcflow.kernel.arrays import is_array
from hpcflow.kernel.ir.form import I64, Form, Instruction, Parameter, Type
from hpcflow.kernel.ir.hardware_mapping import HardwareMapping
from hpcflow.kernel.ir.recorder import TraceError, recording
from hpcflow.kernel.ir.values import Value, as_value
from hpcflow.kernel.language.buffers import Buffer
from hpcflow.kernel.language.complex import Complex
from hpcflow.kernel.language.statements import when
from hpcflow.kernel.language.thread import Thread

Kernel: TypeAlias = Callable[..., None]
Signature: TypeAlias = "tuple[Parameter | Signature | None, ...]"

_SCALARS: dict[type, Parameter] = {kind: Parameter(np.dtype(kind), False) for kind in (bool, int, float, complex)}


def flatten(args: Sequence[Any], leaves: list[Any]) -> Signature:
    """The types of a launch's arguments. Their values go to `leaves`, a complex number as two reals."""
    signature: list[Any] = []
    for arg in args:
        if arg is None:
            signature.append(None)
        elif is_array(arg):
            signature.append(Parameter(arg.dtype, True))
            leaves.append(arg)
        elif type(arg) in _SCALARS or isinstance(arg, np.number | np.bool_):
            signature.append(parameter := _SCALARS.get(type(arg)) or Parameter(arg.dtype, False))
            leaves.extend((arg.real, arg.imag) if parameter.type.kind == "c" else (arg,))
        elif isinstance(arg, tuple | list):
            signature.append(flatten(arg, leaves))
        else:
            raise TraceError(
                f"a kernel's positional arguments are arrays, numbers, None and tuples of them, but got {arg!r}: "
                "pass what is fixed while tracing by keyword"
            )
    return tuple(signature)


def trace(
    kernel: Kernel, mapping: HardwareMapping, lockstep: bool, signature: Signature, static: dict[str, Any]
) -> Form:
    """Record `kernel(thread, *args, **static)`. The form's last two parameters are the outer width and scratch."""
    form = Form(re.sub(r"\W", "_", getattr(kernel, "__name__", "kernel"), flags=re.ASCII), mapping.slots, mapping.lanes)

    def parameter(dtype: Type, is_buffer: bool) -> Instruction:
        if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative or (dtype == "f2" and not is_buffer):
            raise TraceError(f"a kernel cannot take an argument of type {dtype}")
        form.parameters.append(Parameter(dtype, is_buffer))
        return Instruction("param", dtype, attr=len(form.parameters) - 1)

    def arguments(types: Signature) -> Iterator[Any]:
        for item in types:
            if not isinstance(item, Parameter):
                yield None if item is None else tuple(arguments(item))
                continue
            is_complex, part = item.type.kind == "c", np.zeros((), item.type).real.dtype
            if item.is_buffer:
                yield Buffer(parameter(part, True), is_complex)
            else:
                parts = [Value(parameter(part, False)) for _ in range(1 + is_complex)]
                yield Complex(*parts) if is_complex else parts[0]

    with recording(form):
        args = list(arguments(signature))
        thread = Thread.begin(mapping, Value(parameter(I64, False)), parameter(I64, True), lockstep)
        with when(thread.rank < thread.size) if mapping.per_group > 1 else nullcontext():
            kernel(thread, *args, **static)
    return form


def result_of(function: Callable[..., Any], *types: Type) -> Type:
    """The type that a function of traced numbers gives."""
    with recording(Form("result", 1, 1)):
        return as_value(function(*(Value(Instruction("param", dtype, attr=k)) for k, dtype in enumerate(types)))).dtype
