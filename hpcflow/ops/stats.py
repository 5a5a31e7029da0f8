"""Means, effective masses and fits, with jackknife errors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from hpcflow.ops.arguments import Array, Count, Natural
from hpcflow.ops.checking import checked
from hpcflow.ops.declaration import Mistake, Op
from hpcflow.ops.plots import Plot, Series
from hpcflow.ops.sketch import Sketch
from hpcflow.stats import rules

if TYPE_CHECKING:
    from hpcflow import stats


class _Resampled(Op):
    """The first axis of `over` counts independent samples. Any further ones are averaged within each sample."""

    argument: ClassVar[str] = "correlator"

    bin: Count = 1
    """How many consecutive samples make one bin. Raise it until the error stops growing."""

    @property
    def _given(self) -> Sketch:
        given: Sketch = getattr(self, self.argument)
        return given

    @property
    def _shape(self) -> tuple[int, ...] | None:
        """The samples' shape, after the further axes of `over` are averaged."""
        shape = self._given.shape
        return shape and shape[:1] + shape[max(1, self._given.gathered) :]

    def _one(self, dtype: str = "float64") -> Sketch:
        """The outline of one sample."""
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
        elif self._shape is not None:
            yield from checked(self.argument, rules.count_bins, self._shape, self.bin)

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        if self._given.gathered > 1:
            given[self.argument] = np.mean(given[self.argument], axis=tuple(range(1, self._given.gathered)))
        return given


def _estimate(one: Sketch) -> Sketch:
    return Sketch("estimate", parts={"value": one, "error": one, "samples": Sketch.number("int64")})


def _curves(values: Any, errors: Any) -> Iterator[Series]:
    for index in np.ndindex(np.shape(values)[:-1]):
        yield Series(values[index], error=errors[index], label=str(list(index)) if index else "")


class Mean(_Resampled, name="stats.mean", runs="hpcflow.stats:mean", gives="estimate"):
    """The mean over samples as `.value`, with its jackknife `.error`.

    The first axis of `over` counts independent samples, and further ones are averaged within each sample, as in
    `over: [cfg, source]`. Without `over`, the samples run along the first dimension.
    """

    argument: ClassVar[str] = "values"

    values: Array
    """Numbers or arrays, real or complex."""

    def sketch(self) -> Sketch:
        return _estimate(self._one("complex128" if "complex" in (self.values.dtype or "") else "float64"))


class _OfCorrelator(_Resampled):
    correlator: Array
    """C(t), with time as its last dimension. Its real part counts, and each momentum or channel is taken alone."""
    form: Literal["cosh", "exp"] = "cosh"
    """`cosh` for mesons, which folds C(t) and C(T - t) together, or `exp` for baryons and open boundaries."""

    def mistakes(self) -> Iterator[Mistake]:
        wrong = [] if self._shape is None else list(checked("correlator", rules.count_times, self._shape, self.form))
        yield from wrong or super().mistakes()

    def _effective(self) -> Sketch:
        one = self._one()
        shape = one.shape and (*one.shape[:-1], one.shape[-1] // 2 if self.form == "cosh" else one.shape[-1] - 1)
        return replace(one, shape=shape, axes=one.axes or ("t",) * (len(shape or ()) == 1))


class EffectiveMass(_OfCorrelator, name="stats.effective_mass", runs="hpcflow.stats:effective_mass", gives="estimate"):
    """The mass that gives C(t)/C(t + 1), as `.value` and jackknife `.error` at each t. NaN where none does."""

    def sketch(self) -> Sketch:
        return _estimate(self._effective())

    @classmethod
    def plot(cls, result: stats.Estimate) -> Plot:
        return Plot(list(_curves(result.value, result.error)), x_label="t", y_label="effective mass")


class Fit(_OfCorrelator, name="stats.fit", runs="hpcflow.stats:fit", gives="fit"):
    """Fit one state: `.mass` and `.error`, `.amplitude`, `.chi2`, `.dof` and `.p_value`.

    It plots as a band over the effective mass.
    """

    window: tuple[Natural, Natural] | None = None
    """The first and the last time. By default T/4 to T/2 for `cosh`, and T/8 to T/4 for `exp`."""
    correlated: bool | None = None
    """Whether to weigh by the full covariance. By default it is, if there are three bins for each time."""

    def mistakes(self) -> Iterator[Mistake]:
        wrong = list(super().mistakes())
        if not wrong and (shape := self._shape):
            wrong += checked("window", rules.fit_window, shape[-1], self.form, self.window)
            points = 0 if wrong else len(rules.fit_window(shape[-1], self.form, self.window))
            wrong += checked("correlated", rules.is_correlated, self.correlated, shape[0] // self.bin, points)
        yield from wrong

    def sketch(self) -> Sketch:
        effective = self._effective()
        each = replace(effective, shape=effective.shape and effective.shape[:-1], axes=effective.axes[:-1])
        parts = dict.fromkeys(("mass", "error", "amplitude", "amplitude_error", "chi2", "p_value"), each)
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
