"""Reports to a step's `InputTracker` the files that Python and HDF5 open, list or stat, and the programs they start."""

from __future__ import annotations

import glob
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib.util import resolve_name, source_from_cache
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from hpcflow.errors import InputError
from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.ops.user_code.undeclared.libraries import LIBRARIES
from hpcflow.ops.user_code.undeclared.program_reads import follow_command
from hpcflow.ops.user_code.undeclared.tracking import InputTracker

_CHANGES = {"os.mkdir": 0, "os.remove": 0, "os.rmdir": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}
"""The audit events that make or remove a name, and the position of that name among their arguments."""
_EVENTS = frozenset({"open", "stat", "hdf5", "os.listdir", "os.scandir", "subprocess.Popen", "os.system", *_CHANGES})
_OWN_THREADS = ("hpcflow", "asyncio_", "Dask-")
"""How the names of the threads start that work for the engine, and not for a user's function."""

_current: ContextVar[InputTracker | None] = ContextVar("tracker", default=None)
_trackers: set[InputTracker] = set()
_thread_state = threading.local()
_installing = threading.Lock()


@contextmanager
def tracking(tracker: InputTracker) -> Iterator[None]:
    """Report to the tracker what this thread does in the block, and what the threads that start meanwhile do."""
    with _installing:
        _install_hooks()
        _hook_hdf5()
    token = _current.set(tracker)
    _trackers.add(tracker)
    try:
        yield
    finally:
        _trackers.discard(tracker)
        _current.reset(token)


@contextmanager
def untracked() -> Iterator[None]:
    """Report nothing in the block. This is for a tracker's own use of files."""
    before, _thread_state.busy = getattr(_thread_state, "busy", False), True
    try:
        yield
    finally:
        _thread_state.busy = before


def importing(names: Iterable[str]) -> None:
    """This thread is about to import these modules."""
    trackers = _trackers_of_thread()
    with untracked():
        for tracker in trackers:
            LIBRARIES.importing(tracker, names)


def _trackers_of_thread() -> list[InputTracker]:
    """The steps that this thread may be working for: its own, or else all that began before it did."""
    if getattr(_thread_state, "busy", False):
        return []
    if own := _current.get():
        return [own]
    if (thread := threading.current_thread()).name.startswith(_OWN_THREADS):
        return []
    return [tracker for tracker in list(_trackers) if thread not in tracker.threads]


@cache
def _install_hooks() -> None:
    sys.addaudithook(_on_event)
    for name in ("stat", "lstat", "access"):
        setattr(os, name, _audited(getattr(os, name)))
    vars(importlib)["import_module"] = _audited_import(importlib.import_module)


def _audited_import(function: Callable[[str, str | None], ModuleType]) -> Callable[..., ModuleType]:
    """Wrap `import_module`, which raises no audit event. The loader of a step's own code may refuse the import."""

    @wraps(function)
    def audited(name: str, package: str | None = None) -> ModuleType:
        if _trackers and (package or not name.startswith(".")):
            if check := getattr(sys._getframe(1).f_globals.get("__loader__"), "refuse_hidden", None):
                check(resolve_name(name, package))
            importing([resolve_name(name, package)])
        return function(name, package)

    return audited


def _audited(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `os.stat` or the like. Python raises no audit event for those, and every test for a file ends in one."""

    @wraps(function)
    def audited(path: Any, *args: Any, **kwargs: Any) -> Any:
        if _trackers and kwargs.get("dir_fd") is None:
            _on_event("stat", (path,))
        return function(path, *args, **kwargs)

    audited.__module__ = "os"  # Pickle finds it by this name.
    for supported in (os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks):
        if function in supported:
            supported.add(audited)
    return audited


def _hook_hdf5() -> None:
    """Wrap h5py's functions, since HDF5 opens its files in C and raises no audit event."""
    module: Any = sys.modules.get("h5py.h5f")
    if (original := getattr(module, "open", None)) and original.__name__ != "audited":
        create = module.create

        def audited(name: bytes, flags: int = module.ACC_RDWR, *args: Any, **kwargs: Any) -> Any:
            _on_event("open", (name, None, os.O_RDWR if flags & module.ACC_RDWR else os.O_RDONLY))
            return original(name, flags, *args, **kwargs)

        def audited_create(name: bytes, *args: Any, **kwargs: Any) -> Any:
            _on_event("open", (name, None, os.O_WRONLY))
            return create(name, *args, **kwargs)

        module.open, module.create = audited, audited_create
    group: Any = getattr(sys.modules.get("h5py._hl.group"), "Group", None)
    if group and (get := group.__getitem__).__name__ != "audited_get":

        def audited_get(self: Any, name: Any) -> Any:
            _on_event("hdf5", (found := get(self, name),))
            return found

        group.__getitem__ = audited_get


def _files_behind(thing: Any) -> Iterator[Any]:
    """The files that hold an HDF5 group or dataset. Links and virtual datasets lead out of the opened file."""
    from hpcflow.field.hdf5_links import sources_of

    if not Path(name := _absolute(sys.modules["h5py.h5f"].get_name(thing.id))).is_file():
        return
    yield name
    if getattr(thing, "is_virtual", False) or getattr(thing, "external", None):
        try:
            yield from (source.path for source in sources_of(thing))
        except InputError:  # A source is missing, and may come later.
            sources = thing.virtual_sources() if thing.is_virtual else ()
            yield from (Path(name).parent / source.file_name for source in sources)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "import" and _trackers and "." not in args[0]:
        importing(args[:1])  # An installed library may import a user's, as a plugin.
    if event not in _EVENTS or not _trackers or isinstance(args[0], int) or not (trackers := _trackers_of_thread()):
        return
    _hook_hdf5()
    if _is_incidental(event, frame := sys._getframe(1)):
        return
    with untracked():
        for tracker in trackers:
            with suppress(OSError, TypeError, ValueError):  # The call itself reports a bad name.
                _report(tracker, event, args)
                LIBRARIES.report(tracker, frame, partial(_report, event=event, args=args))
                if event == "open" and frame.f_code.co_name == "get_data":
                    _remove_old_bytecode(tracker, _absolute(args[0]))


def _remove_old_bytecode(tracker: InputTracker, name: str) -> None:
    """Python compares whole seconds, so it would miss an edit that came quickly and kept the source's size."""
    is_users = (source := _source(name)) != name and tracker.counts(source)
    if is_users and Path(name).stat().st_mtime_ns < Path(source).stat().st_ctime_ns:
        Path(name).unlink()


def _is_incidental(event: str, frame: FrameType | None) -> bool:
    """Whether Python is searching for a module or a plugin, or a library for its settings while it is imported."""
    if frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        return event != "open" or frame.f_code.co_name != "get_data"
    while frame and (caller := frame.f_back):
        if str(frame.f_globals.get("__name__")).startswith(("importlib.metadata", "importlib_metadata")):
            return True
        if frame.f_code.co_name == "<module>" and caller.f_code.co_filename.startswith("<frozen importlib"):
            return event == "stat" and is_installed(frame.f_code.co_filename)
        frame = caller
    return False


def _report(tracker: InputTracker, event: str, args: tuple[Any, ...]) -> None:
    if event == "os.system":
        follow_command(tracker, ["sh", os.fsdecode(args[0])], str(Path.cwd()))
    elif event == "subprocess.Popen":
        follow_command(tracker, list(map(os.fsdecode, args[1])), _absolute(args[2]))
    elif event == "open":
        tracker.opened(_source(_absolute(args[0])), args[2])
    elif event == "hdf5":
        for name in _files_behind(args[0]):
            tracker.opened(_absolute(name), os.O_RDONLY)
    elif event == "stat":
        tracker.looked_for(_absolute(args[0]))
    elif event in _CHANGES:
        tracker.written.add(glob.escape(_absolute(args[_CHANGES[event]])))
    else:
        tracker.listed(_absolute(args[0]))


def _absolute(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name or "."))  # noqa: PTH100


def _source(name: str) -> str:
    """The source file of a module's bytecode, which Python opens in place of the source."""
    is_cached = name.startswith(f"{sys.pycache_prefix}/") if sys.pycache_prefix else "/__pycache__/" in name
    return source_from_cache(name) if is_cached and name.endswith(".pyc") else name
