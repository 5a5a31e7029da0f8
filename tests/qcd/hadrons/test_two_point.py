"""Mesons with two gammas, baryons, momentum smearing and twisted boundaries."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gamma import GAMMA5
from hpcflow.qcd.hadrons.operators import DECUPLET, OCTET
from tests.qcd import twins
from tests.qcd.fermions.twin import residuals
from tests.qcd.hadrons import twin
from tests.qcd.hadrons.twin import T, X, Y, Z

DIMS, AT, MOMENTA = (3, 2, 2, 4), (2, 1, 0, 1), [[0, 0, 0], [-1, 1, 0]]
ARRAYS = {flavour: twins.random_quark(DIMS, seed) for seed, flavour in enumerate("uds")}
QUARKS = {flavour: twins.quark(array, (2, 1, 1, 2), origin=AT) for flavour, array in ARRAYS.items()}
ACROSS = np.array([1, 1, 1, -1])


def test_a_meson_has_each_product_as_it_is_spelt_at_its_end(device):
    sinks, sources = {"gtg5": T @ GAMMA5, "ig5gz": 1j * GAMMA5 @ Z}, {"g5": GAMMA5, "gygx": Y @ X, "gt": T}
    found = run_inline(qcd.meson.job(QUARKS["u"], QUARKS["s"], list(sinks), MOMENTA, list(sources)), device)

    def expected(sink, source):
        lines = GAMMA5, ARRAYS["s"].conj(), GAMMA5 @ sink, ARRAYS["u"], source
        density = np.einsum("ij,...kjba,kl,...lmba,mi->...", *lines, optimize=True)
        return [twins.projected(density, AT, n) for n in MOMENTA]

    assert_allclose(found, [[expected(a, b) for b in sources.values()] for a in sinks.values()], atol=1e-11)


def test_two_means_pair_their_directions():
    each = [qcd.meson(QUARKS["u"], None, f"g{k}", source_gamma=f"g{k}gt") for k in "xyz"]
    assert_allclose(qcd.meson(QUARKS["u"], None, "gi", source_gamma="gigt"), np.mean(each, 0), atol=1e-11)
    with pytest.raises(InputError, match="only one is a mean"):
        qcd.meson(QUARKS["u"], None, "gi", source_gamma="g5")


def test_the_pcac_mass_of_a_light_free_quark_is_its_bare_mass():
    cold = qcd.generate((2, 2, 2, 32))
    quark = qcd.propagator(cold, qcd.source(cold, (0, 0, 0, 5)), qcd.Action(mass=0.05, time_boundary="open"))
    pp, ap = qcd.meson(quark, gamma=["g5", "gtg5"], source_gamma="g5").real
    assert_allclose(((np.roll(ap, -1) - np.roll(ap, 1)) / (4 * pp))[8:16], 0.05, rtol=0.03)


@pytest.mark.parametrize(
    ("hadron", "projector"),
    [
        ("proton", "polarised_x"),
        ("xi_minus", "negative_parity"),
        ("lambda", "unpolarised"),
        ("sigma_zero", "mixed"),
        ("sigma_star_plus", "unpolarised"),
        ("sigma_star_zero", "mixed"),
        ("omega", "polarised_y"),
    ],
)
def test_a_baryon_matches_its_twin(device, hadron, projector):
    density = twin.baryon(hadron, projector, ARRAYS)
    expected = [twins.projected(density, AT, n) * ACROSS for n in MOMENTA]
    assert_allclose(run_inline(qcd.baryon.job(QUARKS, hadron, projector, MOMENTA), device), expected, atol=1e-9)


def test_equal_quarks_make_each_multiplet_degenerate():
    for multiplet in (set(OCTET) - {"lambda_naive"}, DECUPLET):
        first, *others = qcd.baryon(QUARKS["u"], sorted(multiplet), "mixed")
        assert_allclose(others, [first] * len(others), atol=1e-9)


@pytest.mark.parametrize("axis", "xyz")
def test_a_decuplet_operator_has_spin_three_halves(axis):
    """Turning all three quarks about the axis by an angle must turn the phase by three halves of it."""
    turn = np.cos(0.2) * np.eye(4) + 1j * np.sin(0.2) * twin.SPIN[axis]
    plain, turned = (
        qcd.Propagator(np.broadcast_to(np.einsum("ij,ab->ijab", spin, np.eye(3)), ARRAYS["u"].shape), (0, 0, 0, 0))
        for spin in (np.eye(4), turn)
    )
    assert_allclose(qcd.baryon(turned, "omega", f"polarised_{axis}") / qcd.baryon(plain, "omega"), 1j * np.sin(0.6))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hadron": "lamda"}, "unknown hadron 'lamda'.*lambda"),
        ({"hadron": []}, "empty list"),
        ({"projector": "up"}, "unknown projector"),
        ({"quarks": {"u": QUARKS["u"]}}, "quarks has no d"),
        ({"quarks": QUARKS | {"up": QUARKS["u"]}}, "unknown flavour 'up'"),
        ({"quarks": QUARKS | {"d": qcd.Propagator(QUARKS["d"], (0, 0, 0, 0))}}, "u quark starts at"),
        ({"quarks": qcd.Propagator(QUARKS["d"], action=qcd.Action(0.1, twisted_mass=0.1))}, "without twisted_mass"),
    ],
)
def test_a_senseless_baryon_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        qcd.baryon(**{"quarks": QUARKS} | arguments)


def test_momentum_smearing_is_plain_smearing_around_that_momentum(device):
    links, k = twins.random_links(DIMS), (1, 0, -1)
    _, z, _, x = np.indices(DIMS[::-1])
    wave = np.exp(2j * np.pi * ((x - AT[0]) / 3 - (z - AT[2]) / 2))[..., None, None, None, None]
    gauge = twins.gauge(links, (2, 1, 1, 2))
    found = run_inline(qcd.smear.job(gauge, QUARKS["u"], 1.2, 3, k), device)
    assert_allclose(found, wave * twins.smeared(links, ARRAYS["u"] / wave, 1.2, 3), atol=1e-13)
    plain, moving = (qcd.source(gauge, AT, {"width": 1.2, "steps": 3, "momentum": each}) for each in (None, k))
    assert_allclose(moving, wave * np.asarray(plain), atol=1e-14)


@pytest.mark.parametrize("blocks", [(1, 1, 1, 1), (2, 1, 1, 2)])
def test_a_twisted_quark_is_the_periodic_part_of_one_with_phases_at_the_boundary(device, blocks, tmp_path):
    links, theta, action = twins.random_links((4, 2, 2, 4)), (0.3, -0.2, 0.45), {"kappa": 0.11, "csw": 1.1}
    gauge = qcd.Gauge(links)
    source, twisted = qcd.source(gauge), qcd.Action(**action, boundary_twist=theta)
    quark = run_inline(qcd.propagator.job(gauge, source, twisted, blocks=blocks), device)
    _, z, y, x = np.indices(links.shape[:4])
    wave = np.exp(2j * np.pi * (theta[0] * x / 4 + theta[1] * y / 2 + theta[2] * z / 2))[..., None, None, None, None]
    for mu in range(3):
        np.moveaxis(links, 3 - mu, 0)[-1, ..., mu, :, :] *= np.exp(2j * np.pi * theta[mu])
    assert residuals(links, wave * np.asarray(quark), np.asarray(source), **action).max() < 1e-10
    for name in ("quark.h5", "quark.scidac"):
        qcd.save_propagator(qcd.smear(gauge, quark, 1.0, 2), tmp_path / name)
        assert qcd.load_propagator(tmp_path / name).facts == quark.facts | {"smeared": True}


def test_whole_twists_move_a_hadron_as_its_momentum_does():
    gauge = qcd.Gauge(twins.random_links((4, 2, 2, 4)))
    still, moving = (
        qcd.propagator(gauge, qcd.source(gauge, AT), qcd.Action(0.1, boundary_twist=(theta, 0, 0))) for theta in (0, 1)
    )
    assert still.action.boundary_twist is None
    assert_allclose(qcd.meson(moving, still), qcd.meson(still, momentum=(1, 0, 0)), atol=1e-9)
    assert_allclose(qcd.meson(still, moving), qcd.meson(still, momentum=(-1, 0, 0)), atol=1e-9)
    assert_allclose(qcd.baryon({"u": still, "d": moving}), qcd.nucleon(still, (1, 0, 0)), atol=1e-9)


def test_a_source_is_solved_only_on_the_configuration_that_smeared_it():
    gauge, other = (qcd.generate((4, 4, 4, 4), seed, "hot", 5.7, 10) for seed in (1, 2))

    def solve(links):
        return qcd.propagator(gauge, qcd.source(links, AT, {"width": 1.0, "steps": 2}), qcd.Action(0.1))

    for links in qcd.Gauge(np.asarray(qcd.ape(gauge, 0.5, 50, "spatial"))), qcd.generate(gauge.dims):
        assert solve(links).residual < 1e-10
    for links in other, qcd.fix_gauge(gauge, "coulomb", 1e-3):
        with pytest.raises(InputError, match="smeared on another gauge configuration"):
            solve(links)
