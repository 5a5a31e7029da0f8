"""Tells a step's `Watch` of the files that Python and HDF5 open, list and look for, and of the programs that start."""

from __future__ import annotations

import glob
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any

from hpcflow.errors import InputError
from hpcflow.ops.user_code.installed_software import is_installed
from hpcflow.ops.user_code.undeclared.program_reads import follow_command
from hpcflow.ops.user_code.undeclared.tracking import Watch

_CHANGES = {"os.mkdir": 0, "os.remove": 0, "os.rmdir": 0, "os.rename": 1, "os.link": 1, "os.symlink": 1}
"""The audit events that make or remove a name, and which of their arguments that is."""
_EVENTS = frozenset({"open", "look", "hdf5", "os.listdir", "os.scandir", "subprocess.Popen", "os.system", *_CHANGES})

_current: ContextVar[Watch | None] = ContextVar("watch", default=None)
_watches: set[Watch] = set()
_hearing = threading.local()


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


@contextmanager
def unheard() -> Iterator[None]:
    """For a watch's own looks at files."""
    before, _hearing.busy = getattr(_hearing, "busy", False), True
    try:
        yield
    finally:
        _hearing.busy = before


def current_watch() -> Watch | None:
    return _current.get()


@cache
def _listen() -> None:
    sys.addaudithook(_hear)
    for name in ("stat", "lstat", "access"):
        setattr(os, name, _audited(getattr(os, name)))


def _audited(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python raises no audit event when code asks whether a file exists. Each way to ask ends in one of these."""

    @wraps(function)
    def audited(path: Any, *args: Any, **kwargs: Any) -> Any:
        if _watches and kwargs.get("dir_fd") is None:
            _hear("look", (path,))
        return function(path, *args, **kwargs)

    audited.__module__ = "os"  # where pickle finds it
    for able in (os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks):
        if function in able:
            able.add(audited)
    return audited


def _listen_to_hdf5() -> None:
    """HDF5 opens its files itself, and h5py raises no audit event for that."""
    module: Any = sys.modules.get("h5py.h5f")
    if (original := getattr(module, "open", None)) and original.__name__ != "audited":
        create = module.create

        def audited(name: bytes, flags: int = module.ACC_RDWR, *args: Any, **kwargs: Any) -> Any:
            _hear("open", (name, None, os.O_RDWR if flags & module.ACC_RDWR else os.O_RDONLY))
            return original(name, flags, *args, **kwargs)

        def audited_create(name: bytes, *args: Any, **kwargs: Any) -> Any:
            _hear("open", (name, None, os.O_WRONLY))
            return create(name, *args, **kwargs)

        module.open, module.create = audited, audited_create
    group: Any = getattr(sys.modules.get("h5py._hl.group"), "Group", None)
    if group and (get := group.__getitem__).__name__ != "audited_get":

        def audited_get(self: Any, name: Any) -> Any:
            _hear("hdf5", (found := get(self, name),))
            return found

        group.__getitem__ = audited_get


def _files_behind(thing: Any) -> Iterator[Any]:
    """The files of an HDF5 group or dataset: through a link, or in a virtual dataset, they are not the opened one."""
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


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watches or getattr(_hearing, "busy", False) or isinstance(args[0], int):
        return
    _listen_to_hdf5()
    if _is_incidental(event, sys._getframe(1)):
        return
    own = _current.get()
    with unheard():
        for watch in [own] if own else [w for w in list(_watches) if threading.current_thread() not in w.threads]:
            with suppress(OSError, TypeError, ValueError):  # The call itself reports a bad name.
                _tell(watch, event, args)


def _is_incidental(event: str, frame: FrameType | None) -> bool:
    """Whether Python is searching for a module or a plugin, or a library for its settings while it is imported."""
    if frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        return event != "open" or frame.f_code.co_name != "get_data"
    while frame and (caller := frame.f_back):
        if str(frame.f_globals.get("__name__")).startswith(("importlib.metadata", "importlib_metadata")):
            return True
        if frame.f_code.co_name == "<module>" and caller.f_code.co_filename.startswith("<frozen importlib"):
            return event == "look" and is_installed(frame.f_code.co_filename)
        frame = caller
    return False


def _tell(watch: Watch, event: str, args: tuple[Any, ...]) -> None:
    if event == "os.system":
        follow_command(watch, ["sh", os.fsdecode(args[0])], str(Path.cwd()))
    elif event == "subprocess.Popen":
        follow_command(watch, list(map(os.fsdecode, args[1])), _absolute(args[2]))
    elif event == "open":
        watch.opened(_source(_absolute(args[0])), args[2])
    elif event == "hdf5":
        for name in _files_behind(args[0]):
            watch.opened(_absolute(name), os.O_RDONLY)
    elif event == "look":
        watch.looked_for(_absolute(args[0]))
    elif event in _CHANGES:
        watch.written.add(glob.escape(_absolute(args[_CHANGES[event]])))
    else:
        watch.listed(_absolute(args[0]))


def _absolute(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name or "."))  # noqa: PTH100


def _source(name: str) -> str:
    """A module's bytecode stands for its source, which Python then does not open."""
    return source_from_cache(name) if name.endswith(".pyc") and "/__pycache__/" in name else name
