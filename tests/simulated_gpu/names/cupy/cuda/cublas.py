"""The matrix products of cuBLAS, on column-major matrices at raw addresses, in the current stream."""

import ctypes as _ctypes
from functools import partial as _partial

import numpy as _np

from tests.simulated_gpu import cards as _cards
from tests.simulated_gpu import event_log as _ledger
from tests.simulated_gpu import memory as _memory
from tests.simulated_gpu import streams as _streams

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_POINTER_MODE_HOST = 0


def setPointerMode(handle, mode):
    assert mode == CUBLAS_POINTER_MODE_HOST


def _gemm(dtype, handle, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    size = _np.dtype(dtype).itemsize

    def matrix(address, rows, columns, leading, op=CUBLAS_OP_N):
        if op == CUBLAS_OP_T:
            return matrix(address, columns, rows, leading).T
        if leading < max(1, rows):
            raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
        span = ((columns - 1) * leading + rows) * size if rows and columns else 0
        return _np.ndarray((rows, columns), dtype, _memory.bytes_at(address, span), 0, (size, leading * size))

    alpha, beta = (_np.frombuffer(_ctypes.string_at(address, size), dtype)[0] for address in (alpha, beta))
    a, b, c = matrix(a, m, k, lda, op_a), matrix(b, k, n, ldb, op_b), matrix(c, m, n, ldc)

    @_np.errstate(all="ignore")
    def multiply():
        c[...] = alpha * (a @ b) + (beta * c if beta else 0)

    _ledger.note("launch", _cards.current().place, "cuBLAS")
    _streams.current().enqueue(multiply)


sgemm, dgemm, cgemm, zgemm = (_partial(_gemm, dtype) for dtype in "fdFD")
