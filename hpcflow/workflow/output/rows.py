"""Lays a table out as rows, for CSV files and the report.

Rows are made one at a time. xarray's `to_dataframe` would broadcast every part into memory at once, and would turn
integers into floats wherever an outer join leaves a gap.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.workflow.output.table import LabelledArray, StackedArray, Table, index_names, plain
from hpcflow.workflow.parse.sweeps import Axis, grid_indices

Point = Mapping[str, LabelledArray]


def rows_of(table: Table) -> Iterator[list[Any]]:
    """A header, then a row for each point and index. A part without some dimension repeats along it."""
    swept = [axis.columns(spelled=True) for axis in table.axes]
    points = _with_distinct_dimensions([table.stored_columns(value) for value in table.values], table.axes)
    names = list(dict.fromkeys(name for point in points for name in point))
    split = {name for point in points for name, column in point.items() if column.array.dtype.kind == "c"}
    dimensions: dict[str, list[str]] = {}
    for name, labels in (pair for point in points for column in point.values() for pair in column.dimensions):
        if labels is not None or name not in dimensions:
            dimensions[name] = [name] if labels is None else list(Axis(name, labels).columns())
    yield [
        *(name for columns in swept for name in columns),
        *(header for headers in dimensions.values() for header in headers),
        *(header for name in names for header in ([f"{name}.re", f"{name}.im"] if name in split else [name])),
        *["missing"] * bool(table.missing),
    ]
    missing = ["; ".join(table.missing)] * bool(table.missing)
    for index, point in zip(grid_indices(table.axes), points, strict=True):
        lead = [values[k] for columns, k in zip(swept, index, strict=True) for values in columns.values()]
        joins = [_Join(name, headers, point) for name, headers in dimensions.items()]
        readers = [(_reader(name, point.get(name), joins), name in split) for name in names]
        for at in _indices([join.length for join in joins]):
            row = [*lead, *(column[k] for join, k in zip(joins, at, strict=True) for column in join.columns)]
            for read, is_complex in readers:
                value = read(at)
                row += [getattr(value, "real", None), getattr(value, "imag", None)] if is_complex else [value]
            yield row + missing


def _indices(lengths: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every index of an array, in row-major order. `itertools.product` would first list the whole of a long axis."""
    if not lengths:
        return iter([()])
    return ((*outer, k) for outer in _indices(lengths[:-1]) for k in range(lengths[-1]))


def _along(point: Point, dimension: str) -> dict[str, tuple[int, Sequence[Any] | None]]:
    """The length and the labels of a dimension, in each part that has it."""
    return {
        part: (length, labels)
        for part, column in point.items()
        for (name, labels), length in zip(column.dimensions, column.array.shape, strict=True)
        if name == dimension
    }


def _with_distinct_dimensions(points: Sequence[Point], axes: Sequence[Axis]) -> list[Point]:
    """Rename a part's dimension to DIMENSION_PART if it cannot share rows with other parts' dimensions of that name.

    Dimensions can share rows if all have labels, or if their lengths are equal. Plain indices, such as `i`, always can.
    """
    apart: set[tuple[str, str]] = set()
    for point in points:
        for name in {name for column in point.values() for name, _ in column.dimensions}:
            along = _along(point, name)
            labelled = [labels is not None for _, labels in along.values()]
            counts = not any(labelled) and all(name in index_names(len(point[part].dimensions)) for part in along)
            if not all(labelled) and not counts:
                first, _ = next(iter(along.values()))
                apart.update((part, name) for part, (length, _) in along.items() if length != first)

    def renamed(part: str, column: LabelledArray) -> LabelledArray:
        taken, dimensions = {axis.name for axis in axes}, []
        for name, labels in column.dimensions:
            name = f"{name}_{part}" if (part, name) in apart or name in taken else name
            while name in taken:
                name += "_"
            taken.add(name)
            dimensions.append((name, labels))
        return replace(column, dimensions=tuple(dimensions))

    return [{part: renamed(part, column) for part, column in point.items()} for point in points]


class _Join:
    """The outer join of a point's parts along one dimension: a row for each label, or else for each index.

    `columns` has the cells under each of the dimension's headers. `indices` has each part's own index in each row, or
    None where the part lacks that label.
    """

    def __init__(self, name: str, headers: Sequence[str], point: Point) -> None:
        along = _along(point, name)
        labelled = {part: labels for part, (_, labels) in along.items() if labels is not None}
        labels = next(iter(labelled.values()), None)
        self.name, self.length = name, max((length for length, _ in along.values()), default=1)
        self.indices: dict[str, Sequence[int | None]] = {part: range(length) for part, (length, _) in along.items()}
        if any(other != labels for other in labelled.values()):
            labels = self._by_labels(labelled)
        cells: Mapping[str, Sequence[Any]] = {name: range(self.length)} if along else {}
        if labels is not None:
            cells = Axis(name, labels).columns()
        self.columns = [cells.get(header) or [None] * self.length for header in headers]

    def _by_labels(self, labelled: Mapping[str, Sequence[Any]]) -> list[Any]:
        def key(label: Any) -> Any:
            return label if isinstance(label, int | float) else json.dumps(plain(label))

        union = {key(label): label for labels in labelled.values() for label in labels}
        if not any(isinstance(each, str) for each in union):
            union = dict(sorted(union.items()))
        rows = {}
        for part, labels in labelled.items():
            own = {key(label): index for index, label in enumerate(labels)}
            rows[part] = [own.get(each) for each in union]
        # A part without labels is as long as the first labelled part, and takes that part's rows.
        self.indices = {part: rows.get(part, next(iter(rows.values()))) for part in self.indices}
        self.length = len(union)
        return list(union.values())


def _reader(part: str, column: LabelledArray | None, joins: Sequence[_Join]) -> Callable[[tuple[int, ...]], Any]:
    """A function from a row's index along each dimension to the part's value there, or None."""
    if column is None:
        return lambda at: None
    order = [join.name for join in joins]
    positions = [order.index(name) for name, _ in column.dimensions]
    indices = [(position, joins[position].indices[part]) for position in positions]
    item = _item_reader(column.array, in_order=positions == sorted(positions))

    def read(at: tuple[int, ...]) -> Any:
        try:
            index = [own[at[position]] for position, own in indices]
        except IndexError:
            return None
        return None if None in index else item(*index)

    return read


def _item_reader(array: Any, in_order: bool) -> Callable[..., Any]:
    """A function like `array.item`. If items are read `in_order`, only one piece of a large array is in memory."""
    if isinstance(array, np.ndarray):
        return array.item
    stack = StackedArray.of(array)
    if not in_order or (widths := stack.piece_shape()) == stack.shape:
        return np.asarray(array).item

    @lru_cache(maxsize=1)
    def piece(*corner: int) -> Any:
        spans = zip(corner, widths, stack.shape, strict=True)
        return stack.read(tuple(slice(k * width, min((k + 1) * width, length)) for k, width, length in spans))

    def item(*index: int) -> Any:
        corner, within = zip(*map(divmod, index, widths), strict=True)
        return piece(*corner).item(within)

    return item
