"""Runs a `python` step from the text that its key was made of, whatever the files hold by now."""

from __future__ import annotations

import builtins
import dataclasses
import hashlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hpcflow.errors import HpcflowError
from hpcflow.ops.code import Code
from hpcflow.ops.running.reads import only_declared_reads
from hpcflow.ops.running.task import StepError


def call_function(code: Code, given: Mapping[str, Any]) -> Any:
    arguments = as_plain(given)
    with only_declared_reads(code.sources[code.module][0].parent, arguments), users_function(code) as function:
        return function(**arguments)


@contextmanager
def users_function(code: Code) -> Iterator[Callable[..., Any]]:
    """The function. A failure inside comes out with its traceback from the user's first frame on."""
    loaded = set(sys.modules)
    try:
        yield getattr(_Package.load(code), code.function)
    except (Exception, SystemExit) as error:
        files = {str(path) for path, _ in code.sources.values()}
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename not in files:
            frames = frames.tb_next
        if isinstance(error, HpcflowError):
            own = [frame for frame in traceback.extract_tb(frames) if frame.filename in files]
            raise StepError("".join([*traceback.format_list(own), str(error)])) from None
        raise StepError("".join(traceback.format_exception(type(error), error, frames)).rstrip()) from None
    finally:
        folder = code.sources[code.module][0].parent
        unkeyed = [name for name in sys.modules.keys() - loaded if _is_users(name, folder)]
        for name in unkeyed:
            del sys.modules[name]
    if unkeyed:
        raise StepError(
            f"it imported '{min(unkeyed)}' by a way that hides edits to it from the store; use a plain import "
            "statement, such as `from lib import util` for lib/util.py beside the file"
        )


def _is_users(name: str, folder: Path) -> bool:
    """Whether a module that Python's own machinery loaded is a source file under the folder, and not installed."""
    file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
    installed = name.startswith("hpcflow") or name.partition(".")[0] in sys.stdlib_module_names or "-packages/" in file
    return not installed and file.endswith(".py") and Path(file).is_relative_to(folder)


def as_plain(value: Any) -> Any:
    """A result whose fields are local, as users see it: read-only NumPy arrays, lists and dicts."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value).view()
        array.flags.writeable = False
        return array
    if dataclasses.is_dataclass(value):
        value = {part.name: getattr(value, part.name) for part in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: as_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_plain, value))
    return value


class _Package(MetaPathFinder, Loader):
    """One version of a user's modules, under a name of its own, so that a standing worker can hold several."""

    def __init__(self, name: str, sources: Mapping[str, tuple[Path, str]]) -> None:
        self.name, self.sources = name, sources

    @classmethod
    def load(cls, code: Code) -> ModuleType:
        name = "hpcflow_user_" + hashlib.sha256(repr(code.sources).encode()).hexdigest()[:16]
        if name not in sys.modules:
            sys.meta_path.insert(0, cls(name, code.sources))
            if (folder := str(code.sources[code.module][0].parent)) not in sys.path:
                sys.path.append(folder)  # for compiled modules
        return import_module(f"{name}.{code.module}")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, _, inner = name.partition(".")
        if top != self.name or (inner and inner not in self.sources):
            return None
        return ModuleSpec(name, self, is_package=not inner or self.sources[inner][0].name == "__init__.py")

    def exec_module(self, module: ModuleType) -> None:
        if inner := module.__name__.partition(".")[2]:
            path, text = self.sources[inner]
            linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
            vars(module).update(__file__=str(path), __builtins__={**vars(builtins), "__import__": self._import})
            exec(compile(text, path, "exec", dont_inherit=True), vars(module))

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in self.sources:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]
