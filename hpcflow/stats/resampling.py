"""The binned jackknife."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpcflow.errors import InputError
from hpcflow.stats.rules import count_bins

Numbers: TypeAlias = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Estimate:
    """Values and their standard errors. A complex error holds that of each part."""

    value: Numbers
    error: Numbers
    samples: int

    def __str__(self) -> str:
        return with_errors(self.value, self.error)


def with_errors(value: ArrayLike, error: ArrayLike) -> str:
    """Such as 0.6931(52): two digits of the error, in units of the value's last digit."""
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


def as_samples(values: ArrayLike) -> Numbers:
    if np.ma.is_masked(values):
        raise InputError("some samples are masked: leave them out, or give them values with .filled()")
    try:
        samples = np.asarray(values)
    except ValueError:
        raise InputError("samples are numbers or arrays of one shape, but their shapes differ") from None
    if samples.dtype.kind not in "biufc":
        raise InputError(f"samples are numbers or arrays of one shape, but these hold {samples.dtype}")
    if not (finite := np.isfinite(samples)).all():
        raise InputError(f"the samples hold a NaN or an infinity at {np.argwhere(~finite)[0].tolist()}")
    return samples.astype(np.result_type(samples, np.float64), copy=False)


def binned(samples: Numbers, bin: int) -> Numbers:
    """The mean of each bin of consecutive samples. Those left over are shared out, so that all count in the error."""
    bins = count_bins(samples.shape, bin)
    if bins == len(samples):
        return samples
    edges = np.arange(bins + 1) * len(samples) // bins
    return (np.add.reduceat(samples, edges[:-1]).T / np.diff(edges)).T


def leave_one_out(bins: Numbers) -> Numbers:
    centre = bins.mean(axis=0)
    return centre - (bins - centre) / (len(bins) - 1)  # type: ignore[no-any-return]


def spread(resampled: Numbers) -> Numbers:
    """The standard error that follows from the estimates with each bin left out."""
    if resampled.dtype.kind == "c":
        return spread(resampled.real) + 1j * spread(resampled.imag)
    return resampled.std(axis=0) * math.sqrt(len(resampled) - 1)  # type: ignore[no-any-return]


def jackknife(function: Callable[[Numbers], ArrayLike], values: ArrayLike, bin: int = 1) -> Estimate:
    """A function of the samples' mean, with its error."""
    return jackknife_at_once(lambda means: np.array([function(each) for each in means]), values, bin)


def jackknife_at_once(function: Callable[[Numbers], Numbers], values: ArrayLike, bin: int) -> Estimate:
    """As `jackknife`, for a function that maps over a first axis of means."""
    samples = as_samples(values)
    resampled = leave_one_out(binned(samples, bin))
    results = np.asarray(function(np.concatenate([samples.mean(axis=0, keepdims=True), resampled])))
    return Estimate(results[0], spread(results[1:]), len(samples))


def mean(values: ArrayLike, bin: int = 1) -> Estimate:
    """The mean along the first axis, with its standard error from bins of `bin` consecutive samples."""
    bins = binned(samples := as_samples(values), bin)
    return Estimate(samples.mean(axis=0), spread(bins) / (len(bins) - 1), len(samples))
