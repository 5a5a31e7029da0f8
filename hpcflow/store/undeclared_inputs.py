"""The files and environment variables that a step turned out to use without declaring them.

Its result is kept under a key that also holds their stamps, and its own key leads to their list. So a change to one of
them leads to no result, and neither does the loss of the list.

A file that changes under a program was either edited by the user or written by the program. It is taken for a product
of steps once one was seen to make it, or if it changes under the same step twice in a row. An entry of its own says so.
"""

from __future__ import annotations

import glob
import json
import logging
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from hpcflow.store.store import Entry, Store, digest

log = logging.getLogger("hpcflow")

VARIABLE = "$"
"""Before a variable's name, it makes a pattern that stands for the variable's value."""
PROGRAM = "the place on PATH of "
"""Before a program's name, it makes a pattern that stands for where the program is found."""
DOUBTFUL = "?"
"""Before a stamp, it says that the file changed while the step ran, and that nobody saw who changed it."""
MADE = "+"
"""In place of a stamp, it says that the file came into being while the step ran."""


def _digest(value: object) -> str:
    return digest(json.dumps(value))


ABSENT = _digest([])
"""The stamp of a file that is not there, and of a variable that is not set."""


def stamp(pattern: str) -> str:
    """Changes with any file that an absolute glob matches. It reads none of them, as they may be many and large."""
    if not pattern.startswith("/"):
        is_program = pattern.startswith(PROGRAM)
        value = shutil.which(pattern.removeprefix(PROGRAM)) if is_program else os.getenv(pattern.removeprefix(VARIABLE))
        return ABSENT if value is None else _digest(value)
    files = []
    for name in sorted(glob.iglob(pattern)):  # noqa: PTH207
        with suppress(OSError):
            found = os.stat(name)  # noqa: PTH116
            files.append([name, *[found.st_size, found.st_mtime_ns, found.st_ctime_ns] * stat.S_ISREG(found.st_mode)])
    return _digest(files) if files else ABSENT


class UndeclaredInputs:
    """`folder` is the workflow's: the steps of a copy elsewhere would find other files beside them.

    A step that found none of the files that it looked for would find none beside the copy either, unless they are
    there. So its list says which folder it is `portable_from`, and its key holds none.
    """

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder, self._stamp = store, str(folder), cache(stamp)

    def key(self, key: str) -> str:
        """The key of a step's result, with what it last used as that is now."""
        if (entry := self._store.read(key, "reads")) is None:
            return key
        stamps = {pattern: self._stamp(pattern) for pattern in entry.tree}
        if (home := entry.provenance.get("portable_from")) is None:
            return self._key(key, stamps, portable=False)
        old, new = f"{glob.escape(home)}/", f"{glob.escape(self._folder)}/"
        moved = [new + pattern.removeprefix(old) for pattern in stamps if pattern.startswith(old)]
        stamps |= {pattern: now for pattern in moved if (now := self._stamp(pattern)) != ABSENT}
        return self._key(key, stamps, portable=True)

    def changed(self, stamps: Mapping[str, str]) -> list[str]:
        return [pattern for pattern, before in self._that_count(stamps).items() if self._stamp(pattern) != before]

    def remember(self, key: str, stamps: Mapping[str, str]) -> str:
        """The key for the result of a step that has just used these files and variables."""
        doubtful = [pattern for pattern, before in stamps.items() if before.startswith(DOUBTFUL)]
        last = self._store.read(key, "reads") if doubtful else None
        again = set(doubtful).intersection(last.provenance.get("doubtful", ()) if last else ())
        for pattern in again.union(pattern for pattern, before in stamps.items() if before == MADE):
            mark = _product_key(pattern)
            self._store.write(Entry(mark, [], self._store.new_folder(mark), {}, {"product": pattern}), "reads")
        stamps = self._that_count(stamps)
        for pattern, before in stamps.items():
            if not pattern.startswith("/") and before != self._stamp(pattern):
                log.warning(
                    "%s differs between this command and a worker, so the steps that use it will run again. "
                    "Set it under their `env`, or restart the cluster",
                    pattern,
                )
            elif pattern in doubtful and before != stamp(pattern):
                log.warning("%s changed while a step was using it, so the next run computes that step again", pattern)
        if not stamps:
            self._store.path(key, "reads").unlink(missing_ok=True)
            return key
        portable = all(before == ABSENT for pattern, before in stamps.items() if pattern.startswith("/"))
        facts = {"doubtful": doubtful, "portable_from": self._folder if portable else None}
        self._store.write(Entry(key, list(stamps), self._store.new_folder(key), {}, facts), "reads")
        return self._key(key, stamps, portable)

    def _that_count(self, stamps: Mapping[str, str]) -> dict[str, str]:
        """Without products. A variable that only workers have belongs to the cluster, as its installed packages do."""
        counting = {}
        for pattern, before in stamps.items():
            if not pattern.startswith("/") and self._stamp(pattern) == ABSENT:
                counting[pattern] = ABSENT
            elif before != MADE and not (before[0] == DOUBTFUL and self._store.read(_product_key(pattern), "reads")):
                counting[pattern] = before.removeprefix(DOUBTFUL)
        return counting

    def _key(self, key: str, stamps: Mapping[str, str], portable: bool) -> str:
        return _digest([key, None if portable else self._folder, sorted(stamps.items())])


def _product_key(pattern: str) -> str:
    return _digest(["product", pattern])
