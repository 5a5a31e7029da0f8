"""The rules for the arguments of the analysis. Its functions and `hpcflow check` both apply them from here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral

from hpcflow.errors import InputError

FORMS = {"cosh": 1, "sinh": -1, "exp": 0}
"""For each form of a correlator, the factor on exp(-m (T - t)), the wave that runs backwards around the lattice."""
RESAMPLES, _FEWEST_RESAMPLES, _MOST_RESAMPLES = 1000, 20, 100_000
NOTHING_TO_DERIVE = "the formula uses no samples and no result with errors, so it has no error to find"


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


def check_method(method: str, resamples: int, seed: int) -> None:
    """Refuse an unknown method, and settings of the bootstrap that are out of range or would be ignored."""
    if method not in ("jackknife", "bootstrap"):
        raise InputError(f"the method is jackknife or bootstrap, not {method!r}")
    if not isinstance(resamples, Integral) or not _FEWEST_RESAMPLES <= resamples <= _MOST_RESAMPLES:
        raise InputError(f"resamples is an integer from {_FEWEST_RESAMPLES} to {_MOST_RESAMPLES:,}, not {resamples!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"the seed is an integer, 0 or more, not {seed!r}")
    if method == "jackknife" and (resamples != RESAMPLES or seed):
        raise InputError("the jackknife has no `resamples` and no `seed`: add `method: bootstrap`, or leave them out")


def count_times(shape: Sequence[int], form: str, forms: Collection[str] = FORMS) -> int:
    """The length in time of correlators of this shape, or an error if they do not suit the form."""
    if not isinstance(form, str) or form not in forms:
        *others, last = forms
        raise InputError(f"the form is {', '.join(others)} or {last}, not {form!r}")
    if len(shape) < 2 or shape[-1] < 2 or 0 in shape[1:]:
        raise InputError(
            f"expected correlators as [sample, ..., t], but found the shape {list(shape)}: gather them with `over`"
        )
    if last_time(shape[-1], form) < 1:
        raise InputError(f"a sinh needs three or more times, but there are {shape[-1]}")
    return shape[-1]


def last_time(times: int, form: str) -> int:
    """The last time that can be used. A cosh or a sinh is folded about its middle, where a sinh is always zero."""
    return {"cosh": times // 2, "sinh": (times - 1) // 2}.get(form, times - 1)


def gevp_reference(shape: Sequence[int], form: str, t0: int, reference: int | None) -> int:
    """The time at which the states of matrices of this shape are put in order."""
    if len(shape) != 4 or shape[1] != shape[2]:
        raise InputError(
            f"expected a square matrix of correlators as [sample, i, j, t], but found the shape {list(shape)}: "
            "write it as [[$aa, $ab], [$ba, $bb]], and gather the samples with `over`"
        )
    end = last_time(count_times(shape, form, ("cosh", "exp")), form)
    if not isinstance(t0, Integral) or not 0 <= t0 < end:
        raise InputError(f"t0 is an integer from 0 to {end - 1}, but got {t0!r}")
    if reference is not None and not (isinstance(reference, Integral) and t0 < reference <= end):
        raise InputError(f"the reference is a time after t0, from {t0 + 1} to {end}, but got {reference!r}")
    return t0 + 1 if reference is None else reference
