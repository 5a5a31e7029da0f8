"""Sources, receivers and snapshots: what goes into the fields at some cells, and what is taken from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Region
from hpcflow.field.field import require_unmasked
from hpcflow.field.file_conventions import decoded
from hpcflow.formula import Expression, parse, suggest
from hpcflow.kernel import to_host
from hpcflow.stencil.frontend.mistakes import settings, whole
from hpcflow.stencil.frontend.statements import STEP, Step
from hpcflow.stencil.frontend.terms import value_of

MAX_POINTS = 1_000_000
_ON_CELL = 1e-9


@dataclass(frozen=True, eq=False)
class Points:
    """Positions in a field. Point `owners[c]` has the share `weights[c]` of the cell `cells[c]`.

    `shape` is () for a single point, and else their number.
    """

    field: int
    shape: tuple[int, ...]
    cells: NDArray[np.int64]
    weights: NDArray[np.float64]
    owners: NDArray[np.int64]

    @classmethod
    def between_cells(cls, field: int, at: object, updated: Region) -> Points:
        """Interpolate linearly along each axis. `at` is a position, a list of them, or {from, to, count}."""
        positions = _positions(at, len(updated))
        rows = positions.reshape(-1, len(updated))
        rows = np.where(abs(rows - rows.round()) < _ON_CELL, rows.round(), rows)
        first, last = ([span.start for span in updated], [span.stop - 1 for span in updated])
        if len(outside := rows[~((rows >= first) & (rows <= last)).all(axis=1)]):
            raise InputError(
                f"the position {outside[0].tolist()} is outside the updated cells, which run from {first} to {last}"
            )
        corners = np.array(list(product((0, 1), repeat=len(updated))))
        cells = np.floor(rows)[:, None] + corners
        weights = (1 - abs(cells - rows[:, None])).prod(axis=2)
        used = weights > 0
        return cls(field, positions.shape[:-1], cells[used].astype(np.int64), weights[used], used.nonzero()[0])

    def interpolate(self, samples: NDArray[Any]) -> NDArray[Any]:
        """The points' values at each step, from their cells'."""
        starts = np.searchsorted(self.owners, np.arange(math.prod(self.shape)))
        values = np.add.reduceat(samples * self.weights, starts, axis=1)
        return values.astype(samples.dtype).reshape(len(samples), *self.shape)


@dataclass(frozen=True, eq=False)
class PointSource:
    """`signal` is a formula of the step number, a number, or an array by step and perhaps by point."""

    points: Points
    signal: Any

    def amounts(self, steps: int, scope: Mapping[str, Any]) -> NDArray[np.float64]:
        """What each cell gains in each step."""
        signal = self.signal
        if isinstance(signal, Expression):
            signal = value_of(signal, {**scope, STEP: np.arange(float(steps))})
        by_step = np.atleast_1d(np.asarray(to_host(signal), np.float64))[:steps]
        by_point = np.broadcast_to(by_step.reshape(len(by_step), -1), (steps, math.prod(self.points.shape)))
        return by_point[:, self.points.owners] * self.points.weights


@dataclass(frozen=True)
class Snapshot:
    """A field, or its slice where `at` has indices: after each `every` steps, or else at the end."""

    field: int
    every: int | None
    at: tuple[int | None, ...]

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(length for length, index in zip(shape, self.at, strict=True) if index is None)


def source(given: object, step: Step, updated: Region, steps: int) -> PointSource:
    found = settings(given, field=None, at=None, signal=None)
    points, signal = Points.between_cells(_field(found, step), found["at"], updated), decoded(found["signal"])
    if isinstance(signal, str):
        signal = parse(signal)
        shape = real_shape(value_of(signal, {**step.scope, STEP: np.zeros(1)}))
        if shape not in ((), (1,)):
            raise InputError("a signal's formula must give one number for each step")
    elif (shape := real_shape(signal)) and (shape[0] < steps or shape[1:] not in ((), points.shape)):
        raise InputError(
            f"the signal has the shape {list(shape)}, but needs a value for each of the {steps} steps, "
            "or a row with one for each point"
        )
    return PointSource(points, signal)


def receiver(given: object, step: Step, updated: Region) -> Points:
    found = settings(given, field=None, at=None)
    return Points.between_cells(_field(found, step), found["at"], updated)


def snapshot(given: object, step: Step, shape: Sequence[int], steps: int | None) -> Snapshot:
    found = settings(given, field=None, every=None, at=[None] * len(shape))
    every, at = found["every"], found["at"]
    if every is not None and whole(every, 1) > (steps or 0):
        raise InputError(f"a snapshot every {every} steps needs 'steps' to be given, as at least that")
    if not isinstance(at, Sequence) or len(at) != len(shape) or None not in at:
        raise InputError(f"'at' needs an index or null for each of the {len(shape)} axes, with one null or more")
    if any(index is not None and whole(index, 0) >= length for index, length in zip(at, shape, strict=True)):
        raise InputError(f"the slice at {list(at)} is outside the shape {list(shape)}")
    return Snapshot(_field(found, step), every, tuple(at))


def real_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a real number or array. What stands for an array that is still to come may have none."""
    require_unmasked(value)
    try:
        array = value if hasattr(value, "dtype") else np.asarray(value)
    except ValueError:
        raise InputError("expected an array, but found rows of different lengths") from None
    if np.dtype(array.dtype or float).kind not in "biuf":
        found = f"an array of {array.dtype}" if array.shape else f"{value!r:.60}"
        raise InputError(f"expected a real number, an array of them or a formula, but found {found}")
    return None if array.shape is None else tuple(array.shape)


def _field(found: Mapping[str, Any], step: Step) -> int:
    fields = step.fields
    if found["field"] is None:
        if (main := step.main_field()) is None:
            raise InputError(f"say which 'field' is meant: {', '.join(fields)}")
        return main
    if found["field"] not in fields:
        raise InputError(f"unknown field '{found['field']}'{suggest(found['field'], fields)}")
    return fields.index(found["field"])


def _positions(at: object, rank: int) -> NDArray[np.float64]:
    if isinstance(at, Mapping):
        line = settings(at, **dict.fromkeys(("from", "to", "count")))
        if whole(line["count"], 1) > MAX_POINTS:
            raise InputError(f"a line has at most {MAX_POINTS:,} points: take snapshots of a slice instead")
        first, last = _positions([line["from"], line["to"]], rank).reshape(2, rank)
        return np.linspace(first, last, line["count"])
    try:
        positions = np.asarray(at, np.float64)
    except (TypeError, ValueError):
        positions = np.empty(0)
    if positions.ndim not in (1, 2) or positions.shape[-1] != rank or not positions.size:
        raise InputError(
            f"'at' is a position of {rank} numbers, a list of positions or {{from, to, count}}, not {at!r:.60}"
        )
    return positions
