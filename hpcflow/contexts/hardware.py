"""Giving one task more cores than its worker has, or only part of its GPU."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import threadpoolctl

from hpcflow.errors import DeviceError


@contextmanager
def widened(threads: int, cores: Sequence[int]) -> Iterator[None]:
    """Let BLAS and OpenMP run `threads` threads, on these `cores` if the workers are pinned."""
    with ExitStack() as stack:
        if cores:
            stack.callback(_pin_every_thread, os.sched_getaffinity(0))
            _pin_every_thread(set(cores))
        stack.enter_context(threadpoolctl.threadpool_limits(threads))
        for name in THREAD_VARIABLES:  # for the programs that the task starts
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = str(threads)
        try:
            loaded = {library["filepath"] for library in threadpoolctl.threadpool_info()}
            yield
        finally:
            controller = threadpoolctl.ThreadpoolController()
            late = [library["filepath"] for library in controller.info() if library["filepath"] not in loaded]
            stack.close()
            if late and "HPCFLOW_THREADS" in os.environ:  # what the task loaded took its size from the variables
                controller.select(filepath=late).limit(limits=int(os.environ["HPCFLOW_THREADS"]))


THREAD_VARIABLES = ("HPCFLOW_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def _pin_every_thread(cores: set[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
