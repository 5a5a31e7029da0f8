"""Collecting every mistake in an evolution's arguments, each with its place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpcflow.errors import InputError
from hpcflow.formula import suggest


class Fault(NamedTuple):
    message: str
    at: tuple[str | int, ...]
    offset: int


class Refused(InputError):
    """`faults` has the parts of the message."""

    faults: tuple[Fault, ...] = ()


@dataclass
class Faults:
    found: list[Fault] = field(default_factory=list)

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """An `InputError` ends the block, and is noted."""
        try:
            yield
        except InputError as error:
            self.found.append(Fault(str(error), place, getattr(error, "offset", 0)))

    def refuse_if_any(self) -> None:
        if self.found:
            error = Refused("\n".join(f"{'.'.join(map(str, fault.at))}: {fault.message}" for fault in self.found))
            error.faults = tuple(self.found)
            raise error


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
