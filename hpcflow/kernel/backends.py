"""Choosing a back end. Each is imported on first use, so that commands which launch nothing never load LLVM or CUDA."""

import os
from functools import cache

from hpcflow.errors import InputError
from hpcflow.kernel.device import Device


@cache
def get_device(kind: str = "cpu", threads: int | None = None) -> Device:
    """This process's "cpu" or "gpu". A CPU uses `threads` threads, by default HPCFLOW_THREADS or else one."""
    if kind == "gpu":
        from hpcflow.kernel.cuda.gpu import Gpu

        return Gpu()
    if kind != "cpu":
        raise InputError(f"a device is 'cpu' or 'gpu', not {kind!r}")
    from hpcflow.kernel.llvm.cpu import Cpu

    return Cpu(threads or int(os.environ.get("HPCFLOW_THREADS", "1")))
