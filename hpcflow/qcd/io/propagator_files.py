"""Saving and loading propagators, with each worker writing or reading its own block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field, Region
from hpcflow.kernel import Array
from hpcflow.lattice.geometry import cut
from hpcflow.program import Block, Job, Program, Run, allocate, job
from hpcflow.qcd.field_arguments import accept_propagator
from hpcflow.qcd.fields import COMPLEX, QUARK_CELL, Propagator
from hpcflow.qcd.io import lime
from hpcflow.qcd.io.chroma_xml import describe
from hpcflow.qcd.io.propagator_headers import GAMMA_BASIS, HDF5, QUARK_AXES, PropagatorHeader, read_propagator_header
from hpcflow.qcd.io.reading import on_worker, stored_runs
from hpcflow.qcd.io.site_storage import Checksum, SiteStorage
from hpcflow.qcd.io.writing import appearing_whole, write_file, write_sites
from hpcflow.qcd.propagator_attributes import attributes_of

_DATASET = "quark"


@job
def save_propagator(quark: Propagator, path: str | Path, format: str | None = None, precision: int = 64) -> Job[None]:
    """Write a "scidac" or an "hdf5" file, with a checksum and all that the propagator knows.

    The format is by default HDF5 for a name that ends in .h5 or .hdf5, and else SciDAC. The file appears whole, or not
    at all.
    """
    format = format or ("hdf5" if Path(path).suffix.lower() in (".h5", ".hdf5") else "scidac")
    if format not in ("scidac", "hdf5") or precision not in (32, 64):
        raise InputError(f"expected the format scidac or hdf5 and precision 32 or 64, but got {format} and {precision}")
    quark = yield from accept_propagator(quark)
    storage = SiteStorage("SciDAC", quark.dims, np.dtype(f">c{precision // 4}"), QUARK_CELL, 0)
    if format == "scidac":
        yield from write_file(quark.values, path, storage, partial(lime.propagator_header_and_trailer, describe(quark)))
    else:
        yield from _save_hdf5(quark, path, replace(storage, format=HDF5, dtype=storage.dtype.newbyteorder("<")))


def _save_hdf5(quark: Propagator, path: str | Path, storage: SiteStorage) -> Job[None]:
    """HDF5 allows one writer. So it only reserves a contiguous dataset, whose bytes the workers then fill in."""
    import h5py

    with appearing_whole(path) as unfinished:
        with unfinished.open("r+b") as raw, h5py.File(raw, "w") as file:
            layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            layout.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            layout.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            dataset = file.create_dataset(_DATASET, quark.shape, storage.dtype, dcpl=layout)
            dataset.attrs.update(attributes_of(quark), gamma_basis=GAMMA_BASIS)
            for axis, name in zip(dataset.dims, QUARK_AXES, strict=True):
                axis.label = name
            storage = replace(storage, offset=dataset.id.get_offset())
        checksum = yield from write_sites(quark.values, unfinished, storage)
        with unfinished.open("r+b") as raw, h5py.File(raw, "r+") as file:
            file[_DATASET].attrs["scidac_checksum"] = np.array(checksum, np.uint32)


@job
def load_propagator(
    path: str | Path,
    dataset: str | None = None,
    origin: Sequence[int] | None = None,
    time_boundary: str | None = None,
    blocks: Sequence[int] | None = None,
) -> Job[Propagator]:
    """The propagator in a SciDAC or an HDF5 file, with what the file says of it, once its checksum is verified.

    `dataset` chooses among several in an HDF5 file. `origin` and `time_boundary` are for a file that states none.
    """
    header = read_propagator_header(path, dataset, origin, time_boundary)
    distribution, scalars = (yield from cut(header.storage.dims, blocks)), ["checksum", "finite"]
    phases = [Run(_read, Path(path).absolute(), header, distribution, makes=("quark", *scalars))]
    outcome = yield Program("read", len(distribution), phases, outputs=["quark"], scalars=scalars)
    header.storage.require_checksum(outcome.scalars["checksum"], f"the numbers in '{path}'")
    if not all(outcome.scalars["finite"]):
        raise InputError(f"the propagator in '{path}' has a NaN or an infinity: it is damaged, or its solve failed")
    return Propagator(Field(distribution, outcome.outputs["quark"], COMPLEX, QUARK_CELL), **header.facts)


def _read(
    block: Block, path: Path, header: PropagatorHeader, distribution: Distribution
) -> tuple[Array, Checksum, bool]:
    """A block, its share of the checksum, and whether it is finite."""
    values, region = allocate(block, distribution, COMPLEX, QUARK_CELL), distribution.region(block.index)
    by_site, shares, is_finite = values.reshape(-1, *QUARK_CELL), [], True
    runs = _hdf5_runs(path, header, region) if header.dataset else stored_runs(path, header.storage, region)
    for sites, stored, share in runs:
        by_site[sites] = block.device.asarray(stored.astype(COMPLEX, copy=False))
        is_finite &= bool(np.isfinite(stored).all())
        shares.append(share)
    return values, header.storage.combine(shares), is_finite


def _hdf5_runs(path: Path, header: PropagatorHeader, region: Region) -> Iterator[tuple[slice, NDArray[Any], Checksum]]:
    """As `stored_runs`. The library reads a time slice of the block at once, since a dataset may be compressed."""
    import h5py

    with on_worker(path) as raw, h5py.File(raw) as file:
        for k, t in enumerate(range(region[0].start, region[0].stop)):
            part = (slice(t, t + 1), *region[1:])
            stored = file[header.dataset][part].reshape(-1, *QUARK_CELL)
            runs = header.storage.runs(part) if header.storage.checksum else ()
            shares = (header.storage.checksum_of(stored[sites], first) for first, sites in runs)
            yield slice(k * len(stored), (k + 1) * len(stored)), stored, header.storage.combine(shares)
