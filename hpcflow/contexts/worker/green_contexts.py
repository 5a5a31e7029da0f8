"""Running a task on part of its worker's GPU, in a CUDA green context."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hpcflow.contexts.rules.state.records import GPU_SLICE
from hpcflow.errors import DeviceError


@contextmanager
def on_part_of_gpu(first: int, count: int) -> Iterator[None]:
    """Make CuPy's current stream one that runs on `count` multiprocessors, from the slice `first` on if they fit."""
    import cupy

    stream = _green_stream(first, count)[0]
    cupy.cuda.get_current_stream().synchronize()  # That stream may still be computing the task's inputs.
    with stream:
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _green_stream(first: int, count: int) -> tuple[Any, ...]:
    """A CuPy stream in a green context, followed by the objects that must be kept alive for it."""
    import cupy

    try:
        from cuda.core import ContextOptions, Device
    except ImportError:
        raise DeviceError("A context with `multiprocessors` needs cuda-core 1.0 or later on its workers.") from None
    device = Device(cupy.cuda.runtime.getDevice())
    device.set_current()
    whole = device.resources.sm
    if count > whole.sm_count:
        raise DeviceError(f"The context asks for {count} multiprocessors, and {device.name} has {whole.sm_count}.")
    slices, wanted = _slices(device), math.ceil(count / GPU_SLICE)
    first = min(first, len(slices) - wanted)
    resources = slices[first : first + wanted] if first >= 0 else [whole]
    green = device.create_context(ContextOptions(resources=resources))
    stream = green.create_stream()
    return cupy.cuda.ExternalStream(int(stream.handle)), stream, green


@functools.cache
def _slices(device: Any) -> list[Any]:
    """The card's multiprocessors in slices. It is split only once, as only the parts of one split can be joined."""
    from cuda.core import SMResourceOptions

    whole, refusal = device.resources.sm, "it has too few"
    # The card's clusters may hold fewer slices than its total suggests. CUDA 13.1 then refuses, and 12 gives fewer.
    for groups in range(whole.sm_count // GPU_SLICE, 0, -1):
        try:
            return list(whole.split(SMResourceOptions(count=[GPU_SLICE] * groups))[0])
        except Exception as error:  # cuda-core does not export its error's class
            refusal = str(error)
    raise DeviceError(f"The multiprocessors of {device.name} cannot be divided: {refusal}. Leave that setting out.")
