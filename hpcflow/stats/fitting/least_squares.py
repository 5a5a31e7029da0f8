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


@dataclass(frozen=True)
class _Weights:
    """The covariance that weighs a fit, as `factors` times that of the `main` chain plus what is `fixed`.

    The chain that brings most of the noise is resampled. The `others`, such as priors, have a fixed covariance, and
    move the parameters by the fit's linear response.
    """

    main: _Noise
    others: list[_Noise]
    factors: Numbers
    fixed: Numbers

    @classmethod
    def of(cls, data: Observable, correlated: bool | None) -> _Weights:
        noises = [_Noise.of(chain, fluctuations, correlated) for chain, fluctuations in data]
        if not (variances := np.sum([noise.covariance.diagonal() for noise in noises], axis=0)).all():
            raise InputError(_SINGULAR)
        main = max(noises, key=lambda each: (not each.chain.is_prior, np.sum(each.covariance.diagonal() / variances)))
        check_covariance(correlated, len(main.bins), int(np.count_nonzero(main.covariance.diagonal())))
        others = [noise for noise in noises if noise is not main]
        fixed = sum((2 * each.tau * each.kept * each.covariance for each in others), np.zeros_like(main.covariance))
        # Autocorrelation scales all the weights alike, which matters only beside those from another source.
        return cls(main, others, main.kept * (2 * main.tau if others else 1), fixed)

    @property
    def covariance(self) -> Numbers:
        return self.factors * self.main.covariance + self.fixed  # type: ignore[no-any-return]


def least_squares(model: Model, data: Observable, correlated: bool | None, bootstrap: Bootstrap | None) -> Solution:
    """Fit a model to data with one axis. It takes the best minimum that is determined, or raises `ConvergenceError`."""
    if not all(np.isfinite(each).all() for each in (data.value, *data.fluctuations)):
        raise ConvergenceError("the data or their errors are NaN")
    weights, failures = _Weights.of(data, correlated), []
    try:
        for *found, chi2 in model.search(data.value, weights.covariance):
            try:
                parameters, error, tau = _with_errors(model, np.array(found), data, weights, bootstrap)
            except ConvergenceError as failure:
                failures.append(failure)
                continue
            is_diagonal = correlated is not None and not correlated
            quality = (chi2, math.nan) if is_diagonal else _quality(model, parameters.value, data.value, weights)
            return Solution(parameters, error, tau, *quality)
    except np.linalg.LinAlgError:
        raise InputError(_SINGULAR) from None
    raise failures[0]


def _with_errors(
    model: Model, found: Numbers, data: Observable, weights: _Weights, bootstrap: Bootstrap | None
) -> tuple[Observable, Numbers, Numbers]:
    """The parameters at a minimum as an observable, with their errors and tau_int."""
    if not np.isfinite(resampled := _jackknife(model, found, data.value, weights)).all():
        raise ConvergenceError(model.failure)
    response = _response(weights.covariance, model.tangents(found))
    linear = [fluctuations @ response.T for fluctuations in data.fluctuations]
    moved = [
        chain.with_bin_means(each, jackknife_fluctuations(resampled)) if chain is weights.main.chain else each
        for chain, each in zip(data.chains, linear, strict=True)
    ]
    model.require_determined(parameters := Observable(found, data.chains, tuple(moved)))
    error, tau = parameters.errors()
    if bootstrap:
        # The resamples share one covariance, since their own would repeat bins and so be far noisier than the data's.
        # The noise of the weights is what the jackknife found beyond the linear response, and is drawn with the data.
        of_weights = Observable(0 * found, data.chains, tuple(map(np.subtract, moved, linear)))

        def refit(points: Numbers, shifts: Numbers) -> dict[str, Numbers]:
            return {"": model.solve(points, weights.covariance, found)[:, :-1] + shifts}

        if not np.isfinite(error := bootstrap.errors(refit, [data, of_weights], {"": parameters})[""]).all():
            raise ConvergenceError(model.failure)
    return parameters, error, tau


def _quality(model: Model, found: Numbers, centre: Numbers, weights: _Weights) -> tuple[float, float]:
    """Chi-squared with the full covariance, and its p-value."""
    tangents, bins, independent = model.tangents(found), weights.main.bins, weights.main.chain.independent
    if not weights.others:
        return goodness_of_fit(centre, bins, tangents, independent)
    known = np.sum([2 * each.tau * each.covariance for each in weights.others], axis=0)
    return goodness_with_known_errors(centre - model.values(found), bins, tangents, independent, known)


def failed(parameters: int, data: Observable) -> Solution:
    """What stands for a fit that failed, among others that did not."""
    unknown = np.full(parameters, np.nan)
    nothing = replace(data, value=unknown, fluctuations=tuple(np.tile(unknown, (c.length, 1)) for c in data.chains))
    return Solution(nothing, unknown, unknown, math.nan, math.nan)


def _response(covariance: Numbers, tangents: Numbers) -> Numbers:
    """The derivatives of the fitted parameters by the data, as [parameter, point]."""
    whiten = np.linalg.inv(np.linalg.cholesky(covariance))
    norms = abs(weighted := whiten @ tangents).max(axis=0)
    norms[norms == 0] = 1
    return np.linalg.pinv(weighted / norms) @ whiten / norms[:, None]  # type: ignore[no-any-return]


def _jackknife(model: Model, found: Numbers, centre: Numbers, weights: _Weights) -> Numbers:
    """The parameters with each bin left out.

    Weights are tuned to the noise that they were estimated from, and so hide some of it. Each resample therefore has
    its own weights, from a covariance without its bin and without the neighbours that are correlated with that bin.
    """
    noise, residual = weights.main, centre - model.values(found)
    (count, points), deviations = noise.bins.shape, noise.bins - noise.bins.mean(axis=0)
    reach = max(0, min(int(2 * noise.tau - 1), (count - np.count_nonzero(noise.covariance.diagonal())) // 8))
    # The noise of the weights enters through the fit's residual. Each bin is missing from 2 reach + 1 covariances, but
    # must count only once in the error, so the resamples keep only that share of the residual.
    resamples = centre + leave_one_out(noise.bins) - residual * (2 * reach / (2 * reach + 1))
    rows = []
    for some in np.array_split(np.arange(count), min(count, 1 + count * points**2 // _COVARIANCE_ENTRIES)):
        covariances = weights.factors * _covariance_without(deviations, noise.covariance, some, reach) + weights.fixed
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
