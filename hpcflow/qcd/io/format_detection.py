"""Telling the formats of gauge files apart, by their first bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io import lime, milc, nersc, openqcd
from hpcflow.qcd.io.site_storage import SiteStorage, read_at

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
"""How the files of gzip, bzip2, xz, zstd and zip begin."""


@contextmanager
def opened(path: str | Path) -> Iterator[tuple[BinaryIO, bytes, int]]:
    """A file, its first bytes and its size. Any complaint from inside gets the file's name."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InputError("it is not a regular file")
        with Path(path).open("rb") as file:
            start = file.read(64)
            file.seek(0)
            yield file, start, Path(path).stat().st_size
    except (InputError, OSError) as error:
        raise InputError(f"cannot load '{path}': {getattr(error, 'strerror', None) or error}") from None


def unknown_format(start: bytes, expected: str) -> InputError:
    if start.startswith(_COMPRESSED):
        return InputError("it is compressed: unpack it first")
    return InputError(f"{f'it begins with {start[:12]!r}' if start else 'it is empty'}, but expected {expected}")


def read_header(path: str | Path, dims: Sequence[int] | None = None) -> SiteStorage:
    """How a file stores its links. Its size is checked against its header, but no link is read."""
    given = None if dims is None else check_dims(dims)
    with opened(path) as (file, start, size):
        if start.startswith(lime.MAGIC):
            storage = lime.read_header(file, size, given)
        elif start[:4] in milc.LAYOUTS:
            storage = milc.read_header(file, size)
        elif start.lstrip().startswith(nersc.BEGIN):
            storage = nersc.read_header(file, size)
        elif openqcd.is_header(start):
            storage = openqcd.read_header(file, size)
        else:
            raise unknown_format(start, "an ILDG, SciDAC, MILC, NERSC or openQCD gauge file")
        if given is not None and given != storage.dims:
            raise InputError(f"its header says {list(storage.dims)}, but dims is {list(given)}: leave dims out")
    return storage


def looks_open_in_time(path: str | Path, storage: SiteStorage) -> bool:
    """Whether a link across the time boundary is zero, and the link before it in the file is not.

    They are the first two links of an openQCD file, and the last two of any other.
    """
    first = storage.offset + (0 if storage.format == openqcd.FORMAT else storage.nbytes - storage.site_bytes // 2)
    with opened(path) as (file, _, _):
        other, across = read_at(file, first, (2, *storage.cell[1:]), storage.dtype)
    return bool(other.any() and not across.any())
