"""Loading a gauge file, with each worker reading its own block."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field, Region
from hpcflow.kernel import Array
from hpcflow.lattice.geometry import cut
from hpcflow.program import Block, Job, Program, Run, allocate, job
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge, configuration_fingerprint, ends_time
from hpcflow.qcd.gauge.plaquettes import Plaquette, plaquette
from hpcflow.qcd.io import openqcd
from hpcflow.qcd.io.format_detection import read_header
from hpcflow.qcd.io.site_storage import Checksum, SiteStorage, read_at
from hpcflow.qcd.unitarity import LinkCheck, check_links, distances, require_unitary

_log = logging.getLogger("hpcflow.qcd")
_HEADER_TOLERANCE = 1e-4
_OPENQCD_TOLERANCE = 1e-11
"""openQCD's plaquette is exact to rounding, and is all that guards its links."""


@contextmanager
def on_worker(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"a worker cannot read '{path}': {cause}; all workers must see the file") from None


def stored_runs(path: Path, storage: SiteStorage, region: Region) -> Iterator[tuple[slice, NDArray[Any], Checksum]]:
    """A block's sites, a few at a time: their place in the block, their numbers, and their share of the checksum."""
    with on_worker(path) as file:
        for first, sites in storage.runs(region):
            shape = (sites.stop - sites.start, *storage.cell)
            stored = read_at(file, storage.offset + first * storage.site_bytes, shape, storage.dtype)
            yield sites, stored.astype(storage.dtype.newbyteorder("="), copy=False), storage.checksum_of(stored, first)


def _read(
    block: Block, path: Path, storage: SiteStorage, distribution: Distribution
) -> tuple[Array, Checksum, LinkCheck, float]:
    """A block's links, its share of the checksum, its distance from SU(3), and its fingerprint."""
    region, shares = distribution.region(block.index), []
    if storage.format == openqcd.FORMAT:
        with on_worker(path) as file:
            links = block.device.asarray(openqcd.read_links(file, storage, region))
        errors = distances(block.device, links)
    else:
        links = allocate(block, distribution, COMPLEX, GAUGE_CELL)
        errors, by_site = block.device.empty(links.shape[:5], np.float64), links.reshape(-1, *GAUGE_CELL)
        for sites, stored, share in stored_runs(path, storage, region):
            errors.reshape(-1, 4)[sites] = distances(block.device, block.device.asarray(stored), by_site[sites])
            shares.append(share)
    check = check_links(block.device, links, ends_time(distribution, block.index), errors)
    return links, storage.combine(shares), check, configuration_fingerprint(links)


@job
def load(path: str | Path, dims: Sequence[int] | None = None, blocks: Sequence[int] | None = None) -> Job[Gauge]:
    """The field in an ILDG, SciDAC, MILC, NERSC or openQCD file, once it has passed the checks of its format.

    `dims` is for a file that does not state them.
    """
    storage = read_header(path, dims)
    distribution = yield from cut(storage.dims, blocks)
    scalars = ["checksum", "distance", "fingerprint"]
    phases = [Run(_read, Path(path).absolute(), storage, distribution, makes=("links", *scalars))]
    outcome = yield Program("read", len(distribution), phases, outputs=["links"], scalars=scalars)
    storage.require_checksum(outcome.scalars["checksum"], f"the links of '{path}'")
    is_open = require_unitary(outcome.scalars["distance"], f"'{path}'", "it is damaged, or holds no SU(3) gauge field")
    gauge = Gauge(
        Field(distribution, outcome.outputs["links"], COMPLEX, GAUGE_CELL),
        float(outcome.scalars["fingerprint"][0]),
        is_open,
    )
    if storage.plaquette is not None or storage.link_trace is not None:
        _compare_header(path, storage, (yield from plaquette.job(gauge)))
    if storage.checksum is None and storage.format != openqcd.FORMAT:
        _log.warning("'%s' has no checksum, so only the unitarity of its links was checked", path)
    return gauge


def _compare_header(path: str | Path, storage: SiteStorage, measured: Plaquette) -> None:
    """openQCD has no checksum, and NERSC's is a plain sum, which sees neither swapped sites nor swapped extents."""
    tolerance, cause = _HEADER_TOLERANCE, "its header does not belong to its links"
    if storage.format == openqcd.FORMAT:
        tolerance, cause = _OPENQCD_TOLERANCE, "it is damaged, or has Schroedinger functional boundaries"
    for name, stated, value in (
        ("plaquette", storage.plaquette, measured.mean),
        ("link trace", storage.link_trace, measured.link_trace),
    ):
        if stated is not None and not abs(stated - value) <= tolerance:
            raise InputError(
                f"the links of '{path}' have the {name} {value:.12f}, but it states {stated:.12f}: {cause}"
            )
