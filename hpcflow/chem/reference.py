"""Finding which orbitals are occupied. An FCIDUMP file does not say, but the Fock matrix of the right ones shows it.

A stretched molecule has several Hartree-Fock solutions, and the one that the file was written from need not have the
least energy. That one is known by its Fock matrix, which is diagonal or, in localised orbitals, has no occupied-virtual
block.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpcflow.chem.fcidump_file import Hamiltonian, pair
from hpcflow.errors import InputError

Reals: TypeAlias = NDArray[np.float64]
Orbitals: TypeAlias = NDArray[np.intp]

_LOOSE_SCF = 1e-3
"""The largest element off the Fock matrix's diagonal, in hartree, that a loosely converged SCF leaves."""
_USUAL_SCF = 1e-5
"""The same for an SCF with the usual tolerance."""
_TIGHT_SCF = 1e-7
"""Below this, such elements are rounding errors, and tell no two determinants apart."""
_SAME_ENERGY = 1e-6
_RESTARTS = 8


@dataclass(frozen=True, eq=False)
class Determinant:
    """A closed-shell determinant. Its `occupied` orbitals count from 0, and are in rising order."""

    hamiltonian: Hamiltonian
    occupied: Orbitals

    @cached_property
    def virtual(self) -> Orbitals:
        return np.setdiff1d(np.arange(len(self.hamiltonian.one)), self.occupied)

    @cached_property
    def fock(self) -> Reals:
        return np.asarray(
            self.hamiltonian.one + sum(_mean_field(self.hamiltonian, orbital) for orbital in self.occupied)
        )

    @property
    def energy(self) -> float:
        return self.hamiltonian.core + float((self.hamiltonian.one + self.fock)[self.occupied, self.occupied].sum())

    @property
    def gradient(self) -> float:
        """The largest occupied-virtual element of the Fock matrix, which vanishes at a Hartree-Fock solution."""
        return float(abs(self.fock[np.ix_(self.occupied, self.virtual)]).max(initial=0))

    @property
    def off_diagonal(self) -> float:
        return largest_off_diagonal(self.fock)

    @property
    def is_canonical(self) -> bool:
        return self.off_diagonal <= _LOOSE_SCF

    @property
    def is_aufbau(self) -> bool:
        """Whether no virtual orbital lies below an occupied one."""
        energies = self.fock.diagonal()
        return bool(energies[self.occupied].max() <= energies[self.virtual].min(initial=np.inf) + _SAME_ENERGY)

    def __str__(self) -> str:
        return str((self.occupied + 1).tolist())


def largest_off_diagonal(matrix: Reals) -> float:
    return float(abs(matrix - np.diag(matrix.diagonal())).max(initial=0))


def hartree_fock_reference(hamiltonian: Hamiltonian) -> Determinant:
    """The Hartree-Fock solution that the Hamiltonian's orbitals belong to."""
    count, every = hamiltonian.electrons // 2, np.arange(len(hamiltonian.one))
    orders = [every] if hamiltonian.energies is None else [np.argsort(hamiltonian.energies, kind="stable"), every]
    stated = [Determinant(hamiltonian, np.sort(order[:count])) for order in orders]
    if hamiltonian.energies is not None and stated[0].off_diagonal < _TIGHT_SCF and stated[0].is_aufbau:
        return stated[0]
    others = [
        Determinant(hamiltonian, np.array(occupied)) for occupied in sorted({*_candidate_occupations(hamiltonian)})
    ]
    solutions = _best_solutions(stated, others)
    lowest, highest = (extreme(solutions, key=lambda each: each.energy) for extreme in (min, max))
    if found := [each for each in stated if each in solutions]:
        # Symmetry alone can make every Fock matrix diagonal, as for H2 in a minimal basis. The file's
        # order is then too little to go by.
        if hamiltonian.energies is None and lowest.off_diagonal < _TIGHT_SCF:
            _require_unambiguous(lowest, found[0])
        return found[0]
    _require_unambiguous(lowest, highest)
    return lowest


def _require_unambiguous(lowest: Determinant, other: Determinant) -> None:
    """Refuse to choose between two solutions of different energy that fit the orbitals equally well."""
    if other.energy - lowest.energy > _SAME_ENERGY and lowest.is_aufbau and lowest.is_canonical:
        raise InputError(
            f"the fillings {lowest} and {other} are both Hartree-Fock solutions in these orbitals, with the energies "
            f"{lowest.energy:.8f} and {other.energy:.8f}: list the orbitals of the one you mean in `occupied`"
        )


def _best_solutions(stated: Sequence[Determinant], others: Sequence[Determinant]) -> list[Determinant]:
    """The determinants that fit the orbitals best, of those that the file's order suggests (`stated`) and `others`.

    A wrong determinant can have no gradient, by symmetry or where a bond is broken, so that test alone is not enough.
    """
    lowest = min([*stated, *others], key=lambda each: each.energy)
    plausible = [
        *(each for each in stated if each.is_aufbau or each.is_canonical),
        *(each for each in others if each.off_diagonal <= (_LOOSE_SCF if each.is_aufbau else _USUAL_SCF)),
        lowest,
    ]
    if not (solutions := [each for each in plausible if each.gradient <= _LOOSE_SCF]):
        raise InputError(
            "these are not closed-shell Hartree-Fock orbitals, or integrals are missing: the filling of least energy, "
            f"{lowest}, leaves {lowest.gradient:.2g} in the occupied-virtual block of the Fock matrix. "
            "To correlate a determinant all the same, list its orbitals in `occupied`"
        )
    if (best := min(each.off_diagonal for each in solutions)) <= _LOOSE_SCF:
        solutions = [each for each in solutions if each.off_diagonal <= max(10 * best, _TIGHT_SCF)]
    return [each for each in solutions if each.is_aufbau] or solutions


def _mean_field(hamiltonian: Hamiltonian, orbital: int) -> Reals:
    """2 J - K: what two electrons in an orbital add to the Fock matrix."""
    every = np.arange(len(hamiltonian.one))
    coulomb = hamiltonian.two[pair(orbital, orbital)][pair(every[:, None], every)]
    return np.asarray(2 * coulomb - hamiltonian.two[np.ix_(pair(every, orbital), pair(every, orbital))])


def _candidate_occupations(hamiltonian: Hamiltonian) -> Iterator[tuple[int, ...]]:
    """Local minima of the energy, and of the sum of the squares off the Fock matrix's diagonal.

    The Fock matrix is linear in the occupations n, so both have the form 2 h.n + n.W.n.
    """
    every, above = np.arange(len(hamiltonian.one)), np.triu_indices(len(hamiltonian.one), 1)
    fields = np.array([_mean_field(hamiltonian, orbital) for orbital in every.tolist()])
    couplings, h = fields[:, *above], hamiltonian.one.diagonal()
    forms = (h, fields[:, every, every]), (couplings @ hamiltonian.one[above], couplings @ couplings.T)
    # The occupations, not yet whole numbers, that have the right sum and would make the Fock matrix diagonal.
    equations, wanted = (
        np.vstack([couplings.T, np.ones(len(h))]),
        np.append(-hamiltonian.one[above], hamiltonian.electrons // 2),
    )
    fitted = np.linalg.lstsq(equations, wanted, rcond=None)[0]
    shuffled = map(np.random.default_rng(0).permutation, [len(every)] * _RESTARTS)
    starts = [every, np.argsort(h), np.argsort(-fitted), *shuffled]
    for linear, quadratic in forms:
        for order in starts:
            yield _descend(linear, quadratic, order, hamiltonian.electrons // 2)


def _descend(h: Reals, w: Reals, order: Orbitals, count: int) -> tuple[int, ...]:
    """A local minimum of 2 h.n + n.W.n over the occupations n.

    It starts with the first `count` orbitals of `order`, and swaps an occupied for a virtual one while that helps.
    """
    occupied, virtual = order[:count].copy(), order[count:].copy()
    while virtual.size:
        slope, own = 2 * (h + w[:, occupied].sum(axis=1)), w.diagonal()
        gain = (own - slope)[occupied, None] + (own + slope)[virtual] - 2 * w[np.ix_(occupied, virtual)]
        if gain.min() >= -1e-13 * (abs(h).max() + count * abs(w).max()):
            break
        i, a = np.unravel_index(gain.argmin(), gain.shape)
        occupied[i], virtual[a] = virtual[a], occupied[i]
    return tuple(sorted(occupied))
