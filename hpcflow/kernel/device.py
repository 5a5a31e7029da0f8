"""A device: somewhere to keep arrays and to launch kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel.arrays import Array
from hpcflow.kernel.ir.form import Form
from hpcflow.kernel.ir.hardware_mapping import HardwareMapping, map_levels
from hpcflow.kernel.ir.hierarchy import Spec
from hpcflow.kernel.ir.recorder import TraceError
from hpcflow.kernel.language.thread import BARRIER_BYTES
from hpcflow.kernel.language.tracer import Kernel, Signature, flatten, trace

_recording: ContextVar[list[Callable[[], None]] | None] = ContextVar("recording", default=None)


class CompiledKernel(Protocol):
    @property
    def resident_groups(self) -> int:
        """How many groups of threads can run on the device at once."""

    def __call__(self, groups: int, arguments: Sequence[Any]) -> None:
        """Run, given an address for each buffer and a number for each scalar."""


@dataclass
class _Traced:
    form: Form
    buffers: list[int]
    compiled: dict[bool, CompiledKernel]


class Device(ABC):
    """The cores that a worker may use, or a GPU.

    `kind` is "cpu" or "gpu", `xp` is NumPy or CuPy, and `name` tells models apart. `vector_bytes` is the width of a
    SIMD register, or what a warp loads at once.
    """

    kind: str
    name: str
    xp: ModuleType
    threads: int
    vector_bytes: int
    default_lanes: int

    def __init__(self) -> None:
        self._map = lru_cache(4096)(lambda spec: map_levels(spec, self.default_lanes, self.kind == "cpu"))
        self._trace = lru_cache(1024)(self._trace_anew)

    def lanes(self, dtype: DTypeLike) -> int:
        """How many of a type fill a vector register, or a warp."""
        return self.vector_bytes // np.dtype(dtype).itemsize if self.kind == "cpu" else 32

    @abstractmethod
    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """A new array that starts on a cache line."""

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        array = self.empty(shape, dtype)
        array.fill(0)
        return array

    @abstractmethod
    def asarray(self, array: Array) -> Array:
        """An array on this device, aligned and C-contiguous: the same one if it already is."""

    def copy(self, array: Array) -> Array:
        copied = self.empty(array.shape, array.dtype)
        copied[...] = self.asarray(array)
        return copied

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the kernels that were launched."""

    @abstractmethod
    def aside(self, launches: Callable[[], None]) -> Callable[[], object]:
        """Start `launches` on another thread or stream. Call the result before any work that must follow them."""

    @abstractmethod
    def memory(self) -> int:
        """The device's memory in bytes."""

    def reach(self) -> tuple[str, frozenset[str]]:
        """A card's PCI address, and those of the cards whose memory this process could map. A CPU has neither."""
        return "", frozenset()

    @abstractmethod
    def address(self, array: Array) -> int: ...

    @abstractmethod
    def _compile(self, form: Form, disjoint: bool, cooperative: bool) -> CompiledKernel: ...

    def launch(self, kernel: Kernel, spec: Spec, /, *args: Any, **static: Hashable) -> None:
        """Run `kernel(thread, *args, **static)` in every thread of a hierarchy.

        Positional arguments are arrays, numbers, None and tuples of them. Keywords are fixed while tracing.
        The kernel is compiled once for each set of types, keywords and inner widths. No index is checked.
        """
        run = self.bind(kernel, spec, *args, **static)
        if (recording := _recording.get()) is not None:
            recording.append(run)
        run()

    def bind(self, kernel: Kernel, spec: Spec, /, *args: Any, **static: Hashable) -> Callable[[], None]:
        """Check and compile a launch, and return a function that makes it, as often as it is called."""
        mapping, outer = self._map(spec)
        leaves: list[Any] = []
        keywords = tuple((name, type(value), value) for name, value in static.items())
        traced = self._trace(kernel, mapping, flatten(args, leaves), keywords)
        arguments, disjoint = self._addresses(traced, leaves)
        if (compiled := traced.compiled.get(disjoint)) is None:
            compiled = traced.compiled[disjoint] = self._compile(traced.form, disjoint, mapping.cooperative)
        outer = outer or compiled.resident_groups * mapping.per_group
        groups, scratch_bytes = -(-outer // mapping.per_group), sum(mapping.global_memory())
        if scratch_bytes or mapping.cooperative:
            leaves.append(self.zeros(BARRIER_BYTES + scratch_bytes, np.uint8))
        arguments += [outer, self.address(leaves[-1]) if scratch_bytes or mapping.cooperative else 0]

        def run(_keep_alive: list[Any] = leaves) -> None:
            compiled(groups, arguments)

        return run

    @contextmanager
    def recording(self) -> Iterator[list[Callable[[], None]]]:
        """Collect the launches that this thread makes meanwhile, for `replayer`."""
        token = _recording.set(launches := list[Callable[[], None]]())
        try:
            yield launches
        finally:
            _recording.reset(token)

    def replayer(self, launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
        """A function that makes the recorded launches again, as cheaply as this device can."""

        def replay() -> None:
            for launch in launches:
                launch()

        return replay

    def _trace_anew(
        self, kernel: Kernel, mapping: HardwareMapping, signature: Signature, keywords: tuple[Any, ...]
    ) -> _Traced:
        form = trace(kernel, mapping, self.kind == "cpu", signature, {name: value for name, _, value in keywords})
        return _Traced(form, [k for k, parameter in enumerate(form.parameters[:-1]) if parameter.is_buffer], {})

    def _addresses(self, traced: _Traced, leaves: list[Any]) -> tuple[list[Any], bool]:
        """The arguments with an address for each array, and whether the written arrays overlap no other."""
        form, arguments = traced.form, leaves.copy()
        for k in traced.buffers:
            if not leaves[k].flags.c_contiguous:
                raise TraceError(f"array {k} of {form.name} is not C-contiguous: pass a contiguous copy")
            arguments[k] = self.address(leaves[k])
        disjoint = True
        for k in form.written.intersection(traced.buffers):
            if not getattr(leaves[k].flags, "writeable", True):
                raise TraceError(f"{form.name} writes to array {k}, which is read-only: pass a copy")
            if k in form.streamed and arguments[k] % 64:
                raise TraceError(f"{form.name} streams to array {k}, which is not aligned: make it with device.empty")
            start, stop = arguments[k], arguments[k] + leaves[k].nbytes
            for other in traced.buffers:
                if other != k and arguments[other] < stop and start < arguments[other] + leaves[other].nbytes:
                    disjoint = False
        return arguments, disjoint
