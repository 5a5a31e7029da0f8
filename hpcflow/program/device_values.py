"""How a program's values cross into and out of a device."""

from typing import Any

import numpy as np

from hpcflow.kernel import Device, to_host
from hpcflow.kernel.arrays import is_array


def borrowed(value: Any, device: Device) -> Any:
    """A value that others may hold too: on the device, and read-only where arrays can be."""
    if is_array(value) and isinstance(value := device.asarray(value), np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def owned(value: Any, device: Device) -> Any:
    """A private copy, to write into."""
    return device.copy(value) if is_array(value) else value.copy()


def for_client(value: Any) -> Any:
    return np.array(to_host(value)) if is_array(value) else value
