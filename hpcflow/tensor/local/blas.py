"""Products of reals and complex numbers, through BLAS and cuBLAS."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from hpcflow.kernel import Array, Device
from hpcflow.kernel.arrays import on_gpu
from hpcflow.tensor.local.indexed_arrays import Groups, Sizes, Term, View, restrided, tiles, volume, widths_within

TILE_ELEMENTS = {"cpu": 2**19, "gpu": 2**24}
_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_LARGEST = 2**31 - 1


class Matrix(NamedTuple):
    """An array seen as a column-major matrix with a leading dimension, as BLAS takes it, or as the transpose of one."""

    array: Array
    rows: int
    columns: int
    transposed: bool
    leading: int

    @property
    def view(self) -> Array:
        strides = self.array.itemsize, self.leading * self.array.itemsize
        return restrided(self.array, (self.rows, self.columns), strides[::-1] if self.transposed else strides)

    @property
    def T(self) -> Matrix:
        return Matrix(self.array, self.columns, self.rows, not self.transposed, self.leading)


def _matrix(view: View, rows: Term, columns: Term, sizes: Sizes) -> Matrix | None:
    """A view as a matrix with these indices as its rows and columns, or None if that would need a copy."""
    strides = view.strides
    if any(strides[x] != strides[y] * sizes[y] for group in (rows, columns) for x, y in pairwise(group)):
        return None
    for transposed, fast, slow in ((False, rows, columns), (True, columns, rows)):
        length = volume(fast, sizes)
        leading = strides[slow[-1]] if slow else length
        if (not fast or strides[fast[-1]] == 1) and length <= leading and max(leading, volume(slow, sizes)) <= _LARGEST:
            return Matrix(view.array, volume(rows, sizes), volume(columns, sizes), transposed, leading)
    return None


@cache
def _host_gemm(prefix: str) -> Callable[..., None]:
    """The BLAS routine behind SciPy's `gemm`. SciPy's own wrapper would copy any matrix that is not contiguous."""
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[f"{prefix}gemm"]
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name(capsule))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address)


def gemm(c: Matrix, a: Matrix, b: Matrix, alpha: complex, beta: float) -> None:
    """C = alpha A B + beta C, in place."""
    if alpha == 1 and beta == 0 and not on_gpu(c.array):
        np.matmul(a.view, b.view, out=c.view)  # This avoids loading SciPy's BLAS beside NumPy's.
        return
    if c.transposed:
        c, a, b = c.T, b.T, a.T
    m, n, k = c.rows, c.columns, a.columns
    factors = np.array([alpha, beta], c.array.dtype)
    first, prefix = factors.ctypes.data, _PREFIXES[factors.dtype.char]
    second = first + factors.itemsize
    if on_gpu(c.array):
        from cupy.cuda import cublas, device

        handle = device.get_cublas_handle()
        cublas.setPointerMode(handle, cublas.CUBLAS_POINTER_MODE_HOST)
        left, right, out = ((x.array.data.ptr, x.leading) for x in (a, b, c))
        operations = (cublas.CUBLAS_OP_T if x.transposed else cublas.CUBLAS_OP_N for x in (a, b))
        getattr(cublas, f"{prefix}gemm")(handle, *operations, m, n, k, first, *left, *right, second, *out)
        return

    def integer(value: int) -> Any:
        return ctypes.byref(ctypes.c_int(value))

    left, right, out = ((x.array.ctypes.data, integer(x.leading)) for x in (a, b, c))
    operations = (b"T" if x.transposed else b"N" for x in (a, b))
    _host_gemm(prefix)(*operations, *map(integer, (m, n, k)), first, *left, *right, second, *out)


def as_matrices(c: View, a: View, b: View, groups: Groups, sizes: Sizes) -> tuple[Matrix, Matrix, Matrix] | None:
    """The arguments of one `gemm`, or None unless all three tensors are matrices of one type without copying."""
    batch, m, n, k = groups
    if batch or not c.array.dtype == a.array.dtype == b.array.dtype:
        return None
    if (out := _matrix(c, m, n, sizes)) and (left := _matrix(a, m, k, sizes)) and (right := _matrix(b, k, n, sizes)):
        return out, left, right
    return None


def by_tiles(
    device: Device, c: View, a: View, b: View, groups: Groups, sizes: Sizes, alpha: complex, overwrite: bool
) -> None:
    """Multiply tensors with any strides through `matmul`, copying only one tile of each at a time."""
    area, (batch, m, n, k) = TILE_ELEMENTS[device.kind], groups
    side, lengths = int(area**0.5), [volume(group, sizes) for group in (m, n, k)]
    limits = [min(length, side) for length in lengths]
    for g in range(3):
        limits[g] = min(lengths[g], area // max(limits[g - 1], limits[g - 2]))
    count = area // max(limits[g] * limits[g - 1] for g in range(3))
    widths: dict[str, int] = {}
    for group, limit in zip(groups, (count, *limits), strict=True):
        widths |= widths_within(group, sizes, limit)

    def stack(view: View, rows: Term, columns: Term) -> Array:
        shape, array = (
            [volume(group, view.sizes) for group in (batch, rows, columns)],
            view.along(batch + rows + columns),
        )
        matrices = array.astype(c.array.dtype, copy=False).reshape(shape)
        return matrices if matrices.itemsize in matrices.strides[1:] else device.asarray(matrices)

    for box in tiles(sizes, widths):
        made, out = device.xp.matmul(stack(a(box), m, k), stack(b(box), k, n)), c(box).along(batch + m + n)
        if alpha != 1:
            made *= alpha
        if overwrite and not any(box[index].start for index in k):
            out[...] = made.reshape(out.shape)
        else:
            out += made.reshape(out.shape)
