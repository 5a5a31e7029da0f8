"""A step's key: the hash of everything that can change its result, and of nothing else."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hpcflow.errors import InputError
from hpcflow.ops import Sketch
from hpcflow.ops.core.declaration import Omitted
from hpcflow.store import digest


class KeyHasher:
    """Hashes values by way of a canonical JSON text.

    In that text 1, 1.0, "1" and true all differ. A type that JSON lacks becomes a mapping whose key starts with $. A
    file stands for the hash of its contents, and a step's result for that step's key.
    """

    def __init__(self, hash_file: Callable[[Path], str]) -> None:
        self.hash_file = hash_file
        self._encode = json.JSONEncoder(default=self._other, check_circular=False).encode

    def __call__(self, value: Any) -> str:
        return digest(self._encode(value))

    def text(self, recipe: Mapping[str, Any]) -> str:
        """The JSON of a step's recipe, which its key is the hash of."""
        arguments = {name: value for name, value in recipe["arguments"].items() if not isinstance(value, Omitted)}
        return self._encode({**recipe, "arguments": arguments})

    def _other(self, value: Any) -> Any:
        if isinstance(value, Sketch):
            return value.value if value.origin is None else {"$result": value.origin}
        if isinstance(value, BaseModel):
            return vars(value)
        if isinstance(value, Path):
            return {"$sha256": self.hash_file(value)}
        if hasattr(value, "__key__"):
            return {f"${type(value).__name__}": value.__key__()}
        if isinstance(value, complex):
            return {"$complex": [value.real, value.imag]}
        if isinstance(value, Enum):
            return value.name
        if hasattr(value, "tobytes"):
            listed = value.dtype.hasobject or value.size <= 100
            content = value.tolist() if listed else hashlib.sha256(value.tobytes()).hexdigest()
            return {"$array": [value.dtype.str, value.shape, content]}
        raise InputError(f"a {type(value).__name__} cannot be an argument; give numbers, text, arrays, lists or dicts")
