"""A value at every point of some axes, as writers and figures want it: named arrays with labelled dimensions."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.ops.sketch import parts_of
from hpcflow.workflow.codec import decode
from hpcflow.workflow.sweeps import Axis

PIECE_BYTES = 64 << 20
_BRIEF = 16


@dataclass(frozen=True)
class Column:
    """One part of a value, as an array. `dimensions` has the name and the labels, if any, of each of its own."""

    array: NDArray[Any]
    dimensions: tuple[tuple[str, Sequence[Any] | None], ...]


@dataclass(frozen=True)
class Stack:
    """An array or a field for each point of a grid of these `lengths`, as one array that is never built whole."""

    lengths: tuple[int, ...]
    arrays: Sequence[Any]
    dtype: np.dtype[Any]
    dimensions: tuple[tuple[str, Sequence[Any] | None], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lengths, *self.arrays[0].shape)

    def pieces(self) -> Iterator[tuple[tuple[Any, ...], NDArray[Any]]]:
        """Consecutive stretches in row-major order, each with its index."""
        if math.prod(self.shape) * self.dtype.itemsize <= PIECE_BYTES or not self.arrays[0].shape:
            yield (...,), np.array([np.asarray(array) for array in self.arrays], self.dtype).reshape(self.shape)
            return
        length, *rest = self.arrays[0].shape
        step = max(1, PIECE_BYTES // (math.prod(rest) * self.dtype.itemsize))
        for point, array in zip(np.ndindex(self.lengths), self.arrays, strict=True):
            field = array if isinstance(array, Field) and array.distribution.shape else Field.from_numpy(array)
            for start in range(0, length, step):
                rows = slice(start, min(start + step, length))
                piece = np.empty((rows.stop - start, *rest), self.dtype)
                region = (rows, *(slice(0, extent) for extent in field.distribution.shape[1:]))
                for block, there, here in field.distribution.overlaps(region):
                    piece[here] = field.blocks[block][there]
                yield (*point, rows), piece


@dataclass(frozen=True)
class Table:
    """`values` are in row-major order over `axes`. `facts` is a `Reader`'s, and `missing` names dropped points."""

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

    def columns(self, value: Any) -> dict[str, Column]:
        """The parts of one point's value, by dotted name. Parts that hold nothing are left out."""
        return dict(self._columns(value, ()))

    def _columns(self, value: Any, path: tuple[str, ...], gathered: bool = True) -> Iterator[tuple[str, Column]]:
        if value is None and path:
            return
        if (parts := parts_of(value)) is None and (array := _as_array(value, gathered)) is not None:
            names, labels = self.fact(value, "axes") or (), self.fact(value, "labels") or {}
            if len(names) != len(array.shape):
                names = ["ijkl"[k] if len(array.shape) <= 4 else f"i{k}" for k in range(len(array.shape))]
            dimensions = tuple(
                (name, decode(labels[name], str) if len(labels.get(name, ())) == length > 0 else None)
                for name, length in zip(names, array.shape, strict=True)
            )
            yield ".".join(path) or self.title, Column(array, dimensions)
            return
        if parts is None:
            rows = [parts_of(item) for item in value]
            if rows and all(row is not None and row.keys() == (rows[0] or {}).keys() for row in rows):
                parts = {name: [row[name] for row in rows if row] for name in rows[0] or ()}
            else:
                parts = {str(index): item for index, item in enumerate(value)}
        for name, part in parts.items():
            yield from self._columns(part, (*path, name), gathered)

    def stacked(self) -> dict[str, Stack]:
        """Each part over all points, with the sweep's axes first."""
        points = [dict(self._columns(value, (), gathered=False)) for value in self.values]
        if any(point.keys() != points[0].keys() for point in points):
            raise InputError(f"the parts of '{self.title}' differ between points; use .json or .csv")
        stacks = {}
        for name, first in points[0].items():
            arrays = [point[name].array for point in points]
            dtypes = {array.dtype for array in arrays}
            if len({array.shape for array in arrays}) > 1:
                raise InputError(f"the shapes of '{name}' differ between points; use .json or .csv")
            if len({dtype.kind in "US" for dtype in dtypes}) > 1:
                raise InputError(f"'{name}' is text at some points and a number at others; use .json or .csv")
            if any(dtype.hasobject for dtype in dtypes):
                raise InputError(f"'{name}' holds nothing, or integers beyond 64 bits; use .json or .csv")
            stacks[name] = Stack(self.lengths, arrays, np.result_type(*dtypes), first.dimensions)
        return stacks


def _as_array(value: Any, gathered: bool = True) -> Any:
    """None for a list that is ragged, or that mixes kinds of things."""
    if isinstance(value, Field) and not gathered:
        return value
    if not isinstance(value, list | tuple):
        return np.asarray(str(value) if isinstance(value, Path) else value)
    items = [None if parts_of(item) is not None else _as_array(item) for item in value]
    if any(item is None for item in items) or len({(x.shape, x.dtype.kind == "U") for x in items if x is not None}) > 1:
        return None
    return np.array(items)


def plain(value: Any) -> Any:
    """As JSON holds it: a complex number is [re, im]."""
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
    """A value for a person to glance at: in its own words if it has any, and a large one by its shape."""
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
