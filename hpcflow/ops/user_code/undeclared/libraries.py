"""The libraries that steps import and that are not installed, such as those on PYTHONPATH or in an editable package.

A library outlives a step, and its globals may hold what it has read. So the steps in a process share one copy of each,
which was imported while they were tracked, and each of them counts all that the copies have read. The copies are
dropped for a new run, and after a call to one has read files, so that a sweep's points do not count each other's files.

The copies are in `sys.modules` only while steps use them. Whatever the session itself has imported, perhaps before an
edit, is set aside meanwhile. The exceptions are the packages that cannot be imported twice, which are called resident.
"""

from __future__ import annotations

import glob
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import FrameType, ModuleType

from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.ops.code_hashing.packages import imported_files_in_run, is_code_of_op, process_start
from hpcflow.ops.user_code.step_task import StepError
from hpcflow.ops.user_code.undeclared import env_variables
from hpcflow.ops.user_code.undeclared.program_text import text_of
from hpcflow.ops.user_code.undeclared.tracking import InputTracker
from hpcflow.store.undeclared_inputs import MADE, VARIABLE, stamp

_ENGINE = frozenset({"__main__", "cuda", "cupy", "dask", "distributed", "numpy"})
"""The engine runs on these, so they count as installed wherever they are."""
_COMPILED = tuple(EXTENSION_SUFFIXES)
_STARTED = process_start()
"""This is asked on import, so that a worker that is forked from the session has the session's start."""
_RESTART = "its library cannot be imported twice: restart Python, and the cluster too if it is a standing one"


class Libraries:
    """This process's copies of users' libraries, and what they have read. Any number of steps may use them at once."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._steps: dict[InputTracker, InputTracker] = {}  # For each step, a tracker of its calls to the libraries.
        self._set_aside: dict[str, ModuleType] = {}
        self._resident: dict[str, str] = {}  # The stamp that each file of a resident package was loaded with.
        self._run = ""
        self._at_import: InputTracker
        self._drop_copies()

    def _drop_copies(self) -> None:
        self._packages: dict[str, bool] = {}  # Whether each package in use is a copy, and so is not resident.
        self._copies: dict[str, ModuleType] = {}
        self._sources: set[str] = set()
        self._read_in_calls: dict[str, str] = {}  # By the steps that have ended.
        self._can_drop = True

    def are_used_by(self, step: InputTracker) -> bool:
        return step in self._steps

    def importing(self, step: InputTracker, names: Iterable[str]) -> None:
        """The step is about to import these modules. Put the copies in place, if any of them is a user's."""
        modules = frozenset(name for name in names if not _is_engine(name))
        if not (modules and (files := imported_files_in_run(modules, (), step.task.run, *sys.path))):
            return
        with self._lock:
            if step not in self._steps:
                self._join(step)
            for package in {_package_of(name) for name in files if not _is_engine(name)} - self._packages.keys():
                self._add(package)
            for name, file in files.items():
                if file.name.endswith(_COMPILED) and name not in sys.modules:  # No audit event shows its loading.
                    self._at_import.opened(str(file), os.O_RDONLY)
                    self._resident[str(file)] = stamp(glob.escape(str(file)))

    def report(self, step: InputTracker, frame: FrameType | None, event: Callable[[InputTracker], None]) -> None:
        """Pass on an event of the step, if a library caused it. `frame` is where it happened."""
        if step not in self._steps:
            return
        is_import, is_call = bool(frame and frame.f_code.co_filename.startswith("<frozen importlib")), False
        while frame:
            if _package_of(str(frame.f_globals.get("__name__"))) in self._packages:
                is_import, is_call = is_import or frame.f_code.co_name == "<module>", True
            frame = frame.f_back
        with self._lock:
            if step in self._steps and (is_import or is_call):
                event(self._at_import if is_import else self._steps[step])

    def leave(self, step: InputTracker) -> dict[str, str]:
        """The step has ended. Give the stamps of what the libraries may hold from their import and from other steps."""
        with self._lock:
            if (calls := self._steps.pop(step, None)) is None:
                return {}
            try:
                self._note_modules()
                held = self._held()
                if calls.has_seen_files:
                    self._read_in_calls = calls.used() | self._read_in_calls
            finally:
                if not self._steps:
                    self._copies = _take(self._copied_packages())
                    sys.modules.update(self._set_aside)
                    self._set_aside = {}
        declared = {*map(glob.escape, step.declared), *(VARIABLE + name for name in step.env)}
        return {pattern: before for pattern, before in held.items() if pattern not in declared}

    def _join(self, step: InputTracker) -> None:
        is_new_run = step.task.run != self._run
        if self._can_drop and not self._steps and (is_new_run or self._read_in_calls):
            self._drop_copies()
            self._at_import = InputTracker(step.task, Path(step.folder), (), {})
        elif is_new_run and (changed := self._changed_files()):
            advice = "another run is still using its library there: run again when that one has ended"
            raise _changed(changed[0], advice if self._can_drop else _RESTART)
        if not self._steps:
            self._set_aside = _take(self._copied_packages())
            sys.modules.update(self._copies)
        calls = InputTracker(step.task, Path(step.folder), map(Path, step.declared), step.env)
        calls.written, calls.start, calls.is_opaque = step.written, step.start, step.is_opaque
        self._run, self._steps[step] = step.task.run, calls

    def _add(self, package: str) -> None:
        """Set aside the session's own import of a package, or else check that what it loaded is still on disk."""
        files = _files_of(_loaded([package]))
        if not (is_resident := _is_resident(files)):
            self._set_aside |= _take([package])
        for file in filter(self._at_import.counts, files) if is_resident else ():
            if file in self._resident:
                has_changed = self._resident[file] != stamp(glob.escape(file))
            else:
                has_changed = not is_code_of_op(Path(file)) and Path(file).stat().st_ctime > _STARTED
            if has_changed:
                raise _changed(file, _RESTART)
        self._packages[package] = not is_resident

    def _note_modules(self) -> None:
        """Note the files of the modules that have been loaded, and the variables that they read."""
        modules = _loaded(self._packages)
        if not (new := set(_files_of(modules)) - self._sources):
            return
        self._sources |= new
        for file in filter(self._at_import.counts, new):
            self._at_import.opened(file, os.O_RDONLY)
            self._at_import.looked_up(env_variables.read_by(text_of(file)) if file.endswith(".py") else ())
        for package in self._packages:
            files = _files_of({name: module for name, module in modules.items() if _package_of(name) == package})
            if _is_resident(files):
                self._packages[package] = False
                self._set_aside = {name: own for name, own in self._set_aside.items() if _package_of(name) != package}
                self._resident = {file: stamp(glob.escape(file)) for file in files} | self._resident
                # Its Python code stays, and with it all that it has read or imported.
                self._can_drop &= not any(file.endswith(".py") and not is_installed(file) for file in files)

    def _held(self) -> dict[str, str]:
        """The stamps of all that the libraries may hold. The earliest reading of a file counts."""
        running = {pattern: before for calls in self._steps.values() for pattern, before in calls.used().items()}
        return running | self._read_in_calls | self._at_import.used()

    def _changed_files(self) -> list[str]:
        return [pattern for pattern, before in self._held().items() if before not in (MADE, stamp(pattern))]

    def _copied_packages(self) -> set[str]:
        return {package for package, is_copy in self._packages.items() if is_copy}


def _changed(name: str, advice: str) -> StepError:
    return StepError(f"'{name}' has changed since the process that runs this step read it, and {advice}")


def _package_of(module: str) -> str:
    return module.partition(".")[0]


def _is_engine(module: str) -> bool:
    return module.startswith("hpcflow") or _package_of(module) in _ENGINE


def _is_resident(files: Iterable[str]) -> bool:
    """Whether a package with these files has compiled or installed parts, or holds an op that the engine is running."""
    return any(file.endswith(_COMPILED) or is_installed(file) or is_code_of_op(Path(file)) for file in files)


def _loaded(packages: Collection[str]) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if name.partition(".")[0] in packages}


def _take(packages: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages from `sys.modules`, and give their modules."""
    return {name: sys.modules.pop(name) for name in _loaded(packages)}


def _files_of(modules: dict[str, ModuleType]) -> list[str]:
    return [file for module in modules.values() if (file := getattr(module, "__dict__", {}).get("__file__"))]


LIBRARIES = Libraries()
