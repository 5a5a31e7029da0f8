"""Means, and functions of means by the jackknife. Their errors allow for autocorrelation."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.field.field import array_of
from hpcflow.stats.argument_rules import count_bins
from hpcflow.stats.autocorrelation import Numbers, error_of_mean, warn_if_short


@dataclass(frozen=True, eq=False)
class Estimate:
    """Values with their standard errors and integrated autocorrelation times, which are 1/2 for independent samples.

    A complex error or time holds that of each part.
    """

    value: Numbers
    error: Numbers
    samples: int
    tau_int: Numbers | float = math.nan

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


def as_samples(values: ArrayLike, configurations: ArrayLike | None = None) -> Numbers:
    """The values as finite numbers in double precision. Those of one configuration are averaged into one sample."""
    samples = array_of(values)
    if samples.dtype.kind not in "biufc":
        raise InputError(f"samples are numbers or arrays of one shape, but these hold {samples.dtype}")
    if not (finite := np.isfinite(samples)).all():
        raise InputError(f"the samples hold a NaN or an infinity at {np.argwhere(~finite)[0].tolist()}")
    samples = samples.astype(np.result_type(samples, np.float64), copy=False)
    return samples if configurations is None else _by_configuration(samples, np.asarray(configurations))


def _by_configuration(samples: Numbers, labels: Numbers) -> Numbers:
    """The mean of each configuration, in the order in which they first occur, which is that of the chain."""
    if labels.shape != samples.shape[:1] or not labels.ndim:
        raise InputError(
            f"configurations has a label for each sample, but its shape is {list(labels.shape)} "
            f"and the samples' is {list(samples.shape)}"
        )
    _, first, which, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    sums = np.add.reduceat(samples[np.argsort(which, kind="stable")], np.cumsum(counts) - counts)
    return (sums.T / counts).T[np.argsort(first)]


def binned(samples: Numbers, bin: int) -> Numbers:
    """The mean of each bin of consecutive samples. Those left over are shared out, so that all count in the error."""
    bins = count_bins(samples.shape, bin)
    if bins == len(samples):
        return samples
    edges = np.arange(bins + 1) * len(samples) // bins
    return (np.add.reduceat(samples, edges[:-1]).T / np.diff(edges)).T


def leave_one_out(bins: Numbers) -> Numbers:
    """The jackknife's resamples: for each bin, the mean of all the others."""
    centre = bins.mean(axis=0)
    return centre - (bins - centre) / (len(bins) - 1)  # type: ignore[no-any-return]


def jackknife_error(resampled: Numbers, independent: bool) -> tuple[Numbers, Numbers]:
    """The error and tau_int that follow from the estimates with each bin left out.

    Each estimate differs from their mean by its own bin's share of the noise, so the estimates have the same
    autocorrelation as the bins.
    """
    error, tau = error_of_mean(resampled, resampled.mean(axis=0), independent)
    return error * (len(resampled) - 1), tau


def jackknife(
    function: Callable[[Numbers], ArrayLike],
    values: ArrayLike,
    bin: int = 1,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
) -> Estimate:
    """A function of the samples' mean, with its error. The other arguments are those of `mean`."""
    samples = as_samples(values, configurations)
    found = vectorised_jackknife(lambda means: np.array([function(each) for each in means]), samples, bin, independent)
    warn_if_short(found.tau_int, len(samples) // bin)
    return found


def vectorised_jackknife(
    function: Callable[[Numbers], Numbers], samples: Numbers, bin: int, independent: bool
) -> Estimate:
    """As `jackknife`, for a function that takes all the resamples' means at once, along a first axis."""
    resampled = leave_one_out(binned(samples, bin))
    results = np.asarray(function(np.concatenate([samples.mean(axis=0, keepdims=True), resampled])))
    error, tau = jackknife_error(results[1:], independent)
    return Estimate(results[0], error, len(samples), tau)


def mean(
    values: ArrayLike, bin: int = 1, *, independent: bool = False, configurations: ArrayLike | None = None
) -> Estimate:
    """The mean along the first axis, whose samples are in the order of their Markov chain, with its error.

    `configurations` labels each sample, and those with one label are averaged first. A single configuration has no
    error, which is then NaN. Next, each `bin` consecutive samples are averaged. `independent` promises that
    there is no autocorrelation to look for.
    """
    samples = as_samples(values, configurations)
    if configurations is not None and len(samples) == 1:
        unknown = samples[0] * np.nan
        return Estimate(samples[0], unknown, 1, unknown)
    bins = binned(samples, bin)
    value = samples.mean(axis=0)
    error, tau = error_of_mean(bins, value if bins is samples else bins.mean(axis=0), independent)
    warn_if_short(tau, len(bins))
    return Estimate(value, error, len(samples), tau)
