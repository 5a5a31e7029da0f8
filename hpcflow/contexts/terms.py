"""What a client asks of every worker in the handshake, and how a worker examines itself against that."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path

import hpcflow


@dataclass(frozen=True)
class Terms:
    """A worker must run the hpcflow that `code` describes, import the `modules` and have the `libraries` installed.

    `sources` has the fingerprint that each module's package must have. `mark` is a new folder in the `store`: a worker
    that finds it has the same store, and not just one at the same path.
    """

    code: str
    modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict)
    store: str = ""
    mark: str = ""


def fingerprint(module: str) -> str:
    """A hash of the Python files of a module's package as they are on disk, or of its own if it is in no package."""
    file = Path(import_module(module).__file__ or "")
    top = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    root = Path(top).parent if top and Path(top).name == "__init__.py" else None
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")) if root else [file]:
        names = path.relative_to(root or file.parent).with_suffix("").parts
        if all(name.isidentifier() for name in names) and path.is_file():  # An editor's backups are no modules.
            digest.update(os.fsencode("/".join(names)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:12]


# A process keeps the modules that it has imported, whatever happens to their files afterwards.
_fingerprint_as_imported = cache(fingerprint)


def own_code() -> str:
    """The version and the fingerprint of the hpcflow in this process. A worker takes it as it joins."""
    return f"{hpcflow.__version__} with the fingerprint {_fingerprint_as_imported('hpcflow')}"


def other_code(theirs: str | None, ours: str) -> str:
    """Ends a sentence about a worker or a scheduler."""
    return (
        f"runs another hpcflow: {theirs or 'an earlier release'}, where the client has {ours}. "
        "Install the same on both, and restart whichever was running before that"
    )


def examine(terms: Terms) -> list[str]:
    """On a worker: how it falls short of the terms, as ends of sentences about it."""
    faults = []
    if terms.mark and not Path(terms.mark).is_dir():
        faults.append(f"cannot see the store '{terms.store}'. Choose a --store or --out that all the hosts share")
    elif terms.mark and not os.access(terms.mark, os.W_OK):
        faults.append(f"may not write to the store '{terms.store}'. Run the workers as you, or let their user write")
    invalidate_caches()
    faults += [f"cannot import {name}. Install it there" for name in terms.libraries if not is_installed(name)]
    for name in terms.modules:
        try:
            import_module(name)
        except Exception as error:
            faults.append(f"cannot import {name} ({type(error).__name__}: {error}). Install it there")
        else:
            if name in terms.sources and _fingerprint_as_imported(name) != terms.sources[name]:
                faults.append(f"runs other code for {name} than the client. Install the same, and restart the worker")
    return faults


def is_installed(library: str) -> bool:
    """Whether a top-level module can be found. It is not imported."""
    return library in sys.modules or find_spec(library) is not None
