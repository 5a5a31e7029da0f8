"""One function for each format of output. A new format also goes into `FORMATS`, in plan/output_files.py."""

from __future__ import annotations

import csv
import json
import math
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.ops.core.sketch import parts_of
from hpcflow.workflow.output.hdf5_zarr import write_h5, write_zarr
from hpcflow.workflow.output.rows import rows_of
from hpcflow.workflow.output.table import StackedArray, Table, array_of, plain
from hpcflow.workflow.parse.template_values import nest
from hpcflow.workflow.records.strict_json import strict_json
from hpcflow.yaml_document import Spelled, unspelled

JSON_ITEMS = 1 << 16
"""How many numbers of an array are turned into text at once."""


def write(table: Table, path: Path, suffix: str) -> None:
    if not table.axes and isinstance(source := table.values[0], Path):
        if source.is_dir():
            shutil.copytree(source, path, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source, path)
    else:
        _WRITERS[suffix.lower()](table, path)


def _json(table: Table, path: Path) -> None:
    value = nest(list(table.values), table.lengths)
    if table.missing and (parts := parts_of(value)) is not None and "missing" not in parts:
        value = {**parts, "missing": list(table.missing)}
    # A file's name that is not UTF-8 holds lone surrogates, and their escapes are JSON's own.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_json_texts(value, partial(strict_json, ensure_ascii=False, default=plain)))
        file.write("\n")


def _text(table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for value in table.values:
            if isinstance(value, str):
                file.write(value.removesuffix("\n"))
            else:
                file.writelines(_json_texts(value, partial(json.dumps, ensure_ascii=False)))
            file.write("\n")


def _count(value: Any) -> int:
    """How many numbers a value's arrays hold."""
    if isinstance(value, float | int | str):
        return 0
    if (parts := parts_of(value)) is not None:
        return sum(map(_count, parts.values()))
    return sum(map(_count, value)) if isinstance(value, list | tuple) else math.prod(getattr(value, "shape", ()))


def _json_texts(value: Any, dumps: Callable[[Any], str]) -> Iterator[str]:
    """The text of `dumps(plain(value))` in pieces, so that a large array is never in memory whole."""
    if _count(value) <= JSON_ITEMS:
        yield dumps(plain(value))
    elif (parts := parts_of(value)) is not None:
        for k, (name, part) in enumerate(parts.items()):
            yield f"{', ' if k else '{'}{dumps(name)}: "
            yield from _json_texts(part, dumps)
        yield "}"
    elif isinstance(value, list | tuple):
        for k, item in enumerate(value):
            yield ", " if k else "["
            yield from _json_texts(item, dumps)
        yield "]"
    else:
        yield from _array_texts(StackedArray.of(array_of(value)), (), dumps)


def _array_texts(stack: StackedArray, outer: tuple[slice, ...], dumps: Callable[[Any], str]) -> Iterator[str]:
    """The JSON of the sub-array that `outer` selects, with one index on each of the leading axes, in pieces."""
    length, *rest = stack.shape[len(outer) :]
    step = max(1, JSON_ITEMS // math.prod(rest))
    for start in range(0, length, step):
        rows = (*outer, slice(start, min(start + step, length)))
        yield ", " if start else "["
        if math.prod(rest) > JSON_ITEMS:
            yield from _array_texts(stack, rows, dumps)
        else:
            yield dumps(plain(stack.read((*rows, *(slice(0, n) for n in rest))).reshape(-1, *rest)))[1:-1]
    yield "]"


def _npy(table: Table, path: Path) -> None:
    if len(parts := table.stacked()) != 1:
        raise InputError(f"a .npy file holds one array, so name one of the parts: {', '.join(parts)}")
    [stack] = parts.values()
    with path.open("wb") as file:
        header = {"descr": np.lib.format.dtype_to_descr(stack.dtype), "fortran_order": False, "shape": stack.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for _, piece in stack.pieces():
            file.write(piece.reshape(-1).view(np.uint8).data)


def _csv(table: Table, path: Path) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(_cell, row) for row in rows_of(table))


def _cell(value: Any) -> Any:
    """A value for a CSV cell. Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    if isinstance(value, str) and not isinstance(value, Spelled):
        return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r") else value
    return (
        json.dumps(plain(unspelled(value)), ensure_ascii=False)
        if isinstance(value, list | tuple | dict | bool)
        else value
    )


def _figure(table: Table, path: Path, kind: str) -> None:
    from hpcflow.workflow.output.figures import draw

    draw(table, path, kind)


_WRITERS: dict[str, Callable[[Table, Path], None]] = {
    ".json": _json,
    ".txt": _text,
    ".npy": _npy,
    ".csv": _csv,
    ".h5": write_h5,
    ".zarr": write_zarr,
    ".png": partial(_figure, kind="png"),
    ".svg": partial(_figure, kind="svg"),
}
