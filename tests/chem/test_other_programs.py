"""Files as other programs write them. PySCF makes most of them, and gives the right values."""

import re
from functools import cache
from itertools import product

import numpy as np
import pytest
from scipy.linalg import block_diag, expm

from hpcflow import chem, tensor
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.workflow import run_workflow
from tests.chem.twins import fcidump_text, molecule

pyscf = pytest.importorskip("pyscf")
pytest.importorskip("pyscf.cc")
writer = pytest.importorskip("pyscf.tools.fcidump")

WATER = "O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587"


@cache
def solved(atom, basis, symmetry=False, tolerance=1e-12):
    return pyscf.M(atom=atom, basis=basis, symmetry=symmetry, verbose=0).RHF().run(conv_tol=tolerance)


def integrals_in(scf, orbitals):
    two = np.einsum("pqrs,pi,qj,rk,sl->ijkl", scf.mol.intor("int2e"), *[orbitals.conj(), orbitals] * 2, optimize=True)
    return orbitals.conj().T @ scf.get_hcore() @ orbitals, two


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (path := tmp_path / "FCIDUMP").write_text(text)
        return chem.fcidump(path, **options)

    return read


@pytest.fixture
def dump(tmp_path):
    def dump(scf, orbitals=None):
        writer.from_mo(scf.mol, str(tmp_path / "dump"), np.array(scf.mo_coeff if orbitals is None else orbitals))
        return (tmp_path / "dump").read_text()

    return dump


def fourfold_text(one, two, electrons):
    """As HANDE and NECI list the real integrals of complex orbitals, here without any label."""
    lines = [f"&FCI NORB={len(one)},NELEC={electrons} &END"]
    for p, q, r, s in np.argwhere(abs(two) > 1e-10) + 1:
        if (p, q, r, s) == min((p, q, r, s), (r, s, p, q), (q, p, s, r), (s, r, q, p)):
            lines.append(f"{two[p - 1, q - 1, r - 1, s - 1].real:.14f} {p} {q} {r} {s}")
    lines += [f"{one[p, q].real:.14f} {p + 1} {q + 1} 0 0" for p, q in zip(*np.tril_indices(len(one)), strict=True)]
    return "\n".join([*lines, "0.0 0 0 0 0"])


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
def test_orbitals_of_definite_lz_are_refused(read, order):
    scf = solved("He 0 0 0", "cc-pvdz", True)
    s, x, y = scf.mo_coeff[:, [0, 2, 3]].T
    orbitals = np.column_stack([s, (x + 1j * y) / 2**0.5, (x - 1j * y) / 2**0.5])[:, order]
    with pytest.raises(InputError, match="complex orbitals"):
        read(fourfold_text(*integrals_in(scf, orbitals), 2))
    real = read(fourfold_text(*integrals_in(scf, np.column_stack([s, x, y])[:, order]), 2))
    assert real.hf == pytest.approx(scf.e_tot, abs=1e-10)


@pytest.mark.parametrize("momenta", [[0, 1, -1, 2, -2, 3], [-2, -1, 0, 1, 2, 3]])
def test_plane_waves_are_refused(read, momenta):
    k = np.array(momenta)
    two = 0.5 * ((k[:, None, None, None] - k[:, None, None] + k[:, None] - k) % 6 == 0)
    with pytest.raises(InputError, match="omplex orbitals"):
        read(fourfold_text(np.diag(-2 * np.cos(np.pi * k / 3)), two, 6))


@pytest.mark.parametrize("order", [r"\1 \2 \3 \4", r"\2 \1 \3 \4", r"\4 \3 \1 \2"])
def test_real_orbitals_of_equal_density_are_read_in_any_index_order(read, order):
    energies, orbitals = np.linalg.eigh(-np.eye(4, k=1) - np.eye(4, k=-1))
    text = fcidump_text(np.diag(energies), 2 * np.einsum("xp,xq,xr,xs", *[orbitals] * 4), 4, core=0)
    found = read(re.sub(r"(\d) (\d) ([1-9]) (\d)$", order, text, flags=re.M).replace("ISYM", "SYMLZ=0,-1,1,0 ISYM"))
    assert found.hf == pytest.approx(2 * energies[:2].sum() + 2)


def test_the_shared_examples(shared):
    with pytest.raises(InputError, match="complex orbitals"):
        chem.fcidump(shared / "faults/h2_lz.fcidump")
    real, stretched = (chem.fcidump(shared / f"faults/{name}.fcidump") for name in ("h2_real", "n2_stretched"))
    assert real.hf + chem.ccsd(real)["energy"] == pytest.approx(-1.1393466710, abs=1e-9)
    assert (stretched.hf, chem.mp2(stretched)["energy"]) == pytest.approx((-106.8715040456, -0.9012928699), abs=1e-9)


@pytest.mark.parametrize(("distance", "order"), list(product([2.2, 3.5], ["energy", "symmetry", "shuffled"])))
def test_the_reference_of_a_stretched_bond_is_the_writers(read, dump, distance, order):
    scf = solved(f"N 0 0 0; N 0 0 {distance}", "sto-3g", True)
    keys = {"energy": range(10), "symmetry": scf.get_orbsym(), "shuffled": np.random.default_rng(0).random(10)}
    places = np.argsort(keys[order], kind="stable")
    found = read(dump(scf, scf.mo_coeff[:, places]))
    assert found.occupied.tolist() == (np.flatnonzero(scf.mo_occ[places]) + 1).tolist()
    assert (found.hf, chem.mp2(found)["energy"]) == pytest.approx((scf.e_tot, scf.MP2().kernel()[0]), abs=1e-7)


def test_two_fillings_that_fit_equally_well_need_a_choice(read):
    one, (p, q), two = np.diag([9, -1, -0.99]), np.indices((3, 3)), np.zeros((3,) * 4)
    two[p, q, p, q] = two[p, q, q, p] = 0.2
    two[p, p, q, q] = 0.5 + 0.01 * (p == q)
    text = fcidump_text(one, two, 2)
    with pytest.raises(InputError, match=r"\[2\] and \[3\] are both"):
        read(text)
    assert read(text + "9.0 1 0 0 0\n-0.2 2 0 0 0\n-0.5 3 0 0 0\n").occupied.tolist() == [3]


def test_a_filling_that_only_symmetry_makes_stationary_is_not_taken(read):
    """Orbital 1 has a symmetry of its own. The others are far lower, and are no Hartree-Fock orbitals."""
    one, two = block_diag(5, [[-1, 0.2], [0.2, 0]]), 0.5 * np.einsum("pq,rs", np.eye(3), np.eye(3))
    with pytest.raises(InputError, match="not closed-shell Hartree-Fock orbitals"):
        read(fcidump_text(one, two, 2))


def turned(sizes, angle):
    noise = block_diag(*(np.random.default_rng(size).normal(size=(size, size)) for size in sizes))
    return expm(angle * (noise - noise.T))


ORBITALS = {
    "as solved": np.eye(13),
    "sorted otherwise": np.eye(13)[:, [0, 3, 1, 4, 2, 9, 5, 12, 6, 7, 11, 8, 10]] * (-1) ** np.arange(13),
    "nearly canonical": turned([1, 4, 8], 1e-5),
    "localised": turned([1, 4, 8], 0.4),
}


@pytest.mark.parametrize(("kind", "frozen"), list(product(ORBITALS, [0, 1])))
def test_amplitudes_are_in_the_files_orbitals(read, dump, kind, frozen):
    scf = solved(WATER, "6-31g")
    orbitals = scf.mo_coeff @ ORBITALS[kind]
    theirs = pyscf.cc.CCSD(scf, frozen, orbitals).run(conv_tol=1e-9, conv_tol_normt=1e-7, max_cycle=200)
    integrals = read(dump(scf, orbitals), frozen=frozen)
    found = chem.ccsd(integrals)
    assert found["energy"] == pytest.approx(theirs.e_corr, abs=1e-7)
    np.testing.assert_allclose(found["t1"], theirs.t1, atol=1e-6)
    np.testing.assert_allclose(found["t2"], theirs.t2, atol=1e-6)


def test_the_amplitudes_of_a_default_scf_give_pyscfs_triples_and_fit_the_integrals(read, dump):
    scf = solved(WATER, "6-31g", tolerance=1e-9)
    theirs, integrals = scf.CCSD().run(), read(dump(scf))
    found = chem.ccsd(integrals)
    assert theirs.ccsd_t(found["t1"], found["t2"]) == pytest.approx(theirs.ccsd_t(), abs=1e-8)
    energy = "e = (2 * ovov[i,a,j,b] - ovov[i,b,j,a]) * (t2[i,j,a,b] + t1[i,a] * t1[j,b])"
    again = tensor.equations(found | {"ovov": integrals.ovov}, statements=[energy])["e"]
    assert again == pytest.approx(found["energy"], abs=1e-7)


def test_degenerate_orbitals_that_are_nearly_canonical_stay_as_they_are():
    scf = solved("N 0 0 0; N 0 0 1.1", "sto-3g", True)
    integrals = chem.molecular_orbitals(*integrals_in(scf, -np.array(scf.mo_coeff) @ turned([7, 3], 1e-5)), 14)
    np.testing.assert_allclose(
        block_diag(integrals.occupied_rotation, integrals.virtual_rotation), np.eye(10), atol=1e-3
    )


def test_a_diffuse_basis_whose_listings_differ_by_rounding(read, dump):
    scf = solved("; ".join(f"H 0 0 {0.7 * k}" for k in range(4)), "aug-cc-pvdz")
    found = read(dump(scf))
    assert (found.hf, chem.mp2(found)["energy"]) == pytest.approx((scf.e_tot, scf.MP2().kernel()[0]), abs=1e-8)


def test_only_rounding_is_forgiven(read):
    one, two, hf = molecule(3, 1)
    text = fcidump_text(one, two, 2, core=0)
    assert read(text + f"{two[2, 2, 2, 1] + 2e-5} 3 2 3 3\n").hf == pytest.approx(hf)
    for line in (f"{two[2, 2, 2, 1] + 1e-3} 3 2 3 3", f"{two[2, 2, 2, 1] + 2e-5} 3 3 3 2"):
        with pytest.raises(InputError, match="as both"):
            read(text + line)
    two[2, 1, 2, 2] = two[1, 2, 2, 2] = two[2, 1, 2, 2] + 1e-6
    assert chem.molecular_orbitals(one, two, 2).hf == pytest.approx(hf)


def test_a_model_without_a_core_line(read, tmp_path, client):
    text = "&FCI NORB=2,NELEC=2 /\n2 1 1 1 1\n2 2 2 2 2\n2 1 1 2 2\n2 1 2 1 2\n-1 1 1 0 0\n1 2 2 0 0\n"
    with pytest.raises(InputError, match=r"Either it is cut short, or its writer .* `core: 0`"):
        read(text)
    steps = {"ints": {"op": "chem.fcidump", "path": str(tmp_path / "FCIDUMP"), "core": 0.5}}
    steps["ccsd"] = {"op": "chem.ccsd", "integrals": "$ints"}
    result = run_workflow({"hpcflow": 1, "steps": steps}, out=tmp_path / "out", client=client)
    assert result.value("ints.hf") + result.value("ccsd.energy") == pytest.approx(2.5 - 8**0.5)
    with pytest.raises(InputError, match=r"core energy 1\.0, but `core` is 0"):
        read(text + "1 0 0 0 0\n", core=0)


def test_a_state_that_only_correlation_brings_below_the_reference_is_found():
    """The excitation from 1 to 2 costs 0.02, and gains 0.08 from the pair in 3 and 4. The reference gains nothing."""
    one, two = np.diag([0, 0.02, 0.5, 0.5, *range(2, 16)]), np.zeros((18,) * 4)
    for (p, q), (r, s) in product([(0, 2), (2, 0)], [(1, 3), (3, 1)]):
        two[p, q, r, s] = two[r, s, p, q] = 0.3
    with pytest.raises(ConvergenceError, match="excited state"):
        chem.ccsd(chem.molecular_orbitals(one, two, 2))


def test_order_alone_does_not_choose_the_higher_of_two_solutions(read, dump):
    """Symmetry makes the Fock matrix of either filling diagonal, and each has its occupied orbital lowest."""
    scf = solved("H 0 0 0; H 0 0 2", "sto-3g", True)
    assert read(dump(scf)).hf == pytest.approx(scf.e_tot)
    text = dump(scf, scf.mo_coeff[:, ::-1])
    with pytest.raises(InputError, match=r"\[2\] and \[1\] are both"):
        read(text)
    assert read(text, occupied=[2]).hf == pytest.approx(scf.e_tot)
    assert read(text + f"{scf.mo_energy[1]} 1 0 0 0\n{scf.mo_energy[0]} 2 0 0 0\n").hf == pytest.approx(scf.e_tot)
