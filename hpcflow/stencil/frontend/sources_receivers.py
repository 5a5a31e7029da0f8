"""Checks the arguments of sources, receivers and snapshots against the fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError, located
from hpcflow.field import Region
from hpcflow.field.field import require_unmasked
from hpcflow.field.file_conventions import decoded
from hpcflow.formula import parse, suggest
from hpcflow.stencil.frontend.arguments import LineArguments, ReceiverArguments, SnapshotArguments, SourceArguments
from hpcflow.stencil.frontend.injection_sampling import Points, PointSource, Snapshot
from hpcflow.stencil.frontend.statements import STEP, TracedStep
from hpcflow.stencil.frontend.terms import value_of
from hpcflow.validation import validated

MAX_POINTS = 1_000_000


def source(given: SourceArguments, step: TracedStep, updated: Region, steps: int) -> PointSource:
    points, signal = receiver(given, step, updated), decoded(given.signal)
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


def receiver(given: ReceiverArguments, step: TracedStep, updated: Region) -> Points:
    return Points.between_cells(_field(given.field, step), _positions(given.at, len(updated)), updated)


def snapshot(given: SnapshotArguments, step: TracedStep, shape: Sequence[int], steps: int | None) -> Snapshot:
    every, at = given.every, [None] * len(shape) if given.at is None else given.at
    if every is not None and every > (steps or 0):
        raise InputError(f"a snapshot every {every} steps needs 'steps' to be given, as at least that")
    if len(at) != len(shape) or None not in at:
        raise InputError(f"'at' needs an index or null for each of the {len(shape)} axes, with one null or more")
    if any(index is not None and index >= length for index, length in zip(at, shape, strict=True)):
        raise InputError(f"the slice at {list(at)} is outside the shape {list(shape)}")
    return Snapshot(_field(given.field, step), every, tuple(at))


def real_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of a real number or array. It is None for the sketch of an array whose shape is not known yet."""
    require_unmasked(value)
    try:
        array = value if hasattr(value, "dtype") else np.asarray(value)
    except ValueError:
        raise InputError("expected an array, but found rows of different lengths") from None
    if np.dtype(array.dtype or float).kind not in "biuf":
        found = f"an array of {array.dtype}" if array.shape else f"{value!r:.60}"
        raise InputError(f"expected a real number, an array of them or a formula, but found {found}")
    return None if array.shape is None else tuple(array.shape)


def _field(name: str | None, step: TracedStep) -> int:
    """The number of the field with this name, or by default of the one that evolves."""
    fields = step.fields
    if name is None:
        if (main := step.main_field()) is None:
            raise InputError(f"say which 'field' is meant: {', '.join(fields)}")
        return main
    if name not in fields:
        raise InputError(f"unknown field '{name}'{suggest(name, fields)}")
    return fields.index(name)


def _positions(at: object, rank: int) -> NDArray[np.float64]:
    """The positions that `at` gives as one position, a list of them, or a line {from, to, count}."""
    if isinstance(at, Mapping):
        with located("at"):
            line = validated(LineArguments, at)
        if line.count > MAX_POINTS:
            raise InputError(f"a line has at most {MAX_POINTS:,} points: take snapshots of a slice instead")
        first, last = _positions([line.first, line.last], rank).reshape(2, rank)
        return np.linspace(first, last, line.count)
    try:
        positions = np.asarray(at, np.float64)
    except (TypeError, ValueError):
        positions = np.empty(0)
    if positions.ndim not in (1, 2) or positions.shape[-1] != rank or not positions.size:
        raise InputError(
            f"'at' is a position of {rank} numbers, a list of positions or {{from, to, count}}, not {at!r:.60}"
        )
    return positions
