import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from hpcflow import stats
from hpcflow.errors import InputError
from tests.stats.synthetic import curve, noise


def test_the_error_is_half_of_scipys_interval_where_the_function_is_far_from_linear():
    values = 3 * noise(0, 60)[:, 0]
    interval = scipy.stats.bootstrap(
        [values], lambda x, axis: np.exp(3 * x.mean(axis)), confidence_level=0.6827, method="percentile", rng=1
    ).confidence_interval
    found = stats.bootstrap(lambda x: np.exp(3 * x), values, independent=True, resamples=10_000)
    assert found.value == pytest.approx(np.exp(3 * values.mean()))
    assert found.error == pytest.approx((interval.high - interval.low) / 2, rel=0.06)
    assert found.error > 1.1 * stats.jackknife(lambda x: np.exp(3 * x), values, independent=True).error


def test_the_seed_fixes_the_resamples():
    first, again, other = (stats.mean(noise(0, 30), method="bootstrap", seed=seed).error for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


@pytest.mark.parametrize("bin", [1, 3])
def test_each_quantity_has_its_own_autocorrelation(bin):
    values = noise(1, 2000, tau=6)[:, :2] + 1j * noise(2, 2000)[:, :2]
    error = stats.mean(values, bin, method="bootstrap", resamples=2000).error
    assert_allclose([error.real, error.imag], np.sqrt([[12 / 2000] * 2, [1 / 2000] * 2]), rtol=0.2)
    assert_allclose(error.view(float), stats.mean(values, bin).error.view(float), rtol=0.07)


@pytest.mark.parametrize("more", [{}, {"states": 2, "priors": {"gaps": [[0.5, 0.02]]}}])
def test_a_fit_agrees_with_its_jackknife(more):
    data = curve([0.4, 0.9], [1, 1]) * (1 + 0.05 * noise(3, 200, tau=2))
    plain, found = (stats.fit(data, (4, 12), **more, method=method) for method in ("jackknife", "bootstrap"))
    assert found.mass == plain.mass and found.error != plain.error
    assert_allclose([found.error, found.amplitude_error], [plain.error, plain.amplitude_error], rtol=0.1)


def test_failed_resamples_widen_the_error_and_too_many_leave_none():
    values = noise(4, 100)[:, 0]
    values = (values - values.mean()) / values.std() * 10
    errors = [
        stats.derive(f"x + 0 * sqrt(x + {k})", {"x": values}, method="bootstrap", independent=True).error
        for k in (9, 0.6, 0.3)
    ]
    assert 1.1 * errors[0] < errors[1] and np.isnan(errors[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"method": "boot"}, "jackknife or bootstrap"), ({"seed": 3}, "add `method"), ({"resamples": 10**9}, "100,000")],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        stats.mean([1, 2, 3], **arguments)
