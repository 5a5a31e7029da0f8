"""From a Hamiltonian to its Hartree-Fock reference, and its integrals by occupied and virtual block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.chem.fcidump_file import Hamiltonian, pair, read_hamiltonian
from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.tensor import contract

BLOCKS = ("oooo", "ooov", "oovv", "ovov", "ovvv", "vvvv")
MAX_SITES = 128
_BRILLOUIN = 1e-3
"""The largest occupied-virtual element of the Fock matrix, in hartree, that a loosely converged SCF leaves."""
_CANONICAL = 1e-10
_RESTARTS = 8

Reals = NDArray[np.float64]
Orbitals = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Integrals:
    """In canonical orbitals of rising energy, without the frozen ones. `ovvv[i,a,b,c]` is (ia|bc), and so on.

    `hf` is the reference's total energy, `eo` and `ev` are the orbital energies, and `fov` is the Fock matrix between
    occupied and virtual orbitals. `occupied` lists the reference's orbitals, as the source counts them from 1.
    """

    hf: float
    occupied: NDArray[np.int64]
    eo: Reals
    ev: Reals
    fov: Reals
    oooo: Field
    ooov: Field
    oovv: Field
    ovov: Field
    ovvv: Field
    vvvv: Field


def _block(two: Reals, p: Orbitals, q: Orbitals, r: Orbitals, s: Orbitals) -> Reals:
    return two[pair(p[:, None], q)[:, :, None, None], pair(r[:, None], s)]  # type: ignore[no-any-return]


def _fock(system: Hamiltonian, occupied: Orbitals) -> Reals:
    every = np.arange(len(system.one))
    coulomb = system.two[:, pair(occupied, occupied)].sum(axis=1)[pair(every[:, None], every)]
    exchange = sum(system.two[np.ix_(pair(every, i), pair(every, i))] for i in occupied)
    return np.asarray(system.one + 2 * coulomb - exchange)


def _lowest_filling(system: Hamiltonian) -> Orbitals:
    """The closed-shell determinant of least energy, by exchanging one orbital at a time from several starts.

    With n = 1 for a filled orbital, the energy is 2 h.n + n.W.n, where W = 2 J - K.
    """
    every, count = np.arange(len(system.one)), system.electrons // 2
    pairs, h = pair(every[:, None], every), system.one.diagonal()
    w = 2 * system.two[np.ix_(pairs.diagonal(), pairs.diagonal())] - system.two[pairs, pairs]

    def descend(order: Orbitals) -> tuple[float, list[int]]:
        full, empty = order[:count].copy(), order[count:].copy()
        while empty.size:
            slope, own = 2 * (h + w[:, full].sum(axis=1)), w.diagonal()
            gain = (own - slope)[full, None] + (own + slope)[empty] - 2 * w[np.ix_(full, empty)]
            if gain.min() > -1e-9 * (1 + abs(slope).max()):
                break
            i, a = np.unravel_index(gain.argmin(), gain.shape)
            full[i], empty[a] = empty[a], full[i]
        return round(2 * h[full].sum() + w[np.ix_(full, full)].sum(), 8), sorted(full)

    shuffled = map(np.random.default_rng(0).permutation, [len(every)] * _RESTARTS)
    return np.array(min(map(descend, [every, np.argsort(h), *shuffled]))[1])


def check_choice(orbitals: int, electrons: int, frozen: int, occupied: Sequence[int] | None) -> None:
    if not (isinstance(frozen, Integral) and 0 <= frozen <= electrons // 2):
        raise InputError(f"frozen is {frozen}, but there are {electrons // 2} occupied orbitals to count")
    listed = np.ravel(np.array(occupied, object)).tolist()
    if occupied is not None and not len(listed) == len({*listed} & {*range(1, orbitals + 1)}) == electrons // 2:
        wanted = f"{electrons // 2} different orbitals from 1 to {orbitals}"
        raise InputError(f"occupied must list {wanted}, but it is {occupied!r:.200}")


def _integrals(system: Hamiltonian, frozen: int, occupied: Sequence[int] | None) -> Integrals:
    check_choice(len(system.one), system.electrons, frozen, occupied)
    full = _lowest_filling(system) if occupied is None else np.sort(np.array(occupied, np.intp), axis=None) - 1
    spaces, fock = {"o": full, "v": np.setdiff1d(np.arange(len(system.one)), full)}, _fock(system, full)
    between = fock[np.ix_(*spaces.values())]
    if occupied is None and (largest := abs(between).max(initial=0)) > _BRILLOUIN:
        raise InputError(
            "these are not closed-shell Hartree-Fock orbitals, or integrals are missing: the filling of least energy, "
            f"{(full + 1).tolist()}, leaves {largest:.2g} in the occupied-virtual block of the Fock matrix. "
            "To correlate a determinant all the same, list its orbitals in `occupied`"
        )
    energies, rotations, is_canonical = {}, {}, True
    for name, skipped in (("o", frozen), ("v", 0)):
        within = fock[np.ix_(spaces[name], spaces[name])]
        values, vectors = np.linalg.eigh(within)
        energies[name], rotations[name] = values[skipped:], vectors[:, skipped:]
        is_canonical &= bool(abs(within - np.diag(within.diagonal())).max(initial=0) < _CANONICAL)
    if is_canonical:
        spaces = {
            name: each[np.argsort(fock[each, each], kind="stable")][len(each) - len(energies[name]) :]
            for name, each in spaces.items()
        }

    def block(names: str) -> Field:
        values = _block(system.two, *(spaces[name] for name in names))
        for name in "" if is_canonical else names:
            values = contract("pqrs,pt->qrst", values, rotations[name])
        return Field.from_numpy(values)

    fov = fock[np.ix_(*spaces.values())] if is_canonical else rotations["o"].T @ between @ rotations["v"]
    hf = system.core + float((system.one + fock)[full, full].sum())
    return Integrals(hf, full.astype(np.int64) + 1, energies["o"], energies["v"], fov, *map(block, BLOCKS))


def fcidump(path: str | Path, frozen: int = 0, occupied: Sequence[int] | None = None) -> Integrals:
    """Read a closed-shell FCIDUMP file. `frozen` leaves the occupied orbitals of lowest energy uncorrelated.

    `occupied` lists the reference's orbitals, counted from 1. By default they are the filling of least energy, which
    must be a Hartree-Fock solution.
    """
    return _integrals(read_hamiltonian(Path(path)), frozen, occupied)


def molecular_orbitals(
    one: ArrayLike,
    two: ArrayLike,
    electrons: int,
    core: float = 0.0,
    frozen: int = 0,
    occupied: Sequence[int] | None = None,
) -> Integrals:
    """As `fcidump`, from h[p,q] and (pq|rs) in real orthonormal orbitals."""
    one, two = np.asarray(one), np.asarray(two)
    if one.ndim != 2 or one.shape + two.shape != one.shape[:1] * 6 or "c" in (one.dtype.kind, two.dtype.kind):
        raise InputError(
            f"expected real arrays of shapes (n, n) and (n, n, n, n), but found {one.shape} and {two.shape}"
        )
    if not isinstance(electrons, Integral) or electrons % 2 or not 0 < electrons <= 2 * len(one):
        raise InputError(f"expected an even number of electrons from 2 to {2 * len(one)}, but found {electrons}")
    if not all(np.isfinite(each).all() for each in (one, two, core)):
        raise InputError("expected finite integrals, but found a NaN or an infinity")
    p, q = np.tril_indices(len(one))
    packed = two[p[:, None], q[:, None], p, q].astype(float)
    if not all(
        np.allclose(x, y) for x, y in ((one, one.T), (packed, packed.T), (packed, two[q[:, None], p[:, None], p, q]))
    ):
        raise InputError("expected symmetric h[p,q], and (pq|rs) in chemists' order with its eightfold symmetry")
    return _integrals(Hamiltonian(electrons, core, one.astype(float), packed), frozen, occupied)


def check_sites(sites: int) -> None:
    if not isinstance(sites, Integral) or sites % 2 or not 2 <= sites <= MAX_SITES:
        raise InputError(f"a half-filled closed shell needs an even number of sites from 2 to {MAX_SITES}, not {sites}")


def hubbard(sites: int, u: float, t: float = 1.0) -> Integrals:
    """The half-filled Hubbard chain with open ends. Its hopping's orbitals are Hartree-Fock orbitals."""
    check_sites(sites)
    if not (np.isfinite([u, t]).all() and t):
        raise InputError(f"u and t must be finite, and t must not be 0, but they are {u} and {t}")
    energies, orbitals = np.linalg.eigh(-t * (np.eye(sites, k=1) + np.eye(sites, k=-1)))
    p, q = np.tril_indices(sites)
    densities = orbitals[:, p] * orbitals[:, q]
    return _integrals(
        Hamiltonian(sites, 0.0, np.diag(energies), u * densities.T @ densities), 0, range(1, sites // 2 + 1)
    )
