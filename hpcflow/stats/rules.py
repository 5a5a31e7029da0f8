"""Which arguments make sense. Both the analysis and the workflow checker ask here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral

from hpcflow.errors import InputError

FORMS = ("cosh", "exp")


def count_bins(shape: Sequence[int], bin: int) -> int:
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
    if form not in FORMS:
        raise InputError(f"the form is cosh or exp, not {form!r}")
    if len(shape) < 2 or shape[-1] < 2 or 0 in shape[1:]:
        raise InputError(
            f"expected correlators as [sample, ..., t], but found the shape {list(shape)}: gather them with `over`"
        )
    return shape[-1]


def fit_window(times: int, form: str, window: Sequence[int] | None) -> range:
    """The times that a fit uses. A cosh is folded about its middle, so they end there."""
    end = times // 2 if form == "cosh" else times - 1
    if window is None:
        first = max(1, times // 4 if form == "cosh" else times // 8)
        window = (first, max(first + 1, times // 2 if form == "cosh" else times // 4))
    if (
        not isinstance(window, Collection)
        or len(window) != 2
        or not all(isinstance(t, Integral) for t in window)
        or not 0 <= window[0] < window[1] <= end
    ):
        why = ", the middle about which a cosh is folded" * (form == "cosh")
        raise InputError(f"a window is two integers, with 0 <= first < last <= {end}{why}, but got {window!r:.60}")
    return range(window[0], window[1] + 1)


def is_correlated(wanted: bool | None, bins: int, points: int) -> bool:
    """A covariance from barely more bins than points has spurious small eigenvalues, which then lead the fit."""
    if wanted and bins < points + 2:
        raise InputError(
            f"a correlated fit to {points} times needs at least {points + 2} bins, but there are {bins}: "
            "take more samples, a narrower window, or `correlated: false`"
        )
    return bins >= 3 * points if wanted is None else wanted
