"""The types of ops' arguments that stand for files and for other steps' results.

Those for numbers are in `hpcflow.validation`. Any type that pydantic knows works too, such as `Literal`, lists and
unions.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema
from pydantic_core import PydanticCustomError, core_schema

from hpcflow.formula import suggest
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.validation import QUOTE_NUMBER

T = TypeVar("T")

NOT_IN_KEY = "not in the key"
NOT_IN_KEY_AT_DEFAULT = "not in the key at its default"


class CommandLineText(str):
    """Text from the command line. As a path it is relative to the current directory, and not to the workflow."""


class GlobMatch(str):
    """A file that a glob matched: its name as the workflow would write it, its `captures` and its `path`."""

    captures: Mapping[str, int | str]
    path: Path

    def __new__(cls, name: str, captures: Mapping[str, int | str], path: Path) -> GlobMatch:
        found = super().__new__(cls, name)
        found.captures, found.path = captures, path
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class TextWithPaths(str):
    """Text that has the names of glob matches in it, such as `--in=${cfg}`. Their `paths` count in the key."""

    paths: tuple[Path, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass
class ValidationContext:
    """What the validators of one step's arguments share.

    Relative paths start at `folder`. The validators add what counts in the key: to `files` the files that were named,
    and to `code` the digests of users' functions. `memo` is a cache that lasts as long as the workflow. `sketches` has
    the planned sketches of values that have arrived, by the values' `id`, for the names of their axes.
    """

    folder: Path
    memo: dict[Any, Any] = field(default_factory=dict)
    sketches: Mapping[int, Sketch] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    code: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, info: ValidationInfo) -> ValidationContext:
        return info.context or cls(Path.cwd())

    def locate(self, path: str | Path) -> Path:
        if isinstance(path, GlobMatch):
            return path.path
        name = Path(native(path)).expanduser()
        return ((Path.cwd() if isinstance(path, CommandLineText) else self.folder) / name).absolute()

    def existing(self, name: Any) -> Path:
        """The absolute path of a file or folder, which must exist."""
        if not isinstance(name, str | Path) or not name:
            found = "nothing" if name == "" else sketch_of(name)
            advice = f"; {QUOTE_NUMBER}" * (type(name) in (int, float))
            raise ValueError(f"expected the path of a file, but found {found}{advice}")
        path = self.locate(name)
        try:
            path.stat()
        except OSError as error:
            hint = suggest(path.name, (other.name for other in islice(path.parent.glob("*"), 200)))
            if "\\" in str(name):
                hint = "; did you mean '/' between folders?"
            raise ValueError(f"cannot read '{path}': {error.strerror}{hint if '?' in hint else ''}") from None
        return path


def native(word: str | Path) -> str:
    """Text in the form that the system's calls take. What the locale cannot encode is passed as UTF-8."""
    try:
        return os.fsdecode(os.fsencode(word))
    except UnicodeEncodeError:
        return os.fsdecode(str(word).encode(errors="surrogateescape"))


def input_path(value: Any, info: ValidationInfo) -> Path:
    """The absolute path of an existing file or folder, which is noted for the key."""
    context = ValidationContext.of(info)
    context.files.append(path := context.existing(value))
    return path


class Takes:
    """Marks an argument that is a result of one of these kinds: `gauge: Annotated[Sketch, Takes("gauge")]`.

    The declaration sees a `Sketch`, and the implementation gets the value. No kinds means any.
    """

    def __init__(self, *kinds: str) -> None:
        self.kinds = kinds

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.with_info_plain_validator_function(self._check)

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        types = ["string", "object", *["number", "array", "boolean"] * ("array" in self.kinds or not self.kinds)]
        return {"type": types, "x-takes": list(self.kinds)}

    def _check(self, value: Any, info: ValidationInfo) -> Sketch:
        found = sketch_of(value)
        if info.context and (planned := info.context.sketches.get(id(value))):
            found = replace(found, axes=planned.axes, labels=planned.labels, gathered=planned.gathered)
        if self.kinds and found.kind not in (*self.kinds, "any"):
            hint = ""
            if found.kind == "text":
                hint = (
                    f"; a step's result is written ${found.value}" if found.value and found.value.isprintable() else ""
                )
            elif found.kind == "list" and "array" in self.kinds:
                hint = _why_no_array(found)
            elif fitting := [name for name, part in (found.parts or {}).items() if part.kind in self.kinds]:
                hint = f"; name one of its parts: {', '.join(fitting)}"
            wanted = " or ".join(str(Sketch(kind)) for kind in self.kinds)
            raise PydanticCustomError("kind", "{text}", {"text": f"expected {wanted}, but found {found}{hint}"})
        return found


def _why_no_array(found: Sketch) -> str:
    """The end of the message about a list that stands where an array should."""
    items = (found.value or []) if found.gathered else []
    for _ in range(found.gathered - 1):
        items = [item for inner in items for item in inner]
    points = list(map(sketch_of, items))
    if any(point.kind == "nothing" for point in points):
        return " with points that gave nothing; does the function of that step lack a `return`?"
    if len(shapes := dict.fromkeys(point.shape for point in points if point.shape is not None)) > 1:
        first, second, *_ = map(list, shapes)
        return f" whose points differ in shape, as {first} and {second} do"
    return "; an array holds numbers, in rows of one length"


Array: TypeAlias = Annotated[Sketch, Takes("array")]
"""The implementation gets a number, a NumPy array (also for nested lists) or a `Field`."""

InputPath: TypeAlias = Annotated[Path, PlainValidator(input_path), WithJsonSchema({"type": "string", "format": "path"})]
"""A file or folder that exists, made absolute. Its contents count in the key, and its location does not."""

Unkeyed: TypeAlias = Annotated[T, NOT_IN_KEY]
"""`Unkeyed[X]` keeps an argument that cannot change the result out of the key.

It must be around the argument's whole type, and has no effect inside nested `Arguments`.
"""

UnkeyedAtDefault: TypeAlias = Annotated[T, NOT_IN_KEY_AT_DEFAULT]
"""As `Unkeyed`, but only while the argument has its default. An op can gain such an argument and keep its keys."""
