"""The store's layout, under `format-1/`:

results/ab/KEY.json       an entry: its value as a JSON tree, its files' checksums and its provenance
checkpoints/ab/KEY.json   the same, for a step that has not finished
reads/ab/KEY.json         the files that a step used without declaring them
data/ab/KEY-SUFFIX/       the arrays and files of one entry, written before it and never changed
runs/NAME.json            the keys that an --out folder's last run had, which `clean` spares
hashes.jsonl              input files' hashes
"""

from __future__ import annotations

import hashlib
import io
import json
import os
import re
import shutil
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeAlias

from hpcflow.store.files import Checksum, write_whole

FORMAT = 1
FOLDER = re.compile(r"[0-9a-f]{40}-[0-9a-f]{8}")

Section: TypeAlias = Literal["results", "checkpoints", "reads"]
Keys: TypeAlias = dict[str, dict[str, str]]
"""For each step, the key at each point."""


def digest(text: str) -> str:
    """The key that a text hashes to: the first 40 hex digits of its SHA-256."""
    return hashlib.sha256(text.encode()).hexdigest()[:40]


@dataclass(frozen=True, slots=True)
class Entry:
    """One stored result or checkpoint.

    `tree` is the value as JSON, with numbered leaves in place of arrays, fields and files. `files` has the checksums of
    the leaves that were stored, in the data folder `folder`.
    """

    key: str
    tree: Any
    folder: str
    files: Mapping[int, tuple[Checksum, ...]]
    provenance: Mapping[str, Any]


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()
        self.base = self.root / f"format-{FORMAT}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (str(self.root),)

    def path(self, key: str, section: Section = "results") -> Path:
        return Path(self._name(key, section))

    def _name(self, key: str, section: Section) -> str:
        """An entry's path as text, because making a `Path` takes longer than reading the file."""
        return f"{self.base}/{section}/{key[:2]}/{key}.json"

    def data(self, folder: str) -> Path:
        return self.base / f"data/{folder[:2]}/{folder}"

    @staticmethod
    def new_folder(key: str) -> str:
        """A name for a data folder that no other try at this key has, so that two writers never collide."""
        return f"{key}-{os.urandom(4).hex()}"

    def read(self, key: str, section: Section = "results") -> Entry | None:
        """The entry, unless it is missing or damaged. Its files' sizes are checked here, their contents on reading."""
        try:
            with io.FileIO(self._name(key, section)) as file:
                text = file.readall()
            body = text[len(_head(b"")) : -2]
            if not text.startswith(_head(body)):
                return None
            found = json.loads(body)
            files = {
                int(leaf): tuple(Checksum(*checksum) for checksum in checksums)
                for leaf, checksums in found["files"].items()
            }
            entry = Entry(found["key"], found["value"], found["folder"], files, found["provenance"])
            for checksum in (checksum for checksums in files.values() for checksum in checksums):
                path = self.data(entry.folder) / checksum.name
                if ".." in path.relative_to(self.base).parts or path.stat().st_size != checksum.size:
                    return None
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return entry if entry.key == key and FOLDER.fullmatch(entry.folder) else None

    def write(self, entry: Entry, section: Section = "results") -> None:
        content = {"key": entry.key, "value": entry.tree, "folder": entry.folder, "files": entry.files}
        body = json.dumps(content | {"provenance": entry.provenance}).encode()
        write_whole(self._name(entry.key, section), _head(body) + body + b"}\n")

    def remove(self, entry: Entry, section: Section = "results") -> None:
        self.path(entry.key, section).unlink(missing_ok=True)
        self.discard(entry.folder)

    def discard(self, folder: str) -> None:
        """Remove a data folder."""
        shutil.rmtree(self.data(folder), ignore_errors=True)

    def run_path(self, out: Path) -> Path:
        relative = os.path.relpath(out.resolve(), self.root.resolve())
        return self.base / "runs" / f"{hashlib.sha256(os.fsencode(relative)).hexdigest()[:32]}.json"

    def remember_run(self, out: Path, keys: Keys) -> None:
        write_whole(str(self.run_path(out)), json.dumps({"out": str(out.absolute()), "keys": keys}).encode())

    def recall_run(self, out: Path) -> Keys:
        try:
            keys: Keys = json.loads(self.run_path(out).read_bytes())["keys"]
        except (OSError, ValueError, KeyError):
            return {}
        return keys


@cache
def _open(root: str) -> Store:
    """Unpickling gives one `Store` for each root, so that a worker does not build its paths again for each step."""
    return Store(root)


def _head(body: bytes) -> bytes:
    """The start of an entry's file, which holds the checksum of the rest."""
    return b'{"crc32": "%08x", "entry": ' % zlib.crc32(body)
