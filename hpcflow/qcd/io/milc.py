"""MILC's own format: a header of 96 bytes, then single-precision links, in the writer's byte order."""

from __future__ import annotations

import struct
from typing import BinaryIO

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.link_storage import LinkStorage

_MAGIC = 20103
BYTE_ORDERS = {struct.pack(f"{order}i", _MAGIC): order for order in "<>"}
_HEADER_BYTES = 96


def read_header(file: BinaryIO, size: int) -> LinkStorage:
    header = file.read(_HEADER_BYTES)
    if len(header) < _HEADER_BYTES:
        raise InputError("it ends inside its MILC header: it is truncated, so copy it again")
    order = BYTE_ORDERS[header[:4]]
    *dims, site_list, sum29, sum31 = struct.unpack(f"{order}4x4i64xi2I", header)
    if site_list:
        raise InputError("its sites are in MILC's checkpoint order: write it again with save_serial or save_parallel")
    storage = LinkStorage("MILC", check_dims(dims), np.dtype(f"{order}c8"), 3, _HEADER_BYTES, (sum29, sum31))
    storage.require_size(size - _HEADER_BYTES)
    return storage
