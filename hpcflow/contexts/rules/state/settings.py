"""A context's settings: checking what users give, and the form in which the rules keep it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.policies.resizing import RESIZE_POLICIES
from hpcflow.formula import suggest

LONGEST_NAME = 200


@dataclass(frozen=True)
class Limits:
    min: int = 0
    max: int | None = None

    def clamp(self, count: float) -> float:
        return max(self.min, count if self.max is None else min(count, self.max))

    def __str__(self) -> str:
        if self.max is None:
            return f"{self.min} or more"
        return str(self.min) if self.min == self.max else f"{self.min} to {self.max}"


@dataclass(frozen=True)
class ContextSpec:
    """A context's settings. docs/contexts.md describes each."""

    name: str
    priority: float = 0
    weight: float = 1
    workers: Limits = Limits()
    gpus: Limits = Limits()
    addresses: tuple[str, ...] | None = None
    multiprocessors: int | None = None
    parent: str | None = None
    inheritor: str | None = None
    policy: Any = "dask"
    task_priorities: tuple[float, float] = (0, 1)
    hypervisor: str = "idle"
    paused: bool = False
    standing: bool = False
    data: Any = None

    def updated(self, settings: Mapping[str, Any]) -> ContextSpec:
        """A copy with a user's settings applied. A wrong one raises a `ContextError`."""
        changes = {}
        for setting, value in settings.items():
            if setting not in _READERS:
                raise ContextError(f"A context has no setting {setting!r}{suggest(setting, _READERS)}")
            read, expected = _READERS[setting]
            try:
                changes[setting] = read(value)
            except (TypeError, ValueError, OverflowError):
                raise ContextError(
                    f"Context {self.name!r}: {setting} is {value!r:.200}; expected {expected}."
                ) from None
        if changes.keys() & {"workers", "gpus"}:
            changes.setdefault("addresses", None)
        return dataclasses.replace(self, **changes)


def named(name: object) -> ContextSpec:
    """The default settings under this name, which is checked."""
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise ContextError(f"A context's name is 1 to {LONGEST_NAME} printable characters; found {name!r:.80}.")
    return ContextSpec(name)


def _require(condition: bool, value: Any) -> Any:
    if not condition:
        raise ValueError(value)
    return value


def _number(value: Any) -> Any:
    """A finite number, as a plain int or float, since the settings are shown as JSON."""
    _require(isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value), value)
    return int(value) if isinstance(value, Integral) else float(value)


def _count(value: Any) -> int:
    return int(_require(isinstance(value, Integral) and _number(value) >= 0, value))


def _limits(value: Any) -> Limits:
    if value is None or isinstance(value, Mapping):
        value = Limits(**value or {})
    elif isinstance(value, tuple | list):
        low, high = value
        value = Limits(low, high)
    elif not isinstance(value, Limits):
        value = Limits(value, value)
    low = _count(value.min or 0)
    return Limits(low, None if value.max is None else _require(value.max >= low, _count(value.max)))


def _addresses(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    addresses = tuple(dict.fromkeys([value] if isinstance(value, str) else value))
    _require(all(isinstance(address, str) for address in addresses), value)
    return addresses


def _priorities(value: Any) -> tuple[float, float]:
    low, high = value
    _require(low <= high, value)
    return (-math.inf if low == -math.inf else _number(low)), (math.inf if high == math.inf else _number(high))


_LIMITS = (_limits, "a count, (min, max) or {'min': ..., 'max': ...}, in whole numbers with 0 <= min <= max")
_NAME = (lambda value: _require(value is None or isinstance(value, str), value), "a context's name")
_FLAG = (lambda value: _require(isinstance(value, bool), value), "True or False")
_READERS: dict[str, tuple[Any, str]] = {
    "priority": (_number, "a finite number"),
    "weight": (lambda value: _require(1e-6 <= value <= 1e6, _number(value)), "a number from 1e-6 to 1e6"),
    "workers": _LIMITS,
    "gpus": _LIMITS,
    "addresses": (_addresses, "a list of workers' addresses"),
    "multiprocessors": (
        lambda value: value if value is None else _require(0 < value <= 10**6, _count(value)),
        "a count from 1 to 1,000,000",
    ),
    "parent": _NAME,
    "inheritor": _NAME,
    "policy": (lambda value: value, ""),
    "task_priorities": (_priorities, "(lowest, highest)"),
    "hypervisor": (
        lambda value: _require(value in list(RESIZE_POLICIES), value),
        f"one of {', '.join(RESIZE_POLICIES)}",
    ),
    "paused": _FLAG,
    "standing": _FLAG,
    "data": (lambda value: value, ""),
}
