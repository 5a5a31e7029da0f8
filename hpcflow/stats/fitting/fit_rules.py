"""The rules for the arguments of a fit. `fit` and `hpcflow check` both apply them from here."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.stats.argument_rules import FORMS, count_times, last_time

FIT_FORMS = (*FORMS, "constant")
MOST_STATES = 6
_PRIOR_KINDS = ("energies", "gaps", "amplitudes")


@dataclass(frozen=True)
class Term:
    """One correlator of a fit: its length in time, its form and the times that are fitted. A lone one has no name."""

    name: str
    period: int
    form: str
    times: range


@dataclass(frozen=True)
class Prior:
    """A prior on a state's energy, on its gap to the state below, or on its amplitude in the correlator `term`."""

    kind: str
    state: int
    mean: float
    width: float
    term: int = 0


def by_name(argument: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    """An argument's value for each correlator. It is either one for all, or a mapping by their names."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    if "" in names:
        raise InputError(f"`{argument}` is given by name, so `correlator` must be too, as in {{a: ..., b: ...}}")
    for name in given:
        if name not in names:
            raise InputError(f"`{argument}` names '{name}', which is no correlator{suggest(str(name), names)}")
    if missing := [name for name in names if name not in given]:
        raise InputError(f"`{argument}` is given by name, but not for {', '.join(missing)}")
    return {name: given[name] for name in names}


def check_correlator_names(names: Collection[Any]) -> None:
    if not names or not all(isinstance(name, str) and name.isidentifier() for name in names):
        raise InputError(f"correlators have names such as pp or axial_2, but got {list(names)!r:.60}")


def fit_terms(shapes: Mapping[str, Sequence[int]], form: Any, window: Any) -> list[Term]:
    """The terms of a fit to correlators with these shapes, as [sample, ..., t]."""
    forms, windows, terms = by_name("form", form, shapes), by_name("window", window, shapes), []
    for name, shape in shapes.items():
        try:
            period = count_times(shape, forms[name], FIT_FORMS)
            terms.append(Term(name, period, forms[name], _window(period, forms[name], windows[name])))
        except InputError as error:
            raise InputError(f"'{name}': {error}" if name else str(error)) from None
    if len({tuple(shape[1:-1]) for shape in shapes.values()}) > 1:
        found = ", ".join(f"{name} has {list(shape[1:-1])}" for name, shape in shapes.items())
        raise InputError(f"correlators that are fitted together need the same dimensions before t, but {found}")
    if len({term.form == "constant" for term in terms}) > 1:
        raise InputError("a constant shares nothing with the other forms: fit it in a step of its own")
    return terms


def fit_priors(terms: Sequence[Term], states: int | None, priors: Any) -> list[Prior]:
    """The priors of a fit, or an error if they and the data are too few to determine so many states."""
    if terms[0].form == "constant":
        if states is not None or priors:
            raise InputError("a constant has no `states` and no `priors`")
        return []
    if not isinstance(states := 1 if states is None else states, Integral) or not 1 <= states <= MOST_STATES:
        raise InputError(f"states is an integer from 1 to {MOST_STATES}, not {states!r}")
    if not isinstance(priors := priors or {}, Mapping) or not priors.keys() <= set(_PRIOR_KINDS):
        raise InputError(f"priors is a mapping with any of {', '.join(_PRIOR_KINDS)}, but got {priors!r:.60}")
    found = [*_priors("energies", priors.get("energies"), states), *_priors("gaps", priors.get("gaps"), states)]
    names, given = [term.name for term in terms], priors.get("amplitudes")
    if isinstance(given, Mapping):
        given = {**dict.fromkeys(names), **given}
    amplitudes = by_name("amplitudes", given, names)
    for number, term in enumerate(terms):
        found += (own := _priors("amplitudes", amplitudes[term.name], states, number))
        if len(term.times) + len(own) < states:
            raise InputError(f"{len(term.times)} times cannot determine {states} amplitudes: widen the window")
    points, parameters = sum(len(term.times) for term in terms), states * (1 + len(terms))
    if points + len(found) < parameters:
        raise InputError(
            f"{points} times{f' and {len(found)} priors' * bool(found)} cannot determine {parameters} energies and "
            "amplitudes: widen the window, fit fewer states or give priors"
        )
    return found


def _priors(kind: str, given: Any, states: int, term: int = 0) -> list[Prior]:
    """The priors of one kind. Those beyond the fit's states are left out, so one list serves a sweep of `states`."""

    def is_pair(pair: Any) -> bool:
        numbers = isinstance(pair, Collection) and all(isinstance(x, Real) and math.isfinite(x) for x in pair)
        return numbers and len(pair) == 2 and pair[1] > 0 and (kind == "amplitudes" or pair[0] > 0)

    if given is None:
        return []
    if not isinstance(given, Collection) or not all(pair is None or is_pair(pair) for pair in given):
        raise InputError(
            f"the priors of the {kind} are a list with [mean, width] or null for each, as in [[0.5, 0.2], null], "
            f"with a positive {'width' if kind == 'amplitudes' else 'mean and width'}, but got {given!r:.60}"
        )
    pairs = zip(range(kind == "gaps", states), given, strict=False)
    return [Prior(kind, state, float(pair[0]), float(pair[1]), term) for state, pair in pairs if pair is not None]


def _window(times: int, form: str, window: Sequence[int] | None) -> range:
    """The times that a fit uses."""
    end = last_time(times, form)
    if window is None and form == "constant":
        raise InputError("a constant has no default window: give the first and the last time of the plateau")
    if window is None:
        first = max(1, times // 8 if form == "exp" else times // 4)
        window = (first, max(first + 1, times // 4 if form == "exp" else end))
    if (
        not isinstance(window, Collection)
        or len(window) != 2
        or not all(isinstance(t, Integral) for t in window)
        or not 0 <= window[0] < window[1] <= end
    ):
        why = f", since a {form} is folded about its middle" * (form in ("cosh", "sinh"))
        raise InputError(f"a window is two integers, with 0 <= first < last <= {end}{why}, but got {window!r:.60}")
    return range(window[0], window[1] + 1)


def check_covariance(correlated: bool | None, bins: int, points: int) -> None:
    """Refuse a full covariance that would have no inverse when one bin is left out."""
    if correlated and bins < points + 2:
        raise InputError(
            f"a fit to {points} times with their full covariance needs at least {points + 2} bins, but there are "
            f"{bins}: leave `correlated` out, or take more samples or a narrower window"
        )
