"""From a Hamiltonian to its Hartree-Fock reference, and its integrals by occupied and virtual block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.chem.arguments import HubbardChain, ReferenceOptions
from hpcflow.chem.canonical import OrbitalSpace
from hpcflow.chem.conventions import ROUNDING
from hpcflow.chem.fcidump_file import TRANSFORM_NOISE, Hamiltonian, pair, read_hamiltonian
from hpcflow.chem.reference import Determinant, Orbitals, Reals, hartree_fock_reference
from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.field.field import array_of
from hpcflow.tensor import contract
from hpcflow.validation import validated

BLOCKS = ("oooo", "ooov", "oovv", "ovov", "ovvv", "vvvv")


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


def _integrals(hamiltonian: Hamiltonian, options: ReferenceOptions) -> Integrals:
    options.check_against(len(hamiltonian.one), hamiltonian.electrons)
    frozen, occupied = options.frozen, options.occupied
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
    options = validated(ReferenceOptions, {"frozen": frozen, "occupied": occupied, "core": core})
    return _integrals(read_hamiltonian(Path(path), options.core), options)


def molecular_orbitals(
    one: ArrayLike,
    two: ArrayLike,
    electrons: int,
    core: float = 0.0,
    frozen: int = 0,
    occupied: Sequence[int] | None = None,
) -> Integrals:
    """As `fcidump`, from h[p,q] and (pq|rs) in real orthonormal orbitals."""
    options = validated(ReferenceOptions, {"frozen": frozen, "occupied": occupied, "core": core})
    one, two = array_of(one), array_of(two)
    if one.ndim != 2 or one.shape + two.shape != one.shape[:1] * 6 or "c" in (one.dtype.kind, two.dtype.kind):
        raise InputError(
            f"expected real arrays of shapes (n, n) and (n, n, n, n), but found {one.shape} and {two.shape}"
        )
    if not isinstance(electrons, Integral) or electrons % 2 or not 0 < electrons <= 2 * len(one):
        raise InputError(f"expected an even number of electrons from 2 to {2 * len(one)}, but found {electrons}")
    if not all(np.isfinite(each).all() for each in (one, two)):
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
    return _integrals(Hamiltonian(electrons, core, one.astype(float), packed), options)


def hubbard(sites: int, u: float, t: float = 1.0) -> Integrals:
    """The half-filled Hubbard chain with open ends. Its hopping's orbitals are Hartree-Fock orbitals."""
    chain = validated(HubbardChain, {"sites": sites, "u": u, "t": t})
    sites, u, t = chain.sites, chain.u, chain.t
    energies, orbitals = np.linalg.eigh(-t * (np.eye(sites, k=1) + np.eye(sites, k=-1)))
    p, q = np.tril_indices(sites)
    densities = orbitals[:, p] * orbitals[:, q]
    hamiltonian = Hamiltonian(sites, 0.0, np.diag(energies), u * densities.T @ densities)
    return _integrals(hamiltonian, ReferenceOptions(occupied=list(range(1, sites // 2 + 1))))
