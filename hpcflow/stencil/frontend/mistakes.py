"""Collecting every mistake in an evolution's arguments, each with its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hpcflow.errors import InputError
from hpcflow.formula import suggest


def settings(given: object, **defaults: Any) -> dict[str, Any]:
    """A mapping with no keys but these, and with defaults for those that are missing or None."""
    if not isinstance(given, Mapping):
        raise InputError(f"expected a mapping with some of {', '.join(defaults)}, but found {given!r:.60}")
    for key in given:
        if key not in defaults:
            raise InputError(f"unknown key '{key}'{suggest(key, defaults)}")
    return defaults | {key: value for key, value in given.items() if value is not None}


def whole(given: Any, least: int) -> int:
    if not hasattr(given, "__index__") or isinstance(given, bool) or given < least:
        raise InputError(f"expected a whole number of {least} or more, but found {given!r:.60}")
    return int(given)
