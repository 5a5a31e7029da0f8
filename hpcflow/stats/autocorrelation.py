"""Errors of a Markov chain's means, by Wolff's Gamma method (hep-lat/0306017).

The error is the standard error times sqrt(2 tau_int), where tau_int is 1/2 plus the sum of the autocorrelation over
the lags 1 to W. The window W is chosen for each quantity, where the noise of further lags would outweigh the tail
that they add.
"""

from __future__ import annotations

import logging
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[Any]

_log = logging.getLogger("hpcflow.stats")
_SLOWEST_MODE = 2.0
"""Wolff's S. The autocorrelation's tail is taken to fall this many times more slowly than tau_int suggests."""
_DIRECT_LAGS = 6
"""This many lags are summed directly, which is enough for nearly independent samples. More take an FFT."""
_CACHED_NUMBERS, _TRANSFORMED_NUMBERS = 2**15, 2**21
_SHORTEST_CHAIN = 20
"""A chain that is shorter than this many tau_int gets a warning."""
_PLAINLY_CORRELATED = 3.0
"""A tau_int that independent samples hardly ever show, however few they are."""


def error_of_mean(chain: Numbers, centre: Numbers, independent: bool = False) -> tuple[Numbers, Numbers]:
    """The error and tau_int of `centre`, which is the chain's mean along its first axis.

    For complex numbers, the real and the imaginary part of each result belong to that part of the mean.
    """
    count, shape = len(chain), chain.shape[1:]
    dtype = np.complex128 if np.iscomplexobj(chain) else np.float64
    columns = np.ascontiguousarray(chain, dtype).reshape(count, -1).view(np.float64)
    centres = np.ascontiguousarray(centre, dtype).reshape(-1).view(np.float64)
    most_lags = 1 if independent else count // 2
    with np.errstate(all="ignore"):
        gamma = _direct_autocovariance(columns, centres, min(most_lags, _DIRECT_LAGS))
        tau, closed = integrated_time(gamma, count)
        if most_lags > _DIRECT_LAGS and len(slow := np.flatnonzero(~closed)):
            for some in np.array_split(slow, min(len(slow), 1 + len(slow) * count // _TRANSFORMED_NUMBERS)):
                tau[some], _ = integrated_time(autocovariance(columns[:, some] - centres[some]), count)
        error = np.sqrt(2 * tau * gamma[0] * ((count + 1) / count**2 if most_lags > 1 else 1 / (count - 1)))
    tau[np.isnan(error)] = np.nan
    return error.view(dtype).reshape(shape)[()], tau.view(dtype).reshape(shape)[()]


def autocovariance(deviations: Numbers) -> Numbers:
    """Gamma(lag) of each column, for the lags below half of the chain's length."""
    count, lags = len(deviations), len(deviations) // 2
    spectrum = np.fft.rfft(deviations, padded := 1 << (count + lags).bit_length(), axis=0)
    sums: Numbers = np.fft.irfft(spectrum.real**2 + spectrum.imag**2, padded, axis=0)[:lags]
    return sums / (count - np.arange(lags))[:, None]


def _direct_autocovariance(columns: Numbers, centres: Numbers, lags: int) -> Numbers:
    """Gamma of the first lags, from stretches of the chain that stay in the cache."""
    count, width = columns.shape
    sums, step = np.zeros((lags, width)), max(4 * lags, _CACHED_NUMBERS // max(width, 1))
    for start in range(0, count, step):
        stretch = columns[start : start + step + lags - 1] - centres
        for lag in range(min(lags, len(stretch))):
            later = stretch[lag : lag + step]
            sums[lag] += np.einsum("ij,ij->j", stretch[: len(later)], later)
    sums /= (count - np.arange(lags))[:, None]
    return sums


def integrated_time(gamma: Numbers, count: int) -> tuple[Numbers, Numbers]:
    """tau_int of each column of `gamma`, and whether Wolff's criterion found its window within those lags."""
    if len(gamma) == 1:
        return np.full(gamma.shape[1], 0.5), np.ones(gamma.shape[1], bool)
    windows = np.arange(1, len(gamma))[:, None]
    partial = np.maximum(0.5 + np.cumsum(gamma[1:] / gamma[0], axis=0), 0.5)
    tail = _SLOWEST_MODE / np.log((2 * partial + 1) / (2 * partial - 1))
    is_enough = ~(np.exp(-windows / tail) > tail / np.sqrt(windows * count))
    closed = is_enough.any(axis=0)
    window = np.where(closed, is_enough.argmax(axis=0) + 1, len(windows))
    # Deviations from the chain's own mean are too small, by a share that grows with the window.
    tau = partial[window - 1, np.arange(len(window))] * (count + 2 * window + 1) / (count + 1)
    return np.where(gamma[0] == 0, 0.5, tau), closed


def warn_if_short(tau: Numbers | float, count: int) -> None:
    """Warn of a chain that drifts or is only a few tau_int long, since it cannot measure its own autocorrelation."""
    slowest = np.nanmax(np.array([np.real(tau), np.imag(tau)]), initial=0)
    if slowest > max(_PLAINLY_CORRELATED, count / _SHORTEST_CHAIN):
        _log.warning(
            "a chain of %d with a tau_int of %.1f is too short to measure its own error: "
            "make it 50 tau_int long, and leave out its thermalisation",
            count,
            slowest,
        )
