"""The JSON Schema of workflows, for editors. `check` knows more: references, shapes and files."""

from __future__ import annotations

from typing import Any

from hpcflow.ops import all_ops
from hpcflow.ops.manual import describe, schema_of
from hpcflow.workflow.parse.sections import ContextSettings, Sections, StepSettings

_REFERENCE = {
    "anyOf": [
        {"type": "string", "pattern": r"\$"},
        {"type": "object", "required": ["from", "at"]},
        {"type": "object", "required": ["previous", "along", "first"]},
    ]
}
_SHOWN = ("description", "default")
_AXIS = {
    "anyOf": [
        {"type": "array", "minItems": 1},
        {"type": "object", "required": ["range"], "properties": {"range": {}}, "additionalProperties": False},
        {
            "type": "object",
            "required": ["glob"],
            "properties": {"glob": {"type": "string"}, "exclude": {}},
            "additionalProperties": False,
        },
        {"$ref": "#/$defs/reference"},
    ]
}


def workflow_schema() -> dict[str, Any]:
    definitions: dict[str, Any] = {"reference": _REFERENCE}

    def adopted(model: Any) -> dict[str, Any]:
        schema = schema_of(model)
        for name, nested in schema.pop("$defs", {}).items():
            nested.pop("type", None)  # An op may take a short form of a mapping, such as one of its values alone.
            definitions[f"{model.__name__}.{name}"] = _loosened(nested)
        return _loosened(schema)

    ops, settings = all_ops(), adopted(StepSettings)["properties"]
    settings["op"] = {"oneOf": [{"const": name, "description": describe(op).summary} for name, op in ops.items()]}
    cases = []
    for name, op in ops.items():
        own = adopted(op)
        own["properties"] |= dict.fromkeys(settings, True)
        cases.append({"if": {"required": ["op"], "properties": {"op": {"const": name}}}, "then": own})
    schema: dict[str, Any] = schema_of(Sections) | {"title": "hpcflow workflow"}
    entries = {
        "sweep": _AXIS,
        "contexts": adopted(ContextSettings) | {"type": ["object", "null"]},
        "steps": {"type": "object", "required": ["op"], "properties": settings, "allOf": cases},
    }
    for section, entry in entries.items():
        schema["properties"][section]["additionalProperties"] = entry
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "$defs": definitions}


def _loosened(schema: dict[str, Any]) -> dict[str, Any]:
    """A copy of the schema that also allows a `$` reference in place of any value inside it."""

    def either(inner: dict[str, Any]) -> dict[str, Any]:
        shown = {key: inner[key] for key in _SHOWN if key in inner}
        return {**shown, "anyOf": [_loosened(inner), {"$ref": "#/$defs/reference"}]}

    loose = dict(schema)
    for key, inner in schema.items():
        if key == "properties":
            loose[key] = {name: either(one) for name, one in inner.items()}
        elif key in ("items", "additionalProperties") and isinstance(inner, dict):
            loose[key] = either(inner)
        elif key in ("anyOf", "prefixItems"):
            loose[key] = list(map(either if key == "prefixItems" else _loosened, inner))
    return loose
