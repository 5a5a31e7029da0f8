"""Correlators with known states, and noise with known correlations."""

import numpy as np
from scipy.signal import lfilter

PERIOD = 24
T = np.arange(PERIOD)
OVERLAPS = np.array([[1.0, 0.6, 0.3], [0.7, -0.5, 0.4], [0.4, 0.3, -0.9]])
ENERGIES = [0.4, 0.8, 1.3]


def noise(seed, count, *shape, tau=0.5):
    """Unit noise [sample, ..., t], of which neighbouring times share most, with this tau_int along the samples."""
    factor, memory = np.linalg.cholesky(0.8 ** abs(T[:, None] - T)), (2 * tau - 1) / (2 * tau + 1)
    white = np.random.default_rng(seed).normal(size=(count + 50, *shape, PERIOD)) @ factor.T
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], white, axis=0)[50:]


def curve(energies, amplitudes, sign=1, t=T):
    pairs = zip(energies, amplitudes, strict=True)
    return sum(a * (np.exp(-e * t) + sign * np.exp(-e * (PERIOD - t))) for e, a in pairs)


def matrix(sign=1, overlaps=OVERLAPS):
    """[i, j, t] with exactly three states."""
    return np.einsum("in,jn,nt->ijt", overlaps, overlaps.conj(), [curve([each], [1], sign) for each in ENERGIES])


def folded(samples, times, sign=1):
    return (samples[..., times] + sign * samples[..., -np.array(times)]) / 2


def jackknife(function, *samples):
    """The textbook error of a function of the means of independent samples."""
    count = len(samples[0])
    rows = [function(*(np.delete(each, k, axis=0).mean(axis=0) for each in samples)) for k in range(count)]
    return np.std(rows, axis=0) * np.sqrt(count - 1)
