"""Effective masses."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.stats.resampling import Estimate, Numbers, as_samples, jackknife_at_once, mean
from hpcflow.stats.rules import count_times

_MOST_STEPS, _SETTLED = 60, 1e-8


def prepared(correlator: ArrayLike, form: str) -> Numbers:
    """The real part. For a cosh, C(t) and C(T - t) are averaged, and t runs to T/2."""
    samples = as_samples(correlator).real
    times = count_times(samples.shape, form)
    if form == "exp":
        return samples
    half = np.arange(times // 2 + 1)
    forward, backward = samples[..., half], samples[..., -half]
    _require_symmetry(forward[..., :4], backward[..., :4])
    return (forward + backward) / 2  # type: ignore[no-any-return]


def _require_symmetry(forward: Numbers, backward: Numbers) -> None:
    """Refuse halves that differ in sign or threefold, beyond doubt. Folding a baryon would give a wrong mass."""
    difference = mean(forward - backward)
    if not (large := abs(difference.value) > abs((forward + backward).mean(axis=0)) / 2).any():
        return
    from scipy.special import stdtrit

    if (large & (abs(difference.value) > stdtrit(len(forward) - 1, 1 - 1e-5) * difference.error)).any():
        raise InputError("C(t) and C(T - t) differ, so this is no cosh: baryons and open boundaries need `form: exp`")


def local_masses(means: Numbers, times: int, form: str) -> Numbers:
    """The mass that gives the ratio of each two neighbouring times, or NaN if none does."""
    with np.errstate(all="ignore"):
        decay: Numbers = np.log(means[..., :-1] / means[..., 1:])
    decay[~np.isfinite(decay)] = np.nan
    if form == "exp":
        return decay
    # The log of cosh(m d) / cosh(m (d - 1)) rises with m from zero. It is concave in m^2 where d is 1 or more, so
    # Newton's steps in m^2 climb to the root from any start below it.
    distance = times / 2 - np.arange(decay.shape[-1])
    decay[decay < 0] = np.nan
    mass = np.maximum(decay, np.sqrt(decay / (distance - 0.5)))
    with np.errstate(invalid="ignore"):
        for _ in range(_MOST_STEPS):
            near, far = mass * distance, mass * (distance - 1)
            excess = mass + np.log1p(np.exp(-2 * near)) - np.log1p(np.exp(-2 * far)) - decay
            step = np.where(decay == 0, 0, -2 * excess / (distance * np.tanh(near) - (distance - 1) * np.tanh(far)))
            mass = np.sqrt(mass * (mass + step))
            if not (abs(step) > _SETTLED).any():
                break
    return mass


def effective_mass(correlator: ArrayLike, bin: int = 1, form: str = "cosh") -> Estimate:
    """m(t) from C(t)/C(t + 1), for correlators [sample, ..., t] of the form cosh(m (t - T/2)) or exp(-m t)."""
    samples = as_samples(correlator)
    return jackknife_at_once(lambda means: local_masses(means, samples.shape[-1], form), prepared(samples, form), bin)
