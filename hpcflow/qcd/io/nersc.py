"""The NERSC archive format: lines of KEY = VALUE, then links of two or three rows."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import BinaryIO, TypeVar

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.site_storage import SiteStorage, other_group

T = TypeVar("T")

BEGIN = b"BEGIN_HEADER"
_LONGEST_HEADER = 2**16
_ROWS = {"4D_SU3_GAUGE": 2, "4D_SU3_GAUGE_3X3": 3}


def read_header(file: BinaryIO, size: int) -> SiteStorage:
    start = file.read(_LONGEST_HEADER)
    if not (end := re.search(rb"END_HEADER[ \t]*\r?\n", start)):
        raise InputError(f"its NERSC header has no END_HEADER line in the first {len(start):,} bytes")
    lines = (line.partition("=") for line in start[: end.start()].decode("latin-1").splitlines())
    entries = {key.strip().upper(): value.strip().upper() for key, _, value in lines}

    def entry(key: str, convert: Callable[[str], T], default: str | None = None) -> T:
        if (text := entries.get(key, default)) is None:
            raise InputError(f"its NERSC header has no {key}")
        try:
            return convert(text)
        except (KeyError, ValueError):
            raise InputError(
                f"its NERSC header has {key} = {text[:40]!r}, which is no value that it can have"
            ) from None

    if (group := re.match(r"4D_SU(\d{1,3})_", entries.get("DATATYPE", ""))) and group[1] != "3":
        raise InputError(other_group(group[1]))
    dims = check_dims([entry(f"DIMENSION_{axis}", int) for axis in range(1, 5)])
    types = {f"IEEE{bits}{order}": (bits, order) for bits in (32, 64) for order in ("BIG", "LITTLE", "")}
    bits, order = entry("FLOATING_POINT", types.__getitem__, "IEEE32BIG")
    dtype = np.dtype(f"{'<' if order == 'LITTLE' else '>'}c{bits // 4}")
    checksum = (entry("CHECKSUM", lambda text: int(text, 16)),) if "CHECKSUM" in entries else None
    claims = (entry(key, float) if key in entries else None for key in ("PLAQUETTE", "LINK_TRACE"))
    if not order:
        # Programs disagree on what a bare IEEE32 or IEEE64 means, but in only one order is the first row a unit vector.
        file.seek(end.end())
        row = np.frombuffer(file.read(3 * dtype.itemsize).ljust(3 * dtype.itemsize), dtype)
        if not abs(math.hypot(*row.view(row.real.dtype).tolist()) - 1) < 1e-3:
            dtype = dtype.newbyteorder()
    storage = SiteStorage(
        "NERSC", dims, dtype, (4, entry("DATATYPE", _ROWS.__getitem__), 3), end.end(), checksum, *claims
    )
    storage.require_size(size - storage.offset)
    return storage


def header_and_trailer(storage: SiteStorage) -> tuple[bytes, bytes]:
    """The bytes before the links and after them. Their length does not depend on the checksum."""
    assert storage.checksum is not None
    entries = {
        "HDR_VERSION": "1.0",
        "DATATYPE": "4D_SU3_GAUGE" + "_3x3" * (storage.cell[1] == 3),
        "STORAGE_FORMAT": "1.0",
        **{f"DIMENSION_{axis}": length for axis, length in enumerate(storage.dims, 1)},
        "LINK_TRACE": f"{storage.link_trace:.15f}",
        "PLAQUETTE": f"{storage.plaquette:.15f}",
        **{f"BOUNDARY_{axis}": "PERIODIC" for axis in range(1, 5)},
        "CHECKSUM": f"{storage.checksum[0]:08x}",
        "ENSEMBLE_ID": "hpcflow",
        "SEQUENCE_NUMBER": 0,
        "CREATOR": "hpcflow",
        "FLOATING_POINT": f"IEEE{4 * storage.dtype.itemsize}{'BIG' if storage.dtype.str[0] == '>' else 'LITTLE'}",
    }
    lines = "".join(f"{key} = {value}\n" for key, value in entries.items())
    return f"BEGIN_HEADER\n{lines}END_HEADER\n".encode(), b""
