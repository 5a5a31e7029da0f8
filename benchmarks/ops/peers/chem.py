"""Integrals and MP2 in NumPy, and CCSD in PySCF."""

import numpy as np

BLOCKS = ("oooo", "ooov", "oovv", "ovov", "ovvv", "vvvv")


def chain(sites):
    """The hopping matrix of a chain with open ends."""
    return -np.eye(sites, k=1) - np.eye(sites, k=-1)


def hubbard_integrals(sites, u):
    """At half filling the mean field only adds u/2 to each energy of the hopping."""
    energies, orbitals = np.linalg.eigh(chain(sites))
    spaces = dict(zip("ov", np.hsplit(orbitals, 2), strict=True))
    pairs = {p + q: spaces[p][:, :, None] * spaces[q][:, None] for p, q in ("oo", "ov", "vv")}
    blocks = {name: np.tensordot(u * pairs[name[:2]], pairs[name[2:]], (0, 0)) for name in BLOCKS}
    return blocks | dict(zip(("eo", "ev"), np.split(energies + u / 2, 2), strict=True))


def hubbard(sites, u):
    return hubbard_integrals(sites, u)["ovov"]


def fcidump(path):
    """Of a half-filled system in canonical orbitals, with a header of one line."""
    lines = np.loadtxt(path, [("value", float), ("orbitals", np.int32, 4)], skiprows=1)
    lines = lines[lines["orbitals"][:, 3] > 0]
    (p, q, r, s), size = lines["orbitals"].T - 1, lines["orbitals"].max()
    two = np.zeros((size,) * 4)
    for a, b, c, d in (p, q, r, s), (r, s, p, q):
        two[a, b, c, d] = two[b, a, c, d] = two[a, b, d, c] = two[b, a, d, c] = lines["value"]
    spaces = {"o": slice(size // 2), "v": slice(size // 2, size)}
    return {name: two[tuple(map(spaces.get, name))].copy() for name in BLOCKS}["ovov"]


def mp2(integrals):
    ovov, gaps = integrals["ovov"], integrals["eo"][:, None] - integrals["ev"]
    energy = 0.0
    for block, gap in zip(ovov, gaps, strict=True):
        t = block / (gap[:, None, None] + gaps)
        energy += 2 * np.vdot(t, block) - np.vdot(t, block.transpose(2, 1, 0))
    return energy


def hubbard_reference(sites, u):
    """PySCF's coupled-cluster solver for the chain, and its integrals."""
    from pyscf import ao2mo, cc, gto, scf

    system, two = gto.M(verbose=0), np.zeros((sites,) * 4)
    system.nelectron, system.incore_anyway = sites, True
    np.fill_diagonal(two, u)
    reference = scf.RHF(system).set(init_guess="1e", chkfile=None, conv_tol=1e-12)
    reference.get_hcore, reference.get_ovlp = lambda *_: chain(sites), lambda *_: np.eye(sites)
    reference._eri = ao2mo.restore(8, two, sites)
    solver = cc.CCSD(reference.run())
    return solver, solver.ao2mo()


def ccsd(integrals, tolerance):
    from threadpoolctl import threadpool_limits

    solver, blocks = integrals
    solver.set(conv_tol=tolerance, conv_tol_normt=tolerance, max_cycle=200)
    # PySCF has OpenMP threads of its own, which BLAS's spinning ones would hold up.
    with threadpool_limits(1, "blas"):
        return solver.kernel(*solver.init_amps(blocks)[1:], blocks)[0]
