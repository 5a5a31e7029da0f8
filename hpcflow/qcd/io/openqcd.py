"""openQCD's exported configurations, which are little-endian and in double precision.

The header has the extents t, x, y, z and three times the plaquette. Then come the odd sites, with t slowest and z
fastest. Each has U_mu(x) and U_mu(x - mu) for mu = t, x, y, z.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Region
from hpcflow.lattice.extents import check_dims
from hpcflow.qcd.io.site_storage import SiteStorage, read_at

FORMAT, DTYPE = "openQCD", np.dtype("<c16")
_HEADER = struct.Struct("<4id")
_RECORD, _RECORD_BYTES = (8, 3, 3), 72 * DTYPE.itemsize
_LINKS = [(mu, np.eye(4, dtype=int)[3 - mu] * behind) for mu in (3, 0, 1, 2) for behind in (0, 1)]
"""For each link of a record, its direction, and how far its site lies behind the odd one along t, z, y and x."""


def is_header(start: bytes) -> bool:
    """The format has no magic number, so it is told by even extents and a plaquette that can be one."""
    *extents, plaquette = _HEADER.unpack_from(start.ljust(_HEADER.size, b"\0"))
    return all(0 < n < 2**16 and n % 2 == 0 for n in extents) and abs(plaquette) <= 3.001


def read_header(file: BinaryIO, size: int) -> SiteStorage:
    t, x, y, z, plaquette = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
    storage = SiteStorage(FORMAT, check_dims((x, y, z, t)), DTYPE, (4, 3, 3), _HEADER.size, plaquette=plaquette / 3)
    storage.require_size(max(size - _HEADER.size, 0))
    return storage


def header_and_trailer(storage: SiteStorage) -> tuple[bytes, bytes]:
    assert storage.plaquette is not None
    x, y, z, t = storage.dims
    return _HEADER.pack(t, x, y, z, 3 * storage.plaquette), b""


def _stretches(
    storage: SiteStorage, t: int, x: int, ys: NDArray[Any], zs: NDArray[Any]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """The contiguous stretches of records among these sites: each one's offset, and its sites as rows [t, z, y, x]."""
    lx, ly, lz, _ = storage.dims
    sites = np.stack(np.broadcast_arrays(t, zs, ys[:, None], x), -1).reshape(-1, 4)
    sites = sites[sites.sum(1) % 2 == 1]
    numbers = (((t * lx + x) * ly + sites[:, 2]) * lz + sites[:, 1]) // 2
    cuts = np.flatnonzero(np.diff(numbers) != 1) + 1
    for stretch, own in zip(np.split(numbers, cuts), np.split(sites, cuts), strict=True):
        if len(own):
            yield storage.offset + int(stretch[0]) * _RECORD_BYTES, own


def read_links(file: BinaryIO, storage: SiteStorage, region: Region) -> NDArray[Any]:
    """A block's links, from the records of its own odd sites and of those one step ahead of it."""
    shape, corner = np.array(storage.dims[::-1]), np.array([span.start for span in region])
    links = np.empty((*(span.stop - span.start for span in region), 4, 3, 3), np.complex128)
    ts, _, ys, xs = (np.unique(np.arange(span.start, span.stop + 1) % n) for span, n in zip(region, shape, strict=True))
    for t, x in product(ts.tolist(), xs.tolist()):
        # Whole lines along z are read, since one long read is quicker than many short ones.
        for offset, sites in _stretches(storage, t, x, ys, np.arange(shape[1])):
            records = read_at(file, offset, (len(sites), *_RECORD), DTYPE)
            for k, (mu, behind) in enumerate(_LINKS):
                places = (sites - behind - corner) % shape
                inside = (places < links.shape[:4]).all(1)
                links[(*places[inside].T, mu)] = records[inside, k]
    return links


def write_slice(file: BinaryIO, storage: SiteStorage, region: Region, t: int, padded: NDArray[Any]) -> None:
    """Write the records of a block's odd sites at the time `t`.

    `padded` has the block's links at the times t - 1 and t, with one more site before the block along each other axis.
    """
    corner = np.array([t, *(span.start for span in region[1:])]) - 1
    zs, ys, xs = (np.arange(span.start, span.stop) for span in region[1:])
    for x in xs.tolist():
        for offset, sites in _stretches(storage, t, x, ys, zs):
            records = np.stack([padded[(*(sites - behind - corner).T, mu)] for mu, behind in _LINKS], 1)
            file.seek(offset)
            file.write(np.ascontiguousarray(records, DTYPE).view(np.uint8).data)
