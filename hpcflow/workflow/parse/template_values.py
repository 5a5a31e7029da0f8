"""Evaluates a template at one point of the sweep. Steps' results are sketches while planning, and real in a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypeVar

from hpcflow import formula
from hpcflow.errors import InputError
from hpcflow.ops import Sketch, sketch_of
from hpcflow.ops.core.arguments import CommandLineText, GlobMatch, TextWithPaths
from hpcflow.ops.core.sketch import ADAPTIVE_STEP
from hpcflow.ops.user_code.file_arguments import items_in
from hpcflow.workflow.parse.arithmetic import chosen, compute, names_used_stepwise
from hpcflow.workflow.parse.sweeps import Axis, grid_indices
from hpcflow.workflow.parse.templates import (
    Arithmetic,
    Broken,
    Container,
    Gather,
    Pick,
    Previous,
    Reference,
    Template,
    TextTemplate,
    references,
)
from hpcflow.yaml_document import Spelled, unspelled

T = TypeVar("T")

MAX_TEXT = 1_000_000

Point: TypeAlias = Mapping[str, int]
"""For each axis's name, an index along that axis."""


class Unresolved(InputError):
    """A template has no value. An empty message means that the cause has been reported already."""


@dataclass
class Resolver:
    """Call it with a template and a point to get the template's value there."""

    params: Mapping[str, Any]
    axes: Mapping[str, Axis]
    fetch: Callable[[Reference, Point, Resolver], Any]
    """Gives a step's result, or its sketch. It may read `local` and `gather_index` to learn how the result is used."""
    hasher: Callable[[Any], str]
    """Hashes a value that is computed from sketches, which gives that value an identity in keys."""
    kept: Sequence[tuple[int, ...]] | None = None
    """The points to gather, if `allow_missing` let some drop out. None stands for all."""
    local: bool = False
    """Whether the value is needed in this process, as for arithmetic, so that its fields must leave the workers."""
    gather_index: tuple[int, ...] | None = None
    """While a `Gather` is evaluated, the point of its axes that is being fetched."""
    sketches: dict[int, Sketch] = field(default_factory=dict)
    """The names and labels of the axes of values, by each value's `id`."""

    def __call__(self, template: Any, point: Point) -> Any:
        if not isinstance(template, Template):
            return template
        try:
            match template:
                case Reference(name=name) if name in self.axes or name in self.params:
                    whole = self.axes[name].typed[point[name]] if name in self.axes else self.params[name]
                    value = part_of(whole, template.parts, name)
                    return value if template.spelled else unspelled(value)
                case Reference():
                    return self.fetch(template, point, self)
                case Container(items=dict() as items):
                    return {name: self(item, point) for name, item in items.items()}
                case Container():
                    return [self(item, point) for item in template.items]
                case Pick():
                    at = {name: self(value, point) for name, value in template.at.items()}
                    axes = valid_axes([self.axes[name] for name in at])
                    return self(template.value, {**point, **{axis.name: axis.find(at[axis.name]) for axis in axes}})
                case Previous(along=axis) if axis in self.axes:
                    before = {**point, axis: point[axis] - 1}
                    return self(template.value, before) if point[axis] else self(template.first, point)
                case Arithmetic():
                    return self._arithmetic(template, self._locally(template.references, point))
                case TextTemplate():
                    return self._text(template, self._locally(template.pieces, point))
                case Gather():
                    return self._gather(template, point)
            raise Unresolved("")
        except Unresolved:
            raise
        except InputError as error:
            raise Unresolved(str(error), template.place, template.offset + error.offset) from None

    def _locally(self, templates: Sequence[Any], point: Point) -> list[Any]:
        before, self.local = self.local, True
        try:
            return [self(template, point) for template in templates]
        finally:
            self.local = before

    def _arithmetic(self, template: Arithmetic, typed: list[Any]) -> Any:
        values = [unspelled(item) if r.spelled else item for r, item in zip(template.references, typed, strict=True)]
        dotted = [".".join((reference.name, *reference.parts)) for reference in template.references]
        if any(map(is_pending, values)):
            known = [sketch_of(value) for value in values]
            for reference, sketch in zip(template.references, known, strict=True):
                if sketch.kind == "record":
                    raise InputError(f"'{reference.name}' has parts; name one of {', '.join(sketch.parts or ())}")
            shape = () if all(sketch.shape == () for sketch in known) else None
            listed = any(getattr(node, "operator", "") == "list" for node in formula.walk(template.expression))
            origin = self.hasher([repr(template.expression), typed])
            widest = max(known, key=lambda sketch: len(sketch.axes))
            stepwise = names_used_stepwise(template.expression)
            adaptive = _adaptive_axis([sketch for name, sketch in zip(dotted, known, strict=True) if name in stepwise])
            return replace(
                widest,
                axes=adaptive + tuple(axis for axis in widest.axes if axis != ADAPTIVE_STEP),
                kind="any" if shape is None or listed else "array",
                shape=None if listed else shape,
                dtype=None,
                parts=None,
                value=None,
                origin=origin,
            )
        names = dict(zip(dotted, map(_operand, values), strict=True))
        result = compute(template.expression, names)
        if any(reference.spelled for reference in template.references):
            item = chosen(template.expression, names, dict(zip(dotted, typed, strict=True)))
            if _lost_spelling(item, result):
                return item
        return result

    def _text(self, template: TextTemplate, values: list[Any]) -> Any:
        if any(map(is_pending, values)):
            return Sketch("text", origin=self.hasher([template.formats, values]))
        pieces = []
        for value, spec in zip(values, template.formats, strict=True):
            if (found := sketch_of(value)).kind not in ("text", "file") and found.shape != ():
                raise InputError(f"text is built from numbers and text, but found {found}")
            try:
                pieces.append(str(value).lower() if isinstance(value, bool) else format(_operand(value), spec))
            except (TypeError, ValueError, OverflowError) as error:
                raise InputError(f"cannot write {value!r:.40} in the format '{spec}': {error}") from None
        if sum(map(len, pieces)) > MAX_TEXT:
            raise InputError(f"a text has at most {MAX_TEXT:,} characters")
        first = next((value for value in values if value != ""), None)
        if isinstance(first, CommandLineText):
            return CommandLineText("".join(pieces))
        if paths := tuple(value.path for value in values if isinstance(value, GlobMatch)):
            (text := TextWithPaths("".join(pieces))).paths = paths
            return text
        return "".join(pieces)

    def _gather(self, template: Gather, point: Point) -> Any:
        axes = valid_axes([self.axes[name] for name in template.axes])
        values = []
        for self.gather_index in grid_indices(axes) if self.kept is None else self.kept:  # noqa: B020
            values += self._locally(
                [template.value], {**point, **dict(zip(template.axes, self.gather_index, strict=True))}
            )
        self.gather_index = None
        lengths = tuple(map(len, axes)) if self.kept is None else (len(values),)
        names = template.axes if self.kept is None else (",".join(template.axes),)
        labels = {axis.name: axis.values for axis in axes if self.kept is None}
        outer = Sketch(axes=names, labels=labels, gathered=len(lengths))
        if is_pending(values[0]):
            return _stacked_sketch(values, lengths, replace(outer, origin=self.hasher([lengths, values])))
        stacked, inner = stack(values, lengths), self.sketches.get(id(values[0]), Sketch())
        as_typed = all(r.spelled and (r.name in self.axes or r.name in self.params) for r in references(template))
        if as_typed and _lost_spelling(values, stacked):
            stacked = nest(values, lengths)
        self.sketches[id(stacked)] = replace(
            outer, axes=names + inner.axes, labels={**labels, **inner.labels}, value=stacked
        )
        return stacked


def valid_axes(axes: Sequence[Axis]) -> Sequence[Axis]:
    """Return the axes, or raise a silent `Unresolved` if a mistake in one of them has been reported."""
    if any(isinstance(axis.values[0], Broken) for axis in axes):
        raise Unresolved("")
    return axes


def is_pending(value: Any) -> bool:
    """Whether a value holds a sketch, and so is not known until some step has run."""
    if isinstance(value, dict | list):
        return any(map(is_pending, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Sketch)


def _lost_spelling(typed: Any, computed: Any) -> bool:
    """Whether numbers lost their spelling on their way through an array, as the 1 in [1, 2.5] does."""
    numbers = items_in(computed.tolist() if hasattr(computed, "tolist") else computed)
    return any(
        isinstance(before, Spelled | int) and str(before) != str(after)
        for before, after in zip(items_in(typed), numbers, strict=False)
    )


def _operand(value: Any) -> Any:
    """A value as formulas take it: a list of numbers becomes an array."""
    if hasattr(value, "__array__") or (isinstance(value, list | tuple) and sketch_of(value).kind == "array"):
        import numpy as np

        # `stack` keeps large integers as Python's own, so that arithmetic on them stays exact.
        exact = isinstance(value, list | tuple) and sketch_of(value).dtype == "int64"
        array = stack(list(value), (len(value),)) if exact else np.asarray(value)
        return array.item() if array.ndim == 0 else array
    return value


def _adaptive_axis(values: list[Any]) -> tuple[str, ...]:
    """The axis of an adaptive flow's steps, if any value has it. It is known even where no shape is."""
    sketches = (each for each in items_in(values) if isinstance(each, Sketch))
    return (ADAPTIVE_STEP,) * any(ADAPTIVE_STEP in each.axes for each in sketches)


def _stacked_sketch(values: list[Any], lengths: tuple[int, ...], outer: Sketch) -> Sketch:
    items = [sketch_of(value) for value in values]
    first = items[0]
    if first.kind in ("text", "file", "record", "list"):
        return replace(outer, kind="list")
    if first.shape is None or any(item.shape != first.shape for item in items):
        kind = "array" if first.kind == "array" and first.shape is None else "any"
        return replace(outer, kind=kind, axes=outer.axes + _adaptive_axis(values))
    dtype = first.dtype if all(item.dtype == first.dtype for item in items) else None
    axes, labels = outer.axes + first.axes, {**outer.labels, **first.labels}
    return replace(outer, kind="array", shape=lengths + first.shape, dtype=dtype, axes=axes, labels=labels)


def stack(values: list[Any], lengths: tuple[int, ...]) -> Any:
    """Join values in row-major order into one array, or into nested lists if their shapes differ."""
    items = [sketch_of(value) for value in values]
    if items[0].shape is None or any(item.shape != items[0].shape for item in items):
        return nest(values, lengths)
    import numpy as np

    # Sums and products of large integers would wrap around silently in 64 bits.
    huge = all(isinstance(value, int) for value in values) and max(map(abs, values)) >= 2**31
    arrays = [np.asarray(value) if hasattr(value, "__array__") else value for value in values]
    return np.array(arrays, object if huge else None).reshape(lengths + items[0].shape)


def nest(values: list[Any], lengths: tuple[int, ...]) -> Any:
    """Fold a flat list into nested lists of these lengths."""
    for length in reversed(lengths):
        values = [values[start : start + length] for start in range(0, len(values), length)]
    return values[0]


def descend(parts: Mapping[str, T], words: tuple[str, ...], owner: str) -> tuple[T, tuple[str, ...]]:
    """Take one step along a dotted reference: return the part that its first words name, and the remaining words.

    A part's own name may hold dots, as a file's does, so the longest name that matches is taken.
    """
    for count in range(len(words), 0, -1):
        if (name := ".".join(words[:count])) in parts:
            return parts[name], words[count:]
    raise InputError(f"'{owner}' has no part '{words[0]}'{formula.suggest('.'.join(words), parts)}")


def part_of(value: Any, words: tuple[str, ...], owner: str) -> Any:
    """A part of a param, of an axis's value or of a sketch."""
    if isinstance(value, Broken):
        raise Unresolved("")
    while words:
        parts: Mapping[str, Any] = value if isinstance(value, Mapping) else {}
        if isinstance(value, GlobMatch):
            parts = value.captures
        elif isinstance(value, list):
            parts = {str(index): item for index, item in enumerate(value)}
        elif isinstance(value, Sketch):
            if value.parts is None and value.kind not in ("array", "text", "file"):
                return Sketch()
            parts = value.parts or {}
        value, words = descend(parts, words, owner)
    return value
