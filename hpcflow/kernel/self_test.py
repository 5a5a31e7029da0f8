"""A quick test that a device can compile and run kernels."""

from typing import Any

import numpy as np

from hpcflow.errors import DeviceError
from hpcflow.kernel.arrays import to_host
from hpcflow.kernel.device import Device
from hpcflow.kernel.ir.hierarchy import par
from hpcflow.kernel.language.thread import Thread


def _double(thread: Thread, values: Any, count: Any) -> None:
    for i in thread.partition(count):
        values[i] = values[i] + values[i]


def try_device(device: Device) -> None:
    """Compile and launch a kernel of ours, and one of the array library's, which on a GPU needs CUDA's headers."""
    start = np.arange(1000.0)
    values = device.copy(start)
    device.launch(_double, par(), values, values.size)
    if not np.array_equal(to_host(values + 1), 2 * start + 1):
        raise DeviceError(f"a trial kernel gave a wrong result on {device.name}")
