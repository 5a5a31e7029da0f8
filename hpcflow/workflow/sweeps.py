"""The axes of a sweep: lists, ranges and globs."""

from __future__ import annotations

import glob
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.ops.arguments import Found, Typed
from hpcflow.ops.sketch import shown

MAX_STEPS = 1_000_000

_WORDS = ("true", "false", "null", "NaN", "Infinity")
_CAPTURE = re.compile(r"\{(\w*)\}")


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    values: Sequence[Any]

    def __len__(self) -> int:
        return len(self.values)

    def label(self, index: int) -> str:
        value = self.values[index]
        if type(value) is int:
            return f"{self.name}={value}"
        plain = isinstance(value, Found) or (isinstance(value, str) and value[:1].isalpha() and value not in _WORDS)
        return f"{self.name}={value if plain else json.dumps(value, ensure_ascii=False, default=str)}"

    def columns(self) -> dict[str, list[Any]]:
        """The labels for a table: the values, and a column for each part of a mapping or capture of a glob."""
        rows = [_parts(value) for value in self.values]
        columns = {} if all(isinstance(value, Mapping) for value in self.values) else {self.name: list(self.values)}
        for part in dict.fromkeys(part for row in rows for part in row):
            columns[f"{self.name}.{part}"] = [row.get(part) for row in rows]
        return columns

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {self.label(index): index for index in range(len(self))}

    def find(self, wanted: Any) -> int:
        """The one point that has this value, these parts, or this as its only capture."""
        wanted = _listed(wanted)
        if (index := self._indices.get(Axis(self.name, [wanted]).label(0))) is not None:
            return index
        matches = [index for index, value in enumerate(self.values) if _matches(value, wanted)]
        if len(matches) != 1:
            raise InputError(
                f"{len(matches) or 'no'} points of '{self.name}' match {shown(wanted)}: "
                f"it has {shown(list(self.values[:20]))}"
            )
        return matches[0]


def _listed(value: Any) -> Any:
    """Arithmetic on lists gives arrays."""
    if isinstance(value, list):
        return list(map(_listed, value))
    if isinstance(value, dict):
        return {name: _listed(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _parts(value: Any) -> Mapping[str, Any]:
    return value.captures if isinstance(value, Found) else value if isinstance(value, Mapping) else {}


def _matches(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        return wanted.items() <= _parts(value).items()
    return bool(value == wanted or (isinstance(value, Found) and [wanted] == list(value.captures.values())))


def make_axis(name: str, given: Any, folder: Path) -> Axis:
    if isinstance(given := _listed(given), dict):
        form = next((form for form in ("range", "glob") if form in given), None)
        allowed = {"range": ["range"], "glob": ["glob", "exclude"], None: ["range", "glob"]}[form]
        if unknown := [key for key in given if key not in allowed]:
            raise InputError(f"unknown key '{unknown[0]}' in an axis{suggest(unknown[0], allowed)}")
        if form == "range":
            return Axis(name, _range(given["range"]))
        given = _glob(given["glob"], given.get("exclude", []), folder) if form else []
    if not isinstance(given, list) or not given:
        raise InputError(f"an axis is a list of values, {{range: [0, 10]}} or {{glob: ...}}, but found {shown(given)}")
    axis = Axis(name, given)
    if len(axis._indices) < len(axis):
        twice = next(axis.label(index) for index in range(len(axis)) if axis._indices[axis.label(index)] != index)
        raise InputError(f"the point {twice} is listed twice; remove one")
    return axis


def _range(bounds: Any) -> Sequence[int | float]:
    numbers = isinstance(bounds, list) and all(type(x) in (int, float) and abs(x) < 1e300 for x in bounds)
    if not numbers or len(bounds) not in (2, 3) or bounds[2:] == [0]:
        raise InputError(f"a range is [start, stop] or [start, stop, step], but found {shown(bounds)}")
    # Decimals make 0.1 + 2 * 0.1 the 0.3 that a user would type, and leave out the stop exactly.
    start, stop, step = (Decimal(repr(x)) for x in [*bounds, 1][:3])
    count = math.ceil((stop - start) / step)
    if not 0 < count <= MAX_STEPS:
        raise InputError(
            f"a range has 1 to {MAX_STEPS:,} points, its stop left out, but {shown(bounds)} has {max(count, 0):,}"
        )
    if all(type(x) is int for x in bounds):
        return range(*bounds)
    return [float(start + k * step) for k in range(count)]


def _glob(pattern: Any, exclude: Any, folder: Path) -> list[Found]:
    if not isinstance(pattern, str) or not isinstance(exclude, list):
        raise InputError('a glob is written {glob: "ensemble/cfg.{n}.lime", exclude: [200, "*.bad.*"]}')
    start = Path.cwd() if isinstance(pattern, Typed) else folder
    pattern, typed = str(Path(pattern).expanduser()), isinstance(pattern, Typed)
    matcher = _matcher(pattern)
    found = []
    for name in glob.iglob(_CAPTURE.sub("*", pattern), root_dir=start, recursive=True):  # noqa: PTH207
        if match := matcher.fullmatch(name):
            captures = {key: int(text) if text.isdecimal() else text for key, text in match.groupdict().items()}
            found.append(Found(os.path.relpath(start / name, folder) if typed else name, captures, start / name))
        if len(found) > MAX_STEPS:
            raise InputError(f"the glob '{pattern}' matches more than {MAX_STEPS:,} files")
    if not found:
        raise InputError(f"the glob '{pattern}' matches nothing in {start}")
    dropped: set[str] = set()
    for unwanted in exclude:
        matching = {file for file in found if _excludes(unwanted, file)}
        if not matching and not glob.has_magic(str(unwanted)):
            raise InputError(f"exclude: {shown(unwanted)} is no file or capture of the glob '{pattern}'")
        dropped |= matching
    if len(dropped) == len(found):
        raise InputError(f"every file that the glob '{pattern}' matches is excluded")
    return sorted((file for file in found if file not in dropped), key=_natural)


def _matcher(pattern: str) -> re.Pattern[str]:
    """The glob as a regular expression, with a named group for each capture."""
    wild = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces, names = [], set()
    for position, piece in enumerate(re.split(r"(\{\w*\}|\*\*/?|\*|\?|\[[^]/]+\])", pattern)):
        if position % 2 == 0:
            pieces.append(re.escape(piece))
        elif not piece.startswith("{"):
            pieces.append(wild.get(piece, "[^/]"))
        elif not (name := piece[1:-1]).isidentifier():
            raise InputError(f"a capture needs a name, such as {{n}}, but found '{piece}'")
        else:
            pieces.append(f"(?P={name})" if name in names else f"(?P<{name}>[^/]+)")
            names.add(name)
    return re.compile("".join(pieces))


def _excludes(unwanted: Any, file: Found) -> bool:
    names = (file, Path(file).name)
    return _matches(file, unwanted) or (isinstance(unwanted, str) and any(fnmatchcase(n, unwanted) for n in names))


def _natural(name: str) -> tuple[list[Any], str]:
    return [int(piece) if k % 2 else piece for k, piece in enumerate(re.split(r"(\d+)", name))], name
