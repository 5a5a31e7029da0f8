"""Means, and functions of means by the jackknife or the bootstrap. Their errors allow for autocorrelation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.stats.argument_rules import RESAMPLES
from hpcflow.stats.autocorrelation import Numbers, error_of_mean, warn_if_short
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.observables import Observable, Vectorised, aligned, propagate
from hpcflow.stats.samples import Samples, Sampling

_MOST_KEPT = 2**22
"""A mean of more numbers than this does not keep its fluctuations, which would be a second copy of them all."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """Values with their standard errors and integrated autocorrelation times, which are 1/2 for independent samples.

    A complex error or time holds that of each part. An estimate also remembers how each sample moves it, so `derive`,
    `fit`, `effective_mass` and `gevp` take it in place of samples.
    """

    value: Numbers
    error: Numbers
    samples: int
    tau_int: Numbers | float = math.nan
    _observable: Observable | None = field(default=None, repr=False, metadata={"is_part": False})

    def __str__(self) -> str:
        return with_errors(self.value, self.error)


def with_errors(value: ArrayLike, error: ArrayLike) -> str:
    """Text such as 0.6931(52), which has two digits of the error in units of the value's last digit."""
    values, errors = np.asarray(value), np.asarray(error)
    if values.ndim:
        return f"[{', '.join(map(with_errors, values, errors))}]"
    if values.dtype.kind == "c":
        return f"{with_errors(values.real, errors.real)} + {with_errors(values.imag, errors.imag)}i"
    if not (0 < errors < math.inf and np.isfinite(values)):
        return f"{values:.6g}({errors:g})"
    digits, _, exponent = f"{errors:.1e}".partition("e")
    power = math.floor(math.log10(max(abs(float(values)), float(errors))))
    power *= not (power >= -4 and int(exponent) <= 1)
    places = max(0, power + 1 - int(exponent))
    return f"{values / 10.0**power:.{places}f}({digits if places == 1 else digits[::2]})" + f"e{power}" * bool(power)


def observable_of(given: Any, sampling: Sampling) -> Observable:
    """The observable of an estimate, or that of the mean of some samples."""
    if not isinstance(given, Estimate):
        return Observable.of_mean(*sampling.read(given))
    if given._observable is not None:
        return given._observable.rebinned(sampling.bin, sampling.independent)
    if given.samples == 1:
        raise InputError("a mean on one configuration has no error to pass on: gather its `.value` over configurations")
    if given.samples * np.size(given.value) > _MOST_KEPT:
        raise InputError(f"a mean of over {_MOST_KEPT:,} numbers does not keep its samples: give those in its place")
    raise without_samples()


def without_samples() -> InputError:
    """The error for a result that has only its values and errors, from which no correlation can be known."""
    return InputError(
        "this result does not hold how its samples move it, so its correlations are unknown. It was stored by an "
        "earlier version, or copied part by part: compute it again from its samples. "
        "In a workflow, a new `ensemble` name in its step does that"
    )


def estimates(
    function: Vectorised, inputs: Sequence[Observable], bootstrap: Bootstrap | None = None, warn: bool = True
) -> dict[str, Estimate]:
    """Each result of a function of observables, with its error."""
    inputs = aligned(inputs)
    outputs = propagate(function, inputs)
    resampled = bootstrap.errors(function, inputs, outputs) if bootstrap else {}
    found = {}
    for name, each in outputs.items():
        error, tau = each.errors(warn)
        found[name] = Estimate(each.value, resampled.get(name, error), each.samples, tau, each)
    return found


def _of_mean(function: Callable[[Numbers], ArrayLike], mean: Observable, bootstrap: Bootstrap | None) -> Estimate:
    return estimates(lambda means: {"": np.array([function(each) for each in means])}, [mean], bootstrap)[""]


def jackknife(
    function: Callable[[Numbers], ArrayLike],
    values: ArrayLike | Samples | Estimate,
    bin: int = 1,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
) -> Estimate:
    """A function of the samples' mean, with its error. The other arguments are those of `mean`."""
    return _of_mean(function, observable_of(values, Sampling(bin, independent, configurations, ensemble)), None)


def bootstrap(
    function: Callable[[Numbers], ArrayLike],
    values: ArrayLike | Samples | Estimate,
    bin: int = 1,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Estimate:
    """As `jackknife`, but the error is half the width of the central 68% of a block bootstrap's resamples."""
    asked = Bootstrap.asked_for("bootstrap", resamples, seed)
    return _of_mean(function, observable_of(values, Sampling(bin, independent, configurations, ensemble)), asked)


def mean(
    values: ArrayLike | Samples,
    bin: int = 1,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    method: str = "jackknife",
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Estimate:
    """The mean along the first axis, whose samples are in the order of their Markov chain, with its error.

    `configurations` labels each sample, and those with one label are averaged first. A single configuration has no
    error, which is then NaN. Next, each `bin` consecutive samples are averaged. `independent` promises that
    there is no autocorrelation to look for. Results whose `ensemble` names differ are independent of each other. The
    `method` is "jackknife", or "bootstrap" with so many `resamples`, which the `seed` fixes.
    """
    asked = Bootstrap.asked_for(method, resamples, seed)
    samples, chain = Sampling(bin, independent, configurations, ensemble).read(values)
    if len(samples) == 1:
        unknown = samples[0] * np.nan
        return Estimate(samples[0], unknown, 1, unknown)
    if asked:
        return estimates(lambda means: {"": means}, [Observable.of_mean(samples, chain)], asked)[""]
    bins, value = chain.binned(samples), samples.mean(axis=0)
    error, tau = error_of_mean(bins, value if bins is samples else bins.mean(axis=0), independent)
    warn_if_short(tau, len(bins))
    kept = Observable(value, (chain,), (samples - value,)) if samples.size <= _MOST_KEPT else None
    return Estimate(value, error, len(samples), tau, kept)
