"""Effective masses."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.stats.argument_rules import FORMS, count_bins, count_times, last_time
from hpcflow.stats.autocorrelation import Numbers, error_of_mean, warn_if_short
from hpcflow.stats.resampling import Estimate, as_samples, vectorised_jackknife

_MOST_STEPS, _TOLERANCE = 60, 1e-8
_COMPARED_TIMES = np.arange(1, 4)
"""The times at which the two halves of a correlator are compared. The signal is clearest near the source."""


def folded(samples: Numbers, form: str) -> Numbers:
    """The real part of the correlators. For a cosh, C(t) is averaged with C(T - t), and for a sinh with -C(T - t)."""
    samples, sign = samples.real, FORMS.get(form)
    half = np.arange(last_time(count_times(samples.shape, form), form) + 1)
    if not sign:
        return samples
    _require_symmetry(samples, form)
    return (samples[..., half] + np.where(half == 0, 1, sign) * samples[..., -half]) / 2  # type: ignore[no-any-return]


def _require_symmetry(samples: Numbers, form: str) -> None:
    """Refuse a correlator that lacks the form's symmetry, since folding it would give a wrong mass."""
    count_bins(samples.shape, 1)
    times = _COMPARED_TIMES[samples.shape[-1] > 2 * _COMPARED_TIMES]
    forward, backward = samples[..., times], FORMS[form] * samples[..., -times]
    if not (wrong := _differ(forward, backward)).any():
        return
    other = "sinh" if form == "cosh" else "cosh"
    if _differ(forward, -backward)[wrong].any():
        raise InputError(
            f"C(t) and C(T - t) differ in size, so this is no {form}: baryons and open boundaries need `form: exp`"
        )
    raise InputError(
        f"C(T - t) is {'-' * (other == 'sinh')}C(t){'' if wrong.all() else ' in some of the correlators'}, "
        f"so this is no {form}: it needs `form: {other}`"
    )


def _differ(forward: Numbers, backward: Numbers) -> Numbers:
    """For each correlator, whether two halves differ beyond doubt, either in sign or by a factor of 5/3 or more."""
    differences = forward - backward
    difference = differences.mean(axis=0)
    large: Numbers = abs(difference) > abs((forward + backward).mean(axis=0)) / 4
    if large.any():
        from scipy.special import stdtrit

        error, tau = error_of_mean(differences, difference)
        large &= abs(difference) > stdtrit(np.maximum(len(forward) / (2 * tau), 2) - 1, 1 - 1e-5) * error
    return large.any(axis=-1)  # type: ignore[return-value]


def local_masses(means: Numbers, times: int, form: str) -> Numbers:
    """The mass that gives the ratio of each two neighbouring times, or NaN if none does.

    With `scipy.optimize.elementwise.find_root` in place of these Newton steps, `effective_mass` took 4.6 to 7 times as
    long (2.5 ms against 0.35 ms for 200 samples of 32 times), and its import adds 0.2 s.
    """
    with np.errstate(all="ignore"):
        decay: Numbers = np.log(means[..., :-1] / means[..., 1:])
    decay[~np.isfinite(decay)] = np.nan
    if not (sign := FORMS[form]):
        return decay
    # With f either cosh or sinh, the log of f(m d) / f(m (d - 1)) rises with m from its value at zero. It is concave
    # in m^2 where d is 1 or more, so Newton's steps in m^2 climb to the root from any start below it.
    distance = times / 2 - np.arange(decay.shape[-1])
    rise = decay if sign > 0 else decay - np.log(distance / (distance - 1))
    rise = np.where(rise < 0, np.nan, rise)
    mass: Numbers = np.maximum(rise, np.sqrt((1 if sign > 0 else 3) * rise / (distance - 0.5)))
    with np.errstate(invalid="ignore", divide="ignore"):
        for _ in range(_MOST_STEPS):
            near, far = (sign * np.exp(-2 * mass * d) for d in (distance, distance - 1))
            excess = mass + np.log((1 + near) / (1 + far)) - decay
            slope = distance * (1 - near) / (1 + near) - (distance - 1) * (1 - far) / (1 + far)
            step = np.where(rise == 0, 0, -2 * excess / slope)
            mass = np.sqrt(mass * (mass + step))
            if not (abs(step) > _TOLERANCE).any():
                break
    return mass


def effective_mass(
    correlator: ArrayLike,
    bin: int = 1,
    form: str = "cosh",
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
) -> Estimate:
    """m(t) from C(t)/C(t + 1), for correlators [sample, ..., t] that are a "cosh" or "sinh" about T/2, or an "exp".

    The other arguments are those of `mean`.
    """
    samples = as_samples(correlator, configurations)
    found = masses_of_folded(folded(samples, form), samples.shape[-1], form, bin, independent)
    warn_if_short(found.tau_int, len(samples) // bin)
    return found


def masses_of_folded(samples: Numbers, times: int, form: str, bin: int, independent: bool) -> Estimate:
    """The effective masses with their errors, from samples that are folded already."""
    return vectorised_jackknife(lambda means: local_masses(means, times, form), samples, bin, independent)
