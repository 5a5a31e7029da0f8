"""Detecting a file whose integrals are not (pq|rs) over real orbitals, which its header does not reveal."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError

ROUNDING = 1e-6
"""How far two numbers that should be equal may differ in a file."""


def require_chemists_order(coulomb: NDArray[np.float64], exchange: NDArray[np.float64]) -> None:
    """Refuse integrals in physicists' order.

    Any repulsion has 0 <= (pq|pq) <= (pp|qq). Physicists' order swaps those two, even in a file in which it breaks no
    symmetry.
    """
    excess = exchange - coulomb
    largest = abs(np.tril(exchange, -1)).max()
    if min(np.tril(coulomb, -1).min(), excess.min()) > -ROUNDING and excess.max() > 1e-3 * largest:
        p, q = np.unravel_index(excess.argmax(), excess.shape)
        i, j = q + 1, p + 1
        raise InputError(
            f"has {exchange[p, q]:.6g} for {i} {j} {i} {j} but only {coulomb[p, q]:.6g} for {i} {i} {j} {j}, and so "
            "seems to be in physicists' order: swap the second and the third orbital of each two-electron integral. "
            "Give a model with such an attraction to chem.molecular_orbitals instead"
        )


def require_real_orbitals(
    one: NDArray[np.float64], coulomb: NDArray[np.float64], exchange: NDArray[np.float64], listed: NDArray[Any]
) -> None:
    """Refuse integrals over complex orbitals, such as those of definite momentum or Lz.

    Their integrals are real, but (pq|rs) is not (pq|sr). A file that lists both disagrees with itself, and is refused
    for that. But often one of the two is 0 by symmetry, and is left out. The sign is then a pair of orbitals with the
    same density, as an orbital and its conjugate have, for which the file lists (pq|qp) and not (pq|pq).

    `listed` has the rows p, q, r and s of the file's two-electron integrals, counted from 0.
    """
    own = coulomb.diagonal()
    same_density = abs(own[:, None] + own - 2 * coulomb) < ROUNDING * abs(own)
    if not (conjugates := same_density & (abs(exchange) > ROUNDING) & ~np.eye(len(one), dtype=bool)).any():
        return
    p, q, r, s = listed
    crossed, parallel = (_pairs(len(one), p[rows], q[rows]) for rows in ((p == s) & (q == r), (p == r) & (q == s)))
    if (parallel & ~crossed & (abs(exchange) > ROUNDING)).any():  # In any orbitals |(pq|pq)| <= (pq|qp).
        return
    conjugates &= ~parallel
    # A program with real orbitals may write all its integrals in the crossed order. If the file never uses the other
    # order, the two orbitals must also have the same one-electron energy to count as conjugates.
    if not (np.sign(p - q) * np.sign(r - s) > 0).any():
        conjugates &= abs(one.diagonal()[:, None] - one.diagonal()) < ROUNDING / 100
    if conjugates.any():
        i, j = np.argwhere(conjugates)[0] + 1
        raise InputError(
            f"seems to be over complex orbitals, such as those of definite Lz or momentum: {i} and {j} have the same "
            f"density, and it lists {i} {j} {j} {i} but not {i} {j} {i} {j}. Only real orbitals are supported, so "
            "write the file before they are transformed. If they are real, list that integral in both orders"
        )


def _pairs(size: int, p: NDArray[Any], q: NDArray[Any]) -> NDArray[np.bool_]:
    found = np.zeros((size, size), bool)
    found[p, q] = found[q, p] = True
    return found
