"""Fields that carry a shadow, and the jobs that update it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.halo.boundary import Boundary, BoundaryLike, as_boundary
from hpcflow.halo.schedule import Schedule
from hpcflow.halo.shadow import Shadow, Widths, WidthsLike, as_widths
from hpcflow.program import Job, Phase, Program, Run, as_field, job, read


@dataclass(frozen=True, eq=False)
class Shadowed:
    """`padded` has the blocks side by side, each inside its shadow of these `widths`.

    As an array it is the whole with the shadow around that, as `numpy.pad` gives it.
    """

    padded: Field
    widths: Widths

    @property
    def shadow(self) -> Shadow:
        sides = zip(self.padded.distribution.chunks, self.widths, strict=True)
        return Shadow(Distribution(tuple(tuple(n - sum(pair) for n in chunks) for chunks, pair in sides)), self.widths)

    @property
    def shape(self) -> tuple[int, ...]:
        sides = zip(self.shadow.distribution.shape, self.widths, strict=True)
        return (*(length + sum(pair) for length, pair in sides), *self.padded.cell)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.padded.dtype

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        whole = np.array(self.padded, dtype, copy=copy)
        for axis, (edges, (lower, upper)) in enumerate(zip(self.padded.distribution.edges, self.widths, strict=True)):
            inner = [index for edge in edges[1:-1] for index in range(edge - upper, edge + lower)]
            whole = np.delete(whole, inner, axis) if inner else whole
        return whole


@job
def pad(array: Any, shadow: WidthsLike, blocks: Sequence[int] | Distribution | None = None) -> Job[Shadowed]:
    """An array or a field with a shadow of zeros. `blocks` cuts it anew, by a count for each axis."""
    return (yield from _padded(array, shadow, blocks, lambda _: ()))


def _padded(
    array: Any,
    shadow: WidthsLike,
    blocks: Sequence[int] | Distribution | None,
    then: Callable[[Shadow], Sequence[Phase]],
) -> Job[Shadowed]:
    field = yield from as_field.job(array)
    if blocks is not None:
        cut = blocks if isinstance(blocks, Distribution) else Distribution.even(field.distribution.shape, blocks)
        field = yield from as_field.job(array if isinstance(array, np.ndarray) else field, cut)
    layout = Shadow(field.distribution, shadow)
    sides = zip(field.distribution.chunks, layout.widths, strict=True)
    padded = Distribution(tuple(tuple(n + sum(pair) for n in chunks) for chunks, pair in sides))
    phases = [Run(layout.pad, read("plain"), makes="x"), *then(layout)]
    outcome = yield Program("pad", len(field.blocks), phases, {"plain": field.blocks}, ["x"])
    return Shadowed(replace(field, distribution=padded, blocks=outcome.outputs["x"]), layout.widths)


@job
def crop(field: Shadowed) -> Job[Field]:
    """The field without its shadow."""
    _require_shadow(field)
    made = yield from _run("crop", field.padded, [Run(field.shadow.crop, read("x"), makes="x")])
    return replace(made, distribution=field.shadow.distribution)


@job
def reflect(
    array: Any,
    shadow: WidthsLike | None = None,
    *,
    width: WidthsLike | None = None,
    periodic: bool | Sequence[bool] = False,
    boundary: BoundaryLike = None,
    orthogonal: bool = False,
    blocks: Sequence[int] | Distribution | None = None,
) -> Job[Shadowed]:
    """A field whose shadow holds its owners' values, as `Schedule` describes.

    With `shadow`, and perhaps `blocks`, the array is padded first. Without, it must be `Shadowed` already.
    """
    if shadow is None and (blocks is not None or not isinstance(array, Shadowed)):
        raise InputError("say how wide the shadow is to be, as in reflect(array, shadow=1)")

    def reflecting(layout: Shadow) -> Sequence[Phase]:
        return _schedule_for(layout, width, periodic, boundary, orthogonal).phases("x")

    if shadow is not None:
        return (yield from _padded(array, shadow, blocks, reflecting))
    field: Shadowed = array
    phases = reflecting(field.shadow)
    return replace(field, padded=(yield from _run("reflect", field.padded, phases))) if phases else field


@job
def reduce_shadow(
    field: Shadowed,
    *,
    width: WidthsLike | None = None,
    periodic: bool | Sequence[bool] = False,
    boundary: BoundaryLike = None,
    orthogonal: bool = False,
) -> Job[Shadowed]:
    """Add each shadow cell to the cell that `reflect` would copy into it. The shadow keeps its values."""
    _require_shadow(field)
    exchange = _schedule_for(field.shadow, width, periodic, boundary, orthogonal).reduction("x")
    if not exchange:
        return field
    return replace(field, padded=(yield from _run("reduce_shadow", field.padded, exchange.phases)))


def check_request(
    rank: int, shadow: WidthsLike, width: WidthsLike | None, periodic: bool | Sequence[bool], boundary: BoundaryLike
) -> None:
    """Refuse what `reflect` would, without an array."""
    Schedule(Shadow(Distribution.even([1] * rank), shadow), width, _with_periodic(boundary, periodic, rank))


def _require_shadow(field: object) -> None:
    if not isinstance(field, Shadowed):
        raise InputError(f"expected a field with a shadow, from pad or reflect, but found a {type(field).__name__}")


def _with_periodic(boundary: BoundaryLike, periodic: bool | Sequence[bool], rank: int) -> Boundary:
    """The boundary, but periodic on the axes that are marked."""
    marks = list(periodic) if isinstance(periodic, Sequence) else [periodic] * rank
    if len(marks) != rank or any(mark not in (True, False) for mark in marks):
        raise InputError(f"'periodic' is true, false or a list of {rank} of those, not {periodic}")
    rules = as_boundary(boundary, rank)
    return tuple(("periodic", "periodic") if mark else pair for mark, pair in zip(marks, rules, strict=True))


_schedule = lru_cache(32)(Schedule)


def _schedule_for(
    shadow: Shadow, width: WidthsLike | None, periodic: bool | Sequence[bool], boundary: BoundaryLike, orthogonal: bool
) -> Schedule:
    rank = len(shadow.widths)
    widths = None if width is None else as_widths(width, rank)
    return _schedule(shadow, widths, _with_periodic(boundary, periodic, rank), orthogonal)


def _run(name: str, field: Field, phases: Sequence[Phase]) -> Job[Field]:
    outcome = yield Program(name, len(field.blocks), phases, {"x": field.blocks}, ["x"])
    return replace(field, blocks=outcome.outputs["x"])
