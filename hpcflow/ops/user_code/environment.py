"""`env`: the environment variables that a step sets for the user's function or program."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, Field

from hpcflow.errors import InputError, Mistake
from hpcflow.ops.core.arguments import native
from hpcflow.ops.core.declaration import Omitted
from hpcflow.ops.core.sketch import sketch_of
from hpcflow.ops.user_code.file_arguments import UserValue, with_paths, words_of

Variables: TypeAlias = Annotated[
    dict[str, UserValue],
    AfterValidator(lambda named: dict(sorted(named.items())) or Omitted()),
    Field(default_factory=Omitted),
]


class Environment(dict[str, str]):
    """Environment variables. If an implementation's arguments hold any, it runs in a process that has them set."""

    @classmethod
    def of(cls, env: Mapping[str, Any]) -> Environment:
        return cls({name: next(words_of(with_paths(value))) for name, value in env.items()})

    def native(self) -> dict[str, str]:
        return {name: native(value) for name, value in self.items()}


def variable_mistakes(env: Mapping[str, Any]) -> Iterator[Mistake]:
    for name, value in with_paths(env).items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            yield Mistake(f"'{name}' cannot name a variable: use letters, digits and '_'", ("env", name))
        try:
            list(words_of(value))
        except InputError as error:
            yield Mistake(str(error), ("env", name))
            continue
        inner = value["file"] if isinstance(value, dict) else value
        if (found := sketch_of(inner)).kind == "list" or found.shape or isinstance(inner, list):
            yield Mistake(f"a variable holds one text, number or file, but found {found}", ("env", name))
