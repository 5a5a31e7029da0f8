from contextlib import suppress

import numpy as np
import pytest
from scipy.linalg import block_diag, expm

from hpcflow import chem, tensor
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.tensor import operands
from hpcflow.tensor.equation_systems import program_builder
from tests.chem.twins import excitations, hamiltonian, molecule, rotated

# Hartree-Fock and MP2 of the first are from ElemCo.jl's tests, and Hartree-Fock of the second from HANDE's manual.
# The others are PySCF's.
WATERS = {
    "water_elemco": (-75.6457645933, -0.28781583, -0.3114968331),
    "water_psi4": (-76.0266536619, -0.2041547996, -0.2134804976),
}


def energies(integrals):
    return integrals.hf, chem.mp2(integrals)["energy"], chem.ccsd(integrals)["energy"]


@pytest.mark.parametrize("name", WATERS)
def test_water(shared, name):
    assert energies(chem.fcidump(shared / f"data/fcidump/{name}.fcidump")) == pytest.approx(WATERS[name], abs=1e-8)


def test_a_frozen_core_among_orbitals_sorted_by_symmetry(shared):
    integrals = chem.fcidump(shared / "data/fcidump/water_psi4.fcidump", frozen=1)
    assert integrals.occupied.tolist() == [1, 2, 3, 14, 18]
    assert (integrals.hf, chem.mp2(integrals)["energy"]) == pytest.approx((-76.0266536619, -0.2018218213), abs=1e-8)


@pytest.mark.parametrize("mixing", [0, 0.1], ids=["Hartree-Fock", "another determinant"])
def test_the_amplitudes_solve_the_coupled_cluster_equations(mixing):
    """exp(-T) H exp(T), as a matrix over all determinants, takes the reference to no single or double excitation."""
    turn = np.random.default_rng(1).normal(size=(5, 5))
    one, two = rotated(*molecule()[:2], expm(mixing * (turn - turn.T)))
    fock = one + np.einsum("pqii", 2 * two[:, :, :2, :2]) - np.einsum("piiq", two[:, :2, :2])
    one, two = rotated(one, two, block_diag(np.linalg.eigh(fock[:2, :2])[1], np.linalg.eigh(fock[2:, 2:])[1]))
    integrals = chem.molecular_orbitals(one, two, 4, occupied=[1, 2])
    found, e = chem.ccsd(integrals, 1e-11), excitations(5, 2)
    up = e[2:, :2]
    t = np.einsum("ia,aixy->xy", found["t1"], up) + 0.5 * np.einsum(
        "ijab,aixz,bjzy->xy", found["t2"], up, up, optimize=True
    )
    image = (expm(-t) @ hamiltonian(one, two, e) @ expm(t))[:, 0]
    assert image[0] == pytest.approx(integrals.hf + found["energy"], abs=1e-10)
    assert abs(image @ up[..., 0].reshape(6, -1).T).max() < 1e-9
    assert abs(np.einsum("x,aixz,bjz->aibj", image, up, up[..., 0])).max() < 1e-9


@pytest.mark.parametrize("frozen", [0, 1])
def test_localised_and_shuffled_orbitals_give_the_canonical_energies(frozen):
    one, two, hf = molecule(6, 3)
    rng = np.random.default_rng(2)
    mixed = block_diag(*(np.linalg.qr(rng.normal(size=(3, 3)))[0] for _ in range(2)))[:, [4, 0, 5, 2, 3, 1]]
    expected = energies(chem.molecular_orbitals(one, two, 6, frozen=frozen))
    assert expected[0] == pytest.approx(hf)
    assert energies(chem.molecular_orbitals(*rotated(one, two, mixed), 6, frozen=frozen)) == pytest.approx(
        expected, abs=1e-8
    )


def test_orbitals_that_are_not_hartree_focks_are_refused():
    turn = np.random.default_rng(1).normal(size=(5, 5))
    with pytest.raises(InputError, match="not closed-shell Hartree-Fock orbitals"):
        chem.molecular_orbitals(*rotated(*molecule()[:2], expm(0.05 * (turn - turn.T))), 4)
    with pytest.raises(InputError, match="chemists' order"):
        chem.molecular_orbitals(molecule()[0], molecule()[1].transpose(0, 2, 1, 3), 4)


def test_two_hubbard_sites_are_exact(device):
    integrals = chem.hubbard(2, u=4.0)
    found = run_inline(chem.ccsd.job(integrals), device)
    assert integrals.hf + found["energy"] == pytest.approx(2 - 8**0.5, abs=1e-8)
    assert run_inline(chem.mp2.job(integrals), device)["energy"] == pytest.approx(-1)


@pytest.mark.parametrize("u", [10, 11, 12, 13, 14])
def test_a_strong_repulsion_never_gives_an_excited_state(u):
    integrals = chem.hubbard(2, u)
    with suppress(ConvergenceError):
        assert integrals.hf + chem.ccsd(integrals)["energy"] == pytest.approx(u / 2 - np.hypot(u / 2, 2), abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: chem.ccsd("water.fcidump"), "expected integrals"),
        (lambda: chem.hubbard(4, np.nan), "finite"),
        (lambda: chem.hubbard(4, 1, t=0), "not be 0"),
        (lambda: chem.hubbard(5, 1), "even number"),
        (lambda: chem.molecular_orbitals([[np.inf]], [[[[1]]]], 2), "finite"),
        (lambda: chem.molecular_orbitals([[1]], [[[[1]]]], 2, frozen=0.5), "frozen: expected a whole number"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_nothing_to_correlate():
    assert energies(chem.molecular_orbitals(*molecule(3, 3)[:2], 6))[1:] == (0, 0)
    assert energies(chem.molecular_orbitals(*molecule()[:2], 4, frozen=2))[1:] == (0, 0)


def test_too_few_iterations_fail():
    with pytest.raises(ConvergenceError, match="max_iterations = 2"):
        chem.ccsd(chem.hubbard(6, 2.0), max_iterations=2)


def test_ccsd_with_its_tensors_spread_over_worker_processes(client, monkeypatch):
    integrals = chem.hubbard(10, 2.0)
    expected = run_inline(chem.ccsd.job(integrals))
    for module in (program_builder, operands):
        monkeypatch.setattr(module, "SMALL_BYTES", 1000)
    found = tensor.equations(integrals, **chem.equations_of("ccsd"), scope={"tolerance": 1e-8}, workers=3)
    assert (found["energy"], found["iterations"]) == (
        pytest.approx(expected["energy"], abs=1e-11),
        expected["iterations"],
    )
    assert len(found["t2"].blocks) == 3


def test_an_excited_state_below_its_reference_is_refused_unless_asked_for():
    """The reference fills the second of three orbitals, and the third lowers it more than the first raises it."""
    one, (p, q), two = np.diag([-1.0, 0.0, 1.0]), np.indices((3, 3)), np.zeros((3,) * 4)
    two[p, q, p, q] = two[p, q, q, p] = 0.05 * (p + q)
    two[p, p, q, q] = 0.6
    integrals = chem.molecular_orbitals(one, two, 2, occupied=[2])
    exact = np.linalg.eigvalsh(hamiltonian(one, two, excitations(3, 1)))
    found = chem.ccsd(integrals, excited=True)["energy"]
    assert found < 0
    assert abs(exact[1:] - integrals.hf - found).min() < 1e-7
    with pytest.raises(
        ConvergenceError, match=f"excited state, with another about {integrals.hf + found - exact[0]:.3g}"
    ):
        chem.ccsd(integrals)
