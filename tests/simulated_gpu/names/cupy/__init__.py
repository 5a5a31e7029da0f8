"""The simulated CuPy. Whatever is not here is NumPy's function of the same name, run in stream order."""

from types import SimpleNamespace

import numpy as _np

from cupy import cuda
from tests.simulated_gpu import arrays as _arrays
from tests.simulated_gpu import memory as _memory
from tests.simulated_gpu.arrays import array, asarray, ndarray

__all__ = ["array", "asarray", "cuda", "ndarray"]
__version__ = "14.3.0"
__getattr__ = _arrays.namesake

random = SimpleNamespace(
    rand=lambda *shape: asarray(_np.random.rand(*shape)), random=lambda shape: asarray(_np.random.random(shape))
)


def empty(shape, dtype=float, order="C"):
    return ndarray(shape, dtype, order=order)


def empty_like(other, dtype=None):
    return ndarray(other.shape, dtype or other.dtype)


def asnumpy(values):
    return values.get() if isinstance(values, ndarray) else _np.asarray(values)


def get_default_memory_pool():
    return SimpleNamespace(
        malloc=lambda size: _memory.MemoryPointer(_memory.Allocation(size)), used_bytes=lambda: _memory.Region.used
    )
