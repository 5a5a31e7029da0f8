"""Effective masses."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.stats.argument_rules import FORMS, RESAMPLES
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.observables import Observable
from hpcflow.stats.resampling import Estimate, estimates, observable_of
from hpcflow.stats.samples import Samples, Sampling
from hpcflow.stats.symmetries import folded

_MOST_STEPS, _TOLERANCE = 60, 1e-8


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
    correlator: ArrayLike | Samples | Estimate,
    bin: int = 1,
    form: str = "cosh",
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    method: str = "jackknife",
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Estimate:
    """m(t) from C(t)/C(t + 1), for correlators [sample, ..., t] that are a "cosh" or "sinh" about T/2, or an "exp".

    The other arguments are those of `mean`.
    """
    asked = Bootstrap.asked_for(method, resamples, seed)
    whole = observable_of(correlator, Sampling(bin, independent, configurations, ensemble))
    return masses_of_folded(folded(whole, form), np.shape(whole.value)[-1], form, asked, warn=True)


def masses_of_folded(half: Observable, times: int, form: str, bootstrap: Bootstrap | None, warn: bool) -> Estimate:
    """The effective masses with their errors, from correlators that are folded already."""
    return estimates(lambda means: {"": local_masses(means, times, form)}, [half], bootstrap, warn)[""]
