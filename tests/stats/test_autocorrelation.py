"""Errors of Markov chains: against pyerrors, and by how often they cover the truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from hpcflow import stats

T, MASS = np.arange(16), 0.4


def chains(tau, *shape, seed=0):
    """AR(1) chains of unit variance along the first axis, whose tau_int is `tau`."""
    memory, noise = (2 * tau - 1) / (2 * tau + 1), np.random.default_rng(seed).normal(size=shape)
    noise[1:] *= np.sqrt(1 - memory**2)
    return lfilter([1], [1, -memory], noise, axis=0)


def correlators(tau, *shape):
    neighbours = np.linalg.cholesky(0.8 ** abs(T[:, None] - T))
    return np.cosh(MASS * (T - 8)) * (1 + 0.05 * chains(tau, *shape, 16) @ neighbours.T)


@pytest.fixture(scope="module")
def pyerrors():
    return pytest.importorskip("pyerrors")


def analysed(observable):
    observable.gamma_method()
    return observable.dvalue, observable.e_tauint["chain"]


@pytest.mark.parametrize("tau", [0.5, 4, 30])
@pytest.mark.parametrize("count", [5, 15, 200, 1000, 9001])
def test_a_mean_has_the_error_and_the_time_of_pyerrors(pyerrors, count, tau):
    values = 100 + chains(tau, count, 6)
    found = stats.mean(values.view(complex))
    expected = [analysed(pyerrors.Obs([column], ["chain"])) for column in values.T]
    assert_allclose(np.transpose([found.error.view(float), found.tau_int.view(float)]), expected, 1e-8)


def test_functions_of_means_have_the_errors_of_pyerrors(pyerrors):
    data = correlators(4, 500)
    at = [pyerrors.Obs([column], ["chain"]) for column in data.T]
    masses = stats.effective_mass(data, form="exp")
    assert_allclose([masses.error[3], masses.tau_int[3]], analysed(np.log(at[3] / at[4])), 2e-3)
    ratio = stats.jackknife(lambda c: c[2] * c[5] / c[7], data)
    assert_allclose([ratio.error, ratio.tau_int], analysed(at[2] * at[5] / at[7]), 2e-3)


def test_a_fit_has_the_error_of_pyerrors(pyerrors):
    from autograd.numpy import cosh

    data, times = correlators(4, 1000), np.arange(3, 9)
    folded = [pyerrors.Obs([(data[:, t] + data[:, -t]) / 2], ["chain"]) for t in times]
    for point in folded:
        point.gamma_method()
    theirs = pyerrors.least_squares(times, folded, lambda p, t: p[0] * cosh(p[1] * (t - 8)), silent=True)[1]
    for correlated, tolerance in ((False, 0.03), (None, 0.1)):
        found = stats.fit(data, (3, 8), correlated=correlated)
        assert_allclose([found.error, found.tau_int], analysed(theirs), 2 * tolerance)
        assert abs(found.mass - abs(theirs.value)) < found.error


@pytest.mark.parametrize(("tau", "count"), [(0.5, 15), (0.5, 25), (0.5, 200), (0.5, 1000), (4, 200), (4, 1000)])
def test_one_error_covers_the_truth_two_times_in_three(tau, count):
    mean = stats.mean(chains(tau, count, 2000))
    fit = stats.fit(correlators(tau, count, 300 if count == 1000 else 600), (2, 8))
    effective = abs(fit.effective - MASS) < fit.effective_error
    covered = [np.mean(abs(mean.value) < mean.error), np.mean(abs(fit.mass - MASS) < fit.error), effective.mean()]
    assert all(0.60 <= share <= 0.76 for share in covered), covered
    assert 0.01 < np.mean(fit.p_value < 0.05) < 0.12
    if count >= 200:
        assert_allclose([mean.tau_int.mean(), fit.tau_int.mean()], tau, 0.2)


def test_a_chain_that_is_too_short_says_so(caplog):
    stats.mean(chains(0.5, 20, 500))
    stats.mean(chains(4, 1000))
    assert not caplog.text
    stats.mean(np.exp(-np.arange(100) / 20))
    assert "thermalisation" in caplog.text


def test_a_constant_has_no_error():
    found = stats.mean(np.ones((50, 2)))
    assert (found.error.tolist(), found.tau_int.tolist()) == ([0, 0], [0.5, 0.5])
