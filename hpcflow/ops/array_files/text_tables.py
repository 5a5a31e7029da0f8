"""Tables of numbers in text, such as CSV. This finds a table's layout in its first lines, and NumPy reads it."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.formula import suggest

_SAMPLE_LINES = 200
_DELIMITERS = (";", "\t", "|", ",")
"""In order of preference. After them comes None, which stands for any white space."""
_MISSING = ("", "na", "n/a", "#n/a", "null")
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])|\s*%")
"""The start of a comment line. A spreadsheet's #N/A and #DIV/0! are cells, and no comments."""
_REMARK = re.compile(r"\s#\s.*")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eEdD][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_OTHER_FORMATS = {"%%MatrixMarket": "a Matrix Market file", "# Created by Octave": "in Octave's text format"}


def read_table(path: Path, column: str | None = None) -> NDArray[Any]:
    """All rows and columns, or the column with this name. A single column is a 1-D array."""
    layout = _layout(path)
    if column is not None and layout.names.count(column) != 1:
        found = f"has {layout.names.count(column) or 'no'} columns named '{column}'"
        raise InputError(f"'{path}' {found}{suggest(column, filter(None, layout.names))}")
    wanted = layout.kept if column is None else [layout.names.index(column)]
    values = _load(path, layout, wanted)[:, wanted]
    return values[:, 0] if len(wanted) == 1 else values


@dataclass(frozen=True)
class _TableLayout:
    """How a table is written. `start` is the number of its first line of data.

    `names` has an item for each column, which is empty if there is no header. `kept` are the columns of data, and
    `blank` those that only a delimiter at the start or the end of the lines makes.
    """

    delimiter: str | None
    start: int
    names: list[str]
    kept: list[int]
    blank: list[int]
    decimal_comma: bool
    is_complex: bool

    def number(self, cell: str) -> complex:
        if self.decimal_comma and "." in cell:
            raise ValueError(cell)
        return _number(cell.replace(",", ".") if self.decimal_comma else cell)


def _number(cell: str) -> complex:
    """A cell's number. It may be written as Fortran's 1.0D-3 or NumPy's (1+2j), and is NaN if it is missing."""
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING and cell.strip() != "Na":  # Na is sodium, and may name a column.
        return math.nan
    return complex(text) if re.search(r"[\dfn.]j", text) else float(text.replace("d", "e"))


def _is_number(cell: str) -> bool:
    try:
        _number(cell)
    except ValueError:
        return bool(_DECIMAL_COMMA.fullmatch(cell))
    return True


def _lines(path: Path) -> Generator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def _cells(line: str, delimiter: str | None) -> list[str]:
    line = _REMARK.sub("", line).rstrip("\n")
    row = csv.reader([line if delimiter else " ".join(line.split())], delimiter=delimiter or " ", skipinitialspace=True)
    return [cell.strip() for cell in next(row, [])]


def _delimiter(lines: Sequence[str]) -> str | None:
    """The delimiter that makes the largest share of the cells numbers."""

    def share(delimiter: str | None) -> float:
        cells = [cell for line in lines for cell in _cells(line, delimiter)]
        return sum(map(_is_number, cells)) / max(1, len(cells))

    present = [each for each in _DELIMITERS if each and any(each in line for line in lines)]
    # Spreadsheets group thousands with no-break spaces, so white space must not split such lines.
    grouped = any(re.search(r"\d[\xa0\u202f]\d", line) for line in lines)
    return max((present or [","]) if grouped else [*present, None], key=share)


def _is_data(cells: Sequence[str]) -> bool:
    """Whether a line holds data. Mistyped numbers count, so that they are reported and not taken for a header."""
    filled = list(filter(None, cells))
    return bool(filled) and (any(map(_is_number, filled)) or all(re.match(r"[-+]?\.?\d", cell) for cell in filled))


def _layout(path: Path) -> _TableLayout:
    comment, sample = "", list[tuple[int, str]]()
    with closing(_lines(path)) as lines:
        for number, line in lines:
            if other := next((name for mark, name in _OTHER_FORMATS.items() if line.startswith(mark)), None):
                raise InputError(f"'{path}' is {other}, and no plain table; save the array as .npy or .mat")
            if not _COMMENT.match(line):
                sample += [(number, line), *islice((x for x in lines if not _COMMENT.match(x[1])), _SAMPLE_LINES)]
                break
            comment = line.lstrip("#% \t")
    delimiter = _delimiter([line for _, line in sample if re.search(r"\d", line)][-5:])
    rows = [_cells(line, delimiter) for _, line in sample]
    if (first := next((k for k, row in enumerate(rows) if _is_data(row)), None)) is None:
        raise InputError(f"'{path}' is text, but holds no table of numbers")
    width = len(rows[first])
    # A title and a line of units may stand beside the names, which are the first line with the most filled cells.
    above = [k for k in range(first) if len(rows[k]) == width and any(rows[k])]
    header = max(above, key=lambda k: sum(map(bool, rows[k])), default=None)
    names = _cells(comment, delimiter) if header is None else rows[header]
    names = names if len(names) == width else [""] * width
    while header is not None and not any(rows[first - 1]):
        first -= 1
    data = [row for row in rows[first:] if len(row) == width]
    _refuse_ambiguity(path, sample[first][0], rows[:first], data, delimiter)

    # A delimiter at the start or the end of each line makes no column. pandas and R put row names first, unnamed.
    used = [k for k in range(width) if names[k] or any(row[k] for row in data)]
    kept = list(range(used[0], used[-1] + 1))
    blank = [k for k in range(width) if k not in kept]
    if header is not None and len(kept) > 1 and not names[kept[0]] and all(names[k] for k in kept[1:]):
        del kept[0]
    cells = [cell for row in data for cell in row if _is_number(cell)]
    commas = [cell for cell in cells if "," in cell]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f"in '{path}', the comma of '{commas[0]}' may mark decimals or thousands; "
            "write the numbers with a decimal point and no other mark"
        )
    return _TableLayout(
        delimiter, sample[first][0], names, kept, blank, bool(commas), any("j" in x.lower() for x in cells)
    )


def _refuse_ambiguity(path: Path, line: int, above: list[list[str]], data: list[list[str]], delimiter: Any) -> None:
    """Refuse a table that can be read in two ways. `above` precedes the `data`, which starts at `line`."""
    first, rest = data[0], [cell for row in data[1:] for cell in row]
    counted = list(map(str, range(len(first))))
    numbered = first == ["", *counted[:-1]] or (first == counted and all(not x.lstrip("-").isdigit() for x in rest))
    as_pandas_writes = delimiter is not None if len(first) > 1 else line == 1 and first == counted
    if numbered and rest and as_pandas_writes and not above:
        raise InputError(
            f"line {line} of '{path}' may be data, or the numbers of the columns as pandas writes them; "
            "give the columns names, or write that line's numbers with a decimal point"
        )
    whole = all(re.fullmatch(r"-?\d+,\d+", ",".join(row)) for row in data)
    if delimiter == "," and whole and above and len(above[-1]) == 1:
        raise InputError(
            f"'{path}' has one name above lines such as '{','.join(first)}', which may be one number or two; "
            "write decimal points, or name both columns"
        )


def _load(path: Path, layout: _TableLayout, wanted: Sequence[int]) -> NDArray[Any]:
    """Read every column, and not only those `wanted`, so that a row with too few or too many cells is an error."""
    current = (0, "")

    def rows() -> Iterator[str]:
        """Rows of empty cells count as missing values, except for those that a spreadsheet leaves at the end."""
        nonlocal current
        empty: list[str] = []
        for current in _lines(path):
            number, line = current
            if number < layout.start or (("#" in line or "%" in line) and _COMMENT.match(line)):
                continue
            if not line.strip(f'{layout.delimiter or ""}" \n'):
                empty.append(line)
                continue
            yield from empty
            empty.clear()
            yield _REMARK.sub("", line) if "#" in line else line

    def load(converters: dict[Any, Any]) -> NDArray[Any]:
        converters |= {
            k: _blank_cell if k in layout.blank else len for k in range(len(layout.names)) if k not in wanted
        }
        dtype = complex if layout.is_complex else float
        options: dict[str, Any] = {"delimiter": layout.delimiter, "quotechar": '"', "comments": None, "ndmin": 2}
        return np.loadtxt(rows(), dtype, converters=converters, **options)

    try:
        if not layout.decimal_comma:
            return load({})
    except ValueError:
        pass  # NumPy's own conversion is ten times faster, but takes neither an empty cell nor 1.0D-3.
    try:
        return load(dict.fromkeys(wanted, layout.number))
    except ValueError:
        raise InputError(f"line {current[0]} of '{path}' {_what_is_wrong(current[1], layout, wanted)}") from None


def _blank_cell(cell: str) -> float:
    if cell.strip():
        raise ValueError(cell)
    return 0.0


def _what_is_wrong(line: str, layout: _TableLayout, wanted: Sequence[int]) -> str:
    cells, advice = _cells(line, layout.delimiter), "Put # before a line that holds no data"
    if len(cells) != len(layout.names):
        return f"has {len(cells)} cells, but line {layout.start} has {len(layout.names)}. {advice}"
    for k in wanted:
        try:
            _ = layout.number(cells[k]) if layout.is_complex else float(layout.number(cells[k]))  # type: ignore[arg-type]
        except (TypeError, ValueError):
            kind = "number with a decimal comma, as the others are" if layout.decimal_comma else "real number"
            if len(wanted) > 1 and any(layout.names):
                advice += ", or choose one column with `dataset`"
            return f"has {cells[k]!r:.40} in column {k + 1}, which is no {kind}. {advice}"
    return f"does not have the layout of the lines before it: {line.strip()!r:.60}"
