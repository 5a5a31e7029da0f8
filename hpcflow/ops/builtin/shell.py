"""The op `shell`, which runs a user's own program."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from hpcflow.errors import InputError, Mistake
from hpcflow.ops.code_hashing.source_code import modules_beside
from hpcflow.ops.core.arguments import ValidationContext
from hpcflow.ops.core.declaration import Op
from hpcflow.ops.core.sketch import Sketch
from hpcflow.ops.user_code.environment import Environment, Variables, variable_mistakes
from hpcflow.ops.user_code.file_arguments import UserValue, with_paths, words_of


class Shell(
    Op,
    name="shell",
    runs="hpcflow.ops.user_code.run_command:run_command",
    gives="record",
    version=2,
    words=("run", "env"),
    stops_itself=True,
):
    """Run a program in an empty folder, as one task. The result is `.stdout` and the files that it wrote.

    No shell reads the values, so they need no quoting. For a pipeline, write the script yourself and pass the
    values after it: `[sh, -c, 'sort "$1" | head', sh, {file: data.txt}]`.
    """

    run: list[UserValue] = Field(min_length=1)
    """The program and its arguments, as typed. A list gives one argument for each item. `{file: path}`, a glob's
    file, a file's absolute path and a program written with a `/` are paths whose contents count in the key."""
    files: list[str] | dict[str, str] = Field(default_factory=list)
    """The files and folders to keep: `[out.txt]` gives `$step.out.txt`, and `{table: out.txt}` gives `$step.table`."""
    env: Variables
    """Environment variables for the program, beside those of the worker. They count in the key."""

    _folder: Path = PrivateAttr()
    _declared: list[Path] = PrivateAttr()

    def model_post_init(self, context: ValidationContext | None, /) -> None:
        self._folder = context.folder if context else Path.cwd()

    @field_validator("run", mode="before")
    @classmethod
    def _mark_files(cls, run: Any, info: ValidationInfo) -> Any:
        if isinstance(run, str):
            raise ValueError("expected a list, [program, argument, ...], but found text; no shell splits it")
        if not isinstance(run, list):
            return run
        return [{"file": word} if _names_a_file(word, index == 0) else word for index, word in enumerate(run)]

    @model_validator(mode="after")
    def _add_modules_of_scripts(self, info: ValidationInfo) -> Shell:
        context = ValidationContext.of(info)
        for script in [path for path in context.files if path.suffix == ".py"]:
            if script not in context.memo:
                context.memo[script] = modules_beside(script)
            context.files += context.memo[script]
        self._declared = list(context.files)
        return self

    @property
    def _named_files(self) -> dict[str, str]:
        return self.files if isinstance(self.files, dict) else {name.rstrip("/"): name for name in self.files}

    def mistakes(self) -> Iterator[Mistake]:
        for index, value in enumerate(self.run):
            try:
                list(words_of(with_paths(value)))
            except InputError as error:
                yield Mistake(str(error), ("run", index))
        yield from variable_mistakes(self.env)
        for index, (part, name) in enumerate(self._named_files.items()):
            at = ("files", part if isinstance(self.files, dict) else index)
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                yield Mistake(f"'{name}' leaves the step's folder; name a file that the program writes inside it", at)
            if part == "stdout":
                yield Mistake("'stdout' is what the program prints; give the file another name", at)

    def sketch(self) -> Sketch:
        return Sketch.record(stdout=Sketch("text"), **dict.fromkeys(self._named_files, Sketch("file")))

    def arguments(self) -> dict[str, Any]:
        run = list(words_of(with_paths(self.run)))
        places = {"folder": self._folder, "declared": self._declared}
        return {"run": run, "files": self._named_files, "env": dict(Environment.of(self.env)), **places}


def _names_a_file(word: Any, is_program: bool) -> bool:
    """Whether a word of the command is an input file. An absolute path that is absent here may be on the workers."""
    if not isinstance(word, str) or word.startswith(("/dev/", "/proc/", "/sys/")):
        return False
    return os.path.isfile(word) if word.startswith("/") else is_program and "/" in word  # noqa: PTH113 - never raises
