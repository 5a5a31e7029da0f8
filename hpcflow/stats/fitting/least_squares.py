"""Fits any model to an observable: the weights, and how each sample moves the fitted parameters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from hpcflow.errors import ConvergenceError, InputError
from hpcflow.stats.autocorrelation import Numbers, error_of_mean
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.chains import Chain
from hpcflow.stats.fitting.fit_rules import check_covariance
from hpcflow.stats.fitting.goodness_of_fit import goodness_of_fit, goodness_with_known_errors
from hpcflow.stats.fitting.models import Model
from hpcflow.stats.observables import Observable, jackknife_fluctuations, leave_one_out

_COVARIANCE_ENTRIES = 2**21
"""The resamples' covariances are made in stacks of about this many numbers, which bounds the memory."""
_SINGULAR = (
    "the samples' covariance is singular: either a time's real part never varies, as a principal correlator's at t0, "
    "or configurations repeat, and each needs its own seed or file"
)


@dataclass(frozen=True)
class Solution:
    """The parameters of one fit, with their errors and the fit's quality."""

    parameters: Observable
    error: Numbers
    tau_int: Numbers
    chi2: float
    p_value: float


@dataclass(frozen=True)
class _Noise:
    """What one chain adds to the data's covariance. `kept` has the factor that shrinkage puts on each entry."""

    chain: Chain
    bins: Numbers
    tau: float
    kept: Numbers
    covariance: Numbers

    @classmethod
    def of(cls, chain: Chain, fluctuations: Numbers, correlated: bool | None) -> _Noise:
        bins = chain.binned(fluctuations)
        (count, points), varies = bins.shape, np.ptp(bins, axis=0) > 0
        deviations = (bins - bins.mean(axis=0)) * varies
        tau = error_of_mean(bins, bins.mean(axis=0), chain.independent)[1][varies].mean() if varies.any() else 0.5
        kept = np.where(np.eye(points), 1, _shrinkage_factor(correlated, count / (2 * tau), int(varies.sum())))
        return cls(chain, bins, tau, kept, deviations.T @ deviations / (count * (count - 1)))


def _shrinkage_factor(correlated: bool | None, bins: float, points: int) -> float:
    """The factor on the covariance's entries off its diagonal, for this many independent bins.

    A covariance from few bins has spurious small eigenvalues, which would dominate the fit. So by default it is shrunk
    towards its diagonal, as if it also held one uncorrelated bin for each point. The effect fades with more bins.
    """
    return bins / (bins + points) if correlated is None else float(correlated)


def least_squares(model: Model, data: Observable, correlated: bool | None, bootstrap: Bootstrap | None) -> Solution:
    """Fit a model to data with one axis, or raise `ConvergenceError`.

    The chain that brings most of the noise is resampled. Any others, such as priors, have a fixed covariance, and move
    the parameters by the fit's linear response.
    """
    if not all(np.isfinite(each).all() for each in (data.value, *data.fluctuations)):
        raise ConvergenceError("the data or their errors are NaN")
    noises = [_Noise.of(chain, fluctuations, correlated) for chain, fluctuations in data]
    if not (variances := sum(noise.covariance.diagonal() for noise in noises)).all():  # type: ignore[union-attr]
        raise InputError(_SINGULAR)
    main = max(noises, key=lambda noise: (not noise.chain.is_prior, np.sum(noise.covariance.diagonal() / variances)))
    check_covariance(correlated, len(main.bins), int(np.count_nonzero(main.covariance.diagonal())))
    others = [noise for noise in noises if noise is not main]
    fixed = sum((2 * each.tau * each.kept * each.covariance for each in others), np.zeros_like(main.covariance))
    # Autocorrelation scales all the weights alike, which matters only beside those from another source.
    factors = main.kept * (2 * main.tau if others else 1)
    covariance = factors * main.covariance + fixed
    try:
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        *best, chi2 = model.search(data.value, covariance)
        residual = data.value - model.values(found := np.array(best))
        resampled = _jackknife(model, found, data.value, residual, main, factors, fixed)
    except np.linalg.LinAlgError:
        raise InputError(_SINGULAR) from None
    if not np.isfinite(resampled).all():
        raise ConvergenceError(model.failure)
    tangents = model.tangents(found)
    response = _response(whiten, tangents)
    linear = [fluctuations @ response.T for fluctuations in data.fluctuations]
    moved = [
        main.chain.with_bin_means(each, jackknife_fluctuations(resampled)) if noise is main else each
        for noise, each in zip(noises, linear, strict=True)
    ]
    parameters = Observable(found, data.chains, tuple(moved))
    model.require_determined(parameters)
    error, tau = parameters.errors()
    if bootstrap:
        # The resamples share one covariance, since their own would repeat bins and so be far noisier than the data's.
        # The noise of the weights is what the jackknife found beyond the linear response, and is drawn with the data.
        of_weights = Observable(0 * found, data.chains, tuple(map(np.subtract, moved, linear)))

        def refit(points: Numbers, shifts: Numbers) -> dict[str, Numbers]:
            return {"": model.solve(points, covariance, found)[:, :-1] + shifts}

        if not np.isfinite(error := bootstrap.errors(refit, [data, of_weights], {"": parameters})[""]).all():
            raise ConvergenceError(model.failure)
    if correlated is not None and not correlated:
        return Solution(parameters, error, tau, chi2, math.nan)
    if not others:
        return Solution(
            parameters, error, tau, *goodness_of_fit(data.value, main.bins, tangents, main.chain.independent)
        )
    known = sum((2 * each.tau * each.covariance for each in others), np.zeros_like(fixed))
    judged = goodness_with_known_errors(residual, main.bins, tangents, main.chain.independent, known)
    return Solution(parameters, error, tau, *judged)


def failed(parameters: int, data: Observable) -> Solution:
    """What stands for a fit that failed, among others that did not."""
    unknown = np.full(parameters, np.nan)
    nothing = replace(data, value=unknown, fluctuations=tuple(np.tile(unknown, (c.length, 1)) for c in data.chains))
    return Solution(nothing, unknown, unknown, math.nan, math.nan)


def _response(whiten: Numbers, tangents: Numbers) -> Numbers:
    """The derivatives of the fitted parameters by the data, as [parameter, point]."""
    norms = abs(weighted := whiten @ tangents).max(axis=0)
    norms[norms == 0] = 1
    return np.linalg.pinv(weighted / norms) @ whiten / norms[:, None]  # type: ignore[no-any-return]


def _jackknife(
    model: Model, found: Numbers, centre: Numbers, residual: Numbers, noise: _Noise, factors: Numbers, fixed: Numbers
) -> Numbers:
    """The parameters with each bin left out.

    Weights are tuned to the noise that they were estimated from, and so hide some of it. Each resample therefore has
    its own weights, from a covariance without its bin and without the neighbours that are correlated with that bin.
    """
    (count, points), deviations = noise.bins.shape, noise.bins - noise.bins.mean(axis=0)
    reach = max(0, min(int(2 * noise.tau - 1), (count - np.count_nonzero(noise.covariance.diagonal())) // 8))
    # The noise of the weights enters through the fit's residual. Each bin is missing from 2 reach + 1 covariances, but
    # must count only once in the error, so the resamples keep only that share of the residual.
    resamples = centre + leave_one_out(noise.bins) - residual * (2 * reach / (2 * reach + 1))
    rows = []
    for some in np.array_split(np.arange(count), min(count, 1 + count * points**2 // _COVARIANCE_ENTRIES)):
        covariances = factors * _covariance_without(deviations, noise.covariance, some, reach) + fixed
        rows.append(model.solve(resamples[some], covariances, found)[:, :-1])
    return np.concatenate(rows)


def _covariance_without(deviations: Numbers, whole: Numbers, bins: Numbers, reach: int) -> Numbers:
    """For each of some consecutive bins, the mean's covariance as told by the bins that are over `reach` away from it.

    With only two bins none can be left out, so both get the `whole` covariance.
    """
    if (count := len(deviations)) == 2:
        return whole
    first, last = np.maximum(bins - reach, 0), np.minimum(bins + reach + 1, count)
    stretch, rest = deviations[first[0] : last[-1]], (count - last + first)[:, None, None]

    def nearby(terms: Numbers) -> Numbers:
        running = np.concatenate([0 * terms[:1], terms.cumsum(axis=0)])
        return running[last - first[0]] - running[first - first[0]]  # type: ignore[no-any-return]

    own = stretch[:, :, None] * stretch[:, None, :]
    if reach:
        sums = nearby(stretch)
        removed = nearby(own) + sums[:, :, None] * sums[:, None, :] / rest
    else:
        removed = own * (count / (count - 1))
    return (whole * (count - 1) - removed / count) / (rest - 1)  # type: ignore[no-any-return]
