"""The cache of compiled kernels and tuning, in the user's cache directory or HPCFLOW_CACHE. It may be deleted."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path


def _path(section: str, key: str) -> Path:
    root = Path(os.environ.get("HPCFLOW_CACHE") or user_cache_path("dask-hpcflow"))
    return root / section / hashlib.sha256(key.encode()).hexdigest()


def recall(section: str, key: str) -> bytes | None:
    """What was kept under a key, unless it is missing or damaged."""
    with suppress(OSError):
        stored = _path(section, key).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def keep(section: str, key: str, data: bytes) -> None:
    """Store data under a key. A failure is ignored, because a full or read-only cache only costs time."""
    path = _path(section, key)
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        Path(file.name).replace(path)


def cached(section: str, key: str, make: Callable[[], bytes]) -> bytes:
    if (data := recall(section, key)) is None:
        keep(section, key, data := make())
    return data
