"""Functions of samples and of other results with errors, with all their correlations."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.formula import names_in, parse
from hpcflow.stats.argument_rules import NOTHING_TO_DERIVE, RESAMPLES
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.fitting.results import Fit, Plateau
from hpcflow.stats.formulas import check_names, evaluate_resampled, exact_values
from hpcflow.stats.observables import Observable, joined
from hpcflow.stats.resampling import Estimate, estimates, observable_of, without_samples
from hpcflow.stats.samples import Sampling


def derive(
    formula: str | Callable[..., Any],
    inputs: Mapping[str, Any],
    bin: int = 1,
    *,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    method: str = "jackknife",
    resamples: int = RESAMPLES,
    seed: int = 0,
    scope: Mapping[str, Any] | None = None,
) -> Any:
    """A formula of the named `inputs`, as an `Estimate`.

    An input is a result with errors, or a list or dict of them; or an array of samples, which stands for its mean; or
    a number, which is exact. `scope` has further exact values for a formula's text, which may be arrays.

    In place of text, `formula` may be a function that takes the inputs as keywords. It gets an estimate's value, and a
    fit as an object with the attributes `mass`, `amplitude` and so on. If it returns a dict, the result is a dict of
    estimates. The other arguments are those of `mean`.
    """
    asked = Bootstrap.asked_for(method, resamples, seed)
    if not isinstance(inputs, Mapping):
        raise InputError(f"the inputs are a dict by name, such as {{'a': samples}}, not a {type(inputs).__name__}")
    sampling = Sampling(bin, independent, configurations, ensemble)
    named = dict(pair for name, given in inputs.items() for pair in _named(name, given, sampling))
    if isinstance(formula, str):
        expression, named = parse(formula, slices=True), exact_values(scope or {}) | named
        check_names(expression, named)
        named = {name: named[name] for name in names_in(expression) if name in named}
    observables = {name: each for name, each in named.items() if isinstance(each, Observable)}
    constants = {name: each for name, each in named.items() if name not in observables}
    if not observables:
        raise InputError(NOTHING_TO_DERIVE)

    def function(*arrays: Numbers) -> Mapping[str, Numbers]:
        resampled = dict(zip(observables, arrays, strict=True))
        if isinstance(formula, str):
            return {"": evaluate_resampled(expression, resampled, constants)}
        return _call_on_each(formula, resampled, constants)

    found = estimates(function, list(observables.values()), asked)
    return found.get("", found)


def _named(name: str, given: Any, sampling: Sampling) -> Iterator[tuple[str, Any]]:
    """The observables and the exact numbers in an input, by their dotted names."""
    if isinstance(given, Number) or (isinstance(given, np.ndarray | np.generic) and not given.ndim):
        yield name, given
    elif isinstance(given, Fit | Plateau):
        if given._observables is None:
            raise InputError(f"'{name}': {without_samples()}")
        parts = {part: x.rebinned(sampling.bin, sampling.independent) for part, x in given._observables.items()}
        yield name, parts["mass" if isinstance(given, Fit) else "value"]
        yield from ((f"{name}.{part}", each) for part, each in parts.items())
    elif isinstance(given, Mapping):
        if "error" in given:
            raise InputError(f"'{name}': {without_samples()}")
        yield from (pair for part, each in given.items() for pair in _named(f"{name}.{part}", each, sampling))
    elif results := _results_in(given):
        yield from _named(name, results, sampling)
    elif _is_list_of_results(given):
        yield from _stacked(name, [dict(_named(name, item, sampling)) for item in given])
    else:
        try:
            yield name, (observable := observable_of(given, sampling))
        except InputError as error:
            raise InputError(f"'{name}': {error}") from None
        if isinstance(given, Estimate):
            yield f"{name}.value", observable


def _results_in(record: Any) -> dict[str, Any]:
    """The parts of a record, such as a GEVP's, that are results with errors."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    parts = {part.name: getattr(record, part.name) for part in fields}
    return {name: part for name, part in parts.items() if isinstance(part, Estimate | Fit | Plateau)}


def _is_list_of_results(given: Any) -> bool:
    first = given[0] if isinstance(given, list | tuple) and given else None
    if isinstance(first, list | tuple):
        return _is_list_of_results(first)
    return isinstance(first, Estimate | Fit | Plateau | Mapping) or bool(_results_in(first))


def _stacked(name: str, items: list[dict[str, Any]]) -> Iterator[tuple[str, Observable]]:
    """Each part that has one shape in all of a list's results, with a first axis that runs along the list."""
    stacks = {}
    for part in items[0]:
        each = [found for item in items if isinstance(found := item.get(part), Observable)]
        if len(each) == len(items) and len(shapes := {np.shape(one.value) for one in each}) == 1:
            axis = -1 - len(shapes.pop())
            stacks[part] = joined(each, lambda arrays, axis=axis: np.stack(arrays, axis))  # type: ignore[misc]
    if not stacks:
        raise InputError(f"the items of '{name}' must all be results with errors, of one kind and shape")
    yield from stacks.items()


def _call_on_each(
    function: Callable[..., Any], resampled: Mapping[str, Numbers], constants: Mapping[str, Any]
) -> dict[str, Numbers]:
    points = (dict(zip(resampled, row, strict=True)) for row in zip(*resampled.values(), strict=True))
    results = [function(**_nested({**constants, **point})) for point in points]
    if isinstance(results[0], Mapping):
        return {name: np.array([each[name] for each in results]) for name in results[0]}
    return {"": np.array(results)}


def _nested(dotted: Mapping[str, Any]) -> dict[str, Any]:
    """Values by their first names. Those with parts become objects, except where the only part is the `value`."""
    parts: dict[str, dict[str, Any]] = {}
    for name, value in dotted.items():
        first, _, rest = name.partition(".")
        parts.setdefault(first, {})[rest] = value
    return {
        name: own[""] if "" in own and own.keys() <= {"", "value"} else SimpleNamespace(**_nested(own))
        for name, own in parts.items()
    }
