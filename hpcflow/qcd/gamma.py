"""Euclidean gamma matrices in the DeGrand-Rossi basis, as Chroma has them."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.lattice.algebra.expression import as_expression

GAMMA: NDArray[np.complex128] = np.array(
    [
        np.fliplr(np.diag([1j, 1j, -1j, -1j])),
        np.fliplr(np.diag([-1, 1, 1, -1])),
        np.roll(np.diag([1j, -1j, -1j, 1j]), 2, axis=1),
        np.roll(np.eye(4), 2, axis=1),
    ]
)
"""gamma_x, gamma_y, gamma_z and gamma_t."""


def product(n: int) -> NDArray[Any]:
    """Chroma's Gamma(n): the product, in the order x, y, z, t, of the matrices whose bit is set in n."""
    return reduce(np.matmul, (GAMMA[mu] for mu in range(4) if n >> mu & 1), np.eye(4, dtype=complex))


GAMMA5 = product(15)
"""diag(1, 1, -1, -1)."""

CHANNELS = (
    *("identity", "gx", "gy", "gxgy", "gz", "gxgz", "gygz", "gtg5"),
    *("gt", "gxgt", "gygt", "gzg5", "gzgt", "gyg5", "gxg5", "g5"),
)
"""The name of each `product(n)`, up to a sign that cancels if it stands at both ends of a meson."""

x, y, z, t = directions = tuple(map(as_expression, GAMMA))
"""The same matrices for formulas, in which they cost nothing. `directions[mu]` is one of them by its number."""
five = as_expression(GAMMA5)
charge_conjugation = y @ t
"""C, with C gamma_mu C^-1 = -gamma_mu^T."""
