"""What NumPy and CuPy arrays have in common."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = Any
"""A NumPy or a CuPy array."""


def on_gpu(value: object) -> bool:
    return hasattr(type(value), "__cuda_array_interface__")


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or on_gpu(value)


def to_host(array: Array) -> NDArray[Any]:
    return np.asarray(array.get() if on_gpu(array) else array)
