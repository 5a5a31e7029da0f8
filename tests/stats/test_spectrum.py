"""Fits of several states and correlators, with priors, and of constants."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import least_squares
from scipy.stats import chi2

from hpcflow import stats
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.stats.fitting import least_squares as weights
from tests.stats.synthetic import curve, folded, noise

EXACT = {"correlated": True, "independent": True}
JOINT = {"window": {"pp": (1, 12), "ap": (2, 9)}, "form": {"pp": "cosh", "ap": "sinh"}}
TIMES = {"pp": np.arange(1, 13), "ap": np.arange(2, 10)}


def pair(count, size=0.02, seed=0):
    own, other, shared = np.moveaxis(noise(seed, count, 3), 1, 0)
    return {
        "pp": curve([0.4, 0.9], [1, 1.5]) * (1 + size * (own + shared)),
        "ap": curve([0.4, 0.9], [0.3, -0.2], -1) * (1 + size * (other + shared)),
    }


def by_scipy(data, prior=lambda p: []):
    """The energies and the amplitudes of pp and ap, with their covariance from the curvature, and chi-squared."""
    points = np.hstack([folded(data["pp"], TIMES["pp"]), folded(data["ap"], TIMES["ap"], -1)])
    whiten = np.linalg.inv(np.linalg.cholesky(np.cov(points.T) / len(points)))

    def residual(p):
        model = np.hstack([curve(p[:2], p[2:4], 1, TIMES["pp"]), curve(p[:2], p[4:], -1, TIMES["ap"])])
        return np.hstack([whiten @ (model - points.mean(axis=0)), prior(p)])

    found = least_squares(residual, [0.4, 0.9, 1, 1.5, 0.3, -0.2], "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14)
    return found.x, np.linalg.inv(found.jac.T @ found.jac), 2 * found.cost


def assert_agrees(fit, expected, covariance, size):
    errors = np.sqrt(covariance.diagonal())
    assert_allclose((np.hstack([fit.energies, *fit.amplitudes.values()]) - expected) / errors, 0, atol=1e-3)
    assert_allclose(np.hstack([fit.energies_error, *fit.amplitudes_error.values()]), errors, rtol=0.04)
    assert fit.chi2 == pytest.approx(size, rel=1e-4)
    assert fit.p_value == pytest.approx(chi2.sf(size, fit.dof), abs=0.02)


def test_two_correlators_share_their_energies():
    fit = stats.fit(data := pair(1500), states=2, **JOINT, **EXACT)
    assert_agrees(fit, *by_scipy(data))
    assert (fit.dof, fit.first, fit.mass) == (14, {"pp": 1, "ap": 2}, fit.energies[0])
    assert fit.amplitude["ap"] == fit.amplitudes["ap"][0]


def test_priors_count_in_the_fit_in_its_errors_and_in_what_is_derived():
    priors = {
        "energies": [[0.41, 0.01]],
        "gaps": [[0.48, 0.02]],
        "amplitudes": {"pp": None, "ap": [None, [-0.2, 0.01]]},
    }
    fit = stats.fit(data := pair(1500, 0.5), states=2, priors=priors, **JOINT, **EXACT)
    expected, covariance, size = by_scipy(
        data, lambda p: [(p[0] - 0.41) / 0.01, np.log((p[1] - p[0]) / 0.48) * 0.48 / 0.02, (p[5] + 0.2) / 0.01]
    )
    assert_agrees(fit, expected, covariance, size)
    assert (fit.dof, fit.samples) == (17, 1500)
    slope = np.array([0, 1, 0, 0, 0, 2])
    found = stats.derive("f.energies[1] + 2 * f.amplitudes.ap[1]", {"f": fit}, independent=True)
    assert found.error == pytest.approx(np.sqrt(slope @ covariance @ slope), rel=0.04)
    assert stats.derive("a.energies[1] - b.energies[1]", {"a": fit, "b": fit}).error == 0


@pytest.mark.parametrize("scale", [1e-20, -1e12])
@pytest.mark.parametrize(
    ("energies", "amplitudes", "sign"),
    [
        ([0.08, 0.5], [1, 3], 1),
        ([1.4, 2.2], [1, -0.6], 0),
        ([0.3, 0.7, 1.5], [0.2, 1, 4], -1),
        ([0.5, 0.62], [1, 1], 1),
    ],
)
def test_states_are_found_without_starting_values(energies, amplitudes, sign, scale):
    data = scale * curve(energies, amplitudes, sign) * (1 + 1e-4 * noise(1, 40))
    fit = stats.fit(data, (1, 11), form={1: "cosh", -1: "sinh", 0: "exp"}[sign], states=len(energies))
    assert (abs(fit.energies - energies) < 3 * fit.energies_error).all()
    assert_allclose(fit.energies, energies, rtol=0.01)
    assert_allclose(fit.amplitudes / scale, amplitudes, rtol=0.05)


def test_both_solvers_agree_on_one_state():
    data = curve([0.4], [1]) * (1 + 0.05 * noise(2, 60, tau=2))
    plain, wide = stats.fit(data, (3, 10)), stats.fit(data, (3, 10), priors={"energies": [[1, 1e4]]})
    assert_allclose([wide.mass, wide.amplitude], [plain.mass, plain.amplitude], rtol=1e-7)
    assert_allclose([wide.error, wide.amplitude_error], [plain.error, plain.amplitude_error], rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_state_that_the_data_lack_is_refused_unless_it_has_a_prior(seed):
    data = curve([0.4], [1]) * (1 + 0.05 * noise(seed, 60))
    with pytest.raises(ConvergenceError, match="fit fewer states"):
        stats.fit(data, (2, 12), states=2)
    fit = stats.fit(data, (2, 12), states=2, priors={"gaps": [[0.6, 0.2]], "amplitudes": [[1, 1], [0, 1]]})
    assert abs(fit.mass - 0.4) < 3 * fit.error
    assert fit.energies_error[1] == pytest.approx(0.2, rel=0.5)


def test_a_spare_state_with_priors_never_passes_for_the_ground_state():
    data = curve([1.0, 1.5], [2, 1.5], 0) * (1 + 0.005 * np.exp(0.2 * np.arange(24)) * noise(6, 50, 12))
    fit = stats.fit(data, (1, 14), form="exp", states=3, priors={"gaps": [[0.55, 0.3]] * 2, "amplitudes": [[0, 3]] * 3})
    assert (abs(fit.mass - 1) < 3.5 * fit.error).all() and (fit.error < 0.1).all()


def test_one_channel_may_fail_among_others(caplog):
    data = np.stack([pair(60)["pp"], curve([0.4], [1]) * (1 + 0.05 * noise(0, 60))], axis=1)
    fit = stats.fit(data, (2, 12), states=2)
    assert_allclose(fit.energies, [stats.fit(data[:, 0], (2, 12), states=2).energies, [np.nan] * 2])
    assert "the correlators [[1]]" in caplog.text


def test_the_covariances_may_be_made_in_stacks(monkeypatch):
    data = curve([0.4], [1]) * (1 + 0.05 * noise(2, 200, tau=3))
    whole = stats.fit(data, (3, 10))
    monkeypatch.setattr(weights, "_COVARIANCE_ENTRIES", 500)
    assert stats.fit(data, (3, 10)).error == pytest.approx(whole.error, rel=1e-6)


def test_a_constant_is_the_weighted_mean():
    data = 1.2 + 0.1 * noise(3, 2000)
    inverse = np.linalg.inv(np.cov(data[:, 3:9].T) / 2000)
    found = stats.fit(data, (3, 8), form="constant", **EXACT)
    assert found.value == pytest.approx(inverse.sum(axis=0) @ data[:, 3:9].mean(axis=0) / inverse.sum())
    assert (found.error, found.dof) == (pytest.approx(inverse.sum() ** -0.5, rel=0.01), 5)


def test_a_common_factor_from_another_ensemble_counts_in_a_plateau():
    data, factor = 1.2 + 0.1 * noise(3, 300), 0.8 + 0.02 * noise(4, 70)[:, 0]
    inputs = {"r": stats.mean(data, ensemble="a"), "z": stats.mean(factor, ensemble="b")}
    before = stats.fit(stats.derive("z * r", inputs), (3, 8), form="constant", correlated=True)
    bare = stats.fit(inputs["r"], (3, 8), form="constant", correlated=True)
    after = stats.derive("z * g", inputs | {"g": bare})
    assert (before.value, before.error) == (pytest.approx(after.value, rel=1e-3), pytest.approx(after.error, rel=0.01))
    assert before.p_value == pytest.approx(bare.p_value, abs=0.01)


def test_errors_cover_the_truth_on_autocorrelated_chains():
    data = curve([0.4, 0.9], [1, 1.5]) * (1 + 0.02 * noise(5, 150, 100, tau=2))
    fit = stats.fit(data, (1, 10), states=2)
    assert 0.58 < np.mean(abs(fit.energies - [0.4, 0.9]) < fit.energies_error) < 0.78


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"states": 7}, "from 1 to 6"),
        ({"states": 3, "window": (3, 6)}, "cannot determine 9 energies and amplitudes"),
        ({"window": {"pp": (1, 5)}}, "not for ap"),
        ({"form": {"pp": "cosh", "pa": "sinh"}}, "'pa', which is no correlator"),
        ({"form": {"pp": "cosh", "ap": "constant"}}, "shares nothing"),
        ({"form": "cosh"}, "needs `form: sinh`"),
        ({"form": "constant", "window": None}, "no default window"),
        ({"priors": {"energies": [0.5, 0.1]}}, r"\[mean, width\]"),
        ({"priors": {"gaps": [[0.5, 0]]}}, "positive mean and width"),
        ({"priors": {"mass": [[0.5, 1]]}}, "energies, gaps, amplitudes"),
        ({"correlated": True}, "at least 22 bins"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        stats.fit(pair(20), **JOINT | arguments)
