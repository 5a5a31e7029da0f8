"""A result over the points of a sweep, in the form that writers and figures take: arrays with labelled dimensions.

This is not an `xarray.Dataset`, for two reasons. A result's parts, shapes and labels may differ from point to point,
which JSON, CSV and figures can show and a Dataset cannot hold. And every output passes through here, so the smallest
JSON file would pay 0.35 s and 70 MB to import xarray.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Field, Region
from hpcflow.ops.core.sketch import parts_of
from hpcflow.workflow.parse.sweeps import Axis
from hpcflow.workflow.records.codec import decode

PIECE_BYTES = 16 << 20
"""How much of a large array is in memory at once on its way to a file."""
_BRIEF = 16
_SMALL_PART = 256
"""The most numbers in an array that describes a record, as an origin does."""


@dataclass(frozen=True)
class LabelledArray:
    """One part of a value at one point."""

    array: Any
    """A NumPy array, or a `Field` whose blocks may still be on disk."""
    dimensions: tuple[tuple[str, Sequence[Any] | None], ...] = ()
    """The name of each dimension, and its labels if it has any."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The small parts of the record that the array belongs to, from `details_of`."""


@dataclass(frozen=True)
class StackedArray:
    """One part at all points of a sweep, seen as a single array that is only ever read in pieces.

    `lengths` are those of the sweep's axes, which come first. `columns` has the part at each point, in row-major order.
    """

    lengths: tuple[int, ...]
    columns: Sequence[LabelledArray]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, array: Any) -> StackedArray:
        return cls((), [LabelledArray(array)], array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lengths, *self.columns[0].array.shape)

    def read(self, region: Region) -> NDArray[Any]:
        """The values in a region, which has a start and a stop on every axis."""
        swept, inner = region[: len(self.lengths)], region[len(self.lengths) :]
        points = np.arange(len(self.columns)).reshape(self.lengths)[swept].reshape(-1)
        out = np.empty((len(points), *(span.stop - span.start for span in inner)), self.dtype)
        for k, point in enumerate(points.tolist()):
            if isinstance(array := self.columns[point].array, Field) and inner:
                for block, there, here in array.full_cut.overlaps(inner):
                    out[k][here] = array.blocks[block][there]
            else:
                out[k] = np.asarray(array)[inner]
        return out.reshape([span.stop - span.start for span in region])

    def piece_shape(self, unit: Sequence[int] | None = None) -> tuple[int, ...]:
        """The largest shape of whole units that fits in `PIECE_BYTES`, filling the last axes first."""
        widths = list(unit or [1] * len(self.shape))
        for axis, length in reversed(list(enumerate(self.shape))):
            units = max(1, PIECE_BYTES // max(1, math.prod(widths) * self.dtype.itemsize))
            widths[axis] = min(widths[axis] * units, length)
            if widths[axis] < length:
                break
        return tuple(widths)

    def pieces(self, unit: Sequence[int] | None = None) -> Iterator[tuple[Region, NDArray[Any]]]:
        """Each piece's region and values. A piece is made of whole units, such as a file's chunks.

        Without a `unit`, the pieces follow each other as they would in a row-major file.
        """
        if 0 not in self.shape:
            axes = zip(self.shape, self.piece_shape(unit), strict=True)
            for region in product(*([slice(k, min(k + step, n)) for k in range(0, n, step)] for n, step in axes)):
                yield region, self.read(region)


@dataclass(frozen=True)
class Table:
    """A value at each point of some axes, in row-major order.

    `facts` comes from the `ResultReader` that read the values, and `missing` names the points that dropped out.
    """

    title: str
    axes: Sequence[Axis]
    values: Sequence[Any]
    facts: Mapping[int, tuple[Any, Mapping[str, Any]]] = field(default_factory=dict)
    missing: Sequence[str] = ()

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def fact(self, value: Any, name: str) -> Any:
        return self.facts[id(value)][1].get(name) if id(value) in self.facts else None

    def columns(self, value: Any) -> dict[str, LabelledArray]:
        """The parts of one point's value, by dotted name. Parts that hold nothing are left out."""
        return {name: replace(column, array=np.asarray(column.array)) for name, column in self._columns(value, ())}

    def stored_columns(self, value: Any) -> dict[str, LabelledArray]:
        """Like `columns`, but a field stays a `Field`, and is not read into memory."""
        return dict(self._columns(value, ()))

    def _columns(self, value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, LabelledArray]]:
        if value is None and path:
            return
        if (parts := parts_of(value)) is None and (array := array_of(value)) is not None:
            names, labels = self.fact(value, "axes") or (), self.fact(value, "labels") or {}
            if len(names) != len(array.shape):
                names = index_names(len(array.shape))
            dimensions = tuple(
                (name, decode(labels[name], str) if len(labels.get(name, ())) == length > 0 else None)
                for name, length in zip(names, array.shape, strict=True)
            )
            yield ".".join(path) or self.title, LabelledArray(array, dimensions, details_of(value))
            return
        if parts is None:
            rows = [parts_of(item) for item in value]
            if rows and all(row is not None and row.keys() == (rows[0] or {}).keys() for row in rows):
                parts = {name: [row[name] for row in rows if row] for name in rows[0] or ()}
            else:
                parts = {str(index): item for index, item in enumerate(value)}
        for name, part in parts.items():
            yield from self._columns(part, (*path, name))

    def stacked(self) -> dict[str, StackedArray]:
        """Each part over all points, with the sweep's axes first."""
        points = [self.stored_columns(value) for value in self.values]
        if any(point.keys() != points[0].keys() for point in points):
            raise InputError(f"the parts of '{self.title}' differ between points; use .json or .csv")
        stacks = {}
        for name in points[0]:
            columns = [point[name] for point in points]
            arrays = [column.array for column in columns]
            dtypes = {array.dtype for array in arrays}
            if len({array.shape for array in arrays}) > 1:
                raise InputError(f"the shapes of '{name}' differ between points; use .json or .csv")
            if len({dtype.kind in "US" for dtype in dtypes}) > 1:
                raise InputError(f"'{name}' is text at some points and a number at others; use .json or .csv")
            if any(dtype.hasobject for dtype in dtypes):
                raise InputError(f"'{name}' holds nothing, or integers beyond 64 bits; use .json or .csv")
            stacks[name] = StackedArray(self.lengths, columns, np.result_type(*dtypes))
        return stacks


def index_names(count: int) -> list[str]:
    """What the dimensions of an array are called when they have no names of their own."""
    return list("ijkl"[:count]) if count <= 4 else [f"i{k}" for k in range(count)]


def array_of(value: Any) -> Any:
    """The value as a NumPy array or a `Field`. None for a list that is ragged, or mixes kinds of things."""
    if isinstance(value, Field):
        return value
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("hpcflow."):
        # A record of ours that wraps one field of the same shape, as a propagator does, is written as that field.
        for part in _fields(value).values():
            if isinstance(part, Field) and part.shape == getattr(value, "shape", None):
                return part
    if not isinstance(value, list | tuple):
        return np.asarray(str(value) if isinstance(value, Path) else value)
    items = [None if parts_of(item) is not None else array_of(item) for item in value]
    if any(item is None for item in items) or len({(x.shape, x.dtype.kind == "U") for x in items if x is not None}) > 1:
        return None
    return np.array([np.asarray(item) for item in items])


def details_of(value: Any) -> dict[str, Any]:
    """The small parts of a record that stands for an array, such as a propagator's origin, as JSON holds them.

    Inner records give dotted names, such as `action.kappa`. Parts that hold nothing are left out.
    """
    is_record = dataclasses.is_dataclass(value) and not isinstance(value, Field)
    return dict(_details(_fields(value), "")) if is_record else {}


def _fields(record: Any) -> dict[str, Any]:
    """A record's fields. One that its class gained after the record was stored is None."""
    return {part.name: getattr(record, part.name, None) for part in dataclasses.fields(record)}


def _details(parts: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, part in parts.items():
        if (inner := parts_of(part)) is not None:
            yield from _details(inner, f"{prefix}{name}.")
        elif part is not None and _is_small(part):
            yield prefix + name, plain(part)


def _is_small(part: Any) -> bool:
    if isinstance(part, list | tuple):
        return all(map(_is_small, part))
    return not hasattr(part, "__array__") or (isinstance(part, np.ndarray | np.generic) and part.size <= _SMALL_PART)


def plain(value: Any) -> Any:
    """The value in JSON's types, in which a complex number is [re, im]."""
    if isinstance(value, str | bool | int | float | None):
        return value
    if (parts := parts_of(value)) is not None:
        return {name: plain(part) for name, part in parts.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, Path):
        return str(value)
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1).tolist()
    return array.tolist() if array.dtype.kind in "biufO" else array.astype(str).tolist()


def brief(value: Any) -> str:
    """A value in a few words. A record with a `__str__` describes itself, and a large array gives only its shape."""
    if dataclasses.is_dataclass(value) and type(value).__str__ is not object.__str__:
        return str(value)
    if (parts := parts_of(value)) is not None:
        return ", ".join(f"{name} {brief(part)}" for name, part in list(parts.items())[:_BRIEF])
    if isinstance(value, float | complex):
        return f"{value.real if abs(value.imag) <= 1e-12 * abs(value) else value:.10g}"
    if hasattr(value, "__array__"):
        if math.prod(value.shape) > _BRIEF:
            return f"an array of shape {list(value.shape)}"
        return brief(np.asarray(value).tolist())
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(brief, value))}]" if len(value) <= _BRIEF else f"a list of {len(value)}"
    if isinstance(value, Path):
        return f"the file {value.name}"
    if isinstance(value, str) and len(value) > 100:
        return f"text of {len(value):,} characters"
    return json.dumps(value, ensure_ascii=False, default=str)
