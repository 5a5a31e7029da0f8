"""`{file: path}`, in the values that users give their own functions and programs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, ValidationInfo

from hpcflow.errors import InputError
from hpcflow.ops.core.arguments import GlobMatch, TextWithPaths, ValidationContext, input_path
from hpcflow.ops.core.sketch import Sketch, sketch_of


@dataclass(frozen=True)
class GivenFile:
    """A file among the user's values. Their code can see its name as well as its contents, so both count in the key.

    So does the name of this class.
    """

    name: str
    path: Path

    def __key__(self) -> tuple[str, Path]:
        return self.name, self.path


def mark_files(value: Any, info: ValidationInfo, is_file: bool = False) -> Any:
    """Replace each `{file: path}` and each glob match in a value by a `GivenFile`."""
    if isinstance(value, list | tuple):
        return type(value)(mark_files(item, info, is_file) for item in value)
    if isinstance(value, dict) and value.keys() == {"file"}:
        if isinstance(value["file"], Sketch):
            return value
        return mark_files(value["file"], info, True)
    if is_file or isinstance(value, GlobMatch):
        # A number that was typed in another way than it prints, such as 007, has arrived as text already.
        value = str(value) if type(value) in (int, float) else value
        return GivenFile(str(value), input_path(value, info))
    if isinstance(value, dict):
        return {name: mark_files(item, info) for name, item in value.items()}
    if isinstance(value, TextWithPaths):
        ValidationContext.of(info).files += value.paths
    return str(value) if isinstance(value, str) else value


def with_paths(value: Any) -> Any:
    """Replace each `GivenFile` in a value by its path."""
    if isinstance(value, list | tuple):
        return type(value)(map(with_paths, value))
    if isinstance(value, dict):
        return {name: with_paths(item) for name, item in value.items()}
    return value.path if isinstance(value, GivenFile) else value


def words_of(value: Any) -> Iterator[str]:
    """A value as a program's arguments. One that waits for another step gives none yet."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        yield from (word for item in value for word in words_of(item))
    elif isinstance(value, int | float | complex | str | Path):
        if "\0" in str(value):
            raise InputError("a program cannot be given text that holds a null character")
        yield str(value).lower() if isinstance(value, bool) else str(value)
    elif isinstance(value, dict) and value.keys() == {"file"}:
        yield from words_of(value["file"])
    elif not isinstance(value, Sketch) or value.kind not in ("any", "array", "text", "file", "list"):
        found = "nothing; put it in quotes" if value is None else sketch_of(value)
        raise InputError(f"an argument is text, a number, a file or a list of them, but found {found}")


def items_in(value: Any) -> Iterator[Any]:
    """Every value inside nested lists and mappings."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from items_in(item)
    else:
        yield value


UserValue: TypeAlias = Annotated[Any, AfterValidator(lambda value, info: mark_files(value, info))]
