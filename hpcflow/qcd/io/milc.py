"""MILC's own formats: a header, then single-precision links, in the writer's byte order.

The header has 96 bytes. That of versions 1 to 4 has 28: its magic number, the extents and two couplings.
"""

from __future__ import annotations

import struct
from typing import BinaryIO

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.site_storage import SiteStorage

_HEADERS = {20103: "4x4i64xi2I", 59354: "4x4i8x"}
LAYOUTS = {struct.pack(f"{order}i", magic): order + layout for magic, layout in _HEADERS.items() for order in "<>"}
"""The layout of the header, by the file's first four bytes."""


def read_header(file: BinaryIO, size: int) -> SiteStorage:
    layout = LAYOUTS[magic := file.read(4)]
    if size < (length := struct.calcsize(layout)):
        raise InputError("it ends inside its MILC header: it is truncated, so copy it again")
    words = struct.unpack(layout, magic + file.read(length - 4))
    dims, has_site_list, checksum = words[:4], any(words[4:5]), words[5:] or None
    if has_site_list:
        raise InputError("its sites are in MILC's checkpoint order: write it again with save_serial or save_parallel")
    storage = SiteStorage("MILC", check_dims(dims), np.dtype(f"{layout[0]}c8"), (4, 3, 3), length, checksum)
    storage.require_size(size - length)
    return storage
