"""Means, effective masses, fits, the GEVP and derived values, with errors that allow for autocorrelation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import Field

from hpcflow import stats
from hpcflow.errors import InputError, Mistake, located
from hpcflow.formula import names_in, parse
from hpcflow.ops.builtin.stats_arguments import (
    WITHOUT_ITS_ERROR,
    Resampled,
    SampleInput,
    TakesResults,
    estimate_sketch,
    with_error,
)
from hpcflow.ops.core.arguments import Array
from hpcflow.ops.core.declaration import Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.plots import Plot, Series
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.stats import argument_rules
from hpcflow.stats.fitting import fit_rules
from hpcflow.stats.formulas import check_names, evaluate_resampled, exact_values
from hpcflow.stats.resampling import with_errors
from hpcflow.validation import Arguments, Count, FormulaText, Natural, Real

_Form: TypeAlias = Literal["cosh", "sinh", "exp", "constant"]
_Window: TypeAlias = tuple[Natural, Natural] | None
_PriorList: TypeAlias = list[tuple[Real, Real] | None] | None
_PARTS_WITH_ERRORS = ("value", "mass", "amplitude", "energies", "amplitudes")
_IS_MEAN = "is_mean"
"""A fact of a mean's value, whose first dimension may still count samples, as after a mean over sources."""
_LARGEST_TRIED = 2**20
"""A formula is tried while planning if no input has more numbers than this."""


def _curves(values: Any, errors: Any, name: str = "") -> Iterator[Series]:
    """A series along the last axis for each index of the others. A point without an error would look exact."""
    values = np.where(np.isnan(errors), np.nan, values)
    for index in np.ndindex(np.shape(values)[:-1]):
        yield Series(values[index], error=errors[index], label=f"{name} {list(index) if index else ''}".strip())


def _numbered(one: Sketch, last: str) -> Sketch:
    """The sketch with a name for every axis, and with the last one labelled by its indices.

    Parts of different lengths share the rows of a table only along labelled axes. Otherwise their rows multiply.
    """
    if not one.shape:
        return one
    axes = one.axes if len(one.axes) == len(one.shape) else (*"ijklmnopqrs"[: len(one.shape) - 1], last)
    return replace(one, axes=axes, labels={axes[-1]: list(range(one.shape[-1])), **one.labels})


def _without_time(one: Sketch) -> Sketch:
    labels = {name: values for name, values in one.labels.items() if name in one.axes[:-1]}
    return replace(one, shape=one.shape and one.shape[:-1], axes=one.axes[:-1], labels=labels)


def _effective(one: Sketch, form: str) -> Sketch:
    """The sketch of a correlator's effective masses."""
    shape = one.shape and (*one.shape[:-1], argument_rules.last_time(one.shape[-1], form))
    labels = {name: x[: shape[-1]] if shape and (name,) == one.axes[-1:] else x for name, x in one.labels.items()}
    return replace(one, shape=shape, axes=one.axes or ("t",) * (len(shape or ()) == 1), labels=labels)


def _is_complex(given: Sketch) -> bool:
    return "complex" in ((given.parts or {}).get("value", given).dtype or "")


class Mean(Resampled, name="stats.mean", runs="hpcflow.stats:mean", gives="estimate", version=2):
    """The mean over samples as `.value`, with an `.error` that allows for their autocorrelation time `.tau_int`.

    The first axis of `over` counts samples, and further ones are averaged within each, as in `over: [cfg, source]`.
    Points from one gauge field are always one sample, so a mean on a single field has an error of NaN. Without
    `over`, the samples run along the first dimension.
    """

    argument: ClassVar[str] = "values"
    needs_error: ClassVar[bool] = False
    seconds_per_number: ClassVar[float] = 1e-8

    values: Array
    """Numbers or arrays, real or complex."""

    def sketch(self) -> Sketch:
        one = self.inputs[""].one("complex128" if _is_complex(self.values) else "float64")
        return estimate_sketch(replace(one, facts={_IS_MEAN: True}))


class _OfCorrelator(Resampled):
    def _input_mistakes(self, entry: SampleInput) -> Iterator[Mistake]:
        if "form" not in self.model_fields_set and any(each.is_open for each in entry.lineages):
            yield Mistake("nothing runs around an open time boundary, so this is no cosh: it needs `form: exp`")
        given = entry.given
        may_be_samples = given.gathered or (given.facts.get(_IS_MEAN) and (given.shape is None or len(given.shape) > 1))
        if given.facts.get(WITHOUT_ITS_ERROR) and not may_be_samples:
            yield Mistake("this is a result's value without its error: name the whole result, without `.value`")
        else:
            yield from super()._input_mistakes(entry)


class EffectiveMass(
    _OfCorrelator, name="stats.effective_mass", runs="hpcflow.stats:effective_mass", gives="estimate", version=2
):
    """The mass that gives C(t)/C(t + 1), as `.value`, `.error` and `.tau_int` at each t. NaN where none does."""

    correlator: Annotated[Sketch, TakesResults("array", "estimate")]
    """C(t), with time as its last dimension. Its real part counts, and each momentum or channel is taken alone."""
    form: Literal["cosh", "sinh", "exp"] = "cosh"
    """`cosh` where C(T - t) is C(t), as for mesons; `sinh` where it is -C(t); `exp` for baryons and open boundaries."""

    def mistakes(self) -> Iterator[Mistake]:
        if not (wrong := list(super().mistakes())) and (shape := self.inputs[""].shape):
            wrong += checked("correlator", argument_rules.count_times, shape, self.form)
        yield from wrong

    def sketch(self) -> Sketch:
        return estimate_sketch(_effective(self.inputs[""].one(), self.form))

    @classmethod
    def plot(cls, result: stats.Estimate) -> Plot:
        return Plot(list(_curves(result.value, result.error)), x_label="t", y_label="effective mass")


class Priors(Arguments):
    """Lists with `[mean, width]` or `null` for each state."""

    energies: _PriorList = None
    """Gaussian priors, from the ground state up."""
    gaps: _PriorList = None
    """Log-normal priors on the differences of neighbouring energies, from E1 - E0 up."""
    amplitudes: _PriorList | dict[str, _PriorList] = None
    """Gaussian priors, for all correlators, or for some by their names."""


class Fit(_OfCorrelator, name="stats.fit", runs="hpcflow.stats:fit", gives="fit", version=2):
    """Fit states to correlators: `.mass` with its `.error` and `.tau_int`, `.amplitude`, `.chi2`, `.dof`, `.p_value`.

    With `states`, `priors` or several correlators, it also gives `.energies` and `.amplitudes` for all states. A
    `constant` gives `.value` in place of a mass. It plots as a band over the effective mass, or over the data.
    """

    later_arguments: ClassVar[tuple[str, ...]] = (*Resampled.later_arguments, "states", "priors")
    seconds_per_number: ClassVar[float] = 1e-6

    correlator: Annotated[Any, TakesResults("array", "estimate", by_name=True)]
    """C(t), with time as its last dimension. Its real part counts, and each momentum or channel is taken alone. The
    correlators of a mapping are fitted together: they share their energies, and each has its own amplitudes."""
    form: _Form | dict[str, _Form] = "cosh"
    """`cosh` where C(T - t) is C(t), as for mesons; `sinh` where it is -C(t); `exp` for baryons and open boundaries;
    `constant` for a plateau. It may be given for each correlator by name."""
    window: _Window | dict[str, _Window] = None
    """The first and the last time. By default T/4 to T/2 for `cosh` and `sinh`, and T/8 to T/4 for `exp`. It may be
    given for each correlator by name."""
    correlated: bool | None = None
    """`true` weighs by the full covariance, and `false` by its diagonal. By default it is shrunk towards that."""
    states: Count | None = None
    """How many states to fit, up to six. By default one."""
    priors: Priors | None = None
    """What is known beforehand, as lists with `[mean, width]` or `null` for each state."""

    def mistakes(self) -> Iterator[Mistake]:
        wrong = list(super().mistakes())
        if isinstance(self.correlator, dict):
            wrong += checked("correlator", fit_rules.check_correlator_names, self.correlator)
        for argument in () if wrong else ("form", "window"):
            wrong += checked(argument, fit_rules.by_name, argument, getattr(self, argument), self.inputs)
        shapes = {name: each.shape for name, each in self.inputs.items() if each.shape}
        yield from wrong or (self._shape_mistakes(shapes) if len(shapes) == len(self.inputs) else ())

    def _shape_mistakes(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Mistake]:
        try:
            for name, form in fit_rules.by_name("form", self.form, shapes).items():
                with located(*self.place(name)):
                    argument_rules.count_times(shapes[name], form, fit_rules.FIT_FORMS)
            with located(*["window"] * (self.window is not None)):
                terms = fit_rules.fit_terms(shapes, self.form, self.window)
            fit_rules.fit_priors(terms, self.states, self.priors and dict(self.priors))
            if all(counts := [shape[0] for shape in shapes.values()]):
                with located("correlated"):
                    points = sum(len(term.times) for term in terms)
                    fit_rules.check_covariance(self.correlated, max(counts) // self.bin, points)
        except InputError as error:
            return error.mistakes
        return []

    def sketch(self) -> Sketch:
        def by_name(sketches: Mapping[str, Sketch]) -> Sketch:
            return sketches.get("") or Sketch.record(**sketches)

        def for_each(sketch: Sketch) -> Sketch:
            return by_name(dict.fromkeys(self.inputs, sketch))

        forms, ones = fit_rules.by_name("form", self.form, self.inputs), {k: x.one() for k, x in self.inputs.items()}
        is_plain = not (self.states or self.priors) and forms.get("") in argument_rules.FORMS
        curves = {
            name: one if forms[name] == "constant" else _effective(one, forms[name]) for name, one in ones.items()
        }
        curves = curves if is_plain else {name: _numbered(curve, "t") for name, curve in curves.items()}
        each, integer = _without_time(next(iter(curves.values()))), Sketch.number("int64")
        parts = dict.fromkeys(("error", "chi2", "p_value", "tau_int"), each)
        parts |= {"dof": integer, "first": for_each(integer), "last": for_each(integer), "samples": integer}
        parts |= {"correlated": Sketch.number("bool")}
        if "constant" in forms.values():
            parts |= dict.fromkeys(("data", "data_error"), by_name(curves))
            return Sketch("fit", parts={"value": with_error(each), **parts})
        parts |= {"amplitude": for_each(with_error(each)), "amplitude_error": for_each(each)}
        parts |= dict.fromkeys(("effective", "effective_error"), by_name(curves))
        if not is_plain:
            shape = None if each.shape is None else (*each.shape, self.states or 1)
            states = replace(each, shape=shape, axes=(*each.axes, "state"))
            parts |= {"energies": with_error(states), "energies_error": states}
            parts |= {"amplitudes": for_each(with_error(states)), "amplitudes_error": for_each(states)}
        return Sketch("fit", parts={"mass": with_error(each), **parts})

    @classmethod
    def plot(cls, result: stats.Fit | stats.Plateau) -> Plot:
        if isinstance(result, stats.Plateau):
            value, points, bars, symbol, y_label = result.value, result.data, result.data_error, "", "value"
        else:
            value, points, bars = result.mass, result.effective, result.effective_error
            symbol, y_label = "m = ", "effective mass"
        points, bars, first, last = (
            each if isinstance(each, Mapping) else {"": each} for each in (points, bars, result.first, result.last)
        )
        series = [curve for name in points for curve in _curves(points[name], bars[name], name)]
        # An effective mass at t also uses t + 1.
        span = [min(first.values()) - 0.3, max(last.values()) - isinstance(result, stats.Fit) + 0.3]
        for centre, error in zip(np.ravel(value), np.ravel(result.error), strict=True):
            series.append(Series([centre] * 2, span, [error] * 2, symbol + with_errors(centre, error), "line"))
        return Plot(series, x_label="t", y_label=y_label)


class Gevp(_OfCorrelator, name="stats.gevp", runs="hpcflow.stats:gevp", gives="gevp"):
    """Separate the states of a matrix of correlators, by solving C(t) v = lambda(t) C(t0) v.

    Its parts `.principal` [state, t], `.energies` [state, t] and `.vectors` [state, operator, t] each have a `.value`
    and an `.error`, and can be given to `stats.fit` and `stats.derive`. It plots the energies.
    """

    seconds_per_number: ClassVar[float] = 1e-6

    correlator: Annotated[Sketch, TakesResults("array", "estimate")]
    """C as [i, j, t], such as `[[$aa, $ab], [$ba, $bb]]`. Or a single C(t), if the last two axes of `over` are i and
    j. Its Hermitian part counts."""
    t0: Natural
    """The time at which the matrix is the metric. It must be positive definite there."""
    form: Literal["cosh", "exp"] = "cosh"
    """`cosh` averages C(t) with C(T - t), as for mesons. `exp` is for baryons and open boundaries."""
    reference: Natural | None = None
    """The time whose eigenvalues number the states, by default t0 + 1. At others, their eigenvectors identify them."""

    def _input(self, found: SampleInput) -> SampleInput:
        given = found.given
        return replace(found, matrix_axes=2 * (given.gathered > 2 and len(given.shape or ()) == given.gathered + 1))

    def mistakes(self) -> Iterator[Mistake]:
        if not (wrong := list(super().mistakes())) and (shape := self.inputs[""].shape):
            wrong += checked(None, argument_rules.gevp_reference, shape, self.form, self.t0, self.reference)
        yield from wrong

    def sketch(self) -> Sketch:
        shape = self.inputs[""].one().shape
        principal = Sketch("array", shape and shape[1:], "float64", axes=("state", "t"))
        dtype = "complex128" if _is_complex(self.correlator) else "float64"
        vectors = Sketch("array", shape, dtype, axes=("state", "operator", "t"))
        parts = {"principal": principal, "energies": _effective(principal, self.form), "vectors": vectors}
        times = dict.fromkeys(("t0", "reference"), Sketch.number("int64"))
        return Sketch("gevp", parts={name: estimate_sketch(_numbered(x, "t")) for name, x in parts.items()} | times)

    @classmethod
    def plot(cls, result: stats.Gevp) -> Plot:
        rows = enumerate(zip(result.energies.value, result.energies.error, strict=True))
        series = [curve for state, (values, errors) in rows for curve in _curves(values, errors, f"state {state}")]
        return Plot(series, x_label="t", y_label="effective energy")


class Derive(Resampled, name="stats.derive", runs="hpcflow.stats:derive", gives="estimate", formulas=("formula",)):
    """A formula of samples and of other results with errors, as `.value` with its correlated `.error` and `.tau_int`.

    The result can be fitted, or used in another formula.
    """

    argument: ClassVar[str] = "with"

    formula: FormulaText
    """Such as `nucleon.mass / pion.mass`. It may use params and axes by name."""
    given: dict[str, Annotated[Sketch, TakesResults()]] = Field(alias="with")
    """The formula's names. Each is a whole result with errors, an array of samples, which stands for its mean, or an
    exact number."""

    @staticmethod
    def _holds_samples(entry: SampleInput) -> bool:
        return entry.given.kind == "array" and entry.given.shape != ()

    def _input_mistakes(self, entry: SampleInput) -> Iterator[Mistake]:
        given = entry.given
        if not given.gathered and any(each.facts.get(WITHOUT_ITS_ERROR) for each in _taken_parts(given)):
            yield Mistake(
                "a part such as `.mass` or `.value` has no error by itself: give the whole result, as in "
                "`with: {pion: $fit}`, and name the part in the formula, as in `pion.mass`"
            )
        elif given.kind in ("text", "file", "nothing"):
            yield Mistake(f"expected a result with errors, samples or a number, but found {given}")
        elif self._holds_samples(entry):
            yield from super()._input_mistakes(entry)

    def mistakes(self) -> Iterator[Mistake]:
        wrong = list(super().mistakes())
        for name in self.given:
            if not name.isidentifier():
                wrong.append(Mistake(f"'{name}' cannot be a name in a formula", ("with", name), at_key=True))
        try:
            if not wrong:
                self.sketch()
        except InputError as error:
            wrong += (mistake.under("formula") for mistake in error.mistakes)
        yield from wrong

    @cached_property
    def _value(self) -> Sketch:
        """The sketch of the result's value, from trying the formula on arrays of the inputs' shapes."""
        expression, known, exact = parse(self.formula, slices=True), dict[str, Sketch](), exact_values(self.scope)
        for name, entry in self.inputs.items():
            if self._holds_samples(entry):
                known[name] = entry.one("complex128" if _is_complex(entry.given) else "float64")
            elif entry.given.kind == "array" and entry.given.value is not None:
                exact[name] = entry.given.value
            elif entry.given.parts is None:  # Nothing is known of it yet, not even the names of its parts.
                return Sketch("array")
            else:
                known |= _parts_with_errors(name, entry.given)
        check_names(expression, {**exact, **known})
        if not (used := {name: known[name] for name in names_in(expression) if name in known}):
            raise InputError(argument_rules.NOTHING_TO_DERIVE)
        shapes = {name: each.shape for name, each in used.items() if each.shape is not None}
        if len(shapes) < len(used) or any(np.prod(shape) > _LARGEST_TRIED for shape in shapes.values()):
            return Sketch("array")
        tried = {name: np.ones((2, *shape), used[name].dtype) for name, shape in shapes.items()}
        value = evaluate_resampled(expression, tried, exact)[0]
        alike = next((each for each in used.values() if each.shape == value.shape and each.axes), Sketch())
        return Sketch("array", value.shape, value.dtype.name, axes=alike.axes, labels=alike.labels)

    def sketch(self) -> Sketch:
        return estimate_sketch(self._value)

    def arguments(self) -> dict[str, Any]:
        given = Op.arguments(self)
        values = given.pop("given")
        samples = {name: each.samples(values[name]) for name, each in self.inputs.items() if self._holds_samples(each)}
        return given | {"inputs": values | samples}


def _taken_parts(given: Sketch) -> Iterator[Sketch]:
    """The arrays in an argument that are not inside a whole result: itself, or those in its lists and mappings."""
    if isinstance(given.value, list | tuple):
        yield from (part for item in given.value if not np.isscalar(item) for part in _taken_parts(sketch_of(item)))
    elif given.kind == "record":
        yield from (part for each in (given.parts or {}).values() for part in _taken_parts(each))
    else:
        yield given


def _parts_with_errors(name: str, result: Sketch) -> dict[str, Sketch]:
    """The sketch of each value that a formula can name in a result. A bare name stands for its value or its mass."""
    parts = result.parts or {}
    if result.kind == "record" and not all(each.parts for each in parts.values()):
        # A mapping of the user's own may hold samples and numbers, whose shapes are left to the run.
        plain = {f"{name}.{part}": Sketch() for part, each in parts.items() if not each.parts}
        return plain | _parts_with_errors(name, replace(result, kind="any"))
    if result.kind not in ("estimate", "fit"):
        return {k: x for part, each in parts.items() for k, x in _parts_with_errors(f"{name}.{part}", each).items()}
    found = {name: parts.get("value") or parts["mass"]}
    for part in filter(parts.__contains__, _PARTS_WITH_ERRORS):
        inner = parts[part].parts or {"": parts[part]}
        found |= {f"{name}.{part}.{key}".rstrip("."): each for key, each in inner.items()}
    return found
