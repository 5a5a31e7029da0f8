"""Runs a `python` step from the text that its key was made of, whatever the files hold by now."""

from __future__ import annotations

import builtins
import hashlib
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from hpcflow.errors import HpcflowError
from hpcflow.ops.code_hashing.packages import imported_files_in_run
from hpcflow.ops.code_hashing.source_code import Code, edits_path
from hpcflow.ops.core.sketch import parts_of
from hpcflow.ops.user_code.file_arguments import items_in
from hpcflow.ops.user_code.step_task import StepError, current_task
from hpcflow.ops.user_code.undeclared.audit_hooks import importing, tracking, untracked
from hpcflow.ops.user_code.undeclared.env_variables import names_in
from hpcflow.ops.user_code.undeclared.libraries import LIBRARIES
from hpcflow.ops.user_code.undeclared.program_reads import base_folders, follow_prefixes, follow_texts
from hpcflow.ops.user_code.undeclared.program_text import ProgramText
from hpcflow.ops.user_code.undeclared.tracking import InputTracker


def call_function(code: Code, given: Mapping[str, Any], env: Mapping[str, str] | None = None) -> Any:
    """Call a user's function. The variables of `env` have been set in this process already."""
    arguments = as_plain(given)
    with users_function(code, list(items_in(arguments)), env) as function:
        result = function(**arguments)
    if _holds_formula(result):
        raise StepError(
            "the result holds a formula of `hpcflow.lattice` that is not computed yet; "
            "use `op: qcd.measure`, which computes the formulas that a function returns"
        )
    return result


def _holds_formula(value: Any, depth: int = 4) -> bool:
    """Whether a result has a formula near its top. There can be none unless their module has been imported."""
    if not (evaluation := sys.modules.get("hpcflow.lattice.evaluation")):
        return False
    if depth and isinstance(value, dict | list | tuple):
        return any(_holds_formula(item, depth - 1) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, getattr(evaluation, "Lazy", ()))


@contextmanager
def users_function(
    code: Code, values: Sequence[Any] = (), env: Mapping[str, str] | None = None
) -> Iterator[Callable[..., Any]]:
    """Give the function, which is to be called with these values, and track the files that it uses.

    A failure in the block becomes a `StepError`, whose traceback starts at the user's first frame.
    """
    task, folder = current_task(), code.sources[code.module][0].parent
    declared = [*(value for value in values if isinstance(value, Path)), *(path for path, _ in code.sources.values())]
    tracker, package = InputTracker(task, folder, declared, env or {}), _Package.of(code, task.run)
    texts = [value for value in values if isinstance(value, str)]
    if code.variables is not None:
        texts += tracker.looked_up([*names_in(code.variables), *texts])
    if code.literals is not None:
        starts = [str(folder), str(Path.cwd())]
        starts += [start for path, text in code.sources.values() for start in base_folders(tracker, str(path), text)]
        follow_texts(tracker, [ProgramText(text) for text in (code.literals, *texts)], starts)
        follow_prefixes(tracker, texts, [ProgramText(code.literals)], starts)
    try:
        with tracking(tracker):
            yield getattr(import_module(f"{package.name}.{code.module}"), code.function)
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
        if tracker.has_seen_files or LIBRARIES.are_used_by(tracker):
            # Its globals could cache what it read, and the next step would then use the files without opening them.
            package.unload()
        with untracked():
            held = LIBRARIES.leave(tracker)
    task.reads.update(tracker.used() | held)


def as_plain(value: Any) -> Any:
    """A result whose fields are local, as users see it: read-only NumPy arrays, lists and dicts."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        # A dataclass may give a subclass of ndarray with attributes, as a propagator does with its origin.
        array = (np.asanyarray(value) if is_dataclass(value) else np.asarray(value)).view()
        array.flags.writeable = False
        return array
    if (parts := parts_of(value)) is not None:
        return {name: as_plain(item) for name, item in parts.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_plain, value))
    return value


_packages: dict[str, _Package] = {}


class _Package(MetaPathFinder, Loader):
    """One version of a user's modules, under a name of its own, so that a standing worker can hold several."""

    def __init__(self, name: str, code: Code) -> None:
        self.name, self.sources, self.folder, self.run = name, code.sources, code.sources[code.module][0].parent, ""

    @classmethod
    def of(cls, code: Code, run: str) -> _Package:
        """This thread's copy of the code. It is loaded afresh for each run, since the files that it read may change."""
        name = "hpcflow_user_" + hashlib.sha256(repr([threading.get_ident(), code.sources]).encode()).hexdigest()[:16]
        if (package := _packages.get(name)) is None:
            sys.meta_path.insert(0, package := _packages.setdefault(name, cls(name, code)))
            if (folder := str(package.folder)) not in sys.path:
                sys.path.append(folder)  # Python's own machinery loads compiled modules.
        if package.run != run:
            package.unload()
            package.run = run
        return package

    def unload(self) -> None:
        for name in (self.name, *(f"{self.name}.{inner}" for inner in self.sources)):
            sys.modules.pop(name, None)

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

    def refuse_hidden(self, name: str) -> None:
        """Refuse a module that belongs with this code, but is missing from its sources.

        Python would load it under its bare name, which a module beside another step's code may have too.
        """
        with untracked():
            file = imported_files_in_run(frozenset([name]), (str(self.folder),), self.run, *sys.path).get(name)
        if not file or file.suffix != ".py" or not file.is_relative_to(self.folder):
            return
        root = file.parents[name.count(".") + (file.name == "__init__.py")]
        is_library = root in (Path(entry).absolute() for entry in os.getenv("PYTHONPATH", "").split(os.pathsep))
        if root == self.folder or (not is_library and any(edits_path(text) for _, text in self.sources.values())):
            raise StepError(
                f"it imported '{name}' by a way that hides edits to it from the store; use a plain import statement "
                "and leave `sys.path` alone, as in `from lib import util` for lib/util.py beside the file"
            )

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in self.sources:
            if not level and top not in sys.stdlib_module_names:
                self.refuse_hidden(name)
                importing([name, *(f"{name}.{inner}" for inner in fromlist or ())])
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{top}"]
