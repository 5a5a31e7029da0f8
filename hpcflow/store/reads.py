"""The files that a step turned out to use without declaring them.

Its result is kept under a key that also holds their stamps, and its own key leads to their list. So an edit to one of
them leads to no result, and neither does the loss of the list.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from hpcflow.store.store import Entry, Store


def stamp(pattern: str) -> str:
    """Changes with any file that an absolute glob matches. It reads none of them, as they may be many and large."""
    files = []
    for name in sorted(glob.iglob(pattern)):  # noqa: PTH207
        with suppress(OSError):
            found = os.stat(name)  # noqa: PTH116
            files.append([name, *[found.st_size, found.st_mtime_ns, found.st_ctime_ns] * stat.S_ISREG(found.st_mode)])
    return _digest(files)


class Reads:
    """`folder` is the workflow's: the steps of a copy elsewhere would find other files beside them."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder, self._stamp = store, str(folder), cache(stamp)

    def key(self, key: str) -> str:
        """The key of a step's result, with the files that it last used as they are now."""
        entry = self._store.read(key, "reads")
        return self._key(key, {pattern: self._stamp(pattern) for pattern in entry.tree}) if entry else key

    def changed(self, stamps: Mapping[str, str]) -> list[str]:
        return [pattern for pattern, before in stamps.items() if self._stamp(pattern) != before]

    def remember(self, key: str, stamps: Mapping[str, str]) -> str:
        """The key for the result of a step that has just used these files."""
        if not stamps:
            self._store.path(key, "reads").unlink(missing_ok=True)
            return key
        self._store.write(Entry(key, list(stamps), self._store.new_folder(key), {}, {}), "reads")
        return self._key(key, stamps)

    def _key(self, key: str, stamps: Mapping[str, str]) -> str:
        return _digest([key, self._folder, sorted(stamps.items())])


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:40]
