"""One state in one correlator, which is the commonest fit and needs only a search along the mass."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hpcflow.errors import ConvergenceError
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.fitting.models import MASS_RANGE, Model

_MOST_STEPS, _TOLERANCE, _ROUNDING = 300, 1e-11, 1e-15


@dataclass(frozen=True)
class OneState(Model):
    """A (exp(-m t) + sign exp(-m (period - t))) at the `times`. The parameters are m and A."""

    failure = "no mass fits"
    advice = "choose a window where the effective mass shows a signal"

    times: Numbers
    period: int
    sign: int

    def shape_and_slope(self, mass: Numbers) -> Numbers:
        """The model over A exp(-m t) at the first time, and that ratio's derivative by the mass, as two columns."""
        distances = np.array([self.times, self.period - self.times] if self.sign else [self.times])
        terms = np.exp(-np.multiply.outer(mass, distances := distances - self.times[0]))
        terms[..., 1:, :] *= self.sign
        return np.stack([terms.sum(axis=-2), -(distances * terms).sum(axis=-2)], axis=-1)

    def values(self, parameters: Numbers) -> Numbers:
        return parameters[1] * self.tangents(parameters)[:, 1]  # type: ignore[no-any-return]

    def tangents(self, parameters: Numbers) -> Numbers:
        mass, amplitude = parameters
        shape, slope = np.exp(-mass * self.times[0]) * self.shape_and_slope(mass).T
        return np.stack([amplitude * (slope - self.times[0] * shape), shape], axis=-1)

    def search(self, data: Numbers, covariance: Numbers) -> Numbers:
        ratio = abs(data[0] / data[1]) if data[:2].all() else 1
        # Strong correlations give chi-squared false minima, which the uncorrelated fit does not have.
        guess = self._solve(data, np.diag(covariance.diagonal()), max(np.log(ratio), 0.05))[0]
        found = self._solve(data, covariance, np.fmax(guess, 0.01))
        if not MASS_RANGE[0] < found[0] < MASS_RANGE[1]:
            raise ConvergenceError(self.failure)
        return found[None]

    def solve(self, data: Numbers, covariance: Numbers, start: Numbers) -> Numbers:
        return self._solve(data, covariance, max(start[0], 0.01))

    def _solve(self, data: Numbers, covariance: Numbers, guess: float) -> Numbers:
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
            mass = np.minimum(_minimum(at, np.full(data.shape[:-1], guess)), 2 * MASS_RANGE[1])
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
