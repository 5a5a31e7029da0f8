"""Fitting one state to a correlator."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.stats.masses import effective_mass, prepared
from hpcflow.stats.resampling import Numbers, as_samples, binned, leave_one_out, spread, with_errors
from hpcflow.stats.rules import fit_window, is_correlated

_log = logging.getLogger("hpcflow.stats")
_MASSES = (1e-4, 10.0)
"""Data that do not decay, or that change sign, drive a fit to zero or to infinity, with a small error."""
_MOST_STEPS, _SETTLED, _ROUNDING = 300, 1e-11, 1e-15


@dataclass(frozen=True, eq=False)
class Fit:
    """A mass with its `error`, for each correlator. `effective` has the effective masses, to judge the window by.

    `p_value` is the chance of a larger chi-squared, by Hotelling's distribution; NaN if the fit is not correlated.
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

    def __str__(self) -> str:
        chi2 = np.array2string(np.asarray(self.chi2), precision=2, separator=", ", suppress_small=True)
        return (
            f"mass {with_errors(self.mass, self.error)} from {self.samples} samples and t = {self.first} to "
            f"{self.last}, {'uncorrelated ' * (not self.correlated)}chi^2 {chi2} for {self.dof} degrees of freedom"
        )


@dataclass(frozen=True)
class _Model:
    """exp(-m t), plus exp(-m (T - t)) if there is a `period`, over its first term's value at the first time."""

    times: Numbers
    period: int | None

    def shape_and_slope(self, mass: Numbers) -> Numbers:
        """As two columns."""
        distances = np.array([self.times] if self.period is None else [self.times, self.period - self.times])
        terms = np.exp(-np.multiply.outer(mass, distances := distances - self.times[0]))
        return np.stack([terms.sum(axis=-2), -(distances * terms).sum(axis=-2)], axis=-1)

    def solve(self, data: Numbers, covariance: Numbers, guess: float) -> Numbers:
        """The mass, the amplitude and chi-squared along a last axis, for each of a stack of data; or NaN.

        The amplitude is linear, so only the mass is searched for.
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
            mass = np.minimum(_minimum(at, np.full(data.shape[:-1], guess)), 2 * _MASSES[1])
            if self.period is not None:  # A cosh with the mass's sign turned differs only by a factor.
                mass = abs(mass)
            chi2, _, _, height = at(mass)
            return np.stack([mass, height * np.exp(mass * self.times[0]), chi2], axis=-1)


def _minimum(at: Callable[[Numbers], Numbers], x: Numbers) -> Numbers:
    """The minimum downhill from each `x`, or NaN. `at` gives a value, half its slope and about half its curvature.

    After the first step the curvature comes from the last two slopes. That of Gauss and Newton is far too small
    where the residuals are large, and where a cosh is flattest at a mass of zero, as in a noisy resample.
    """
    value, slope, curvature = at(x)[:3]
    step = np.clip(-slope / curvature, -1, 1)
    for _ in range(_MOST_STEPS):
        if not (moving := (abs(step) > _SETTLED) & (abs(slope * step) > _ROUNDING * value)).any():
            break
        new_value, new_slope = at(x + step)[:2]
        curvature, better = (new_slope - slope) / step, moving & (new_value < value)
        x, value, slope = np.where(better, [x + step, new_value, new_slope], [x, value, slope])
        reach = abs(step) * np.where(better, 2, 0.5)
        step = -np.sign(slope) * np.where(curvature > 0, np.minimum(abs(slope) / curvature, reach), reach) * moving
    return np.where(moving | np.isnan(step), np.nan, x)


def _fit_one(model: _Model, samples: Numbers, bin: int, correlated: bool) -> Numbers:
    """Rows of mass, amplitude and chi-squared: from all the samples, and then with each bin left out; or NaN.

    Each resample has its own covariance, so that the error includes the noise of the weights.
    """
    bins, centre = binned(samples, bin), samples.mean(axis=0)
    count, deviations = len(bins), bins - bins.mean(axis=0)
    scatter = deviations.T @ deviations
    kept = np.ones_like(scatter) if correlated else np.eye(len(scatter))
    ratio = abs(centre[0] / centre[1]) if centre[:2].all() else 1
    try:
        # Strong correlations give chi-squared false minima, which the uncorrelated fit does not have.
        guess = model.solve(centre, np.diag(scatter.diagonal()), max(np.log(ratio), 0.05))[0]
        whole = model.solve(centre, kept * scatter / (count * (count - 1)), np.fmax(guess, 0.01))
        if not _MASSES[0] < whole[0] < _MASSES[1]:
            return np.full((count + 1, 3), np.nan)
        own = deviations[:, :, None] * deviations[:, None, :] * (count / (count - 1) * (count > 2))
        rows = np.vstack([whole, model.solve(leave_one_out(bins), kept * (scatter - own), max(whole[0], 0.01))])
    except np.linalg.LinAlgError:
        raise InputError(
            "the samples' covariance is singular: either a time's real part never varies, "
            "or configurations repeat, and each needs its own seed or file"
        ) from None
    return np.where(np.isfinite(rows).all(), rows, np.nan)


def fit(
    correlator: ArrayLike,
    window: Sequence[int] | None = None,
    bin: int = 1,
    form: str = "cosh",
    correlated: bool | None = None,
) -> Fit:
    """Fit A (exp(-m t) + exp(-m (T - t))), or for "exp" the first term, to each of the correlators [sample, ..., t].

    `window` is the first and the last time. By default the fit is correlated if there are three bins for each time.
    """
    from scipy.special import fdtrc

    whole = as_samples(correlator)
    samples, period = prepared(whole, form), whole.shape[-1]
    times, bins = fit_window(period, form, window), len(binned(samples, bin))
    full = is_correlated(correlated, bins, len(times))
    if correlated is None and not full:
        _log.warning("%d bins are too few for the covariance of %d times, so the fit is uncorrelated", bins, len(times))
    model, batch = _Model(np.array(times), period if form == "cosh" else None), samples.shape[1:-1]
    each = samples[..., times].reshape(len(samples), -1, len(times)).swapaxes(0, 1)
    rows = np.stack([_fit_one(model, one, bin, full) for one in each], axis=-1).reshape(bins + 1, 3, *batch)
    (mass, amplitude, chi2), dof = rows[0], len(times) - 2
    with np.errstate(over="ignore"):
        error, amplitude_error = spread(rows[1:, :2])
    advice = f"from t = {times[0]} to {times[-1]}: choose a window where the effective mass shows a signal"
    if np.isnan(mass).all():
        raise ConvergenceError(f"no mass fits {advice}")
    if np.isnan(mass).any():
        _log.warning("no mass fits the correlators %s %s", np.argwhere(np.isnan(mass)).tolist(), advice)
    p_value = fdtrc(dof, bins - dof, chi2 * (bins - dof) / (dof * (bins - 1))) if full and dof else chi2 * np.nan
    local = effective_mass(whole, bin, form)
    quality = chi2, dof, p_value, full, times[0], times[-1], len(samples)
    return Fit(mass, error, amplitude, amplitude_error, *quality, local.value, local.error)
