"""Fitting one state to a correlator."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.stats.argument_rules import FORMS, check_covariance, fit_window
from hpcflow.stats.autocorrelation import Numbers, error_of_mean, warn_if_short
from hpcflow.stats.goodness_of_fit import goodness_of_fit
from hpcflow.stats.masses import folded, masses_of_folded
from hpcflow.stats.resampling import as_samples, binned, jackknife_error, leave_one_out, with_errors

_log = logging.getLogger("hpcflow.stats")
_MASS_RANGE = (1e-4, 10.0)
"""A fit whose mass is outside this range has failed. Data that do not decay, or that change sign, drive the mass to
zero or to infinity, with a misleadingly small error.
"""
_MOST_STEPS, _TOLERANCE, _ROUNDING = 300, 1e-11, 1e-15


@dataclass(frozen=True, eq=False)
class Fit:
    """A mass with its `error`, for each correlator. `effective` has the effective masses, to judge the window by.

    `p_value` is the chance of a larger `chi2`, and `tau_int` the mass's integrated autocorrelation time.
    """

    mass: Numbers
    error: Numbers
    amplitude: Numbers
    amplitude_error: Numbers
    chi2: Numbers
    dof: int
    p_value: Numbers
    correlated: bool
    first: int
    last: int
    samples: int
    effective: Numbers
    effective_error: Numbers
    tau_int: Numbers | float = math.nan

    def __str__(self) -> str:
        chi2 = np.array2string(np.asarray(self.chi2), precision=2, separator=", ", suppress_small=True)
        return (
            f"mass {with_errors(self.mass, self.error)} from {self.samples} samples and t = {self.first} to "
            f"{self.last}, {'uncorrelated ' * (not self.correlated)}chi^2 {chi2} for {self.dof} degrees of freedom"
        )


@dataclass(frozen=True)
class _OneStateModel:
    """exp(-m t) + sign exp(-m (period - t)) at the `times`, divided by exp(-m t) at the first of them."""

    times: Numbers
    period: int
    sign: int

    def shape_and_slope(self, mass: Numbers) -> Numbers:
        """The model's values and their derivatives by the mass, as two columns."""
        distances = np.array([self.times, self.period - self.times] if self.sign else [self.times])
        terms = np.exp(-np.multiply.outer(mass, distances := distances - self.times[0]))
        terms[..., 1:, :] *= self.sign
        return np.stack([terms.sum(axis=-2), -(distances * terms).sum(axis=-2)], axis=-1)

    def solve(self, data: Numbers, covariance: Numbers, guess: float) -> Numbers:
        """Fit each of a stack of data. The last axis of the result has the mass, the amplitude and chi-squared.

        They are NaN where the fit fails. The model is linear in the amplitude, so only the mass is searched for.
        """
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        target = (whiten @ data[..., None])[..., 0]

        def along(vector: Numbers, axis: Numbers) -> Numbers:
            return np.vecdot(vector, axis)[..., None] / np.vecdot(axis, axis)[..., None]  # type: ignore[no-any-return]

        def at(mass: Numbers) -> Numbers:
            """Chi-squared, half its slope, half its curvature by Gauss and Newton, and the height."""
            shape, slope = np.moveaxis(whiten @ self.shape_and_slope(mass), -1, 0)
            rest = (height := along(target, shape)) * shape - target
            change = height * (slope - along(slope, shape) * shape)
            return np.stack([np.vecdot(rest, rest), np.vecdot(rest, change), np.vecdot(change, change), height[..., 0]])

        with np.errstate(all="ignore"):
            # A resample with no signal may run off to infinity. It should widen the error, and not overflow.
            mass = np.minimum(_minimum(at, np.full(data.shape[:-1], guess)), 2 * _MASS_RANGE[1])
            if self.sign:  # A cosh or a sinh with the mass's sign turned differs only by a factor.
                mass = abs(mass)
            chi2, _, _, height = at(mass)
            return np.stack([mass, height * np.exp(mass * self.times[0]), chi2], axis=-1)


def _minimum(at: Callable[[Numbers], Numbers], x: Numbers) -> Numbers:
    """The local minimum downhill from each `x`, or NaN.

    `at` gives a value, half its slope and the Gauss-Newton estimate of half its curvature. That estimate serves only
    for the first step. It is far too small where the residuals are large, and where a cosh is flattest at a mass of
    zero, as in a noisy resample. So later steps take the curvature from the last two slopes.

    With `scipy.optimize.elementwise` in its place, a fit to 50 or 200 samples took 2.4 to 3 times as long (5.9 ms
    against 2.5 ms for 200 samples of 32 times), and one to 1,000 took 1.6 times as long. Its import also adds 0.14 s to
    the 0.09 s that a process's first small fit takes.
    """
    value, slope, curvature = at(x)[:3]
    step = np.clip(-slope / curvature, -1, 1)
    for _ in range(_MOST_STEPS):
        if not (moving := (abs(step) > _TOLERANCE) & (abs(slope * step) > _ROUNDING * value)).any():
            break
        new_value, new_slope = at(x + step)[:2]
        curvature, better = (new_slope - slope) / step, moving & (new_value < value)
        x, value, slope = np.where(better, [x + step, new_value, new_slope], [x, value, slope])
        reach = abs(step) * np.where(better, 2, 0.5)
        step = -np.sign(slope) * np.where(curvature > 0, np.minimum(abs(slope) / curvature, reach), reach) * moving
    return np.where(moving | np.isnan(step), np.nan, x)


def _shrinkage_factor(correlated: bool | None, bins: float, points: int) -> float:
    """The factor on the covariance's entries off its diagonal, for this many independent bins.

    A covariance from few bins has spurious small eigenvalues, which would dominate the fit. So by default it is shrunk
    towards its diagonal, as if it also held one uncorrelated bin for each point. The effect fades with more bins.
    """
    return bins / (bins + points) if correlated is None else float(correlated)


def _scatter_without(deviations: Numbers, reach: int) -> Numbers:
    """For each bin, the scatter matrix of the bins that are more than `reach` away from it.

    With only two bins none can be left out, so both get the whole matrix.
    """
    count, scatter = len(deviations), deviations.T @ deviations
    if count == 2:
        return scatter
    index = np.arange(count)
    first, last = np.maximum(index - reach, 0), np.minimum(index + reach + 1, count)

    def nearby(terms: Numbers) -> Numbers:
        running = np.concatenate([0 * terms[:1], terms.cumsum(axis=0)])
        return running[last] - running[first]  # type: ignore[no-any-return]

    own = deviations[:, :, None] * deviations[:, None, :]
    if not reach:
        return scatter - own * (count / (count - 1))  # type: ignore[no-any-return]
    sums, rest = nearby(deviations), (count - last + first)[:, None, None]
    return scatter - nearby(own) - sums[:, :, None] * sums[:, None, :] / rest  # type: ignore[no-any-return]


def _fit_one(model: _OneStateModel, centre: Numbers, bins: Numbers, correlated: bool | None, tau: float) -> Numbers:
    """Fit one correlator. Each row has a mass, an amplitude and chi-squared, or NaNs if any fit fails.

    The first row is from all the bins, and each of the others is from a jackknife resample. Weights are tuned to the
    noise that they were estimated from, and so hide some of it. Each resample therefore has its own weights, from a
    covariance without its bin and without the neighbours that are correlated with that bin.
    """
    (count, points), deviations = bins.shape, bins - bins.mean(axis=0)
    scatter = deviations.T @ deviations
    kept = np.where(np.eye(points), 1, _shrinkage_factor(correlated, count / (2 * tau), points))
    ratio = abs(centre[0] / centre[1]) if centre[:2].all() else 1
    # Strong correlations give chi-squared false minima, which the uncorrelated fit does not have.
    guess = model.solve(centre, np.diag(scatter.diagonal()), max(np.log(ratio), 0.05))[0]
    whole = model.solve(centre, kept * scatter / (count * (count - 1)), np.fmax(guess, 0.01))
    mass, amplitude, _ = whole
    if not _MASS_RANGE[0] < mass < _MASS_RANGE[1]:
        return np.full((count + 1, 3), np.nan)
    reach = max(0, min(int(2 * tau - 1), (count - points) // 8))
    # The noise of the weights enters through the fit's residual. Each bin is missing from 2 reach + 1 covariances, but
    # must count only once in the error, so the resamples keep only that share of the residual.
    residual = centre - amplitude * np.exp(-mass * model.times[0]) * model.shape_and_slope(mass)[:, 0]
    resamples = leave_one_out(bins) - residual * (2 * reach / (2 * reach + 1))
    rows = np.vstack([whole, model.solve(resamples, kept * _scatter_without(deviations, reach), max(mass, 0.01))])
    return np.where(np.isfinite(rows).all(), rows, np.nan)


def _fit_each(
    model: _OneStateModel, centres: Numbers, bins: Numbers, correlated: bool | None, independent: bool
) -> Numbers:
    """Fit every correlator.

    `centres` is [correlator, t], `bins` is [bin, correlator, t], and the result is [resample, parameter, correlator].
    """
    if np.ptp(bins, axis=0).all():
        taus = error_of_mean(bins, bins.mean(axis=0), independent)[1].mean(axis=-1)
        with suppress(np.linalg.LinAlgError):
            fits = [_fit_one(model, centres[k], bins[:, k], correlated, tau) for k, tau in enumerate(taus)]
            return np.stack(fits, axis=-1)
    raise InputError(
        "the samples' covariance is singular: either a time's real part never varies, "
        "or configurations repeat, and each needs its own seed or file"
    )


def fit(
    correlator: ArrayLike,
    window: Sequence[int] | None = None,
    bin: int = 1,
    form: str = "cosh",
    correlated: bool | None = None,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
) -> Fit:
    """Fit A (exp(-m t) + s exp(-m (T - t))) to each of the correlators [sample, ..., t].

    The `form` is "cosh", "sinh" or "exp", for an s of 1, -1 or 0. `window` is the first and the last time. The weights
    come from a shrunk covariance, unless `correlated` asks for the full one or for its diagonal. The other arguments
    are those of `mean`.
    """
    whole = as_samples(correlator, configurations)
    samples, period = folded(whole, form), whole.shape[-1]
    times, batch = fit_window(period, form, window), samples.shape[1:-1]
    inside = samples[..., times].reshape(len(samples), -1, len(times))
    bins, model = binned(inside, bin), _OneStateModel(np.array(times), period, FORMS[form])
    check_covariance(correlated, len(bins), len(times))
    centres = inside.mean(axis=0)
    rows = _fit_each(model, centres, bins, correlated, independent).reshape(len(bins) + 1, 3, *batch)
    mass, amplitude, chi2 = rows[0]
    advice = f"from t = {times[0]} to {times[-1]}: choose a window where the effective mass shows a signal"
    if np.isnan(mass).all():
        raise ConvergenceError(f"no mass fits {advice}")
    if np.isnan(mass).any():
        _log.warning("no mass fits the correlators %s %s", np.argwhere(np.isnan(mass)).tolist(), advice)
    (error, amplitude_error), (tau, _) = jackknife_error(rows[1:, :2], independent)
    warn_if_short(tau, len(bins))
    p_value, is_correlated = chi2 * np.nan, correlated is None or bool(correlated)
    if is_correlated:
        tangents = model.shape_and_slope(np.ravel(mass))
        judged = [goodness_of_fit(centres[k], bins[:, k], each, independent) for k, each in enumerate(tangents)]
        chi2, p_value = np.transpose(judged).reshape(2, *batch)
    local = masses_of_folded(samples, period, form, bin, independent)
    quality = chi2, len(times) - 2, p_value, is_correlated, times[0], times[-1], len(samples)
    return Fit(mass, error, amplitude, amplitude_error, *quality, local.value, local.error, tau)
