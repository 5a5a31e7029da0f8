"""Sources, smearing at the sink, and correlators."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gamma import CHANNELS, GAMMA, GAMMA5, product
from tests.qcd import twins

DIMS, AT = (3, 2, 4, 4), (2, 1, 3, 1)
LINKS, QUARK, ANTIQUARK = twins.random_links(DIMS), twins.random_quark(DIMS), twins.random_quark(DIMS, 2)
UNIT = np.einsum("ij,ab->ijab", np.eye(4), np.eye(3))
MOMENTA = [[0, 0, 0], [1, 0, 0], [-1, 1, 3]]
CUTS = pytest.mark.parametrize("blocks", [(1, 1, 1, 1), (2, 1, 2, 1), (1, 2, 1, 3)])


def test_the_gamma_matrices_obey_their_algebra_and_their_names():
    for mu, nu in np.ndindex(4, 4):
        assert_array_equal(GAMMA[mu] @ GAMMA[nu] + GAMMA[nu] @ GAMMA[mu], 2 * (mu == nu) * np.eye(4))
    assert_array_equal(GAMMA5, np.diag([1, 1, -1, -1]))
    matrices = dict(zip("xyzt5", [*GAMMA, GAMMA5], strict=True))
    for n, name in list(enumerate(CHANNELS))[1:]:
        spelt = np.linalg.multi_dot([np.eye(4), *(matrices[letter] for letter in name[1::2])])
        assert abs(np.vdot(spelt, product(n))) == 4


@CUTS
def test_a_smeared_source_matches_its_twin(device, blocks):
    point = np.zeros_like(QUARK)
    point[AT[::-1]] = UNIT
    assert_array_equal(run_inline(qcd.source.job(twins.gauge(LINKS, blocks), AT), device), point)
    found = run_inline(qcd.source.job(twins.gauge(LINKS, blocks), AT, {"width": 1.2, "steps": 3}), device)
    assert (found.times, found.origin, found.values.shape[0]) == ((1,), AT, 1)
    assert_allclose(found, twins.smeared(LINKS, point, 1.2, 3), atol=1e-15)


def test_a_wall_fills_its_slice():
    expected = np.zeros_like(QUARK)
    expected[1] = UNIT
    assert_array_equal(qcd.source(qcd.Gauge(LINKS), AT, kind="wall"), expected)


def test_z2_noise_is_signs_without_correlations(device):
    cold = qcd.generate((8, 8, 8, 2))

    def signs(seed, t):
        values = np.asarray(run_inline(qcd.source.job(cold, (0, 0, 0, t), kind="z2", seed=seed), device).values)
        assert_array_equal(values, values[..., :1, :1, :1, :1] * UNIT)
        return values[..., 0, 0, 0, 0].real.ravel()

    draws = np.array([signs(1, 0), signs(2, 0), signs(1, 1), np.roll(signs(1, 0), 1), np.ones(512)])
    assert_allclose(draws @ draws.T / 512, np.eye(5), atol=4 / 512**0.5)
    assert set(draws[0]) == {-1, 1}


@CUTS
def test_sink_smearing_matches_its_twin(device, blocks):
    quark = twins.quark(QUARK, blocks, origin=AT, time_boundary="open", iterations=7)
    found = run_inline(qcd.smear.job(twins.gauge(LINKS, (1, 1, 2, 1)), quark, 1.2, 3), device)
    assert_allclose(found, twins.smeared(LINKS, QUARK, 1.2, 3), atol=1e-14)
    assert (found.origin, found.time_boundary, found.iterations) == (AT, "open", 7)


@CUTS
def test_all_mesons_match_their_twin(device, blocks):
    quark, antiquark = twins.quark(QUARK, blocks, origin=AT), twins.quark(ANTIQUARK, (1, 1, 1, 2), origin=AT)
    found = run_inline(qcd.meson.job(quark, antiquark, "all", MOMENTA), device)
    densities = [twins.meson(QUARK, ANTIQUARK, product(n)) for n in range(16)]
    assert_allclose(found, [[twins.projected(density, AT, p) for p in MOMENTA] for density in densities], atol=1e-11)


def test_the_pion_is_the_sum_of_squares_and_names_combine():
    quark = qcd.Propagator(QUARK, AT)
    assert_allclose(qcd.meson(quark), np.roll((abs(QUARK) ** 2).reshape(4, -1).sum(1), -1), 1e-13)
    each = qcd.meson(quark, gamma=["gx", "g2", "gz", "gi", "g5gt", "gxgygz"])
    assert_allclose(each[3], each[:3].mean(0))
    assert_array_equal(each[4], each[5])


@CUTS
def test_the_nucleon_matches_its_twin(device, blocks):
    found = run_inline(
        qcd.nucleon.job(twins.quark(QUARK, blocks, origin=AT, time_boundary="periodic"), MOMENTA), device
    )
    assert_allclose(found, [twins.projected(twins.nucleon(QUARK), AT, p) for p in MOMENTA], atol=1e-10)


def test_hadrons_do_not_see_a_gauge_transformation():
    g = twins.random_su3(5, DIMS[::-1])
    turned = g[..., None, None, :, :] @ QUARK @ twins.dagger(g[AT[::-1]])

    def hadrons(links, values):
        quark = qcd.smear(qcd.Gauge(links), qcd.Propagator(values, AT, "antiperiodic"), 1.0, 2)
        return [*qcd.meson(quark, None, "all", MOMENTA), qcd.nucleon(quark, MOMENTA)]

    assert_allclose(hadrons(twins.transformed(LINKS, g), turned), hadrons(LINKS, QUARK), atol=1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda u, s: qcd.source(u, (0, 2, 0, 0)), "no site of the lattice"),
        (lambda u, s: qcd.source(u, AT, {"width": 4.0, "steps": 10}), "at least 24 steps"),
        (lambda u, s: qcd.smear(u, s, 2.0, 4), "amplify the shortest waves 16 times"),
        (lambda u, s: qcd.source(u, kind="z2"), "needs a seed"),
        (lambda u, s: qcd.smear(qcd.generate((2, 2, 2, 2)), s, 1.0, 2), "one lattice"),
        (lambda u, s: qcd.meson(s, qcd.Propagator(QUARK, AT)), "both from one site"),
        (lambda u, s: qcd.meson(s, "g5"), "antiquark must be a qcd.Propagator"),
        (lambda u, s: qcd.nucleon(qcd.source(u)), "quark must be a qcd.Propagator"),
        (lambda u, s: qcd.smear(u, qcd.source(u), 1.0, 2), "its type is Source"),
        (lambda u, s: qcd.source(LINKS), r"make one with qcd.Gauge\(array\)"),
        (lambda u, s: qcd.plaquette(s), "gauge must be a qcd.Gauge"),
        (lambda u, s: qcd.stout(u, 0.1, 2.5), "steps is an integer"),
        (lambda u, s: qcd.meson(s, gamma="g6"), "unknown gamma"),
        (lambda u, s: qcd.meson(s, gamma=15), "is g5"),
        (lambda u, s: qcd.meson(s, momentum=[0.5, 0, 0]), "three integers"),
        (lambda u, s: qcd.nucleon(s, momentum=[[0, 0, 0], [1, 0]]), "three integers"),
    ],
)
def test_senseless_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(qcd.Gauge(LINKS), qcd.Propagator(QUARK, (0, 0, 0, 0)))


def test_a_sink_is_smeared_only_on_the_configuration_of_the_solve():
    gauge, other = (qcd.generate((4, 4, 4, 4), seed, "hot", 5.7, 10) for seed in (1, 2))
    fixed = qcd.fix_gauge(gauge, "coulomb", 1e-3)
    quark, in_coulomb_gauge = (qcd.propagator(U, qcd.source(U), qcd.Action(0.1)) for U in (gauge, fixed))
    copy = qcd.ape(gauge, 0.5, 20, "spatial")
    assert_allclose(qcd.smear(qcd.Gauge(np.asarray(copy)), quark, 1.0, 2), qcd.smear(copy, quark, 1.0, 2))
    assert qcd.smear(qcd.generate(gauge.dims), quark, 1.0, 2).smeared
    for links, solved in (other, quark), (fixed, quark), (gauge, in_coulomb_gauge):
        with pytest.raises(InputError, match="solved on another gauge configuration"):
            qcd.smear(links, solved, 1.0, 2)
