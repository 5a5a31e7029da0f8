"""File locks. The operating system releases them when their process ends, so no stale lock is ever left."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.store.files import writing


class FileLocks:
    """Numbered locks between processes, each on one byte of a file.

    They only prevent duplicate work, and no result depends on them. So on a file system without locks, as some Lustre
    mounts are, every lock is granted, and `real` becomes false.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.real = True

    def take(self, number: int = 0, shared: bool = False) -> bool:
        """Whether the lock was free, and is now ours."""
        return self._set((fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB, number)

    def release(self, number: int) -> None:
        self._set(fcntl.LOCK_UN, number)

    def _set(self, mode: int, number: int) -> bool:
        try:
            fcntl.lockf(self._file, mode, 1, number)
        except OSError as error:
            self.real = error.errno in (errno.EACCES, errno.EAGAIN)
            return not self.real
        return True

    def close(self) -> None:
        os.close(self._file)


@contextmanager
def locked(path: Path, complaint: str, shared: bool = False) -> Iterator[FileLocks]:
    """Hold lock 0 of a file, or raise `InputError(complaint)`.

    It retries for half a second, because `status` takes the lock for a moment to see whether a run is alive.
    """
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        locks = FileLocks(path)
    with closing(locks):
        deadline = time.monotonic() + 0.5
        while not locks.take(shared=shared):
            if time.monotonic() > deadline:
                raise InputError(complaint)
            time.sleep(0.02)
        yield locks
