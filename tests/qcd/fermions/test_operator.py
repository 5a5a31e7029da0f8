from functools import partial

import numpy as np
import pytest

from hpcflow.errors import InputError
from hpcflow.program import run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.action import Action
from hpcflow.qcd.fermions.apply import dslash, linear_operator
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gamma import GAMMA5
from tests.qcd.fermions import twin

WILSON = {"kappa": 0.13}
EVERYTHING = {"kappa": 0.12, "csw": (0.9, 1.3), "twisted_mass": 0.2, "anisotropy": (2.5, 0.9), "time_boundary": "open"}


def fields(shape):
    rng = np.random.default_rng(sum(shape))
    return twin.random_su3(rng, (*shape, 4)), twin.random_quark(rng, shape)


@pytest.mark.parametrize(
    ("shape", "blocks", "action"),
    [
        ((8, 4, 4, 4), None, WILSON),
        ((4, 2, 2, 4), None, EVERYTHING),
        ((6, 2, 2, 6), (2, 2, 1, 3), {"kappa": 0.1, "twisted_mass": 0.3, "time_boundary": "periodic"}),
        ((16, 2, 2, 8), (2, 1, 1, 2), WILSON),
        ((8, 2, 8, 16), (2, 2, 1, 2), WILSON),
        ((4, 2, 2, 4), (1, 1, 1, 4), EVERYTHING | {"time_boundary": "openqcd", "cf": 0.8}),
    ],
    ids=["lanes", "clover", "odd blocks", "lanes across blocks", "lanes across three axes", "openqcd"],
)
def test_matches_the_formula(device, shape, blocks, action):
    links, psi = fields(shape)
    found = run_inline(dslash.job(Gauge(links), Propagator(psi), Action(**action), blocks=blocks), device)
    np.testing.assert_allclose(np.asarray(found), twin.dirac(links, psi, **action), atol=1e-13)


@pytest.mark.parametrize("blocks", [None, (1, 2, 1, 3)])
def test_no_link_across_an_open_boundary_counts(device, blocks):
    links, psi = fields((6, 2, 4, 2))
    changed = links.copy()
    changed[-1, ..., 3, :, :] = twin.random_su3(1, links.shape[1:4])
    before, after = (
        np.asarray(run_inline(dslash.job(Gauge(each), Propagator(psi), Action(**EVERYTHING), blocks=blocks), device))
        for each in (links, changed)
    )
    np.testing.assert_array_equal(after, before)
    np.testing.assert_allclose(after, twin.dirac(links, psi, **EVERYTHING), atol=1e-13)


def test_bits_depend_on_neither_policy_nor_lowering(client):
    links, psi = fields((4, 4, 4, 4))
    apply = partial(dslash.job, Gauge(links), Propagator(psi), Action(**WILSON))
    expected = np.asarray(run_inline(apply()))
    for policy, lowering in [("fused", "graph"), ("by-dimension", "gang"), ("blocking/connections", "gang")]:
        found = run(partial(apply, blocks=(1, 1, 2, 2), policy=policy), lowering)
        np.testing.assert_array_equal(np.asarray(found), expected)


def test_gauge_covariance():
    links, psi = fields((4, 2, 2, 4))
    g = twin.random_su3(np.random.default_rng(1), links.shape[:4])
    turned = np.stack([g @ links[..., mu, :, :] @ twin.dagger(twin.at(g, mu, 1)) for mu in range(4)], 4)
    before = dslash(Gauge(links), Propagator(psi), Action(**EVERYTHING))
    after = dslash(Gauge(turned), Propagator(twin.colour(g, psi)), Action(**EVERYTHING))
    np.testing.assert_allclose(np.asarray(after), twin.colour(g, np.asarray(before)), atol=1e-12)


def test_linear_operator_is_g5_hermitian_and_has_its_adjoint():
    links, psi = fields((4, 2, 2, 4))
    action = {**EVERYTHING, "twisted_mass": 0.0}
    m, twisted = (linear_operator(Gauge(links), Action(**each)) for each in (action, EVERYTHING))
    x, y = psi[..., 0, :, 0].ravel(), psi[..., 1, :, 2].ravel()
    g5 = np.resize(np.repeat(np.diag(GAMMA5), 3), x.size)
    np.testing.assert_allclose(m @ x, twin.dirac(links, psi, **action)[..., 0, :, 0].ravel(), atol=1e-13)
    assert np.vdot(y, g5 * (m @ x)) == pytest.approx(np.vdot(g5 * (m @ y), x), rel=1e-12)
    assert np.vdot(y, twisted @ x) == pytest.approx(np.vdot(twisted.H @ y, x), rel=1e-12)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((3, 2, 2, 2), {}, "even extents"),
        ((2, 2, 2, 2), {"blocks": (3, 1, 1, 1)}, "from 1 to each"),
        ((2, 2, 2, 2), {"policy": "quick"}, "unknown policy 'quick'; expected one of auto, fused"),
    ],
)
def test_refusals(shape, options, message):
    links, psi = fields(shape)
    with pytest.raises(InputError, match=message):
        dslash(Gauge(links), Propagator(psi), Action(**WILSON), **options)


@pytest.mark.parametrize(
    "bad",
    [
        {},
        {"kappa": 0.1, "mass": 0.1},
        {"kappa": -1},
        {"mass": np.nan},
        {"mass": -4},
        {"mass": 0, "csw": {"spatial": 1}},
    ],
)
def test_bad_actions(bad):
    with pytest.raises(InputError):
        Action(**bad)


def test_pairs_may_be_spelt_as_in_a_workflow():
    spelt = Action(0.1, csw={"temporal": 2, "spatial": 1}, anisotropy={"xi": 3, "nu": 4})
    assert spelt == Action(0.1, csw=[1, 2], anisotropy=(3, 4))
