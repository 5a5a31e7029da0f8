"""Telling the formats of gauge files apart, by their first bytes."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io import lime, milc, nersc
from hpcflow.qcd.io.link_storage import LinkStorage

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")
"""How the files of gzip, bzip2, xz, zstd and zip begin."""


def read_header(path: str | Path, dims: Sequence[int] | None = None) -> LinkStorage:
    """How a file stores its links. Its size is checked against its header, but no link is read."""
    given = None if dims is None else check_dims(dims)
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise InputError("it is not a regular file")
        with Path(path).open("rb") as file:
            start, size = file.read(64), Path(path).stat().st_size
            file.seek(0)
            if start.startswith(lime.MAGIC):
                storage = lime.read_header(file, size, given)
            elif start[:4] in milc.BYTE_ORDERS:
                storage = milc.read_header(file, size)
            elif start.lstrip().startswith(nersc.BEGIN):
                storage = nersc.read_header(file, size)
            elif start.startswith(_COMPRESSED):
                raise InputError("it is compressed: unpack it first")
            else:
                found = f"it begins with {start[:12]!r}" if start else "it is empty"
                raise InputError(f"{found}, but expected an ILDG, SciDAC, MILC or NERSC gauge file")
        if given is not None and given != storage.dims:
            raise InputError(f"its header says {list(storage.dims)}, but dims is {list(given)}: leave dims out")
    except (InputError, OSError) as error:
        raise InputError(f"cannot load '{path}': {getattr(error, 'strerror', None) or error}") from None
    return storage
