"""The axes of a sweep: lists, ranges and globs."""

from __future__ import annotations

import glob
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.ops.core.arguments import CommandLineText, GlobMatch
from hpcflow.ops.core.sketch import shown
from hpcflow.yaml_document import Spelled, unspelled

MAX_STEPS = 1_000_000

_WORDS = ("true", "false", "null", "NaN", "Infinity")
_CAPTURE = re.compile(r"\{(\w*)\}")


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of the sweep.

    `typed` has its points as the user wrote them, so that 0043 is still `Spelled` that way. `values` has them as plain
    numbers.
    """

    name: str
    typed: Sequence[Any]

    def __len__(self) -> int:
        return len(self.typed)

    @cached_property
    def values(self) -> Sequence[Any]:
        values: Sequence[Any] = unspelled(self.typed)
        return values

    def label(self, index: int) -> str:
        return f"{self.name}={_label(self.typed[index])}"

    def columns(self, spelled: bool = False) -> dict[str, list[Any]]:
        """The labels for a table: the values, and a column for each part of a mapping or capture of a glob."""
        rows = [_parts(value) for value in self.typed]
        columns = {} if all(isinstance(value, Mapping) for value in self.typed) else {self.name: list(self.typed)}
        for part in dict.fromkeys(part for row in rows for part in row):
            columns[f"{self.name}.{part}"] = [row.get(part) for row in rows]
        return columns if spelled else unspelled(columns)

    @cached_property
    def _indices(self) -> dict[str, int]:
        return {_label(value): index for index, value in enumerate(self.values)}

    def find(self, wanted: Any) -> int:
        """The index of the one point whose value, some of whose parts, or whose only capture is `wanted`."""
        wanted = _listed(wanted)
        if (index := self._indices.get(_label(unspelled(wanted)))) is not None:
            return index
        matches = _matching(self.typed, wanted)
        if len(matches) != 1:
            raise InputError(
                f"{len(matches) or 'no'} points of '{self.name}' match {shown(wanted)}: "
                f"it has {shown(list(self.values[:20]))}"
            )
        return matches[0]


def label_at(axes: Sequence[Axis], index: Sequence[int]) -> str:
    """A point in words, such as `seed=3, kappa=0.12`."""
    return ", ".join(map(Axis.label, axes, index))


def point_at(axes: Sequence[Axis], index: Sequence[int]) -> dict[str, int]:
    return {axis.name: k for axis, k in zip(axes, index, strict=True)}


def grid_indices(axes: Sequence[Axis]) -> Iterator[tuple[int, ...]]:
    """The indices of every point of the axes' product, in row-major order."""
    return product(*(range(len(axis)) for axis in axes))


def _label(value: Any) -> str:
    """A value as one would type it in YAML. Text is quoted if it could be mistaken for a number or a keyword."""
    if type(value) is int or isinstance(value, Spelled | GlobMatch):
        return str(value)
    return value if isinstance(value, str) and value[:1].isalpha() and value not in _WORDS else _json(value)


def _json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(name)}: {_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    return value if isinstance(value, Spelled) else json.dumps(value, ensure_ascii=False, default=str)


def _listed(value: Any) -> Any:
    """Turn NumPy arrays, which `$(...)` makes of lists, back into lists."""
    if isinstance(value, list):
        return list(map(_listed, value))
    if isinstance(value, dict):
        return {name: _listed(item) for name, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _parts(value: Any) -> Mapping[str, Any]:
    return value.captures if isinstance(value, GlobMatch) else value if isinstance(value, Mapping) else {}


def _matching(points: Sequence[Any], wanted: Any) -> list[int]:
    """The indices of the points that match a value.

    If `wanted` has a spelling of its own, such as 07 or 1.10, points with that spelling win over others of equal value.
    """
    if unspelled(wanted) != wanted and (exact := [k for k, point in enumerate(points) if _matches(point, wanted)]):
        return exact
    return [k for k, point in enumerate(points) if _matches(point, wanted, unspelled) or _matches(point, wanted)]


def _matches(point: Any, wanted: Any, read: Callable[[Any], Any] = lambda value: value) -> bool:
    wanted, parts = read(wanted), read(_parts(point))
    if isinstance(wanted, Mapping):
        return bool(wanted.items() <= parts.items())
    return bool(read(point) == wanted or (isinstance(point, GlobMatch) and [wanted] == list(parts.values())))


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
        places = (axis._indices[_label(value)] for value in axis.values)
        first, last = next(map(axis.label, pair) for pair in enumerate(places) if pair[0] != pair[1])
        if first != last:
            raise InputError(f"{first} and {last} are the same number; remove one, or quote them if they are names")
        raise InputError(f"the point {first} is listed twice; remove one")
    return axis


def _range(typed: Any) -> Sequence[Any]:
    """The points of `{range: ...}`. Whole numbers are padded with zeros if either end is, as in [0098, 0102]."""
    bounds = unspelled(typed)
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
        width = max((len(end) for end in typed[:2] if re.fullmatch(r"0\d+", str(end))), default=0)
        return [Spelled.of(k, f"{k:0{width}}") for k in range(*bounds)] if width else range(*bounds)
    return [float(start + k * step) for k in range(count)]


def _glob(pattern: Any, exclude: Any, folder: Path) -> list[GlobMatch]:
    if not isinstance(pattern, str) or not isinstance(exclude, list):
        raise InputError('a glob is written {glob: "ensemble/cfg.{n}.lime", exclude: [200, "*.bad.*"]}')
    start = Path.cwd() if isinstance(pattern, CommandLineText) else folder
    pattern, typed = str(Path(pattern).expanduser()), isinstance(pattern, CommandLineText)
    matcher = _matcher(pattern)
    found = []
    for name in glob.iglob(_CAPTURE.sub("*", pattern), root_dir=start, recursive=True):  # noqa: PTH207
        if match := matcher.fullmatch(name):
            captures = {key: _capture(text) for key, text in match.groupdict().items()}
            found.append(GlobMatch(os.path.relpath(start / name, folder) if typed else name, captures, start / name))
        if len(found) > MAX_STEPS:
            raise InputError(f"the glob '{pattern}' matches more than {MAX_STEPS:,} files")
    if not found:
        raise InputError(f"the glob '{pattern}' matches nothing in {start}")
    dropped: set[str] = set()
    for unwanted in exclude:
        matching = {found[index] for index in _matching(found, unwanted)}
        if isinstance(unwanted, str):
            matching |= {file for file in found if any(fnmatchcase(n, unwanted) for n in (file, Path(file).name))}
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


def _capture(text: str) -> Any:
    return Spelled.of(int(text), text) if text.isdecimal() else text


def _natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts cfg.9 before cfg.10."""
    return [int(piece) if k % 2 else piece for k, piece in enumerate(re.split(r"(\d+)", name))], name
