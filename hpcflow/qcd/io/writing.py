"""Saving a field, with each worker writing its own block."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import Array, to_host
from hpcflow.lattice.extents import check_even
from hpcflow.program import Block, Job, Program, Run, job, read
from hpcflow.qcd.field_arguments import accept_gauge
from hpcflow.qcd.fields import Gauge, Propagator
from hpcflow.qcd.gauge.plaquettes import plaquette
from hpcflow.qcd.io import lime, nersc, openqcd
from hpcflow.qcd.io.site_storage import Checksum, SiteStorage

_FORMATS = {"ildg": ("ILDG", lime), "nersc": ("NERSC", nersc), "openqcd": (openqcd.FORMAT, openqcd)}


@contextmanager
def appearing_whole(path: str | Path) -> Iterator[Path]:
    """An empty file beside `path`, which takes its place if all goes well, and is removed if not."""
    partial = Path(path).absolute().with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.touch(exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _on_worker(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(f"a worker cannot write in '{path.parent}': {error.strerror or error}") from None


def _write(block: Block, values: Array, path: Path, storage: SiteStorage, distribution: Distribution) -> Checksum:
    by_site, shares = values.reshape(-1, *values.shape[4:]), []
    with _on_worker(path) as file:
        for first, sites in storage.runs(distribution.region(block.index)):
            stored = np.ascontiguousarray(to_host(by_site[sites])[:, :, : storage.cell[1]], storage.dtype)
            file.seek(storage.offset + first * storage.site_bytes)
            file.write(stored.view(np.uint8).data)
            shares.append(storage.checksum_of(stored, first))
    return storage.combine(shares)


def _write_openqcd(
    block: Block, padded: Array, path: Path, storage: SiteStorage, distribution: Distribution
) -> Checksum:
    region = distribution.region(block.index)
    with _on_worker(path) as file:
        for k, t in enumerate(range(region[0].start, region[0].stop)):
            openqcd.write_slice(file, storage, region, t, to_host(padded[k : k + 2]))
    return (0, 0)


def write_sites(field: Field, path: Path, storage: SiteStorage) -> Job[Checksum]:
    """Have each block written to its place in a file that exists, and give the checksum."""
    where = path, storage, field.distribution
    if storage.format == openqcd.FORMAT:  # An odd site's record also has the links of the sites behind it.
        shadow = Shadow(field.distribution, [(1, 0)] * 4)
        phases = [
            shadow.padding("padded", "values", field.dtype, field.cell),
            *Schedule(shadow, boundary="periodic", orthogonal=True).phases("padded"),
            Run(_write_openqcd, read("padded"), *where, makes="checksum"),
        ]
    else:
        phases = [Run(_write, read("values"), *where, makes="checksum")]
    outcome = yield Program("write", len(field.blocks), phases, {"values": field.blocks}, scalars=["checksum"])
    return storage.combine(outcome.scalars["checksum"])


def write_file(
    field: Field, path: str | Path, storage: SiteStorage, around: Callable[[SiteStorage], tuple[bytes, bytes]]
) -> Job[None]:
    """Write a field between the header and the trailer that `around` gives."""
    storage = replace(storage, offset=len(around(replace(storage, checksum=(0, 0)))[0]))
    with appearing_whole(path) as partial:
        before, after = around(replace(storage, checksum=(yield from write_sites(field, partial, storage))))
        with partial.open("r+b") as file:
            file.write(before)
            file.seek(storage.offset + storage.nbytes)
            file.write(after)


@job
def save(
    gauge: Gauge,
    path: str | Path,
    format: str | None = None,
    precision: int = 64,
    rows: int = 3,
    byte_order: str | None = None,
) -> Job[None]:
    """Write an "ildg", a "nersc" or an "openqcd" file. The file appears whole, or not at all.

    The format is by default the one that the name's extension says, and else ILDG. Only NERSC has a choice of `rows`,
    and of `byte_order`, which is "big" by default.
    """
    if isinstance(gauge, Propagator):
        raise InputError("qcd.save writes gauge fields: write a propagator with qcd.save_propagator")
    format = format or (named if (named := Path(path).suffix.lower()[1:]) in _FORMATS else "ildg")
    byte_order = byte_order or ("little" if format == "openqcd" else "big")
    if format not in _FORMATS or precision not in (32, 64) or rows not in (2, 3) or byte_order not in ("big", "little"):
        raise InputError(
            "expected the format ildg, nersc or openqcd, precision 32 or 64, 2 or 3 rows and byte order big or little, "
            f"but got {format}, {precision}, {rows} and {byte_order}"
        )
    if format == "ildg" and (rows, byte_order) != (3, "big"):
        raise InputError("an ILDG file is written with three big-endian rows: use the nersc format for the others")
    if format == "openqcd" and (precision, rows, byte_order) != (64, 3, "little"):
        raise InputError("an openQCD file has three little-endian rows of 64 bits: use the nersc format for the others")
    gauge = yield from accept_gauge(gauge)
    if format == "openqcd":
        check_even(gauge.dims, "openQCD's format")
    measured, (name, module) = (yield from plaquette.job(gauge)), _FORMATS[format]
    dtype = np.dtype(f"{'>' if byte_order == 'big' else '<'}c{precision // 4}")
    storage = SiteStorage(name, gauge.dims, dtype, (4, int(rows), 3), 0, None, measured.mean, measured.link_trace)
    yield from write_file(gauge.links, path, storage, module.header_and_trailer)
