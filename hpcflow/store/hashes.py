"""Hashes the contents of input files, and caches the hashes so that each file is read once."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.store.store import Store


class FileHashes:
    """Gives a file's SHA-256, cached under a signature of its size, mtime, ctime and inode.

    While `deferred` is a set, no file is read. One that is not in the cache is added to that set, and its signature is
    returned in place of its hash.
    """

    def __init__(self, store: Store) -> None:
        self._path = store.base / "hashes.jsonl"
        self.deferred: set[Path] | None = None

    @cached_property
    def _known(self) -> dict[str, str]:
        known = {}
        with suppress(OSError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    signature, digest = json.loads(line)
                    known[signature] = digest
        return known

    def __call__(self, path: Path) -> str:
        """The hash of a file, or of the names and contents under a folder."""
        try:
            status = path.stat()
            if stat.S_ISDIR(status.st_mode):
                listing = [(child.name, self(child)) for child in sorted(path.iterdir())]
                return hashlib.sha256(json.dumps(listing).encode()).hexdigest()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"'{path}' is a pipe or a device; an input must be a file or a folder")
            signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino} {path.name}"
            return self._known.get(signature) or self._hash(path, status, signature)
        except OSError as error:
            raise InputError(f"cannot read '{path}': {error.strerror}") from None

    def _hash(self, path: Path, status: os.stat_result, signature: str) -> str:
        if self.deferred is not None:
            self.deferred.add(path)
            return signature
        # A file that has only just changed is not cached. It could change again within one tick of the file system's
        # clock, and keep its signature.
        tick = 0.05 if status.st_ctime_ns % 10**9 else 2.0
        settled = time.time() - status.st_ctime > tick
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if settled:
            self._known[signature] = digest
            with suppress(OSError), self._path.open("a") as lines:
                lines.write(json.dumps([signature, digest]) + "\n")
        return digest
