"""An op's documentation, from its declaration: for `hpcflow ops`, the JSON Schema and docs/ops.md."""

from __future__ import annotations

import ast
import inspect
import json
import textwrap
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from hpcflow.ops.core.declaration import Op

_TYPES = {"string": "text", "boolean": "true or false", "object": "mapping", "array": "list"}


@dataclass(frozen=True)
class Argument:
    name: str
    type: str
    default: str
    text: str


@dataclass(frozen=True)
class Manual:
    name: str
    summary: str
    text: str
    arguments: list[Argument]


def describe(op: type[Op]) -> Manual:
    text = inspect.cleandoc(op.__doc__ or "")
    if op.declared.bulky:
        text += "\n\nIts large fields are freed after their last use, unless the step says `keep: true`."
    if op.declared.exports:
        text += f"\n\nAn output of it may also be {', '.join(op.declared.exports)}."
    summary = " ".join(text.partition("\n\n")[0].split()).partition(". ")[0].removesuffix(".")
    arguments = sorted(_arguments(op, op.unkeyed()), key=lambda argument: argument.name in op.unkeyed())
    return Manual(op.declared.name, summary, text, arguments)


def _arguments(model: type[BaseModel], unkeyed: frozenset[str], prefix: str = "") -> Iterator[Argument]:
    schema = schema_of(model)
    for attribute, field in model.model_fields.items():
        name = field.alias or attribute
        own = schema["properties"][name]
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        absent = default is None or isinstance(default, BaseModel) or default in ([], {}, ())
        given = "required" if field.is_required() else "optional" if absent else f"default {_yaml(default)}"
        text = own.get("description", "") + " Not in the key." * (name in unkeyed)
        yield Argument(prefix + name, _type(own, schema), given, text.strip())
        for inner, joint in dict.fromkeys(_models_in(field.annotation, ".")):
            yield from _arguments(inner, frozenset(), prefix + name + joint)


def _models_in(annotation: Any, joint: str) -> Iterator[tuple[type[BaseModel], str]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation, joint
    joint = {dict: ".NAME.", list: "[]."}.get(typing.get_origin(annotation), joint)
    for inner in typing.get_args(annotation):
        yield from _models_in(inner, joint)


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """Pydantic's JSON Schema, with the text under each attribute as its description.

    Pydantic could read those texts itself, but only at import, which would slow every command.
    """
    schema = model.model_json_schema(ref_template=f"#/$defs/{model.__name__}.{{model}}")
    texts = {name: text for base in reversed(model.__mro__) for name, text in _attribute_texts(base).items()}
    for name, field in model.model_fields.items():
        if name in texts:
            schema["properties"][field.alias or name]["description"] = texts[name]
    return schema


@cache
def _attribute_texts(model: type) -> dict[str, str]:
    if not issubclass(model, BaseModel) or model is BaseModel:
        return {}
    try:
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    except (OSError, IndentationError):
        return {}
    texts = {}
    for pair in pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str() as text)):
                texts[name] = " ".join(text.split())
    return texts


def _type(own: Mapping[str, Any], schema: Mapping[str, Any], depth: int = 0) -> str:
    def inner(part: Any) -> str:
        return _type(part, schema, depth + 1) if isinstance(part, dict) and depth < 6 else "any"

    if "$ref" in own:
        return inner(schema["$defs"][own["$ref"].rpartition(".")[2]])
    if "x-takes" in own:
        return " or ".join(own["x-takes"]) or "any"
    if "anyOf" in own:
        return " or ".join(dict.fromkeys(inner(choice) for choice in own["anyOf"] if choice.get("type") != "null"))
    if "enum" in own or "const" in own:
        return ", ".join(f"`{_yaml(choice)}`" for choice in own.get("enum") or [own["const"]])
    if "prefixItems" in own:
        return f"[{', '.join(map(inner, own['prefixItems']))}]"
    kind = own.get("format") or _TYPES.get(own.get("type", ""), own.get("type", "any"))
    item = inner(own.get("items") or own.get("additionalProperties"))
    return kind if item == "any" else f"{kind} of {f'({item})' if ' or ' in item else item}"


def _yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def page(manuals: Sequence[Manual]) -> str:
    """The text of docs/ops.md."""

    def row(*cells: str) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    lines = ["# Ops", "", "What a step can name. `hpcflow ops --markdown > docs/ops.md` writes this page.", ""]
    lines += [row("op", "what it does"), "|---|---|"]
    lines += [row(f"[`{manual.name}`](#{manual.name.replace('.', '')})", manual.summary) for manual in manuals]
    for manual in manuals:
        lines += [
            "",
            f"## {manual.name}",
            "",
            manual.text,
            "",
            row("argument", "type", "", "meaning"),
            "|---|---|---|---|",
        ]
        lines += [row(f"`{one.name}`", one.type, one.default, one.text) for one in manual.arguments]
    return "\n".join(lines) + "\n"
