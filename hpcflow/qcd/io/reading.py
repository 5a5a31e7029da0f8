"""Loading a gauge file, with each worker reading its own block."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.lattice.geometry import cut
from hpcflow.program import Block, Job, Program, Run, allocate, job
from hpcflow.qcd.fields import COMPLEX, GAUGE_CELL, Gauge, configuration_fingerprint, ends_time
from hpcflow.qcd.gauge.plaquettes import plaquette
from hpcflow.qcd.io.format_detection import read_header
from hpcflow.qcd.io.link_storage import Checksum, LinkStorage, hex_words
from hpcflow.qcd.unitarity import LinkCheck, check_links, distances, require_unitary

_log = logging.getLogger("hpcflow.qcd")
_HEADER_TOLERANCE = 1e-4


def _read(
    block: Block, path: Path, storage: LinkStorage, distribution: Distribution
) -> tuple[Array, Checksum, LinkCheck, float]:
    """A block's links, its share of the checksum, its distance from SU(3), and its fingerprint."""
    links = allocate(block, distribution, COMPLEX, GAUGE_CELL)
    by_site, shares = links.reshape(-1, *GAUGE_CELL), []
    errors = block.device.empty(by_site.shape[:2], np.float64)
    try:
        with path.open("rb") as file:
            for first, sites in storage.runs(distribution.region(block.index)):
                stored = np.empty((sites.stop - sites.start, 4, storage.rows, 3), storage.dtype)
                file.seek(storage.offset + first * storage.site_bytes)
                if file.readinto(stored.view(np.uint8).data) != stored.nbytes:
                    raise InputError(f"'{path}' became shorter while it was read: wait until it is written")
                shares.append(storage.checksum_of(stored, first))
                native = block.device.asarray(stored.astype(storage.dtype.newbyteorder("="), copy=False))
                errors[sites] = distances(block.device, native, by_site[sites])
    except OSError as error:
        raise InputError(f"a worker cannot read '{path}': {error.strerror}; all workers must see the file") from None
    check = check_links(block.device, links, ends_time(distribution, block.index), errors.reshape(links.shape[:5]))
    return links, storage.combine(shares), check, configuration_fingerprint(links)


@job
def load(path: str | Path, dims: Sequence[int] | None = None, blocks: Sequence[int] | None = None) -> Job[Gauge]:
    """The field in an ILDG, SciDAC, MILC or NERSC file, once its checksum and its links have passed their checks.

    `dims` is for a file that does not state them.
    """
    storage = read_header(path, dims)
    distribution = yield from cut(storage.dims, blocks)
    scalars = ["checksum", "distance", "fingerprint"]
    phases = [Run(_read, Path(path).absolute(), storage, distribution, makes=("links", *scalars))]
    outcome = yield Program("read", len(distribution), phases, outputs=["links"], scalars=scalars)
    if storage.checksum not in (None, found := storage.combine(outcome.scalars["checksum"])):
        raise InputError(
            f"the links of '{path}' have the {storage.format} checksum {hex_words(found)}, but it states "
            f"{hex_words(storage.checksum or ())}: it is damaged, so copy it again"
        )
    is_open = require_unitary(outcome.scalars["distance"], f"'{path}'", "it is damaged, or holds no SU(3) gauge field")
    gauge = Gauge(
        Field(distribution, outcome.outputs["links"], COMPLEX, GAUGE_CELL),
        float(outcome.scalars["fingerprint"][0]),
        is_open,
    )
    if storage.plaquette is not None or storage.link_trace is not None:
        # NERSC's checksum is a plain sum, which sees neither swapped sites nor swapped extents.
        measured = yield from plaquette.job(gauge)
        for name, stated, value in (
            ("plaquette", storage.plaquette, measured.mean),
            ("link trace", storage.link_trace, measured.link_trace),
        ):
            if stated is not None and not abs(stated - value) <= _HEADER_TOLERANCE:
                raise InputError(
                    f"the links of '{path}' have the {name} {value:.8f}, but it states {stated:.8f}: "
                    "its header does not belong to its links"
                )
    if storage.checksum is None:
        _log.warning("'%s' has no checksum, so only the unitarity of its links was checked", path)
    return gauge
