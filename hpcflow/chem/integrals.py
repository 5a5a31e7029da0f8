"""From a Hamiltonian to its Hartree-Fock reference, and its integrals by occupied and virtual block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.chem.canonical import OrbitalSpace
from hpcflow.chem.conventions import ROUNDING
from hpcflow.chem.fcidump_file import TRANSFORM_NOISE, Hamiltonian, pair, read_hamiltonian
from hpcflow.chem.reference import Determinant, Orbitals, Reals, hartree_fock_reference
from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.field.field import array_of
from hpcflow.tensor import contract

BLOCKS = ("oooo", "ooov", "oovv", "ovov", "ovvv", "vvvv")
MAX_SITES = 128


@dataclass(frozen=True, eq=False)
class Integrals:
    """In canonical orbitals, in the source's order, without the frozen ones. `ovvv[i,a,b,c]` is (ia|bc), and so on.

    `hf` is the reference's total energy, `eo` and `ev` are the orbital energies, and `fov` is the Fock matrix between
    occupied and virtual orbitals. `occupied` lists the reference's orbitals, as the source counts them from 1.
    `occupied_rotation[p,i]` and `virtual_rotation[p,a]` are the overlaps of the source's orbitals p with the canonical
    ones. They are unit matrices as far as the source's are canonical, and None in a result stored without them.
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
    occupied_rotation: Reals | None = None
    virtual_rotation: Reals | None = None


def _block(two: Reals, p: Orbitals, q: Orbitals, r: Orbitals, s: Orbitals) -> Reals:
    return two[pair(p[:, None], q)[:, :, None, None], pair(r[:, None], s)]  # type: ignore[no-any-return]


def check_reference(orbitals: int, electrons: int, frozen: int, occupied: Sequence[int] | None) -> None:
    if not (isinstance(frozen, Integral) and 0 <= frozen <= electrons // 2):
        raise InputError(f"frozen is {frozen}, but there are {electrons // 2} occupied orbitals to count")
    listed = np.ravel(np.array(occupied, object)).tolist()
    if occupied is not None and not len(listed) == len({*listed} & {*range(1, orbitals + 1)}) == electrons // 2:
        wanted = f"{electrons // 2} different orbitals from 1 to {orbitals}"
        raise InputError(f"occupied must list {wanted}, but it is {occupied!r:.200}")


def _integrals(hamiltonian: Hamiltonian, frozen: int, occupied: Sequence[int] | None) -> Integrals:
    check_reference(len(hamiltonian.one), hamiltonian.electrons, frozen, occupied)
    reference = (
        hartree_fock_reference(hamiltonian)
        if occupied is None
        else Determinant(hamiltonian, np.sort(np.array(occupied, np.intp), None) - 1)
    )
    spaces = {
        "o": OrbitalSpace.of(reference.fock, reference.occupied, frozen),
        "v": OrbitalSpace.of(reference.fock, reference.virtual),
    }

    def canonical(values: Reals, names: str) -> Reals:
        for axis, name in enumerate(names):
            if (vectors := spaces[name].vectors) is not None:
                old = "pqrs"[: len(names)]
                values = contract(f"{old},{old[axis]}t->{old.replace(old[axis], 't')}", values, vectors)
        return values

    def block(names: str) -> Field:
        return Field.from_numpy(canonical(_block(hamiltonian.two, *(spaces[name].orbitals for name in names)), names))

    o, v = spaces.values()
    fov, numbers = (
        canonical(reference.fock[np.ix_(o.orbitals, v.orbitals)], "ov"),
        reference.occupied.astype(np.int64) + 1,
    )
    tensors: dict[str, Any] = {name: block(name) for name in BLOCKS}
    tensors |= {"occupied_rotation": o.rotation, "virtual_rotation": v.rotation}
    return Integrals(reference.energy, numbers, o.energies, v.energies, fov, **tensors)


def fcidump(
    path: str | Path, frozen: int = 0, occupied: Sequence[int] | None = None, core: float | None = None
) -> Integrals:
    """Read a closed-shell FCIDUMP file. `frozen` leaves the occupied orbitals of lowest energy uncorrelated.

    `occupied` lists the reference's orbitals, counted from 1. By default they are those of the Hartree-Fock solution
    that the file was written from. `core` is the core energy, for a file that has no line for it.
    """
    if core is not None and not (isinstance(core, Real) and np.isfinite(core)):
        raise InputError(f"core must be a finite number, but it is {core!r:.60}")
    return _integrals(read_hamiltonian(Path(path), core), frozen, occupied)


def molecular_orbitals(
    one: ArrayLike,
    two: ArrayLike,
    electrons: int,
    core: float = 0.0,
    frozen: int = 0,
    occupied: Sequence[int] | None = None,
) -> Integrals:
    """As `fcidump`, from h[p,q] and (pq|rs) in real orthonormal orbitals."""
    one, two = array_of(one), array_of(two)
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
    mirrored = (
        (one, one.T, ROUNDING),
        (packed, packed.T, TRANSFORM_NOISE),
        (packed, two[q[:, None], p[:, None], p, q], TRANSFORM_NOISE),
    )
    if not all(np.allclose(x, y, atol=noise) for x, y, noise in mirrored):
        raise InputError(
            "expected symmetric h[p,q], and (pq|rs) in chemists' order with the eightfold symmetry of real orbitals"
        )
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
