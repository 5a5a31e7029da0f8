"""Jackknife errors of correlators [sample, channel, t], with all the resamples at once."""

import numpy as np


def _error_and_time(chain):
    """Wolff's Gamma method with S = 2, a lag at a time until every window has closed."""
    count, deviations = len(chain), chain - chain.mean(0)
    variance = np.einsum("n...,n...->...", deviations, deviations) / count
    summed, tau = 0.5, np.full_like(variance, np.nan)
    for lag in range(1, count // 2):
        summed = summed + np.einsum("n...,n...->...", deviations[lag:], deviations[:-lag]) / (count - lag) / variance
        partial = np.maximum(summed, 0.5 + 1e-15)
        tail = 2 / np.log((2 * partial + 1) / (2 * partial - 1))
        closes = np.isnan(tau) & ((np.exp(-lag / tail) < tail / np.sqrt(lag * count)) | (lag == count // 2 - 1))
        tau = np.where(closes, partial * (count + 2 * lag + 1) / (count + 1), tau)
        if not np.isnan(tau).any():
            break
    return np.sqrt(2 * tau * variance * (count + 1)) / count, tau


def mean(values):
    return _error_and_time(values)[0]


def _folded(correlator):
    half = np.arange(correlator.shape[-1] // 2 + 1)
    return (correlator[..., half] + correlator[..., -half]) / 2


def _resampled(samples):
    return (samples.sum(0) - samples) / (len(samples) - 1)


def _error(resampled):
    return mean(resampled) * (len(resampled) - 1)


def effective_mass(correlator):
    """By Newton's method on log cosh(m d) - log cosh(m (d - 1)), at each distance d from the middle."""
    means = _resampled(_folded(correlator))
    decay, d = np.log(means[..., :-1] / means[..., 1:]), np.arange(means.shape[-1] - 1, 0, -1)
    mass, step = np.full_like(decay, decay[..., 0].mean()), np.inf
    while np.max(abs(step)) > 1e-10:
        near, far = mass * d, mass * (d - 1)
        step = (np.log(np.cosh(near) / np.cosh(far)) - decay) / (d * np.tanh(near) - (d - 1) * np.tanh(far))
        mass -= step
    return _error(mass)


def fit(correlator, window):
    """By Gauss-Newton, each resample with its own shrunk covariance. A fit comes with its effective masses."""
    effective_mass(correlator)
    times = np.arange(window[0], window[1] + 1)
    samples, d = _folded(correlator)[..., times], correlator.shape[-1] / 2 - times
    deviations, means = samples - samples.mean(0), _resampled(samples)
    own = deviations[..., None] * deviations[..., None, :]
    worth = len(samples) / (2 * _error_and_time(samples)[1].mean(-1))[..., None, None]
    kept = np.where(np.eye(len(times)), 1, worth / (worth + len(times)))
    weights = np.linalg.inv(kept * (own.sum(0) - own * len(own) / (len(own) - 1)))
    mass, step = np.log(means[..., :1] / means[..., 1:2]), np.inf
    height = means[..., :1] / np.cosh(mass * d[0])
    while np.max(abs(step)) > 1e-11:
        shape = np.cosh(mass * d)
        slopes = np.stack([height * shape, height * d * np.sinh(mass * d)], -2)
        step = np.linalg.solve(slopes @ weights @ slopes.mT, slopes @ weights @ (means - height * shape)[..., None])
        height, mass = height * (1 + step[..., 0, :]), mass + step[..., 1, :]
    return _error(mass[..., 0])


def ratio(c):
    means = _resampled(c)
    return _error(np.log(means / np.roll(means, -1, -1)))


def gevp(correlator, t0, form):
    """By Cholesky's factor, with the states in the order of their eigenvalues. It finds the vectors' errors too."""
    means = np.moveaxis(_resampled(correlator + correlator.swapaxes(1, 2)) / 2, -1, 1)
    whiten = np.linalg.inv(np.linalg.cholesky(means[:, t0 : t0 + 1]))
    values, vectors = np.linalg.eigh(whiten @ means @ whiten.mT)
    values = np.concatenate([values[:, :t0], values[:, t0:, ::-1]], axis=1).mT
    _error(abs(whiten.mT @ vectors))
    _error(values)
    return _error(np.log(values[..., :-1] / values[..., 1:]))
