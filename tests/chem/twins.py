"""Small Hamiltonians, and their exact energies."""

from itertools import combinations, product

import numpy as np


def molecule(orbitals=5, pairs=2, seed=0):
    """A random Hamiltonian in its canonical Hartree-Fock orbitals: h, (pq|rs) and the energy."""
    rng = np.random.default_rng(seed)
    noise, factors = rng.normal(size=(orbitals, orbitals)), rng.normal(size=(12, orbitals, orbitals)) * 0.04
    one, factors = np.diag(np.arange(orbitals) - 4.0) + 0.1 * (noise + noise.T), factors + factors.transpose(0, 2, 1)
    two, fock = np.einsum("xpq,xrs->pqrs", factors, factors), one
    for _ in range(200):
        vectors = np.linalg.eigh(fock)[1]
        density = vectors[:, :pairs] @ vectors[:, :pairs].T
        fock = one + np.einsum("pqrs,rs", 2 * two - two.transpose(0, 2, 1, 3), density)
    return *rotated(one, two, vectors), np.sum(density * (one + fock))


def rotated(one, two, u):
    return u.T @ one @ u, np.einsum("pqrs,pi,qj,rk,sl->ijkl", two, u, u, u, u, optimize=True)


def excitations(orbitals, pairs):
    """E[p,q], the spin-summed a+_p a_q, on all determinants with `pairs` electrons of each spin."""
    strings = list(combinations(range(orbitals), pairs))
    one_spin = np.zeros((orbitals, orbitals, len(strings), len(strings)))
    for (column, string), p in product(enumerate(strings), range(orbitals)):
        for place, q in enumerate(string):
            if p == q or p not in string:
                new = tuple(sorted({*string} - {q} | {p}))
                one_spin[p, q, strings.index(new), column] = (-1) ** (place + new.index(p))
    identity = np.eye(len(strings))[None, None]
    return np.kron(one_spin, identity) + np.kron(identity, one_spin)


def hamiltonian(one, two, e):
    effective = one - 0.5 * np.einsum("prrq->pq", two)
    return np.einsum("pq,pqxy", effective, e) + 0.5 * np.einsum("pqrs,pqxz,rszy->xy", two, e, e, optimize=True)


def fcidump_text(one, two, electrons, core=1.25):
    lines = [f"&FCI NORB={len(one)},NELEC={electrons},MS2=0,", " ISYM=1,", "&END"]
    pairs = list(zip(*np.tril_indices(len(one)), strict=True))
    for k, (p, q) in enumerate(pairs):
        lines += [f"{two[p, q, r, s]:.16e} {p + 1} {q + 1} {r + 1} {s + 1}" for r, s in pairs[: k + 1]]
    lines += [f"{one[p, q]:.16e} {p + 1} {q + 1} 0 0" for p, q in pairs]
    return "\n".join([*lines, f"{core} 0 0 0 0", ""])
