"""The op `python`, which calls a user's own function."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, WithJsonSchema

from hpcflow.errors import Mistake
from hpcflow.formula import suggest
from hpcflow.ops.code_hashing.source_code import Code, read_code
from hpcflow.ops.core.arguments import CommandLineText, ValidationContext
from hpcflow.ops.core.declaration import Op
from hpcflow.ops.user_code.environment import Environment, Variables, variable_mistakes
from hpcflow.ops.user_code.file_arguments import UserValue, with_paths


def _code(call: Any, info: ValidationInfo) -> Code:
    context = ValidationContext.of(info)
    if inspect.isfunction(call):
        file = Path(inspect.unwrap(call).__code__.co_filename)
        if "<" in call.__qualname__ or not file.is_file():
            raise ValueError(f"a function must stand at the top level of a .py file, and {call.__qualname__} does not")
        call = f"{file.absolute()}:{call.__name__}"
    name, _, function = call.rpartition(":") if isinstance(call, str) else ("", "", "")
    if not name.endswith(".py") or not function.isidentifier():
        raise ValueError(f"expected 'file.py:function', but found {call!r:.60}")
    if (memo := (Code, type(call), call)) not in context.memo:
        path = context.existing(CommandLineText(name) if isinstance(call, CommandLineText) else name)
        context.memo[memo] = read_code(path, function)
    code: Code = context.memo[memo]
    context.code.append(code.__key__())
    return code


UserCode: TypeAlias = Annotated[
    Code, PlainValidator(_code), WithJsonSchema({"type": "string", "pattern": r"\.py:\w+$"})
]
"""`file.py:function`, as an argument."""
Keywords: TypeAlias = Annotated[dict[str, UserValue], AfterValidator(lambda named: dict(sorted(named.items())))]
"""The arguments of a user's function, whose order does not count in the key."""


def signature_mistakes(code: Code, names: Mapping[str, str]) -> Iterator[Mistake]:
    """Check a call's keywords. `names` maps each to the op's argument that gives it, such as `with`."""
    needed, accepted = code.signature
    unknown = [name for name in names if accepted is not None and name not in accepted]
    for name in unknown:
        yield Mistake(f"{code.function}() takes no '{name}'{suggest(name, accepted or ())}", (names[name], name))
    if not unknown and (missing := [name for name in needed if name not in names]):
        yield Mistake(f"{code.function}() also needs {', '.join(missing)}, under `with`", ("with",))


class Python(Op, name="python", runs="hpcflow.ops.user_code.run_function:call_function", version=2, words=("env",)):
    """Call your own function, as one task.

    It gets a field gathered, as a read-only NumPy array, and a result with parts as a dict. It returns numbers,
    text, arrays, lists and dicts of them, or a field such as `hpcflow.qcd.Gauge(array)`.
    """

    call: UserCode
    """`file.py:function`. The function counts in the key, with what it uses of its file and the modules beside it."""
    given: Keywords = Field(default_factory=dict, alias="with")
    """Its keyword arguments. `{file: path}` and a glob's file arrive as a `Path` whose contents count in the key."""
    env: Variables
    """Environment variables, which count in the key. The function runs in a process of its own that has them."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from signature_mistakes(self.call, dict.fromkeys(self.given, "with"))
        yield from variable_mistakes(self.env)

    def arguments(self) -> dict[str, Any]:
        return {"code": self.call, "given": with_paths(self.given), "env": Environment.of(self.env)}
