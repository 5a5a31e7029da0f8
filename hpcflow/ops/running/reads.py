"""Catching a `python` step that reads one of the user's files behind the store's back.

The file would not count in the step's key, so an edit to it would leave a stale result.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

from hpcflow.ops.running.task import StepError

_opened: ContextVar[dict[str, int] | None] = ContextVar("opened", default=None)
_CODE = (".py", ".pyc")
_CLOCK_TICK = 0.02
"""A file's time stamp may lag the clock by this much."""


@cache
def _listen() -> None:
    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None and not isinstance(args[0], int):
            opened.setdefault(os.path.abspath(os.fsdecode(args[0])), args[2])  # noqa: PTH100

    sys.addaudithook(hear)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


@contextmanager
def only_declared_reads(folder: Path, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Fail if what runs inside reads an older file that a text argument names, or that lies in the code's folder."""
    _listen()
    token, start = _opened.set(opened := dict[str, int]()), time.time()
    try:
        yield
    finally:
        _opened.reset(token)
    read = [Path(name) for name, flags in opened.items() if not flags & (os.O_WRONLY | os.O_RDWR)]
    values = list(_leaves(arguments)) if read else []
    declared = {os.path.abspath(value) for value in values if isinstance(value, Path)}  # noqa: PTH100
    named = {os.path.abspath(value) for value in values if isinstance(value, str)}  # noqa: PTH100
    for path in read:
        suspect = str(path) in named or _is_users(path, folder)
        undeclared = suspect and declared.isdisjoint(map(str, (path, *path.parents)))
        if undeclared and path.is_file() and path.stat().st_mtime < start - _CLOCK_TICK:
            raise StepError(f"it read '{path}', whose edits the store would miss; pass it as {{file: path}}")


def _is_users(path: Path, folder: Path) -> bool:
    """Data beside the code, and no part of an environment, a cache or a store."""
    if not path.is_relative_to(folder) or path.suffix in _CODE or path.is_relative_to(sys.prefix):
        return False
    return not any(part.startswith(".") or part.endswith("-packages") for part in path.relative_to(folder).parts)
