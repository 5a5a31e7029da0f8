"""Makes a step's key depend on the files and environment variables that it used without declaring them.

These are known only after the step has run. So their list is stored under the step's plain key, in `reads/`, and the
result under a second key, which also hashes a stamp of each one. The next run reads the list and takes the stamps
again. If one has changed, or the list is lost, it finds no result.

A file that changes while a step runs was either edited by the user, or written by the step's program. It counts as a
product of the steps, and is left out of keys, once a step was seen to create it, or once it has changed during the same
step twice in a row. An entry of its own in `reads/` records that.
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
"""The prefix of a pattern that stands for an environment variable's value. Other patterns are absolute globs."""
PROGRAM = "the place on PATH of "
"""The prefix of a pattern that stands for where a program is found on PATH."""
DOUBTFUL = "?"
"""The prefix of the stamp of a file that changed while the step ran, when it is unknown who changed it."""
MADE = "+"
"""The stamp of a file that was created while the step ran."""


def _digest(value: object) -> str:
    return digest(json.dumps(value))


ABSENT = _digest([])
"""The stamp of a file that is not there, and of a variable that is not set."""


def stamp(pattern: str) -> str:
    """A hash of the present state of what a pattern stands for.

    For files it covers the names, sizes and times, but not the contents, as the files may be many and large.
    """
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
    """Turns a step's plain key into the key of its result.

    The workflow's `folder` counts in that key, because a copy of the workflow elsewhere would find other files beside
    it. The exception is a step that found none of the files that it looked for. Its result also holds for a copy,
    unless those files exist there. Its list records the folder as `portable_from`, so that the same names can be tried.
    """

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder, self._stamp = store, str(folder), cache(stamp)

    def key(self, key: str) -> str:
        """The key of a step's result, given the present state of the inputs that the step used last time."""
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
        """The patterns whose stamps now differ from these."""
        return [pattern for pattern, before in self._that_count(stamps).items() if self._stamp(pattern) != before]

    def remember(self, key: str, stamps: Mapping[str, str]) -> str:
        """Store the list of inputs that a step has just used, and return the key for its result."""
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
        """The stamps that count in a key, which leaves out the steps' own products.

        A variable that only the workers have counts as unset: like installed packages, it belongs to the cluster.
        """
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
