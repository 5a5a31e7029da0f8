"""How well a model describes its data, whatever weights the fit used."""

from __future__ import annotations

import math

import numpy as np

from hpcflow.stats.autocorrelation import Numbers, autocovariance, integrated_time

_ROUNDING = 1e-12


def goodness_of_fit(centre: Numbers, bins: Numbers, tangents: Numbers, independent: bool) -> tuple[float, float]:
    """Chi-squared with the full covariance, and the chance of a larger one. Both are NaN if the bins are too few.

    The columns of `tangents` span the model's values near the fit. The part of the data that is orthogonal to them
    should have a mean of zero. Hotelling's test of that allows for a covariance that comes from the same bins.
    """
    (count, points), parameters = bins.shape, tangents.shape[1]
    dof, scale = points - parameters, bins.std(axis=0)
    if count <= dof or not np.isfinite(tangents).all():
        return math.nan, math.nan
    if not dof:
        return 0.0, math.nan
    across = _across(tangents, scale)
    modes, sizes, directions = np.linalg.svd((bins - bins.mean(axis=0)) @ across, full_matrices=False)
    if sizes[-1] < _ROUNDING * math.sqrt(count) * abs(centre / scale).max():
        return math.nan, math.nan
    tau = 0.5 if independent else _common_time(modes)
    # The chain is worth count / (2 tau) independent bins for its mean.
    chi2 = float(np.sum((directions @ (centre @ across) / sizes) ** 2)) * count * (count - 2 * tau) / (2 * tau)
    return _hotelling(chi2, dof, _informative(count, tau))


def goodness_with_known_errors(
    residual: Numbers, bins: Numbers, tangents: Numbers, independent: bool, known: Numbers
) -> tuple[float, float]:
    """As `goodness_of_fit`, for data with a `known` covariance besides that of the bins, as priors have.

    The smaller the bins' share of the whole covariance, the less its noise matters. So they count as more bins, by
    matching the first two moments of the sum to those of a single Wishart matrix.
    """
    (count, points), deviations = bins.shape, bins - bins.mean(axis=0)
    if not (dof := points - tangents.shape[1]):
        return 0.0, math.nan
    across = _across(tangents, np.sqrt(bins.var(axis=0) / count + known.diagonal()))
    modes, sizes, _ = np.linalg.svd(projected := deviations @ across, full_matrices=False)
    tau = 0.5 if independent else _common_time(modes[:, sizes > _ROUNDING * sizes[0]])
    measured = projected.T @ projected * (2 * tau / (count * (count - 2 * tau)))
    variances, axes = np.linalg.eigh(measured + across.T @ known @ across)
    if count <= 2 * tau or variances[0] < _ROUNDING * variances[-1]:
        return math.nan, math.nan
    whiten = axes / np.sqrt(variances)
    share = whiten.T @ measured @ whiten
    gain = (dof + dof**2) / max(np.sum(share**2) + np.trace(share) ** 2, _ROUNDING)
    return _hotelling(float(np.sum((residual @ across @ whiten) ** 2)), dof, gain * _informative(count, tau))


def _across(tangents: Numbers, scale: Numbers) -> Numbers:
    """Columns that span what is orthogonal to the tangents. `scale` has the size of each point's noise."""
    return np.linalg.qr(tangents / scale[:, None], "complete").Q[:, tangents.shape[1] :] / scale[:, None]  # type: ignore[no-any-return]


def _informative(count: int, tau: float) -> float:
    """The degrees of freedom of a covariance from so many autocorrelated bins."""
    return (count - 2 * tau) / (tau + 1 / (4 * tau))


def _hotelling(chi2: float, dof: int, informative: float) -> tuple[float, float]:
    from scipy.special import fdtrc

    if (spare := informative - dof + 1) <= 0:
        return math.nan, math.nan
    return chi2, float(fdtrc(dof, spare, chi2 * spare / (dof * informative)))


def _common_time(modes: Numbers) -> float:
    """One tau_int for columns that are uncorrelated with each other and have the same variance.

    It is 1/2 unless their autocorrelation at lag one is two standard errors above zero.
    """
    gamma = autocovariance(modes).sum(axis=1, keepdims=True)
    if len(gamma) < 2 or gamma[1, 0] < 2 * gamma[0, 0] / math.sqrt(modes.size):
        return 0.5
    with np.errstate(divide="ignore"):
        return float(integrated_time(gamma, len(modes))[0][0])
