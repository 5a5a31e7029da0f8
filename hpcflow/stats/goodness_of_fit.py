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
    from scipy.special import fdtrc

    (count, points), parameters = bins.shape, tangents.shape[1]
    dof, scale = points - parameters, bins.std(axis=0)
    if count <= dof or not np.isfinite(tangents).all():
        return math.nan, math.nan
    if not dof:
        return 0.0, math.nan
    across = np.linalg.qr(tangents / scale[:, None], "complete").Q[:, parameters:] / scale[:, None]
    modes, sizes, directions = np.linalg.svd((bins - bins.mean(axis=0)) @ across, full_matrices=False)
    if sizes[-1] < _ROUNDING * math.sqrt(count) * abs(centre / scale).max():
        return math.nan, math.nan
    tau = 0.5 if independent else _common_time(modes)
    # The chain is worth count / (2 tau) independent bins for its mean, and `informative` ones for its covariance.
    chi2 = float(np.sum((directions @ (centre @ across) / sizes) ** 2)) * count * (count - 2 * tau) / (2 * tau)
    informative = (count - 2 * tau) / (tau + 1 / (4 * tau))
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
