"""Jackknife errors of correlators [sample, channel, t], with all the resamples at once."""

import numpy as np


def mean(values):
    deviations = values - values.mean(0)
    return np.sqrt(np.einsum("n...,n...->...", deviations, deviations) / (len(values) * (len(values) - 1)))


def _folded(correlator):
    half = np.arange(correlator.shape[-1] // 2 + 1)
    return (correlator[..., half] + correlator[..., -half]) / 2


def _resampled(samples):
    return (samples.sum(0) - samples) / (len(samples) - 1)


def _error(resampled):
    return resampled.std(0) * np.sqrt(len(resampled) - 1)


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
    """By Gauss-Newton, each resample with its own covariance. A fit comes with its effective masses."""
    effective_mass(correlator)
    times = np.arange(window[0], window[1] + 1)
    samples, d = _folded(correlator)[..., times], correlator.shape[-1] / 2 - times
    deviations, means = samples - samples.mean(0), _resampled(samples)
    own = deviations[..., None] * deviations[..., None, :]
    weights = np.linalg.inv(own.sum(0) - own * len(own) / (len(own) - 1))
    mass, step = np.log(means[..., :1] / means[..., 1:2]), np.inf
    height = means[..., :1] / np.cosh(mass * d[0])
    while np.max(abs(step)) > 1e-11:
        shape = np.cosh(mass * d)
        slopes = np.stack([height * shape, height * d * np.sinh(mass * d)], -2)
        step = np.linalg.solve(slopes @ weights @ slopes.mT, slopes @ weights @ (means - height * shape)[..., None])
        height, mass = height * (1 + step[..., 0, :]), mass + step[..., 1, :]
    return _error(mass[..., 0])
