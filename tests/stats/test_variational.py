import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose

from hpcflow import stats
from hpcflow.errors import InputError
from tests.stats.synthetic import ENERGIES, OVERLAPS, T, jackknife, matrix, noise


def noisy(exact, size=0.01, count=40):
    """Samples whose mean is exact."""
    return exact * (1 + size * ((each := noise(0, count, *exact.shape[:-1])) - each.mean(axis=0)))


@pytest.mark.parametrize(("form", "sign"), [("cosh", 1), ("exp", 0)])
@pytest.mark.parametrize("phases", [np.ones(3), np.exp([0, 0.7j, 2j])])
def test_exact_states_come_out_in_order_at_every_time(form, sign, phases):
    overlaps = phases[:, None] * OVERLAPS
    found = stats.gevp(noisy(matrix(sign, overlaps), 1e-6), 2, form=form)
    assert_allclose(found.energies.value[:, :12].T, [ENERGIES] * 12, rtol=1e-8)
    for t in (0, 2, 7):
        assert_allclose(found.vectors.value[..., t], found.vectors.value[..., 3], atol=1e-8)
    projected = abs(found.vectors.value[..., 3].conj() @ overlaps)
    assert_allclose(projected, np.diag(projected.diagonal()), atol=1e-8)


def test_values_and_errors_are_those_of_scipy_and_a_plain_jackknife():
    def solve(c):
        c = (c + c.swapaxes(0, 1)) / 2
        values, vectors = scipy.linalg.eigh(c[..., 3], c[..., 1])
        return np.vstack([values, abs(vectors)])[:, ::-1]

    found = stats.gevp(data := noisy(matrix(0)), 1, form="exp", independent=True)
    for part, expected in {"value": solve(data.mean(axis=0)), "error": jackknife(solve, data)}.items():
        assert_allclose(getattr(found.principal, part)[:, 3], expected[0], rtol=1e-7)
        assert_allclose(abs(getattr(found.vectors, part)[..., 3]), expected[1:].T, rtol=1e-7)


@pytest.mark.parametrize("method", ["jackknife", "bootstrap"])
def test_states_keep_their_identity_where_eigenvalues_cross(method):
    states = np.array([np.exp(-0.3 * T - 0.02 * T**2), np.exp(-0.45 * T)]) * (1 + 0.2 * noise(1, 50, 2))
    data = np.einsum("in,jn,snt->sijt", OVERLAPS[:2, :2], OVERLAPS[:2, :2], states)
    found = stats.gevp(data, 0, form="exp", method=method)
    expected = stats.derive("[s[0] / s[0, 0], s[1] / s[1, 0]]", {"s": states})
    assert_allclose(found.principal.value, expected.value, rtol=1e-8)
    assert_allclose(found.principal.error, expected.error, rtol=1e-6 if method == "jackknife" else 0.15)


def test_fits_of_principal_correlators_have_the_errors_of_repeated_experiments():
    experiments = matrix() * (1 + 0.01 * noise(2, 60, 80, 3, 3))
    fits = [stats.fit(stats.gevp(each, 1).principal, (2, 5)) for each in experiments.swapaxes(0, 1)]
    pulls = np.array([(fit.mass - ENERGIES) / fit.error for fit in fits])
    assert_allclose(np.sqrt(np.mean(pulls**2, axis=0)), 1, atol=0.25)


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda c: c[:, :2], {}, "square matrix"),
        (lambda c: c[:, [0, 0]][:, :, [0, 0]], {}, "not positive definite"),
        (lambda c: -c, {}, "not positive definite"),
        (lambda c: c * np.array([1, -1, 1])[:, None], {}, r"C\[0, 1\] is plainly not the conjugate"),
        (lambda c: c * np.exp(-0.1 * T), {}, "need `form: exp`"),
        (lambda c: c, {"t0": 12}, "from 0 to 11"),
        (lambda c: c, {"reference": 1}, "after t0"),
    ],
)
def test_bad_matrices_are_refused(change, arguments, message):
    with pytest.raises(InputError, match=message):
        stats.gevp(change(noisy(matrix())), **{"t0": 1} | arguments)


def test_a_fit_may_not_include_t0():
    with pytest.raises(InputError, match="principal correlator's at t0"):
        stats.fit(stats.gevp(noisy(matrix()), 2).principal, (2, 5))
