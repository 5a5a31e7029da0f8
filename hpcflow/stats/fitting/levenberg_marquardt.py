"""Minimises a stack of sums of squares at once.

SciPy's `least_squares` takes one problem a call, and a fit has one for each starting point and each resample.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from hpcflow.stats.autocorrelation import Numbers

Residuals: TypeAlias = Callable[[Numbers, Numbers], tuple[Numbers, Numbers]]
"""Takes points and the numbers of their problems, and gives their residuals and Jacobians."""

_MOST_STEPS = 200
_GAUSS_NEWTON_STEPS = 8
"""Later steps add the residuals' own curvature. Without it they crawl where the data hardly see a parameter."""
_SETTLED, _CONVERGED = 1e-14, 1e-6
"""The search stops when a full step would lower the sum by less than the first. Where rounding keeps it from getting
there, the second is enough: for a chi-squared, it leaves the parameters within a thousandth of their errors.
"""
_DIFFERENCE = 1e-6


def levenberg_marquardt(at: Residuals, x: Numbers) -> tuple[Numbers, Numbers]:
    """The minimum downhill from each row of `x`, and whether it converged. No step moves a parameter by over one."""
    x, rows, damping = x.copy(), np.arange(len(x)), np.full(len(x), 1e-4)
    value, slope, curvature, gain = state = _judged(at, x, rows, is_exact=False)
    for count in range(_MOST_STEPS):
        if not len(rows := rows[(gain[rows] > _SETTLED) & (damping[rows] < 1e6)]):
            break
        if count == _GAUSS_NEWTON_STEPS:
            curvature[rows], gain[rows] = _judged(at, x[rows], rows, is_exact=True)[2:]
        change = _step(slope[rows], curvature[rows], damping[rows])
        trial = x[rows] + change / np.maximum(abs(change).max(axis=1, keepdims=True), 1)
        new = _judged(at, trial, rows, is_exact=count >= _GAUSS_NEWTON_STEPS)
        # Close to the minimum, rounding hides the change in the sum, but not that in its slope.
        better = np.where(gain[rows] < _CONVERGED, new[3] < gain[rows], new[0] < value[rows])
        for old, each in zip([x, *state], [trial, *new], strict=True):
            old[rows[better]] = each[better]
        damping[rows] = np.maximum(damping[rows] * np.where(better, 0.2, 8), 1e-10)
    return x, gain < _CONVERGED


def _step(slope: Numbers, curvature: Numbers, damping: Numbers | float) -> Numbers:
    added = (np.reshape(damping, (-1, 1, 1)) * curvature + 1e-30) * np.eye(slope.shape[1])
    return -np.linalg.solve(curvature + added, slope[..., None])[..., 0]


def _judged(at: Residuals, x: Numbers, rows: Numbers, is_exact: bool) -> list[Numbers]:
    """The sum of squares, half its slope and curvature, and how much a full step would lower it."""
    residual, jacobian = at(x, rows)
    slope, curvature = np.vecdot(jacobian.mT, residual[:, None]), jacobian.mT @ jacobian
    if is_exact:
        moved = (at(x + _DIFFERENCE * unit, rows)[1] - jacobian for unit in np.eye(x.shape[1]))
        further = np.stack([np.vecdot(each.mT, residual[:, None]) for each in moved], axis=-1) / _DIFFERENCE
        whole = np.nan_to_num(curvature + (further + further.mT) / 2, nan=0, posinf=0, neginf=0)
        curvature = np.where(np.linalg.eigvalsh(whole)[:, :1, None] > 0, whole, curvature)
    return [np.vecdot(residual, residual), slope, curvature, -np.vecdot(slope, _step(slope, curvature, 1e-12))]
