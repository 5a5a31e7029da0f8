"""Launching a user's kernel: on the device that its arrays are on, with every index checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache, wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import HpcflowError, InputError
from hpcflow.kernel.arrays import is_array, on_gpu, to_host
from hpcflow.kernel.backends import get_device
from hpcflow.kernel.device import Device
from hpcflow.kernel.ir.form import Instruction
from hpcflow.kernel.ir.hierarchy import Spec
from hpcflow.kernel.ir.recorder import TraceError
from hpcflow.kernel.ir.values import Operand, Value, as_index, constant, select
from hpcflow.kernel.language.buffers import Buffer
from hpcflow.kernel.language.python_guards import outer_values
from hpcflow.kernel.language.statements import choose, step_check, when
from hpcflow.kernel.language.thread import Thread
from hpcflow.kernel.language.tracer import Kernel
from hpcflow.kernel.tuner import tune

_WIDTHS = (256, 128, 512)
_TUNED_BYTES = 2**28
"""Tuning runs on copies of the arrays, so beyond this size the first width is taken."""


class OutOfBounds(HpcflowError, IndexError):
    """A kernel reached outside an array. The access was not made."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Guarded(Buffer):
    """A buffer that touches only the positions from `start` to `stop`.

    An access outside them is skipped, and sets this array's pair in `faults` to 1 and the index.
    """

    start: Value | int
    stop: Value | int
    faults: Buffer
    others: tuple[tuple[Value, Instruction], ...] = ()
    """After a `pick`, the other arrays that may have been chosen, each with the condition under which it was."""

    def load(self, index: Operand, length: int) -> list[Value]:
        return self._guard(index, length, lambda array: Buffer.load(array, index, length))

    def store(self, index: Operand, values: Sequence[Operand], stream: bool = False) -> None:
        def access(array: Buffer) -> list[Value]:
            Buffer.store(array, index, values, stream)
            return []

        self._guard(index, len(values), access, gives=0)

    def atomic_add(self, index: Operand, value: Operand) -> Value:
        return self._guard(index, 1, lambda array: [Buffer.atomic_add(array, index, value)])[0]

    def _among(self, buffers: Sequence[Any], index: Value) -> Buffer:
        own = Value(index.op.args[0])  # The index before it was made uniform, as each thread may have its own.
        stop = sum(select(own == k, buffer.stop, 0) for k, buffer in enumerate(buffers))
        return replace(self, stop=stop, others=tuple((own == k, b.op) for k, b in enumerate(buffers) if k))

    def _guard(
        self, index: Operand, length: int, access: Callable[[Buffer], list[Value]], gives: int | None = None
    ) -> list[Value]:
        position = self._position(index)

        def refuse() -> list[Value]:
            self.faults[0], self.faults[1] = 1, (position - self.start) // (1 + self.is_complex)
            return [constant(0, self.dtype)] * (length if gives is None else gives)

        def among(others: Sequence[tuple[Value, Instruction]]) -> list[Value]:
            if not others:
                return access(self)
            (chosen, op), *rest = others
            return choose(chosen, lambda: access(replace(self, op=op)), lambda: among(rest))

        return choose((position >= self.start) & (position <= self.stop - length), lambda: among(self.others), refuse)


def _guarded(buffer: Buffer, reals: Value | int, faults: Buffer) -> Buffer:
    start = 0 if buffer.base is None else buffer.base
    return _Guarded(**vars(buffer), start=start, stop=start + reals, faults=faults)


@dataclass(frozen=True, eq=False, kw_only=True)
class _GuardedThread(Thread):
    faults: Buffer

    def storage(self, level: int = 0, dtype: DTypeLike = np.float64) -> Buffer:
        buffer = Thread.storage(self, level, dtype)
        return _guarded(buffer, self._level(level).memory // buffer.dtype.itemsize, self.faults)


def _each_array(args: Sequence[Any], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The arguments, with a function applied to each array or buffer."""
    return tuple(
        _each_array(arg, change)
        if isinstance(arg, tuple | list)
        else change(arg)
        if is_array(arg) or isinstance(arg, Buffer)
        else arg
        for arg in args
    )


def _array_names(kernel: Kernel, args: Sequence[Any]) -> list[str]:
    """What the kernel calls each array among its arguments, such as x or pair[1]."""

    def within(name: str, arg: Any) -> list[str]:
        if isinstance(arg, tuple | list):
            return [found for k, item in enumerate(arg) for found in within(f"{name}[{k}]", item)]
        return [name] * is_array(arg)

    arguments = inspect.signature(kernel).bind_partial(None, *args).arguments
    return [found for name, arg in arguments.items() for found in within(name, arg)]


@lru_cache(256)
def _checking(kernel: Kernel, _outer: Hashable) -> Kernel:
    """The kernel with guarded arrays and loop steps.

    `_outer` has the globals and closure values that the kernel reads. When they change, this gives a new function,
    which is traced again.
    """

    @wraps(kernel)
    def checked(thread: Thread, faults: Buffer, sizes: Sequence[Value], /, *args: Any, **static: Hashable) -> None:
        arrays: Iterator[tuple[int, Value]] = enumerate(sizes, 1)

        def guard(buffer: Buffer) -> Buffer:
            number, size = next(arrays)
            return _guarded(buffer, size * (1 + buffer.is_complex), faults.at(2 * number))

        def positive(step: Value) -> Value:
            """Record a step below 1 as a fault, and replace it by one so large that the loop ends at once."""
            note, step = faults.at(2 * (1 + len(sizes))), as_index(step)
            with when(step < 1):
                note[0], note[1] = 1, step
            return select(step < 1, 2**62, step)

        guarded = _GuardedThread(*(getattr(thread, field.name) for field in fields(thread)), faults=faults)
        token = step_check.set(positive)
        try:
            kernel(guarded, *_each_array(args, guard), **static)
        finally:
            step_check.reset(token)

    return checked


def launch(kernel: Kernel, spec: Spec, /, *args: Any, **static: Hashable) -> None:
    """Run `kernel(thread, *args, **static)` on the GPU if the arrays are CuPy's, and else on the CPU."""
    arrays: list[Any] = []
    _each_array(args, arrays.append)
    launch_on(get_device("gpu" if any(map(on_gpu, arrays)) else "cpu"), kernel, spec, *args, **static)


def launch_on(device: Device, kernel: Kernel, spec: Spec, /, *args: Any, **static: Hashable) -> None:
    """As `Device.launch`, but checks indices and loops' steps, and on a GPU tunes an innermost width of 0."""
    arrays: list[Any] = []
    _each_array(args, arrays.append)
    name = getattr(kernel, "__name__", "the kernel")
    for number, array in enumerate(arrays):
        if not array.flags.c_contiguous:
            which = _array_names(kernel, args)[number]
            raise TraceError(f"the array {which} of {name} is not C-contiguous: pass a contiguous copy")
    for keyword, value in static.items():
        if not isinstance(value, Hashable):
            raise TraceError(f"keywords are fixed while tracing, but {keyword} can change: pass it by position")
    faults, sizes = device.zeros((2 + len(arrays), 2), np.int64), [array.size for array in arrays]

    def run(shaped: Spec, given: Sequence[Any]) -> None:
        device.launch(_checking(kernel, outer_values(kernel)), shaped, faults, sizes, *given, **static)

    # With no memory to size and no way to synchronise, a kernel cannot depend on its width.
    free = spec.depth == 2 and not any(level.memory or level.synchronizable for level in spec.levels)
    if device.kind == "gpu" and free and not spec.static_width(1) and sum(a.nbytes for a in arrays) <= _TUNED_BYTES:
        key = getattr(kernel, "__qualname__", ""), [size.bit_length() for size in sizes]
        spec = tune(
            device, key, [spec.with_width(1, w) for w in _WIDTHS], lambda s: run(s, _each_array(args, device.copy))
        )
        faults.fill(0)
    run(spec, args)
    *accesses, (stuck, step) = to_host(faults)
    if stuck:
        raise InputError(f"a loop's step must be positive, but one in {name} was {step}")
    for number, (reached, index) in enumerate(accesses):
        if reached:
            where = (
                f"its array {_array_names(kernel, args)[number - 1]}, which has {sizes[number - 1]} elements"
                if number
                else "its scratch memory"
            )
            raise OutOfBounds(f"{name} used index {index} of {where}")
