"""What a client requires of every worker in the handshake, and how a worker checks that it complies."""

from __future__ import annotations

import hashlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import hpcflow
from hpcflow.errors import InputError


@dataclass(frozen=True)
class Terms:
    """A worker must run the hpcflow that `code` describes, import the `modules` and have the `libraries` installed.

    `sources` has, for each piece of users' code, a function that hashes it and the hash that the client got. `mark` is
    a new folder in the `store`: a worker that finds it has the same store, and not just one at the same path.
    """

    code: str
    modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    sources: Mapping[str, tuple[Callable[[], str], str]] = field(default_factory=dict)
    store: str = ""
    mark: str = ""


@cache
def own_code() -> str:
    """The version of the hpcflow in this process, and a hash of its files.

    A worker computes it once, as it joins, since a process keeps the code that it has imported even if the files
    change.
    """
    root, digest, modules = Path(hpcflow.__file__).parent, hashlib.sha256(), []
    for folder, subfolders, files in os.walk(root):
        subfolders[:] = [name for name in subfolders if name.isidentifier() and name != "__pycache__"]
        # An editor's backups are no modules.
        modules += [f"{folder}/{name}" for name in files if name.endswith(".py") and name[:-3].isidentifier()]
    for path in sorted(modules):
        with io.FileIO(path) as file:
            digest.update(os.fsencode(path.removeprefix(str(root))) + hashlib.sha256(file.readall()).digest())
    return f"{hpcflow.__version__} with the fingerprint {digest.hexdigest()[:12]}"


def other_code(theirs: str | None, ours: str) -> str:
    """The end of a sentence that says that a worker or the scheduler runs another hpcflow."""
    return (
        f"runs another hpcflow: {theirs or 'an earlier release'}, where the client has {ours}. "
        "Install the same on both, and restart whichever was running before that"
    )


def examine(terms: Terms) -> list[str]:
    """Check this worker against the terms. Each fault is the end of a sentence that starts "The worker ..."."""
    faults = []
    if terms.mark and not Path(terms.mark).is_dir():
        faults.append(f"cannot see the store '{terms.store}'. Choose a --store or --out that all the hosts share")
    elif terms.mark and not os.access(terms.mark, os.W_OK):
        faults.append(f"may not write to the store '{terms.store}'. Run the workers as you, or let their user write")
    invalidate_caches()
    faults += [f"cannot import {name}. Install it there" for name in terms.libraries if not can_find(name)]
    for name in terms.modules:
        try:
            import_module(name)
        except Exception as error:
            faults.append(f"cannot import {name} ({type(error).__name__}: {error}). Install it there")
    return faults or [
        f"runs other code for {name} than the client. Install the same, and restart the worker"
        for name, (digest, expected) in terms.sources.items()
        if not _hashes_to(digest, expected)
    ]


def _hashes_to(digest: Callable[[], str], expected: str) -> bool:
    try:
        return digest() == expected
    except InputError:  # Its files have changed since this process imported them.
        return False


def can_find(library: str) -> bool:
    """Whether a top-level module can be found. It is not imported."""
    return library in sys.modules or find_spec(library) is not None
