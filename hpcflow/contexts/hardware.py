"""Giving one task more cores than its worker has, or only part of its GPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import threadpoolctl

from hpcflow.errors import DeviceError

THREAD_VARIABLES = ("HPCFLOW_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def use_threads(threads: int) -> None:
    """Set the size of this process's team: for the libraries that are loaded, those that will be, and subprocesses."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(threads)))
    # Once a thread has set OpenBLAS's limit, threadpoolctl silently ignores all others, a task's thread included.
    threadpoolctl.OpenBLASController.clear_controlling_thread(force=True)
    threadpoolctl.threadpool_limits(threads)
    threadpoolctl.OpenBLASController.clear_controlling_thread()


@contextmanager
def widened(threads: int, cores: Sequence[int]) -> Iterator[None]:
    """Let kernels, BLAS and OpenMP run `threads` threads, on these `cores` if the workers are pinned."""
    variables = {name: os.environ.pop(name) for name in THREAD_VARIABLES if name in os.environ}
    before = max((library["num_threads"] for library in threadpoolctl.threadpool_info()), default=1)
    own = os.sched_getaffinity(0) if cores else set()
    try:
        _pin_every_thread(set(cores))
        use_threads(threads)
        yield
    finally:
        use_threads(int(variables.get("HPCFLOW_THREADS", before)))
        for name in THREAD_VARIABLES:
            del os.environ[name]
        os.environ.update(variables)
        _pin_every_thread(own)


def _pin_every_thread(cores: set[int]) -> None:
    for thread in psutil.Process().threads() if cores else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


@contextmanager
def on_part_of_gpu(skip: int, count: int) -> Iterator[None]:
    """Make CuPy's current stream one that runs on `count` multiprocessors, after the first `skip` if both fit."""
    import cupy

    stream = _green_stream(skip, count)[0]
    cupy.cuda.get_current_stream().synchronize()  # the task's inputs may still be in the making there
    with stream:
        try:
            yield
        finally:
            stream.synchronize()


@functools.cache
def _green_stream(skip: int, count: int) -> tuple[Any, ...]:
    """A CuPy stream in a green context, and the objects that it must not outlive."""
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
    step = max(whole.min_partition_size, whole.coscheduled_alignment, 1)
    parts = _equal_parts(whole, -(-count // step) * step)
    green = device.create_context(ContextOptions(resources=[parts[-(-skip // count) % len(parts)]]))
    stream = green.create_stream()
    return cupy.cuda.ExternalStream(int(stream.handle)), stream, green


def _equal_parts(whole: Any, size: int) -> list[Any]:
    """As many parts of `size` multiprocessors as fit. Only parts from one and the same split are disjoint."""
    from cuda.core import SMResourceOptions

    for groups in range(whole.sm_count // size, 0, -1):
        with suppress(Exception):  # the card's clusters of multiprocessors may hold fewer than its total suggests
            if parts := whole.split(SMResourceOptions(count=[size] * groups))[0]:
                return list(parts)
    return [whole]
