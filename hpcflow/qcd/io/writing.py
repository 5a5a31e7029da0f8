"""Saving a gauge field, with each worker writing its own block."""

from __future__ import annotations

import os
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution
from hpcflow.kernel import Array, to_host
from hpcflow.program import Block, Job, Program, Run, job, read
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import GAUGE_CELL, Gauge
from hpcflow.qcd.gauge.plaquettes import plaquette
from hpcflow.qcd.io import lime, nersc
from hpcflow.qcd.io.link_storage import Checksum, LinkStorage

_HEADERS_AND_TRAILERS = {"ildg": lime.header_and_trailer, "nersc": nersc.header_and_trailer}


def _write(block: Block, links: Array, path: Path, storage: LinkStorage, distribution: Distribution) -> Checksum:
    by_site, shares = links.reshape(-1, *GAUGE_CELL), []
    try:
        with path.open("r+b") as file:
            for first, sites in storage.runs(distribution.region(block.index)):
                stored = np.ascontiguousarray(to_host(by_site[sites])[:, :, : storage.rows], storage.dtype)
                file.seek(storage.offset + first * storage.site_bytes)
                file.write(stored.view(np.uint8).data)
                shares.append(storage.checksum_of(stored, first))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"a worker cannot write in '{path.parent}': {error.strerror or error}") from None
    return storage.combine(shares)


@job
def save(
    gauge: Gauge,
    path: str | Path,
    format: str | None = None,
    precision: int = 64,
    rows: int = 3,
    byte_order: str = "big",
) -> Job[None]:
    """Write an "ildg" or a "nersc" file with its checksum. The file appears whole, or not at all.

    The format is by default NERSC for a name that ends in .nersc, and else ILDG, which has three big-endian rows.
    """
    target = Path(path).absolute()
    format = format or ("nersc" if target.suffix.lower() == ".nersc" else "ildg")
    if (
        format not in _HEADERS_AND_TRAILERS
        or precision not in (32, 64)
        or rows not in (2, 3)
        or byte_order not in ("big", "little")
    ):
        raise InputError(
            "expected the format ildg or nersc, precision 32 or 64, 2 or 3 rows and byte order big or little, "
            f"but got {format}, {precision}, {rows} and {byte_order}"
        )
    if format == "ildg" and (rows, byte_order) != (3, "big"):
        raise InputError("an ILDG file is written with three big-endian rows: use the nersc format for the others")
    gauge = yield from accept_gauge(gauge)
    measured, links = (yield from plaquette.job(gauge)), gauge.links
    dtype = np.dtype(f"{'>' if byte_order == 'big' else '<'}c{precision // 4}")
    storage = LinkStorage(format.upper(), gauge.dims, dtype, int(rows), 0, (0, 0), measured.mean, measured.link_trace)
    storage = replace(storage, offset=len(_HEADERS_AND_TRAILERS[format](storage)[0]))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        phases = [Run(_write, read("links"), partial, storage, links.distribution, makes="checksum")]
        outcome = yield Program("write", len(links.blocks), phases, {"links": links.blocks}, scalars=["checksum"])
        before, after = _HEADERS_AND_TRAILERS[format](
            replace(storage, checksum=storage.combine(outcome.scalars["checksum"]))
        )
        with partial.open("r+b") as file:
            file.write(before)
            file.seek(storage.offset + storage.nbytes)
            file.write(after)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)
