"""Nested lists, tuples and dicts, such as a loop's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hpcflow.errors import InputError


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply a function to what nested lists, tuples and dicts hold. The `others` have the same structure."""
    if isinstance(tree, Mapping):
        if all(isinstance(other, Mapping) and other.keys() == tree.keys() for other in others):
            return {key: map_leaves(function, tree[key], *(other[key] for other in others)) for key in tree}
    elif isinstance(tree, list | tuple):
        if all(isinstance(other, list | tuple) and len(other) == len(tree) for other in others):
            items = [map_leaves(function, *each) for each in zip(tree, *others, strict=True)]
            return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    elif not any(isinstance(other, Mapping | list | tuple) for other in others):
        return function(tree, *others)
    raise InputError(f"expected {_structure(tree)}, but got {_structure(others[0])}")


def _structure(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict of {', '.join(map(str, tree))}"
    return f"a list of {len(tree)}" if isinstance(tree, list | tuple) else "one value"


def leaves(tree: Any) -> list[Any]:
    map_leaves((found := list[Any]()).append, tree)
    return found
