"""Follows the imports of users' modules on Python's path, such as an editable package's, without running them."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.ops.code_hashing.source_code import imports_of, module_digest

_as_imported: dict[Path, str] = {}
"""The digest that each file of an op had when this process imported it."""


def imported_files(modules: Iterable[str], own: str = "", path: Sequence[str] = ()) -> dict[str, Path]:
    """The files of these modules and of all that they import, by name. `path` is searched before Python's own.

    Installed packages are left out, except for the one called `own`.
    """
    found: dict[str, Path] = {}
    waiting, seen = list(modules), set[str]()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        for name, file in _files(module, path):
            if name not in found and (name.partition(".")[0] == own or not is_installed(str(file))):
                found[name] = file
                with suppress(InputError):  # Python reports a file that it cannot read.
                    waiting += imports_of(name, file)
    return found


@lru_cache(256)
def imported_files_in_run(
    modules: frozenset[str], path: tuple[str, ...], run: str, *python_path: str
) -> dict[str, Path]:
    """As `imported_files`, but cached for one run, and for as long as Python's own path stays the same."""
    return imported_files(modules, path=path)


def is_code_of_op(file: Path) -> bool:
    return file in _as_imported


def op_digest(declared_in: str, runs: str) -> str:
    """A hash of the code of an op from another package: of its declaration, its implementation and their imports."""
    module, _, function = runs.partition(":")
    files = imported_files([declared_in, module], own=declared_in.partition(".")[0])
    digests = {name: module_digest(file) for name, file in files.items()}
    for name, file in files.items():
        if name not in sys.modules:
            _as_imported[file] = digests[name]
            continue
        if file not in _as_imported and not _was_edited_after_import(name, file):
            _as_imported[file] = digests[name]
        if _as_imported.get(file) != digests[name]:
            raise InputError(f"'{file}' has changed since this process imported it; restart Python to run the new code")
    imported = {other for name, file in files.items() for other in imports_of(name, file)}
    if module in files and module not in imported:
        digests[module] = module_digest(files[module], function.partition(".")[0])
    return hashlib.sha256(repr([runs, sorted(digests.items())]).encode()).hexdigest()[:40]


@cache
def process_start() -> float:
    """When this process began. Its forks inherit the answer. The system's figure is up to a second early."""
    import psutil

    return psutil.Process().create_time() + 1


def _was_edited_after_import(name: str, file: Path) -> bool:
    """Whether a module's file has changed in this session, and is newer than the bytecode that its import left."""
    bytecode = Path(getattr(sys.modules[name], "__cached__", None) or file)
    if sys.dont_write_bytecode or not bytecode.exists():
        return False
    return bytecode.stat().st_mtime_ns < file.stat().st_mtime_ns and file.stat().st_ctime > process_start()


def _files(module: str, path: Sequence[str]) -> Iterator[tuple[str, Path]]:
    """The files of a module and of its packages. The last word need not be a module, as in `from a import b`."""
    words = module.split(".")
    if words[0] in sys.stdlib_module_names or words[0] in ("", "hpcflow"):
        return
    spec = _top(words[0], path)
    for count in range(1, len(words) + 1):
        if spec and count > 1:
            spec = PathFinder.find_spec(words[count - 1], list(spec.submodule_search_locations or ()))
        if spec and spec.origin and Path(spec.origin).is_file():
            yield ".".join(words[:count]), Path(spec.origin)


def _top(name: str, path: Sequence[str]) -> ModuleSpec | None:
    if (spec := PathFinder.find_spec(name, list(path))) and spec.origin:
        return spec
    try:
        return find_spec(name) or spec
    except ValueError:  # The module is imported already, and has no spec.
        return spec
