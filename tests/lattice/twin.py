"""Fields with a NumPy twin: an array [t, z, y, x, spin, spin, colour, colour], where a missing index has length 1."""

from dataclasses import dataclass

import numpy as np

from hpcflow import lattice
from hpcflow.program.driver.in_process import run_inline
from tests.qcd import twins

DIMS = (3, 2, 5, 4)
CELLS = [(), (3,), (3, 3), (4,), (4, 4), (4, 3), (4, 4, 3, 3)]


@dataclass
class Pair:
    field: object
    array: np.ndarray

    def check(self, found):
        expected = self.array.reshape(np.shape(found))
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 * max(1, abs(expected).max()))


def padded(array):
    cell = array.shape[4:]
    lengths = [(*[n] * cell.count(n), 1, 1)[:2] for n in (4, 3)]
    return array.reshape(*array.shape[:4], *lengths[0], *lengths[1])


def noise(cell, seed, blocks=(1, 1, 1, 1), dims=DIMS):
    array = twins.noise((*dims[::-1], *cell), seed)
    return Pair(lattice.as_expression(twins.cut(array, blocks)), padded(array))


def matmul(a, b):
    """A number in spin or in colour multiplies each element of the other."""
    letters = []
    for axis, (i, j, k, one) in ((4, "ijkm"), (6, "abcd")):
        if a.shape[axis : axis + 2] == (1, 1):
            letters.append((one + one, i + k, i + k))
        elif b.shape[axis : axis + 2] == (1, 1):
            letters.append((i + k, one + one, i + k))
        else:
            letters.append((i + j, j + k, i + k))
    left, right, result = map("".join, zip(*letters, strict=True))
    return np.einsum(f"...{left},...{right}->...{result}", a, b)


def adjoint(a):
    return a.conj().swapaxes(4, 5).swapaxes(6, 7)


def computed(values, device=None):
    return run_inline(lattice.compute.job(values), device)
