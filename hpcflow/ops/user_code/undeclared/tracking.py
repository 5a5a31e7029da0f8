"""Tracks the files and variables that users' code uses without declaring them, so that no result goes stale.

audit_hooks.py sees what Python and HDF5 open, as it happens. program_reads.py infers what other programs and libraries
open, from the names in their texts. Both report to the step's `InputTracker`.
"""

from __future__ import annotations

import glob
import os
import re
import sys
import tempfile
import threading
import time
from collections import ChainMap
from collections.abc import Iterable, Mapping
from pathlib import Path

import platformdirs

from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.ops.user_code.step_task import StepTask
from hpcflow.ops.user_code.undeclared import env_variables
from hpcflow.store.undeclared_inputs import ABSENT, DOUBTFUL, MADE, VARIABLE, stamp

RECORD = ".hpcflow"
"""The folder in which a run keeps its record."""

_BOOKKEEPING = (RECORD, "__pycache__", "dask-scratch-space")
_CACHES = (
    *(platformdirs.user_cache_dir(name) for name in ("dask-hpcflow", "fontconfig", "matplotlib", "numba")),
    *(os.path.expanduser(name) for name in ("~/.cupy", "~/.nv", "~/.triton")),  # noqa: PTH111 - never raises
    os.environ.get("HPCFLOW_CACHE"),
)


class InputTracker:
    """The files and variables that one step uses, each as a pattern with the stamp that it had when it was first seen.

    `folder` holds the user's code. The `declared` files and the variables in `env` are in the key already. `written`
    has the patterns that the step is known to write to. `is_opaque` is set once the step uses a program or a library
    whose writes the audit hooks cannot see.
    """

    def __init__(self, task: StepTask, folder: Path, declared: Iterable[Path], env: Mapping[str, str]) -> None:
        self.task, self.folder, self.declared, self.env = task, str(folder), set(map(str, declared)), env
        self.environment = ChainMap(dict(env), os.environ)
        self.start, self.threads = time.time(), set(threading.enumerate())
        self.written: set[str] = set()
        self.is_opaque = False
        self._ignored = tuple(f"{folder}/" for folder in (*_CACHES, task.store) if folder)
        self._stamps: dict[str, str] = {}
        self._read: set[str] = set()  # The files that Python opened to read.
        self._looked_for: set[str] = set()
        self._fresh: set[str] = set()  # Of those read, the ones that had changed since the start.
        self._matched: dict[str, list[str]] = {}  # The files that each glob matched at first.
        self._listings: dict[str, tuple[str, str]] = {}  # For a listing's glob, its folder and the top of its tree.

    @property
    def has_seen_files(self) -> bool:
        """Whether the step used any file, or asked whether one exists."""
        found = (name.startswith("/") and before != ABSENT for name, before in list(self._stamps.items()))
        return bool(self._read or self._looked_for or self._listings) or any(found)

    def counts(self, name: str) -> bool:
        """Whether to track a path. Declared files, installed software, caches, the store and run records are not."""
        inside = f"{name}/"
        if inside.startswith(self._ignored) or any(f"/{folder}/" in inside for folder in _BOOKKEEPING):
            return False
        if is_installed(name) and not (name.startswith(f"{self.folder}/") and is_installed(self.folder)):
            return False
        return self.declared.isdisjoint([name, *map(str, Path(name).parents)])

    def may_list(self, folder: str) -> bool:
        """Whether to track a folder's listing. The system's temporary folders change all the time, and are not."""
        return folder not in ("", "/", "/dev/shm", tempfile.gettempdir()) and self.counts(f"{folder}/*")

    def note(self, patterns: Iterable[str]) -> set[str]:
        """Take the stamps of the patterns that are new, and give those patterns."""
        for pattern in (new := set(patterns) - self._stamps.keys()):
            self._stamps[pattern] = stamp(pattern)
            if glob.has_magic(re.sub(r"\[.\]", "", pattern)):
                self._matched[pattern] = _matches(pattern)
        return new

    def opened(self, name: str, flags: int) -> None:
        if (pattern := glob.escape(name)) in self._read and not flags & (os.O_WRONLY | os.O_RDWR):
            return
        if not self.counts(name) or Path(name).is_dir():
            return
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.written.add(pattern)
        if not flags & (os.O_WRONLY | os.O_TRUNC) and pattern not in self._read:
            self._read.add(pattern)
            if self._is_recent(name):
                self._fresh.add(pattern)
                self._stamps.pop(pattern, None)
            self.note([pattern])

    def looked_for(self, name: str) -> None:
        """The step asked whether a file exists, or for its size or time.

        The parents of its declared files and of Python are left out, since resolving a path asks about each of them.
        """
        is_above = any(own.startswith(f"{name.rstrip('/')}/") for own in (*self.declared, f"{sys.prefix}/"))
        if not is_above and self.counts(name):
            if self._stamps.get(pattern := glob.escape(name)) == ABSENT and pattern not in self._read:
                del self._stamps[pattern]  # The step may be waiting for the file to appear.
            self._looked_for.add(pattern)
            self.note([pattern])

    def listed(self, folder: str, top: str | None = None) -> None:
        """The step may list this folder. `top` is the program's argument that the folder lies under."""
        if self.may_list(folder):
            patterns = [f"{glob.escape(folder)}/*", f"{glob.escape(folder)}/.*"]
            self._listings |= dict.fromkeys(self.note(patterns), (folder, top or folder))

    def looked_up(self, names: Iterable[str]) -> list[str]:
        """Note the variables among these names, and give the values of those that are set."""
        found = env_variables.relevant(names, self.environment)
        self.note(VARIABLE + name for name in found - self.env.keys())
        return [self.environment[name] for name in found if name in self.environment]

    def used(self) -> dict[str, str]:
        """The stamps of what the step used. Files that it wrote are left out; those it may have written are marked."""
        stamps = dict(self._stamps)
        after = {pattern: stamp(pattern) for pattern in stamps}
        listings = self._listings if self.is_opaque else {}
        # If a program changed anything under a folder, the folder is for its results or its scratch, and no input.
        busy = {top for p, (folder, top) in listings.items() if stamps[p] != after[p] or self._is_recent(folder)}
        idle = {pattern for pattern, (_, top) in listings.items() if top in busy and stamps[pattern] == after[pattern]}
        final = {pattern: self._final_stamp(pattern, before, after[pattern]) for pattern, before in stamps.items()}
        return {pattern: kept for pattern, kept in final.items() if kept and pattern not in idle}

    def _final_stamp(self, pattern: str, before: str, after: str) -> str | None:
        """The stamp to store for a pattern, from those before and after the step, or None if it was no input."""
        is_untouched = after == before != ABSENT and pattern not in self._fresh
        if pattern in self.written and not (
            is_untouched and (pattern in self._read or pattern not in self._looked_for)
        ):
            return None
        if pattern in self._fresh:
            return None if after == ABSENT else DOUBTFUL * self.is_opaque + before
        if after == before or pattern in self._read:
            return before
        if not self.is_opaque:  # The audit hooks saw every write.
            folder = pattern.rpartition("/")[0] if pattern in self._matched else pattern
            return None if any(name.startswith(f"{folder}/") for name in list(self.written)) else DOUBTFUL + before
        names = self._matched.get(pattern)
        if after == ABSENT or not self.written.isdisjoint(map(glob.escape, names or ())):
            return None
        return MADE if before == ABSENT or (names and names != _matches(pattern)) else DOUBTFUL + before

    def _is_recent(self, name: str) -> bool:
        """Whether a file has changed since the step began, or a folder has gained or lost a name."""
        try:
            return Path(name).stat().st_ctime > self.start
        except OSError:
            return False


def _matches(pattern: str) -> list[str]:
    return sorted(glob.iglob(pattern))  # noqa: PTH207
