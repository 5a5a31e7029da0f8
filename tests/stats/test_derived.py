import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import stats
from hpcflow.errors import InputError
from hpcflow.workflow.records.codec import decode
from tests.stats.synthetic import curve, jackknife, noise

SHARED = noise(0, 60)
PION = curve([0.4], [1]) * (1 + 0.05 * (SHARED + 0.2 * noise(1, 60)))
RHO = curve([0.7], [2]) * (1 + 0.05 * (SHARED + 0.2 * noise(2, 60)))


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("(roll(a, -1) - roll(a, 1)) / (4 * b)", lambda a, b: (np.roll(a, -1) - np.roll(a, 1)) / (4 * b)),
        ("a[range(9)] * sqrt(b[8 - range(9)]) / b[8]", lambda a, b: a[:9] * np.sqrt(b[8::-1]) / b[8]),
        ("sum(a) / mean(b) + max(a) * len(b) + min(b[0], 9)", lambda a, b: a.sum() / b.mean() + a.max() * 24 + b[0]),
        ("[[a[1], 2], [b[-1], k * pi]] * [1, 3]", lambda a, b: np.array([[a[1], 6], [b[-1], 15 * np.pi]])),
        ("log(a[:-1] / a[1:]) * b[k - 4 :]", lambda a, b: np.log(a[:-1] / a[1:]) * b[1:]),
        ("a[8::-2] * b[:10:2]", lambda a, b: a[8::-2] * b[:10:2]),
        ("abs(a + 1j * b) if a[0] > 0 else 0", lambda a, b: np.hypot(a, b)),
    ],
)
def test_formulas_of_samples_have_the_plain_jackknifes_error(formula, function):
    found = stats.derive(formula, {"a": PION, "b": stats.mean(RHO), "k": 5}, independent=True)
    assert_allclose(found.value, function(PION.mean(axis=0), RHO.mean(axis=0)))
    assert_allclose(found.error, jackknife(function, PION, RHO), rtol=1e-7, atol=1e-11)


def test_slices_of_a_table_leave_the_resamples_alone():
    table = np.stack([PION, RHO], axis=1)
    found = stats.derive("w[:, :-1] / w[:, 1:]", {"w": table}, independent=True)
    assert_allclose(found.error, jackknife(lambda w: w[:, :-1] / w[:, 1:], table), rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize(
    ("formula", "message"),
    [("a[5:2]", "is empty"), ("a[:, :]", "too many indices"), ("a[: a[0]]", "no error"), ("ln(a)", "logarithm is log")],
)
def test_a_mistaken_slice_or_logarithm_is_explained(formula, message):
    with pytest.raises(InputError, match=message):
        stats.derive(formula, {"a": PION})


def test_priors_by_name_may_leave_out_a_correlator():
    def fit(**amplitudes):
        return stats.fit(
            {"a": PION, "b": curve([0.4], [2]) * (1 + noise(3, 60) / 20)}, priors={"amplitudes": amplitudes}
        )

    assert fit(a=[(1, 0.1)]).mass == fit(a=[(1, 0.1)], b=[]).mass
    assert fit(a=[(1, 0.1)]).dof == fit(a=[(1, 0.1)], b=[(2, 1)]).dof - 1


def test_a_ratio_of_fitted_masses_has_the_error_of_refitting_both():
    def ratio(samples):
        return np.divide(*(stats.fit(each[samples], (3, 10), independent=True).mass for each in (RHO, PION)))

    rows = [ratio(np.arange(60) != k) for k in range(60)]
    fits = {"rho": stats.fit(RHO, (3, 10), independent=True), "pion": stats.fit(PION, (3, 10), independent=True)}
    found = stats.derive("rho.mass / pion", fits)
    assert found.error == pytest.approx(np.std(rows) * np.sqrt(59), rel=2e-3)
    assert found.error < 0.6 * found.value * np.hypot(*(each.error / each.mass for each in fits.values()))
    by_function = stats.derive(lambda rho, pion: {"r": rho.mass / pion.mass}, fits)["r"]
    assert (by_function.value, by_function.error) == pytest.approx((found.value, found.error))


@pytest.mark.parametrize("bin", [1, 7])
def test_a_result_passes_through_unchanged(bin):
    fit, masses = stats.fit(PION, bin=bin), stats.effective_mass(PION, bin)
    assert stats.derive("f.amplitude", {"f": fit}).error == pytest.approx(fit.amplitude_error)
    assert_allclose(stats.derive("m.value", {"m": masses}).error, masses.error, rtol=1e-7)


def test_results_with_other_bins_and_methods_still_cancel():
    one, other = stats.effective_mass(PION, 2), stats.effective_mass(PION, 7, method="bootstrap")
    assert (stats.derive("a - b", {"a": one, "b": other}).error[:8] < 0.01 * one.error[:8]).all()
    one, other = stats.fit(PION, bin=2, correlated=False), stats.fit(PION, bin=3, correlated=False)
    assert stats.derive("a - b", {"a": one, "b": other}).error < 0.3 * one.error


def test_ensembles_and_subsets_agree_with_pyerrors():
    pyerrors = pytest.importorskip("pyerrors")
    slow, other = 5 + noise(3, 1000, tau=4)[:, :2], 3 + noise(4, 700, tau=2)[:, 0]
    inputs = {
        "a": stats.mean(slow[:, 0], configurations=range(1000), ensemble="A"),
        "b": stats.mean(slow[200:, 1], configurations=range(200, 1000), ensemble="A"),
        "c": stats.mean(other, ensemble="B"),
    }
    a, b = pyerrors.Obs([slow[:, 0]], ["A"]), pyerrors.Obs([slow[200:, 1]], ["A"], idl=[range(201, 1001)])
    (expected := a / b * np.sqrt(pyerrors.Obs([other], ["B"]))).gamma_method(S=2)
    found = stats.derive("a / b * sqrt(c)", inputs)
    assert (found.value, found.error, found.samples) == pytest.approx((expected.value, expected.dvalue, 1700), rel=1e-3)


def test_labels_pair_samples_in_any_order():
    order = np.random.default_rng(0).permutation(60)
    inputs = {"a": stats.mean(PION, configurations=range(60)), "b": stats.mean(PION[order], configurations=order)}
    assert (stats.derive("a - b", inputs).error < 1e-12 * inputs["a"].error).all()


def test_file_names_pair_samples_by_their_numbers():
    def files(name, numbers):
        return stats.mean(PION[numbers], configurations=[name.format(n) for n in numbers])

    inputs = {"a": files("b5.7/pion.{}.h5", [*range(60)]), "b": files("rho_{:04}.dat", [*range(59, -1, -1)])}
    assert (stats.derive("a - b", inputs).error < 1e-12 * inputs["a"].error).all()
    with pytest.raises(InputError, match="share 58 of their 59 and 59"):
        stats.derive("a - b", {"a": files("pion.{}", [*range(59)]), "b": files("rho.{}", [*range(1, 60)])})


def test_a_short_stretch_of_a_long_chain_keeps_its_error():
    long, short = np.random.default_rng(1).normal(size=(2, 2000))
    a, b = stats.mean(long, configurations=range(2000)), stats.mean(short[:40], configurations=range(40))
    assert stats.derive("a + b", {"a": a, "b": b}).error == pytest.approx(np.hypot(a.error, b.error), rel=0.2)


def test_unnamed_ensembles_of_one_length_get_the_error_of_independent_ones():
    a, b = (stats.mean(noise(seed, 400, 20, tau=2)) for seed in (5, 6))
    ratios = stats.derive("a - b", {"a": a, "b": b}).error / np.hypot(a.error, b.error)
    assert ratios.mean() == pytest.approx(1, abs=0.03)


def test_a_list_of_results_has_a_first_axis():
    fits = [stats.fit(PION), stats.fit(RHO)]
    expected = stats.derive("b / a", dict(zip("ab", fits, strict=True)))
    assert stats.derive("f.mass[1] / f.mass[0]", {"f": fits}).error == pytest.approx(expected.error)


def test_a_stored_result_without_its_samples_opens_and_is_refused():
    parts = {"value": 1.0, "error": 0.1, "samples": 9}
    old = decode({"is": "record", "class": "hpcflow.stats.resampling:Estimate", "fields": parts, "parts": parts}, str)
    assert str(old) == "1.00(10)"
    for given in (old, parts):
        with pytest.raises(InputError, match=r"'a'.*earlier version"):
            stats.derive("2 * a", {"a": given})


def labelled(labels, **more):
    return stats.mean(PION[: len(labels)], configurations=labels, **more)


@pytest.mark.parametrize(
    ("formula", "inputs", "message"),
    [
        ("a / b", lambda: {"a": PION, "b": RHO[:50]}, "an `ensemble` name"),
        ("a / b", lambda: {"a": labelled(range(30)), "b": labelled(range(20, 50))}, "share 10 of their"),
        (
            "a + b + c",
            lambda: {"a": stats.mean(PION, ensemble="A"), "b": stats.mean(RHO, ensemble="B"), "c": RHO},
            "either of two ensembles",
        ),
        ("a.chi2", lambda: {"a": stats.fit(PION)}, "use a.mass, a.amplitude"),
        ("pions", lambda: {"pion": PION}, "did you mean 'pion'"),
        ("a[1, 2]", lambda: {"a": PION}, "too many indices"),
        ("a[a[0]]", lambda: {"a": PION}, "integers that have no error"),
        ("a / b", lambda: {"a": PION, "b": RHO[:, :5]}, r"shapes \[24\] and \[5\]"),
        ("a[range(10**12)]", lambda: {"a": PION}, "100,000"),
        ("2 * k", lambda: {"a": PION, "k": 3}, "no error to find"),
        ("a", lambda: {"a": labelled([1, 1])}, "one configuration"),
    ],
)
def test_what_cannot_be_derived_is_refused(formula, inputs, message):
    with pytest.raises(InputError, match=message):
        stats.derive(formula, inputs())
