"""What the ops on samples share: their arguments, and how the points of a sweep make samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, ValidationInfo

from hpcflow.errors import Mistake
from hpcflow.ops.core.arguments import Takes, ValidationContext
from hpcflow.ops.core.declaration import Cost, Omitted
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import ENSEMBLE, HasPlannerHooks, Lineage, TakesSamples
from hpcflow.ops.core.sketch import ADAPTIVE_STEP, Sketch
from hpcflow.ops.user_code.file_arguments import items_in
from hpcflow.stats import Samples, argument_rules
from hpcflow.validation import Count, Natural

WITHOUT_ITS_ERROR = "without_its_error"
"""A fact of the sketch of a part such as `$fit.mass`, which is only a number once it is taken from its result."""
_USUAL_SAMPLES = 100
"""What a cost assumes of an estimate, whose samples are not known while planning."""
_Name: TypeAlias = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
"""Text, or a number such as an axis's value."""


class TakesResults(Takes):
    """As `Takes`, for results whose parts keep the names of their axes. `by_name` also allows a mapping of them."""

    def __init__(self, *kinds: str, by_name: bool = False) -> None:
        super().__init__(*kinds)
        self.by_name = by_name

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return super().__get_pydantic_json_schema__(schema, handler) | {
            "x-takes": [*self.kinds, *["mapping"] * self.by_name]
        }

    def _check(self, value: Any, info: ValidationInfo) -> Any:
        check, context = super()._check, ValidationContext.of(info)
        if self.by_name and isinstance(value, dict):
            return {name: _with_axes(check(each, info), context) for name, each in value.items()}
        return _with_axes(check(value, info), context)


def _with_axes(sketch: Sketch, context: ValidationContext) -> Sketch:
    if sketch.parts and sketch.value is not None:
        return replace(sketch, parts={name: _with_axes(part, context) for name, part in sketch.parts.items()})
    planned = context.sketches.get(id(sketch.value))
    return replace(sketch, axes=planned.axes, labels=planned.labels) if planned else sketch


def with_error(one: Sketch) -> Sketch:
    """The sketch of a result's part that has an error."""
    return replace(one, facts={**one.facts, WITHOUT_ITS_ERROR: True})


def estimate_sketch(one: Sketch) -> Sketch:
    """The sketch of a `stats.Estimate` whose value is like `one`."""
    parts = {"value": with_error(one), "error": one, "samples": Sketch.number("int64"), "tau_int": one}
    return Sketch("estimate", parts=parts)


class ChainAxis(NamedTuple):
    """The gathered axis that counts the samples of a chain with several streams."""

    number: int
    is_of_streams: bool


@dataclass(frozen=True)
class SampleInput:
    """An argument that holds samples, or else an estimate, with what the planner knows of it.

    The samples run along the first axis of `over` whose points share no gauge field, and the other axes are averaged.
    Among the axes of one of the `gauge_chains` their order does not count: see `chain_axis`.
    The last `matrix_axes` of `over` are neither: they stay as dimensions of each sample.
    """

    given: Sketch
    lineages: Sequence[Lineage]
    gathered_labels: Mapping[str, Sequence[str]]
    has_gaps: bool
    independent: bool
    gauge_chains: Sequence[tuple[str, ...]]
    matrix_axes: int = 0

    @property
    def is_estimate(self) -> bool:
        return self.given.kind == "estimate"

    @property
    def _gathered(self) -> int:
        return max(1, self.given.gathered - self.matrix_axes)

    @cached_property
    def _fields(self) -> NDArray[Any] | None:
        """The set of gauge fields at each point, on the grid of the gathered axes, if all are known."""
        given, points = self.given, [each.configurations for each in self.lineages]
        if len(points) < 2 or not all(points):
            return None
        lengths = [len(given.labels[name]) for name in given.axes[: given.gathered] if name in given.labels]
        grid = np.array(points, object).reshape(*(lengths[: self._gathered] or [len(points)]), -1)
        return np.bitwise_or.reduce(grid, axis=-1)  # type: ignore[no-any-return]

    @cached_property
    def _numbered_fields(self) -> NDArray[np.intp] | None:
        """A number for each point's configuration, unless the points are promised to be independent."""
        if self.independent or self._fields is None:
            return None
        numbers = dict[frozenset[str], int]()
        return np.reshape([numbers.setdefault(each, len(numbers)) for each in self._fields.flat], self._fields.shape)

    @cached_property
    def _separate_axes(self) -> dict[int, int]:
        """The length of each gathered axis whose points share no gauge field."""
        if (grid := self._numbered_fields) is None:
            return {}
        return {
            axis: length
            for axis, length in enumerate(grid.shape)
            if length > 1 and sum(len(np.unique(along)) for along in np.moveaxis(grid, axis, 0)) == grid.max() + 1
        }

    @cached_property
    def chain_axis(self) -> ChainAxis | None:
        """Which axis counts samples, if both the points and the streams of a chain are gathered.

        Either gives a sound error: the streams' means are independent, and their mean at each point is a series with
        the chain's autocorrelation. The longer axis gives the more precise one.
        """
        separate = {name: axis for axis, name in enumerate(self.given.axes) if axis in self._separate_axes}
        for *streams, along in self.gauge_chains:
            if along in separate and (others := [separate[name] for name in streams if name in separate]):
                longest = max([separate[along], *others], key=self._separate_axes.__getitem__)
                return ChainAxis(longest, longest in others)
        return None

    @cached_property
    def _grouping(self) -> tuple[int, NDArray[np.intp] | None]:
        """How the gathered points make samples.

        It is the axis that counts samples, with None. If no axis does, the second item numbers the configuration of
        each point, and the points of one configuration make one sample.
        """
        if self.chain_axis is not None:
            return self.chain_axis.number, None
        if self._numbered_fields is None or self._separate_axes:
            return min(self._separate_axes, default=0), None
        return 0, self._numbered_fields.ravel()

    def _field_labels(self) -> list[str] | None:
        """The gauge field of each sample, if each has exactly one of its own."""
        (axis, configurations), fields = self._grouping, self._fields
        if fields is None:
            return None
        if configurations is None:
            samples = [frozenset[str]().union(*np.ravel(along)) for along in np.moveaxis(fields, axis, 0)]
        else:
            samples = list(dict.fromkeys(fields.flat))
        common = frozenset.intersection(*samples)
        if any(len(each - common) != 1 for each in samples):
            return None
        labels = [min(each - common) for each in samples]
        if len(set(labels)) < len(labels) or any(label.startswith(ENSEMBLE) for label in labels):
            return None
        return labels

    @property
    def shape(self) -> tuple[int, ...] | None:
        """The shape of the samples, after the points within each are averaged. An estimate counts as no samples."""
        if self.is_estimate:
            return None if (inner := self.one().shape) is None else (0, *inner)
        (axis, configurations), shape = self._grouping, self.given.shape
        if not shape:
            return shape
        count = shape[axis] if configurations is None else int(configurations.max()) + 1
        return (count, *shape[self._gathered :])

    @property
    def has_one_configuration(self) -> bool:
        return (configurations := self._grouping[1]) is not None and not configurations.any()

    @property
    def joins_adaptive_flows(self) -> bool:
        """Whether the samples, gathered or listed, are the values of adaptive flows at each of their steps."""
        if self.given.gathered:
            return ADAPTIVE_STEP in self.given.axes
        return any(isinstance(each, Sketch) and ADAPTIVE_STEP in each.axes for each in items_in(self.given.value))

    def one(self, dtype: str = "float64") -> Sketch:
        """The sketch of one sample."""
        if self.is_estimate:
            value = (self.given.parts or {}).get("value", Sketch())
            return Sketch("array", value.shape, dtype, axes=value.axes, labels=value.labels)
        axes, shape = self.given.axes[self._gathered :], self.shape
        labels = {name: values for name, values in self.given.labels.items() if name in axes}
        return Sketch("array", shape and shape[1:], dtype, axes=axes, labels=labels)

    def mistakes(self, bin: int, needs_error: bool) -> Iterator[Mistake]:
        if needs_error and self.has_one_configuration:
            yield Mistake(
                "all of these samples come from the same gauge fields, so their spread is not the ensemble's error: "
                "gather the configurations with `over`, or for the noise on one field write `independent: true`"
            )
        elif self.given.gathered and "," in self.given.axes[0]:
            yield Mistake(
                "with allow_missing the axes of `over` run together, and correlated points would count as independent: "
                "average the other axes in an earlier stats.mean step, and gather only the samples here"
            )
        elif self.shape is not None and not self.is_estimate and not self.has_one_configuration:
            yield from checked(None, argument_rules.count_bins, self.shape, bin)

    def samples(self, values: Any) -> Any:
        """The argument's value as the functions of `hpcflow.stats` take it."""
        if self.is_estimate:
            return values
        (axis, configurations), labels = self._grouping, None
        if self.given.gathered and configurations is None:
            points = self.gathered_labels.get(self.given.axes[axis], ())
            # The number of a stream must not be paired with that of a point along the chain.
            counts_streams = self.chain_axis is not None and self.chain_axis.is_of_streams
            labels = points if 0 < len(points) == len(set(points)) and not counts_streams else None
        return Samples(values, self._gathered, axis, configurations, labels, self._field_labels(), self.has_gaps)


class Resampled(TakesSamples, HasPlannerHooks):
    """An op on samples. Its implementation gets them as `stats.Samples`."""

    argument: ClassVar[str] = "correlator"
    needs_error: ClassVar[bool] = True
    """Whether samples that all come from one gauge field are refused."""
    later_arguments: ClassVar[tuple[str, ...]] = ("ensemble", "method", "resamples", "seed")
    """The arguments that count in the key only if they differ from their defaults, so that earlier keys stand."""
    seconds_per_number: ClassVar[float] = 1e-7
    """The rough time that one core takes for each number of the samples."""

    bin: Count = 1
    """How many consecutive samples to average first. Errors allow for autocorrelation without it."""
    independent: bool = False
    """A promise that the points of the first axis are independent, even where they come from one gauge field."""
    ensemble: _Name | None = None
    """A name for the samples' ensemble. Results whose names differ are independent. Gauge fields need none."""
    method: Literal["jackknife", "bootstrap"] = "jackknife"
    """How the error is found. Both allow for autocorrelation."""
    resamples: Count = argument_rules.RESAMPLES
    """How many resamples the bootstrap draws."""
    seed: Natural = 0
    """The seed of the bootstrap."""

    def as_earlier_version(self) -> tuple[int, Mapping[str, Any]]:
        fields = type(self).model_fields
        unused = [name for name in self.later_arguments if getattr(self, name) == fields[name].default]
        # The other arguments' keys do not say which axis a chain runs along, and the errors depend on that.
        axes = {name: each.chain_axis for name, each in self.inputs.items() if each.chain_axis is not None}
        return self.declared.version, {**dict.fromkeys(unused, Omitted()), "chain_axes": axes or Omitted()}

    @property
    def _given(self) -> Sketch | dict[str, Sketch]:
        fields = type(self).model_fields.items()
        [given] = (getattr(self, name) for name, field in fields if (field.alias or name) == self.argument)
        return given  # type: ignore[no-any-return]

    @property
    def inputs(self) -> dict[str, SampleInput]:
        """The `argument`'s entries by name. If it is no mapping, the one name is empty."""
        return self._inputs

    @cached_property
    def _inputs(self) -> dict[str, SampleInput]:
        # Pydantic would pass a cached value with a public name to the implementation, as if it were an argument.
        named = self._given if isinstance(self._given, dict) else {"": self._given}
        known = self._gathered_labels, self._has_gaps, self.independent, self._gauge_chains
        return {
            name: self._input(SampleInput(each, self._lineages.get(name, ()), *known)) for name, each in named.items()
        }

    def _input(self, found: SampleInput) -> SampleInput:
        """An op's own reading of one entry."""
        return found

    def place(self, name: str) -> tuple[str, ...]:
        """Where a mistake in one entry is reported."""
        return (self.argument, name) if name else (self.argument,)

    def mistakes(self) -> Iterator[Mistake]:
        yield from checked(None, argument_rules.check_method, self.method, self.resamples, self.seed)
        for name, each in self.inputs.items():
            if each.joins_adaptive_flows:
                yield Mistake(
                    "each of these flows chooses its own times, so their steps cannot be averaged: give qcd.flow a "
                    "fixed `step`, or take the last value with [-1], or the mean t^2 E from qcd.scales",
                    self.place(name),
                )
            else:
                yield from (mistake.under(*self.place(name)) for mistake in self._input_mistakes(each))

    def _input_mistakes(self, entry: SampleInput) -> Iterator[Mistake]:
        return entry.mistakes(self.bin, self.needs_error)

    def cost(self, workers: int) -> Cost:
        shapes = [shape for each in self.inputs.values() if (shape := each.shape)]
        drawn = self.resamples * (self.method == "bootstrap")
        numbers = sum(((shape[0] or _USUAL_SAMPLES) + drawn) * math.prod(shape[1:]) for shape in shapes)
        return replace(super().cost(workers), seconds=numbers * self.seconds_per_number)

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        values = given[self.argument] if isinstance(self._given, dict) else {"": given[self.argument]}
        samples = {name: each.samples(values[name]) for name, each in self.inputs.items()}
        return given | {self.argument: samples.get("", samples)}
