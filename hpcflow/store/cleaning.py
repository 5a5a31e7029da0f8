"""Finds the entries and files that no run needs. Only names of the forms that the store itself makes are listed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpcflow.store.files import StoreError, remove_path
from hpcflow.store.store import FOLDER, Section, Store

_ENTRY = re.compile(r"([0-9a-f]{40})\.json")
_PARTIAL = re.compile(r"\.[0-9a-f]{32,40}\.json\.[0-9a-f]{8}\.partial")


@dataclass(frozen=True)
class Garbage:
    """An entry with its data, or what an interrupted write left."""

    what: str
    paths: tuple[Path, ...]

    @property
    def size(self) -> int:
        inside = (file for path in self.paths for file in ([path] if path.is_file() else path.rglob("*")))
        return sum(file.lstat().st_size for file in inside if not file.is_dir())

    def remove(self) -> None:
        for path in self.paths:
            remove_path(path)


def find_garbage(store: Store, out: Path, everything: bool = False) -> Iterator[Garbage]:
    """Everything that is not used by the last run into any --out folder.

    With `everything`, what only the last run into `out` uses is garbage too.
    """
    needed = _needed(store, out, everything)
    owned = set()
    sections: tuple[Section, ...] = ("results", "checkpoints")
    for section in sections:
        for path in _listed(store, section):
            if _PARTIAL.fullmatch(path.name):
                yield Garbage("interrupted writes", (path,))
            elif named := _ENTRY.fullmatch(path.name):
                if (entry := store.read(named[1], section)) is None:
                    yield Garbage("damaged entries", (path,))
                    continue
                owned.add(entry.folder)
                if entry.key not in needed:
                    data = store.data(entry.folder)
                    yield Garbage(f"{section} of {entry.provenance.get('step')}", (path, *[data] * data.is_dir()))
    for path in _listed(store, "data"):
        if FOLDER.fullmatch(path.name) and path.name not in owned:
            yield Garbage("interrupted writes", (path,))


def _listed(store: Store, section: str) -> list[Path]:
    paths = (store.base / section).glob("[0-9a-f][0-9a-f]/*")
    return sorted(path for path in paths if not path.is_symlink() and not path.parent.is_symlink())


def _needed(store: Store, out: Path, everything: bool) -> set[str]:
    if not everything and not store.run_path(out).exists():
        raise StoreError(f"the store does not know what '{out}' uses, which may have moved; run its workflow first")
    needed: set[str] = set()
    for path in (store.base / "runs").glob("*.json"):
        if not (everything and path == store.run_path(out)):
            try:
                needed.update(key for keys in json.loads(path.read_bytes())["keys"].values() for key in keys.values())
            except (ValueError, KeyError):
                raise StoreError(f"cannot tell what is needed, as {path} is damaged; run its workflow again") from None
    return needed
