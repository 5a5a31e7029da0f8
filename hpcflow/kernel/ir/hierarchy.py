"""Thread hierarchies: `par` levels run independently, `con` levels run concurrently and may synchronise."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import index
from typing import Any

from hpcflow.kernel.ir.recorder import TraceError


class hw_scope(enum.Flag):
    """The hardware that a level may be spread over. Combine with `|`."""

    thread = enum.auto()
    block = enum.auto()
    device = enum.auto()
    all = thread | block | device


@dataclass(frozen=True)
class mem:
    """Scratch memory, in bytes, that the members of a level share."""

    bytes: int


@dataclass(frozen=True)
class Spec:
    """A level and those inside it, outermost first. A width of 0 is chosen at launch."""

    synchronizable: bool
    width: int = 0
    inner: Spec | None = None
    memory: int = 0
    scope: hw_scope = hw_scope.all

    def __post_init__(self) -> None:
        if self.width < 0 or self.memory < 0:
            raise TraceError(f"a level's width and memory cannot be negative, as in {self}")

    @property
    def levels(self) -> tuple[Spec, ...]:
        return (self, *(self.inner.levels if self.inner else ()))

    @property
    def depth(self) -> int:
        return len(self.levels)

    def level(self, level: int) -> Spec:
        if not 0 <= level < self.depth:
            raise TraceError(f"{self} has levels 0 to {self.depth - 1}, and no level {level}")
        return self.levels[level]

    def is_synchronizable(self, level: int) -> bool:
        return self.level(level).synchronizable

    def static_width(self, level: int) -> int:
        """The width as written, which is 0 where the launch chooses."""
        return self.level(level).width

    get_width = static_width

    def get_mem(self, level: int) -> int:
        return self.level(level).memory

    def get_scope(self, level: int) -> hw_scope:
        return self.level(level).scope

    def get_inner(self, level: int = 0) -> Spec | None:
        return self.level(level).inner

    def with_width(self, level: int, width: int) -> Spec:
        return self._with(level, width=width)

    def with_mem(self, level: int, bytes: int) -> Spec:
        return self._with(level, memory=bytes)

    def with_inner(self, level: int, inner: Spec | None) -> Spec:
        return self._with(level, inner=inner)

    def _with(self, level: int, **change: Any) -> Spec:
        changed = replace(self.level(level), **change)
        return self._with(level - 1, inner=changed) if level else changed

    def __repr__(self) -> str:
        scope = " | ".join(f"hw_scope.{flag.name}" for flag in self.scope) if self.scope != hw_scope.all else ""
        parts = (self.width, self.inner, self.memory and f"mem({self.memory})", scope)
        return f"{'con' if self.synchronizable else 'par'}({', '.join(str(part) for part in parts if part)})"


@lru_cache(1024, typed=True)
def _level(synchronizable: bool, *args: int | Spec | mem | hw_scope) -> Spec:
    given: dict[str, Any] = {}
    value: object
    for arg in args:
        match arg:
            case Spec():
                name, value = "inner", arg
            case mem():
                name, value = "memory", arg.bytes
            case hw_scope():
                name, value = "scope", arg
            case _ if hasattr(arg, "__index__") and not isinstance(arg, bool):
                name, value = "width", index(arg)
            case _:
                raise TraceError(f"a level takes a width, an inner level, mem(bytes) and a hw_scope, but not {arg!r}")
        if name in given:
            raise TraceError(f"a level takes its {name} once, but got {given[name]!r} and {value!r}")
        given[name] = value
    return Spec(synchronizable, **given)


def par(*args: int | Spec | mem | hw_scope) -> Spec:
    """A level whose members run in any order. Takes a width, an inner level, `mem` and a `hw_scope`."""
    return _level(False, *args)


def con(*args: int | Spec | mem | hw_scope) -> Spec:
    """A level whose members all run at once, and may `sync`. Takes what `par` takes."""
    return _level(True, *args)
