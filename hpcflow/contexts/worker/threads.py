"""Setting how many threads a worker's kernels, BLAS and OpenMP use, and giving one task more."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil
import threadpoolctl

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
