"""Canonical orbitals, which keep the order and the signs of the given ones as far as they can."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hpcflow.chem.reference import Orbitals, Reals, largest_off_diagonal

_CANONICAL = 1e-10
"""Orbitals count as canonical if no element off their Fock matrix's diagonal reaches this, in hartree."""
_DEGENERATE = 1e-5
"""Orbital energies that are this close, in hartree, count as equal. A finite SCF leaves such differences."""


@dataclass(frozen=True, eq=False)
class OrbitalSpace:
    """The active occupied orbitals, or the virtual ones.

    Canonical orbital i has the energy `energies[i]`, and is the sum of `vectors[p,i]` times `orbitals[p]`, or just
    `orbitals[i]` if there are no vectors. `rotation[p,i]` is its overlap with the active given orbital p.
    """

    orbitals: Orbitals
    energies: Reals
    vectors: Reals | None
    rotation: Reals

    @classmethod
    def of(cls, fock: Reals, orbitals: Orbitals, frozen: int = 0) -> OrbitalSpace:
        """The canonical form of some of the given orbitals, without the `frozen` ones of lowest energy."""
        within = fock[np.ix_(orbitals, orbitals)]
        if largest_off_diagonal(within) < _CANONICAL:
            active = np.sort(np.argsort(within.diagonal(), kind="stable")[frozen:])
            return cls(orbitals[active], within.diagonal()[active], None, np.eye(len(active)))
        from scipy.optimize import linear_sum_assignment

        energies, vectors = (each[..., frozen:] for each in np.linalg.eigh(within))
        active = np.sort(np.argsort((vectors**2).sum(axis=1), kind="stable")[frozen:])
        places, order = linear_sum_assignment(vectors[active] ** 2, maximize=True)
        nearest = active[places[np.argsort(order)]]
        # An eigenvector's sign is free, and so is a rotation among those of one energy. Both are chosen to bring
        # the eigenvectors nearest to the given orbitals.
        for level in np.split(np.arange(len(energies)), 1 + np.flatnonzero(np.diff(energies) > _DEGENERATE)):
            vectors[:, level] = vectors[:, level] @ _nearest_rotation(vectors[np.ix_(nearest[level], level)]).T
        vectors = vectors[:, order]
        return cls(orbitals, (vectors * (within @ vectors)).sum(axis=0), vectors, _nearest_rotation(vectors[active]))


def _nearest_rotation(matrix: Reals) -> Reals:
    """The orthogonal factor of the polar decomposition."""
    left, _, right = np.linalg.svd(matrix)
    return np.asarray(left @ right)
