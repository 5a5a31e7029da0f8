"""Finds the files that users' code uses without declaring them, so that an edit to one leaves no stale result.

What Python and HDF5 open is heard as it happens. What other programs and libraries open is told by its name.
"""

from __future__ import annotations

import glob
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from hpcflow.ops.running.mentions import mentioned, text_of
from hpcflow.ops.running.task import StepError, Task
from hpcflow.store import stamp

_SYSTEM = tuple(f"/{name}/" for name in ("bin", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "usr"))
_INSTALLED = (
    f"{top}/{name}" for top in (sys.prefix, sys.base_prefix) for name in ("bin", "etc", "lib", "lib64", "share", "ssl")
)
_OWN = (*_INSTALLED, platformdirs.user_cache_dir(), str(Path(__file__).parents[2]), os.environ.get("HPCFLOW_CACHE"))
_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "subprocess.Popen", "os.system"})

_current: ContextVar[Watch | None] = ContextVar("watch", default=None)
_watches: set[Watch] = set()
_modules: dict[str, tuple[str, str]] = {}
"""For each file of the user's that Python imported for a step: its stamp then, and the run."""


class Watch:
    """One step's files, each with its stamp when first met. `folder` holds the user's code."""

    def __init__(self, task: Task, folder: Path, declared: Iterable[Path]) -> None:
        self.task, self.folder, self.declared = task, str(folder), set(map(str, declared))
        self.start, self.threads = time.time(), set(threading.enumerate())
        self.stamps: dict[str, str] = {}
        self.only_read: dict[str, bool] = {}
        self.folders: dict[str, float] = {}

    def counts(self, name: str) -> bool:
        """Not what is in the key already, nor installed software, caches, settings and the store."""
        if name.startswith(tuple(f"{folder}/" for folder in (*_OWN, self.task.store) if folder)):
            return False
        if not self.declared.isdisjoint([name, *map(str, Path(name).parents)]):
            return False
        inner = f"{name}/".removeprefix(f"{self.folder}/")
        folders = inner.split("/")[:-2]
        return not inner.startswith(_SYSTEM) and not any(f[:1] == "." or f.endswith("-packages") for f in folders)

    def note(self, pattern: str) -> None:
        if pattern not in self.stamps:
            self.stamps[pattern] = stamp(pattern)

    def opened(self, name: str, flags: int) -> None:
        if name.endswith((".py", ".pyc")) or "__pycache__" in name or not self.counts(name):
            return
        pattern, read_only = glob.escape(name), not flags & (os.O_WRONLY | os.O_RDWR)
        with suppress(OSError):
            if Path(name).is_dir() or (pattern not in self.stamps and Path(name).stat().st_ctime > self.start):
                return
        self.only_read[pattern] = read_only and self.only_read.get(pattern, True)
        if flags & os.O_WRONLY or (flags & os.O_CREAT and not Path(name).exists()):
            self.stamps[pattern] = ""
        self.note(pattern)

    def listed(self, folder: str) -> None:
        if self.counts(f"{folder}/*") and folder not in ("", tempfile.gettempdir()) and self._is_still(folder):
            self.note(f"{glob.escape(folder)}/*")

    def _is_still(self, folder: str) -> bool:
        """Whether it is a folder in which nothing was made or removed, as a program does in its scratch."""
        if not os.path.isdir(folder):  # noqa: PTH112 - never raises
            return False
        changed = Path(folder).stat().st_ctime
        return self.folders.setdefault(folder, changed) == changed <= self.start

    def imported(self, top: str, new: Iterable[str]) -> None:
        """A package that is being worked on, as on PYTHONPATH, and the `new` modules that came with it."""

        def files(names: Iterable[str]) -> list[str]:
            modules = (sys.modules.get(name) for name in names if not name.startswith("hpcflow"))
            found = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
            return [glob.escape(file) for file in found if file and self.counts(file)]

        if not (files([top]) or files(new)):
            return
        for pattern in files([*new, *(name for name in list(sys.modules) if name.partition(".")[0] == top)]):
            before, run = _modules.setdefault(pattern, (stamp(pattern), self.task.run))
            if run != self.task.run and before != stamp(pattern):
                raise StepError(f"'{pattern}' has changed since this worker imported it; restart the cluster")
        for pattern, (before, _) in list(_modules.items()):
            self.stamps[pattern], self.only_read[pattern] = before, True

    def named(self, texts: Iterable[str], folders: Iterable[str] = ()) -> set[str]:
        """Note what the texts name, and give those that are new."""
        beside = (name.rpartition("/")[0] for name in self.declared)
        starts = [*folders, *(folder for folder in beside if self.counts(f"{folder}/*"))]
        new = mentioned(texts, starts, self.task.run, self.counts) - self.stamps.keys()
        for pattern in new:
            self.note(pattern)
        return new

    def command(self, words: Sequence[str], cwd: str | None = None) -> None:
        """A program, what its arguments name, and what the scripts and decks among those name in turn."""
        program, starts = shutil.which(words[0]) or "", [cwd] if cwd else []
        for folder in (word.rpartition("=")[2] for word in words[1:]):
            if folder.startswith("/"):
                self.listed(folder.rstrip("/"))
        files = self.named([*words, program], starts) | self.declared.intersection(words)
        while files:
            texts = {file: text for file in files if (text := text_of(file))}
            folders = [folder for file in texts if self.counts(f"{(folder := file.rpartition('/')[0])}/*")]
            files = self.named([*words, *texts.values()], folders + starts) if texts else set()

    def used(self) -> dict[str, str]:
        """What changed meanwhile is the step's own product, unless it is known only to have read it."""
        busy = {f"{glob.escape(folder)}/*" for folder in list(self.folders) if not self._is_still(folder)}
        return {
            pattern: before
            for pattern, before in list(self.stamps.items())
            if self.only_read.get(pattern) or (pattern not in busy and before == stamp(pattern))
        }


@contextmanager
def listening(watch: Watch) -> Iterator[None]:
    """Tell the watch what this thread does, and the threads that start meanwhile."""
    _listen()
    _listen_to_hdf5()
    token = _current.set(watch)
    _watches.add(watch)
    try:
        yield
    finally:
        _watches.discard(watch)
        _current.reset(token)


def current_watch() -> Watch | None:
    return _current.get()


@cache
def _listen() -> None:
    sys.addaudithook(_hear)


_hearing = threading.local()


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watches or getattr(_hearing, "busy", False) or isinstance(args[0], int):
        return
    _listen_to_hdf5()
    if sys._getframe(1).f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        return
    own, _hearing.busy = _current.get(), True
    try:
        for watch in [own] if own else [w for w in list(_watches) if threading.current_thread() not in w.threads]:
            with suppress(OSError, ValueError):  # The call itself reports a bad name.
                _tell(watch, event, args)
    finally:
        _hearing.busy = False


def _tell(watch: Watch, event: str, args: tuple[Any, ...]) -> None:
    if event == "os.system":
        watch.command(["sh", os.fsdecode(args[0])], str(Path.cwd()))
    elif event == "subprocess.Popen":
        watch.command(list(map(os.fsdecode, args[1])), _absolute(args[2]))
    elif event == "open":
        watch.opened(_absolute(args[0]), args[2])
    else:
        watch.listed(_absolute(args[0]))


def _absolute(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name or "."))  # noqa: PTH100


def _listen_to_hdf5() -> None:
    """HDF5 opens its files itself, and h5py raises no audit event for that."""
    module: Any = sys.modules.get("h5py.h5f")
    if (original := getattr(module, "open", None)) and original.__name__ != "audited":

        def audited(name: bytes, flags: int = module.ACC_RDWR, *args: Any, **kwargs: Any) -> Any:
            _hear("open", (name, None, os.O_RDWR if flags & module.ACC_RDWR else os.O_RDONLY))
            return original(name, flags, *args, **kwargs)

        module.open = audited
