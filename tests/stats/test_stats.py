import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import curve_fit

from hpcflow import stats
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.stats.resampling import with_errors
from hpcflow.workflow import WorkflowError, check_workflow, run_workflow

T = np.arange(16)


def cosh(t, amplitude, mass):
    return amplitude * (np.exp(-mass * t) + np.exp(-mass * (16 - t)))


def ensemble(count, seed=0, curve=None):
    """Correlators with 5% of noise, of which neighbouring times share most."""
    covariance = 0.05**2 * 0.8 ** abs(T[:, None] - T)
    noise = np.random.default_rng(seed).multivariate_normal(np.zeros(16), covariance, count)
    return (cosh(T, 3.0, 0.6) if curve is None else curve) * (1 + noise)


def test_the_error_of_a_mean_is_the_standard_error_of_each_part():
    values = np.random.default_rng(0).normal(size=(30, 4, 2)).view(complex)[..., 0] + 1e6
    found = stats.mean(values, independent=True)
    assert_allclose(found.value, values.mean(0))
    assert_allclose(found.error, (values.real.std(0, ddof=1) + 1j * values.imag.std(0, ddof=1)) / 30**0.5, 1e-7)


def test_binning_restores_the_error_of_repeated_samples():
    values = np.random.default_rng(0).normal(size=20)
    assert stats.mean(np.repeat(values, 5), bin=5).error == pytest.approx(stats.mean(values).error)


def test_a_sample_past_the_last_whole_bin_counts_in_the_error():
    found = stats.mean([1, 2, 3, 4, 100], bin=2)
    assert (found.value, found.error) == pytest.approx((22, (107 / 3 - 3 / 2) / 2))


def test_masked_samples_are_refused():
    with pytest.raises(InputError, match="masked"):
        stats.mean(np.ma.masked_greater([1, 2, 1e9], 10))


def test_the_jackknife_of_a_ratio_matches_leaving_each_sample_out():
    values = np.random.default_rng(1).uniform(1, 2, (9, 2))
    each = [np.divide(*np.delete(values, k, 0).mean(0)) for k in range(9)]
    found = stats.jackknife(lambda m: m[0] / m[1], values, independent=True)
    assert found.error == pytest.approx(np.std(each) * 8**0.5)


@pytest.mark.parametrize("times", [16, 15, 200])
@pytest.mark.parametrize("mass", [0.02, 0.6, 3.0])
def test_one_state_has_a_flat_effective_mass(times, mass):
    t, scales = np.arange(times), np.array([[-1.0], [-2.0]])
    found = stats.effective_mass(scales * (np.exp(-mass * t) + np.exp(-mass * (times - t))))
    assert_allclose(found.value, np.full(times // 2, mass), 1e-9)
    assert_allclose(stats.effective_mass(scales * np.exp(-mass * t), form="exp").value, np.full(times - 1, mass), 1e-9)


def test_a_ratio_that_no_mass_gives_is_nan():
    found = stats.effective_mass([[4, 1, 2, -1, 2, 1]] * 2)
    assert np.isnan(found.value).tolist() == [False, True, True]


@pytest.mark.parametrize("correlated", [True, False])
def test_a_fit_matches_scipys_with_its_chi_squared(correlated):
    data, t = ensemble(400), T[3:8]
    folded = (data[:, t] + data[:, -t]) / 2
    covariance = np.cov(folded.T) / 400 * (1 if correlated else np.eye(5))
    best, errors = curve_fit(cosh, t, folded.mean(0), (3, 0.6), covariance, absolute_sigma=True)
    residual = cosh(t, *best) - folded.mean(0)
    found = stats.fit(data, (3, 7), correlated=correlated, independent=True)
    assert_allclose([found.amplitude, found.mass], best, 1e-7)
    assert (found.chi2, found.dof) == (pytest.approx(residual @ np.linalg.solve(covariance, residual)), 3)
    if correlated:
        assert_allclose([found.amplitude_error, found.error], np.diag(errors) ** 0.5, 0.05)


def test_errors_and_p_values_mean_what_they_say():
    found = stats.fit(ensemble(16 * 100).reshape(16, 100, 16), (3, 7))
    assert found.correlated
    assert 0.8 < np.std((found.mass - 0.6) / found.error) < 1.2
    assert_allclose(np.quantile(found.p_value, [0.25, 0.5, 0.75]), [0.25, 0.5, 0.75], atol=0.12)


def test_a_second_state_shows_in_the_p_value():
    assert stats.fit(ensemble(200, curve=cosh(T, 3, 0.6) + cosh(T, 3, 1.2)), (1, 7)).p_value < 1e-6


@pytest.mark.parametrize("scale", [1e-40, -1.0, 1e30])
def test_an_exponential_of_any_size_and_sign_fits(scale):
    found = stats.fit(ensemble(30, curve=scale * np.exp(-1.1 * T)), (4, 12), form="exp")
    assert abs(found.mass - 1.1) < 3 * found.error < 0.02
    assert found.amplitude == pytest.approx(scale, rel=0.1)


@pytest.mark.parametrize("curve", [1 / cosh(T, 3, 0.6), (-1.0) ** T * cosh(T, 3, 0.6)])
def test_data_that_are_no_decay_give_no_mass(curve, caplog):
    with pytest.raises(ConvergenceError, match="no mass fits"):
        stats.fit(ensemble(20, curve=curve), correlated=False)
    found = stats.fit(np.stack([ensemble(20), ensemble(20, curve=curve)], 1), correlated=False)
    assert_allclose(found.mass, [0.6, np.nan], 0.02)
    assert "correlators [[1]]" in caplog.text


def test_strong_correlations_do_not_lead_a_fit_to_a_false_minimum():
    """Two times, which the effective mass fits exactly, of a pion on six small configurations."""
    pions = np.ones((6, 8))
    pions[:, 3] = pions[:, 5] = [8.30, 5.09, 3.64, 10.0, 6.03, 4.01]
    pions[:, 4] = [4.99, 2.74, 1.87, 6.51, 3.19, 1.78]
    found = stats.fit(pions, (3, 4))
    assert found.correlated
    np.testing.assert_allclose([found.mass, found.error], [found.effective[3], found.effective_error[3]], 1e-6)


def test_the_default_fit_does_not_jump_as_samples_arrive():
    """Noise that is skewed, and almost the same at all times, as a pion's is."""
    covariance = 0.4**2 * 0.97 ** abs(T[:, None] - T)
    data = cosh(T, 3, 0.6) * np.exp(np.random.default_rng(5).multivariate_normal(0 * T, covariance, (19, 200)))
    masses = np.array([stats.fit(data[:count], (4, 8)).mass for count in range(12, 19)])
    moves = np.diff(masses, axis=0).std(axis=1)
    assert moves.max() < 1.5 * moves.min()
    assert masses[3].std() < 1.05 * stats.fit(data[:15], (4, 8), correlated=False).mass.std()


@pytest.mark.parametrize("count", [3, 6, 14, 15, 400])
def test_the_default_fit_is_scipys_with_a_shrunk_covariance(count):
    data, t = ensemble(count), T[4:9]
    folded = (data[:, t] + data[:, -t]) / 2
    full = np.cov(folded.T)
    shrunk = (count * full + 5 * np.diag(full.diagonal())) / (count + 5)
    best, _ = curve_fit(cosh, t, folded.mean(0), (3, 0.6), shrunk)
    found = stats.fit(data, independent=True)
    assert_allclose([found.amplitude, found.mass], best, 1e-6)
    assert (found.correlated, np.isnan(found.p_value)) == (True, count <= found.dof)


def sinh(t, mass, times=16):
    return np.exp(-mass * t) - np.exp(-mass * (times - t))


@pytest.mark.parametrize("times", [16, 15, 200])
@pytest.mark.parametrize("mass", [0.02, 0.15, 3.0])
def test_an_antisymmetric_state_has_a_flat_effective_mass(times, mass):
    found = stats.effective_mass([[1.0], [2.0]] * sinh(np.arange(times), mass, times), form="sinh")
    assert_allclose(found.value, np.full((times - 1) // 2, mass), 1e-8)


def test_an_antisymmetric_correlator_fits_as_a_sinh():
    found = stats.fit(ensemble(4000, curve=-2 * sinh(T, 0.15)), form="sinh")
    assert abs(found.mass - 0.15) < 3 * found.error < 0.005
    assert (found.amplitude, found.first, found.last) == (pytest.approx(-2, rel=0.01), 4, 7)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.69314, 0.0052, "0.6931(52)"),
        (0.69314, 0.00999, "0.693(10)"),
        (12.34, 1.21, "12.3(1.2)"),
        (-1234.5, 56, "-1234(56)"),
        (3.21e-7, 4e-9, "3.210(40)e-7"),
        (12345.0, 560, "1.234(56)e4"),
        (1, 0, "1(0)"),
        (np.nan, np.nan, "nan(nan)"),
    ],
)
def test_errors_print_in_the_last_digits(value, error, text):
    assert with_errors(value, error) == text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1.0]), "two or more bins"),
        (lambda: stats.mean([1.0, 2, 3], 2), "smaller bin"),
        (lambda: stats.mean([1.0] * 9, 2.5), "a number of samples"),
        (lambda: stats.fit([[4, 2, 1, 2], [4, 2]]), "shapes differ"),
        (lambda: stats.fit(ensemble(9), (3.0, 6.5)), "two integers"),
        (lambda: stats.mean([1.0, np.nan]), r"NaN or an infinity at \[1\]"),
        (lambda: stats.effective_mass(ensemble(1)[0]), "gather them"),
        (lambda: stats.fit(ensemble(9, curve=np.exp(-T) - np.exp(1.3 * (T - 16)))), "form: exp"),
        (lambda: stats.fit(ensemble(9, curve=sinh(T, 0.15))), "is -C.*form: sinh"),
        (lambda: stats.effective_mass(ensemble(9, curve=sinh(T, 0.15))), "form: sinh"),
        (lambda: stats.fit(ensemble(9), form="sinh"), "form: cosh"),
        (lambda: stats.fit(ensemble(9, curve=np.exp(-T)), form="sinh"), "form: exp"),
        (lambda: stats.fit(ensemble(9, curve=np.exp(-T) + np.exp(T - 16) / 2)), "form: exp"),
        (lambda: stats.fit(ensemble(9, curve=sinh(T, 0.15)), (4, 8), form="sinh"), "last <= 7"),
        (lambda: stats.mean([1.0, 2, 3], configurations=[0, 1]), "a label for each sample"),
        (lambda: stats.fit(ensemble(9), (4, 12)), "folded"),
        (lambda: stats.fit(ensemble(6), correlated=True), "at least 7 bins"),
        (lambda: stats.fit(np.repeat(ensemble(1), 20, 0)), "own seed"),
        (lambda: stats.fit(np.repeat(ensemble(1), 3, 0)), "own seed"),
    ],
)
def test_what_has_no_answer_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def gathering(**more):
    steps = {"mean": {"op": "stats.mean", "values": "$(cfg + site)", "over": ["cfg", "site"], **more}}
    sweep = {"site": [10.0, 20.0], "cfg": [1.0, 2.0, 3.0]}
    return {"hpcflow": 1, "sweep": sweep, "steps": steps, "outputs": {"mean.json": "$mean"}}


def test_only_the_first_axis_of_over_counts_samples(client, tmp_path):
    found = run_workflow(gathering(), out=tmp_path, client=client).value("mean")
    assert found == {"value": 17, "error": pytest.approx(3**-0.5), "samples": 3, "tau_int": 0.5}


def test_axes_that_run_together_are_refused():
    with pytest.raises(WorkflowError, match="would count as independent"):
        check_workflow(gathering(allow_missing=1))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_light_mass_fits_although_some_resamples_prefer_none(seed):
    times, noise = np.arange(4, 9), np.random.default_rng(seed).normal(size=(12, 16))
    samples = cosh(T, 3.0, 0.01) + 0.3 * (noise - noise.mean(axis=0))
    folded = (samples[:, times] + samples[:, -times]) / 2
    masses = np.linspace(0, 0.3, 30001)

    def by_search(rows):
        shapes, target = (each / rows.std(axis=0) for each in (cosh(times, 1, masses[:, None]), rows.mean(axis=0)))
        return masses[np.argmax((shapes @ target) ** 2 / (shapes**2).sum(axis=1))]

    resampled = [by_search(np.delete(folded, k, axis=0)) for k in range(12)]
    found = stats.fit(samples, (4, 8), correlated=False, independent=True)
    assert min(resampled) == 0
    assert (found.mass, found.error) == pytest.approx((0.01, np.std(resampled) * 11**0.5), abs=5e-5)
