"""One function for each format of output."""

from __future__ import annotations

import csv
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.workflow.resolving import nest, spots
from hpcflow.workflow.summary import strict_json
from hpcflow.workflow.sweeps import Axis
from hpcflow.workflow.table import Column, Stack, Table, plain


def write(table: Table, path: Path, suffix: str) -> None:
    if not table.axes and isinstance(table.values[0], Path):
        shutil.copyfile(table.values[0], path)
    else:
        _WRITERS[suffix.lower()](table, path, suffix.lower())


def _json(table: Table, path: Path, suffix: str) -> None:
    value = nest([plain(value) for value in table.values], table.lengths)
    if table.missing and isinstance(value, dict):
        value.setdefault("missing", list(table.missing))
    # A file's name that is not UTF-8 holds lone surrogates, and their escapes are JSON's own.
    path.write_text(strict_json(value, ensure_ascii=False, default=plain) + "\n", "utf-8", "backslashreplace")


def _text(table: Table, path: Path, suffix: str) -> None:
    texts = (v if isinstance(v, str) else json.dumps(plain(v), ensure_ascii=False) for v in table.values)
    path.write_text("".join(text.removesuffix("\n") + "\n" for text in texts), "utf-8", "backslashreplace", newline="")


def _npy(table: Table, path: Path, suffix: str) -> None:
    if len(parts := table.stacked()) != 1:
        raise InputError(f"a .npy file holds one array, so name one of the parts: {', '.join(parts)}")
    [stack] = parts.values()
    with path.open("wb") as file:
        header = {"descr": np.lib.format.dtype_to_descr(stack.dtype), "fortran_order": False, "shape": stack.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, piece in stack.pieces():
            file.write(piece.reshape(-1).view(np.uint8).data)


def rows_of(table: Table) -> Iterator[list[Any]]:
    """A header, then a row for each point and index. A part without some dimension repeats along it."""
    points = [table.columns(value) for value in table.values]
    names = list(dict.fromkeys(name for point in points for name in point))
    split = {name for point in points for name, column in point.items() if column.array.dtype.kind == "c"}
    dimensions: dict[str, list[str]] = {}
    for name, labels in (pair for point in points for column in point.values() for pair in column.dimensions):
        if labels is not None or name not in dimensions:
            dimensions[name] = [name] if labels is None else list(Axis(name, labels).columns())
    swept = [axis.columns() for axis in table.axes]
    yield [
        *(name for columns in swept for name in columns),
        *(header for headers in dimensions.values() for header in headers),
        *(header for name in names for header in ([f"{name}.re", f"{name}.im"] if name in split else [name])),
        *["missing"] * bool(table.missing),
    ]
    missing = ["; ".join(table.missing)] * bool(table.missing)
    for index, point in zip(spots(table.axes), points, strict=True):
        lead = [values[k] for columns, k in zip(swept, index, strict=True) for values in columns.values()]
        ticks = [_ticks(name, headers, list(point.values())) for name, headers in dimensions.items()]
        readers = [(_reader(point.get(name), list(dimensions)), name in split) for name in names]
        for at in product(*map(range, map(len, ticks))):
            row = [*lead, *(cell for along, k in zip(ticks, at, strict=True) for cell in along[k])]
            for read, is_complex in readers:
                value = read(at)
                row += [getattr(value, "real", None), getattr(value, "imag", None)] if is_complex else [value]
            yield row + missing


def _ticks(name: str, headers: Sequence[str], columns: Sequence[Column]) -> list[list[Any]]:
    """The cells that label each index along a dimension."""
    found = [
        (length, labels)
        for column in columns
        for (other, labels), length in zip(column.dimensions, column.array.shape, strict=True)
        if other == name
    ]
    if not found:
        return [[None] * len(headers)]
    length, labels = max(found, key=lambda pair: (pair[0], pair[1] is not None))
    cells = Axis(name, range(length) if labels is None else labels).columns()
    return [[cells[header][k] if header in cells else None for header in headers] for k in range(length)]


def _reader(column: Column | None, dimensions: list[str]) -> Callable[[tuple[int, ...]], Any]:
    if column is None:
        return lambda at: None
    positions = [dimensions.index(name) for name, _ in column.dimensions]
    if len(set(positions)) < len(positions):
        raise InputError(f"two dimensions have the same name, among {dimensions}; use .json, .npy or .h5")

    def read(at: tuple[int, ...]) -> Any:
        try:
            return column.array.item(*[at[position] for position in positions])
        except IndexError:
            return None

    return read


def _csv(table: Table, path: Path, suffix: str) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows_of(table))


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe stands before it."""
    if isinstance(value, str):
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value
    return json.dumps(plain(value), ensure_ascii=False) if isinstance(value, list | tuple | dict | bool) else value


def _labelled(table: Table) -> tuple[dict[str, tuple[Stack, list[str]]], dict[str, dict[str, Any]]]:
    """Each part with the names of its dimensions, and the arrays that label each dimension."""
    parts, labels = {}, {axis.name: axis.columns() for axis in table.axes}
    for name, column in table.stacked().items():
        parts[name] = (column, [*(axis.name for axis in table.axes), *(name for name, _ in column.dimensions)])
        labels |= {name: Axis(name, values).columns() for name, values in column.dimensions if values is not None}
    return parts, {name: {key: _labels(cells) for key, cells in columns.items()} for name, columns in labels.items()}


def _labels(values: list[Any]) -> Any:
    if all(isinstance(value, int | float) and abs(value) < 2**63 for value in values):
        return np.array(values)
    return np.array([value if isinstance(value, str) else json.dumps(plain(value)) for value in values], str)


def _free(name: str, taken: Any) -> str:
    """A name for an array in a group: a '/' would make it a path."""
    name = name.replace("/", "_") if name.strip(".") else "_"
    return _free(name + "_", taken) if name in taken else name


def _filled(target: Any, stack: Stack) -> Any:
    for index, piece in stack.pieces():
        target[index] = piece.astype(target.dtype, copy=False)
    return target


def _h5(table: Table, path: Path, suffix: str) -> None:
    import h5py

    def add(name: str, stack: Stack) -> Any:
        dtype = h5py.string_dtype() if stack.dtype.kind == "U" else stack.dtype
        return _filled(file.create_dataset(_free(name, file), stack.shape, dtype), stack)

    parts, labels = _labelled(table)
    with path.open("w+b") as raw, h5py.File(raw, "w", track_order=True) as file:
        datasets = [(add(name, stack), dimensions) for name, (stack, dimensions) in parts.items()]
        scales = {
            name: {key: add(key, Stack((), [cells], cells.dtype, ())) for key, cells in columns.items()}
            for name, columns in labels.items()
        }
        for key, scale in (pair for columns in scales.values() for pair in columns.items()):
            scale.make_scale(key)
        for dataset, dimensions in datasets:
            for dimension, name in zip(dataset.dims, dimensions, strict=True):
                dimension.label = name
                for scale in scales.get(name, {}).values():
                    dimension.attach_scale(scale)
        if table.missing:
            file.attrs["missing"] = list(table.missing)


def _zarr(table: Table, path: Path, suffix: str) -> None:
    """One array, with the labels among its attributes; or for a value with parts, a group of such."""
    import zarr

    parts, labels = _labelled(table)
    missing: dict[str, Any] = {"missing": list(table.missing)} if table.missing else {}
    whole = list(parts) == [table.title]
    if not whole:
        zarr.create_group(path, attributes=missing)
    written: list[str] = []
    for name, (stack, dimensions) in parts.items():
        along = {key: cells.tolist() for dimension in dimensions for key, cells in labels.get(dimension, {}).items()}
        written.append(_free(name, [*written, "zarr.json"]))
        target = zarr.create_array(
            path if whole else path / written[-1],
            shape=stack.shape,
            dtype=str if stack.dtype.kind == "U" else stack.dtype,
            dimension_names=dimensions,
            attributes={"labels": along, **missing},
        )
        _filled(target, stack)


def _figure(table: Table, path: Path, suffix: str) -> None:
    from hpcflow.workflow.figures import draw

    draw(table, path, suffix[1:])


_WRITERS = {
    ".json": _json,
    ".txt": _text,
    ".npy": _npy,
    ".csv": _csv,
    ".h5": _h5,
    ".zarr": _zarr,
    ".png": _figure,
    ".svg": _figure,
}
