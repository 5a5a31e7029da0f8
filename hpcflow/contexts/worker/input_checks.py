"""On a worker: making sure that a task's input files are those that its client hashed."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.store import FileHashes, Store


@lru_cache(maxsize=16)
def _checked(run: str, store: bytes) -> tuple[FileHashes, set[tuple[bytes, str]]]:
    """The store's cache of hashes, and the files that have passed in this run.

    The cache goes by inode and times, so a shared file that the client has hashed is not read again here.
    """
    return FileHashes(Store(os.fsdecode(store))), set()


def check_inputs(worker: str, run: str, store: bytes, inputs: Iterable[tuple[bytes, str]]) -> None:
    """Raise unless each path in `inputs` has the hash that comes with it. Each file is checked once in a run."""
    hashes, passed = _checked(run, store)
    for name, expected in inputs:
        if (name, expected) in passed:
            continue
        path, who = Path(os.fsdecode(name)), f"the worker {worker} on {socket.gethostname()}"
        advice = "Keep inputs where all the hosts share them, or give each the same copy"
        try:
            found = hashes(path)
        except InputError as error:
            raise InputError(f"{who} {error}. {advice}") from None
        if found != expected:
            raise InputError(f"{who} has other contents in '{path}' than the command found there. {advice}")
        passed.add((name, expected))
