"""The rules for the arguments of the analysis. Its functions and `hpcflow check` both apply them from here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral

from hpcflow.errors import InputError

FORMS = {"cosh": 1, "sinh": -1, "exp": 0}
"""For each form of a correlator, the factor on exp(-m (T - t)), the wave that runs backwards around the lattice."""


def count_bins(shape: Sequence[int], bin: int) -> int:
    """The number of bins that samples of this shape make, or an error if they are too few."""
    if not shape:
        raise InputError("expected samples along a first axis, but found one number: gather them with `over`")
    if not isinstance(bin, Integral) or bin < 1:
        raise InputError(f"bin is a number of samples, 1 or more, but got {bin!r}")
    if shape[0] // bin < 2:
        found = "is 1 sample" if shape[0] == 1 else f"are {shape[0]} samples"
        raise InputError(
            f"an error needs two or more bins, but there {found} "
            f"in bins of {bin}: take more samples{' or a smaller bin' * (bin > 1)}"
        )
    return shape[0] // bin


def count_times(shape: Sequence[int], form: str) -> int:
    """The length in time of correlators of this shape, or an error if they do not suit the form."""
    if form not in FORMS:
        raise InputError(f"the form is cosh, sinh or exp, not {form!r}")
    if len(shape) < 2 or shape[-1] < 2 or 0 in shape[1:]:
        raise InputError(
            f"expected correlators as [sample, ..., t], but found the shape {list(shape)}: gather them with `over`"
        )
    if last_time(shape[-1], form) < 1:
        raise InputError(f"a sinh needs three or more times, but there are {shape[-1]}")
    return shape[-1]


def last_time(times: int, form: str) -> int:
    """The last time that can be used. A cosh or a sinh is folded about its middle, where a sinh is always zero."""
    return {"cosh": times // 2, "sinh": (times - 1) // 2, "exp": times - 1}[form]


def fit_window(times: int, form: str, window: Sequence[int] | None) -> range:
    """The times that a fit uses."""
    end = last_time(times, form)
    if window is None:
        first = max(1, times // 8 if form == "exp" else times // 4)
        window = (first, max(first + 1, times // 4 if form == "exp" else end))
    if (
        not isinstance(window, Collection)
        or len(window) != 2
        or not all(isinstance(t, Integral) for t in window)
        or not 0 <= window[0] < window[1] <= end
    ):
        why = f", since a {form} is folded about its middle" * (form != "exp")
        raise InputError(f"a window is two integers, with 0 <= first < last <= {end}{why}, but got {window!r:.60}")
    return range(window[0], window[1] + 1)


def check_covariance(correlated: bool | None, bins: int, points: int) -> None:
    """Refuse a full covariance that would have no inverse when one bin is left out."""
    if correlated and bins < points + 2:
        raise InputError(
            f"a fit to {points} times with their full covariance needs at least {points + 2} bins, but there are "
            f"{bins}: leave `correlated` out, or take more samples or a narrower window"
        )
