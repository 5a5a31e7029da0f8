"""Means, effective masses and fits, with errors that allow for autocorrelation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import Mistake
from hpcflow.ops.core.arguments import Array
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import TakesSamples
from hpcflow.ops.core.plots import Plot, Series
from hpcflow.ops.core.sketch import Sketch
from hpcflow.stats import argument_rules
from hpcflow.validation import Count, Natural

if TYPE_CHECKING:
    from hpcflow import stats


class _Resampled(TakesSamples):
    """An op on samples.

    The samples run along the first axis of `over` whose points share no gauge field. The other axes are averaged.
    """

    argument: ClassVar[str] = "correlator"

    bin: Count = 1
    """How many consecutive samples to average first. Errors allow for autocorrelation without it."""
    independent: bool = False
    """A promise that the points of the first axis are independent, even where they come from one gauge field."""

    @property
    def _given(self) -> Sketch:
        given: Sketch = getattr(self, self.argument)
        return given

    @cached_property
    def _grouping(self) -> tuple[int, NDArray[np.intp] | None]:
        """How the gathered points make samples.

        It is the axis that counts samples, with None. If no axis does, the second item numbers the configuration of
        each point, and the points of one configuration make one sample.
        """
        given, numbers = self._given, dict[frozenset[str], int]()
        points = [numbers.setdefault(each.configurations, len(numbers)) for each in self._lineages]
        lengths = [len(given.labels[name]) for name in given.axes[: given.gathered] if name in given.labels]
        if self.independent or len(points) < 2 or frozenset() in numbers:
            return 0, None
        grid = np.reshape(points, lengths or -1)
        for axis, length in enumerate(grid.shape):
            if length > 1 and sum(len(np.unique(along)) for along in np.moveaxis(grid, axis, 0)) == len(numbers):
                return axis, None
        return 0, grid.ravel()

    @property
    def _shape(self) -> tuple[int, ...] | None:
        """The shape of the samples, after the points within each sample are averaged."""
        (axis, configurations), shape = self._grouping, self._given.shape
        if not shape:
            return shape
        count = shape[axis] if configurations is None else int(configurations.max()) + 1
        return (count, *shape[max(1, self._given.gathered) :])

    @property
    def _has_one_configuration(self) -> bool:
        return (configurations := self._grouping[1]) is not None and not configurations.any()

    def _one(self, dtype: str = "float64") -> Sketch:
        """The sketch of one sample."""
        given, shape = self._given, self._shape
        axes = given.axes[max(1, given.gathered) :]
        labels = {name: values for name, values in given.labels.items() if name in axes}
        return Sketch("array", shape and shape[1:], dtype, axes=axes, labels=labels)

    def mistakes(self) -> Iterator[Mistake]:
        if self._given.gathered and "," in self._given.axes[0]:
            yield Mistake(
                "with allow_missing the axes of `over` run together, and correlated points would count as independent: "
                "average the other axes in an earlier stats.mean step, and gather only the samples here",
                (self.argument,),
            )
        elif self._shape is not None and not self._has_one_configuration:
            yield from checked(self.argument, argument_rules.count_bins, self._shape, self.bin)

    def arguments(self) -> dict[str, Any]:
        given, (axis, configurations), gathered = super().arguments(), self._grouping, self._given.gathered
        samples = given[self.argument]
        if configurations is not None:
            samples = np.reshape(samples, (len(configurations), *np.shape(samples)[max(1, gathered) :]))
        elif gathered > 1:
            samples = np.mean(samples, axis=tuple(other for other in range(gathered) if other != axis))
        return given | {self.argument: samples, "configurations": configurations}


def _estimate(one: Sketch) -> Sketch:
    return Sketch("estimate", parts={"value": one, "error": one, "samples": Sketch.number("int64"), "tau_int": one})


def _curves(values: Any, errors: Any) -> Iterator[Series]:
    for index in np.ndindex(np.shape(values)[:-1]):
        yield Series(values[index], error=errors[index], label=str(list(index)) if index else "")


class Mean(_Resampled, name="stats.mean", runs="hpcflow.stats:mean", gives="estimate", version=2):
    """The mean over samples as `.value`, with an `.error` that allows for their autocorrelation time `.tau_int`.

    The first axis of `over` counts samples, and further ones are averaged within each, as in `over: [cfg, source]`.
    Points from one gauge field are always one sample, so a mean on a single field has an error of NaN. Without
    `over`, the samples run along the first dimension.
    """

    argument: ClassVar[str] = "values"

    values: Array
    """Numbers or arrays, real or complex."""

    def sketch(self) -> Sketch:
        return _estimate(self._one("complex128" if "complex" in (self.values.dtype or "") else "float64"))


class _OfCorrelator(_Resampled):
    correlator: Array
    """C(t), with time as its last dimension. Its real part counts, and each momentum or channel is taken alone."""
    form: Literal["cosh", "sinh", "exp"] = "cosh"
    """`cosh` where C(T - t) is C(t), as for mesons; `sinh` where it is -C(t); `exp` for baryons and open boundaries."""

    def mistakes(self) -> Iterator[Mistake]:
        wrong = (
            []
            if self._shape is None
            else list(checked("correlator", argument_rules.count_times, self._shape, self.form))
        )
        if self._has_one_configuration:
            message = (
                "all of these samples come from the same gauge fields, so their spread is not the ensemble's error: "
                "gather the configurations with `over`, or for the noise on one field write `independent: true`"
            )
            wrong.append(Mistake(message, ("correlator",)))
        if "form" not in self.model_fields_set and any(each.is_open for each in self._lineages):
            message = "nothing runs around an open time boundary, so this is no cosh: it needs `form: exp`"
            wrong.append(Mistake(message, ("correlator",)))
        yield from wrong or super().mistakes()

    def _effective(self) -> Sketch:
        """The sketch of the effective masses."""
        one = self._one()
        shape = one.shape and (*one.shape[:-1], argument_rules.last_time(one.shape[-1], self.form))
        return replace(one, shape=shape, axes=one.axes or ("t",) * (len(shape or ()) == 1))


class EffectiveMass(
    _OfCorrelator, name="stats.effective_mass", runs="hpcflow.stats:effective_mass", gives="estimate", version=2
):
    """The mass that gives C(t)/C(t + 1), as `.value`, `.error` and `.tau_int` at each t. NaN where none does."""

    def sketch(self) -> Sketch:
        return _estimate(self._effective())

    @classmethod
    def plot(cls, result: stats.Estimate) -> Plot:
        return Plot(list(_curves(result.value, result.error)), x_label="t", y_label="effective mass")


class Fit(_OfCorrelator, name="stats.fit", runs="hpcflow.stats:fit", gives="fit", version=2):
    """Fit one state: `.mass` with its `.error` and `.tau_int`, `.amplitude`, `.chi2`, `.dof` and `.p_value`.

    It plots as a band over the effective mass.
    """

    window: tuple[Natural, Natural] | None = None
    """The first and the last time. By default T/4 to T/2 for `cosh` and `sinh`, and T/8 to T/4 for `exp`."""
    correlated: bool | None = None
    """`true` weighs by the full covariance, and `false` by its diagonal. By default it is shrunk towards that."""

    def mistakes(self) -> Iterator[Mistake]:
        wrong = list(super().mistakes())
        if not wrong and (shape := self._shape):
            wrong += checked("window", argument_rules.fit_window, shape[-1], self.form, self.window)
            points = 0 if wrong else len(argument_rules.fit_window(shape[-1], self.form, self.window))
            wrong += checked(
                "correlated", argument_rules.check_covariance, self.correlated, shape[0] // self.bin, points
            )
        yield from wrong

    def sketch(self) -> Sketch:
        effective = self._effective()
        each = replace(effective, shape=effective.shape and effective.shape[:-1], axes=effective.axes[:-1])
        parts = dict.fromkeys(("mass", "error", "amplitude", "amplitude_error", "chi2", "p_value", "tau_int"), each)
        parts |= dict.fromkeys(("dof", "first", "last", "samples"), Sketch.number("int64"))
        parts |= {"correlated": Sketch.number("bool"), "effective": effective, "effective_error": effective}
        return Sketch("fit", parts=parts)

    @classmethod
    def plot(cls, result: stats.Fit) -> Plot:
        from hpcflow.stats.resampling import with_errors

        series, ends = list(_curves(result.effective, result.effective_error)), [result.first, result.last - 1]
        for mass, error in zip(np.ravel(result.mass), np.ravel(result.error), strict=True):
            span = np.add(ends, [-0.3, 0.3])
            series.append(Series([mass] * 2, span, [error] * 2, f"m = {with_errors(mass, error)}", "line"))
        return Plot(series, x_label="t", y_label="effective mass")
