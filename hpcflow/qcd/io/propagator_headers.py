"""What a SciDAC or HDF5 file says of its propagator, without reading the numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, get_args

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.extents import check_dims, site
from hpcflow.qcd.argument_rules import TimeBoundary, check_choice
from hpcflow.qcd.fields import QUARK_CELL
from hpcflow.qcd.io import lime
from hpcflow.qcd.io.chroma_xml import facts_in_xml
from hpcflow.qcd.io.format_detection import opened, unknown_format
from hpcflow.qcd.io.site_storage import SiteStorage
from hpcflow.qcd.propagator_attributes import facts_in

HDF5, GAMMA_BASIS = "HDF5", "DeGrand-Rossi"
QUARK_AXES = ("t", "z", "y", "x", "sink_spin", "source_spin", "sink_colour", "source_colour")


@dataclass(frozen=True)
class PropagatorHeader:
    """`facts` are keywords of `Propagator`. Only an HDF5 file has a `dataset`."""

    storage: SiteStorage
    facts: dict[str, Any]
    dataset: str | None = None


def read_propagator_header(
    path: str | Path, dataset: str | None = None, origin: Sequence[int] | None = None, time_boundary: str | None = None
) -> PropagatorHeader:
    """`origin` and `time_boundary` fill in what the file does not say."""
    with opened(path) as (file, start, size):
        if start.startswith(lime.MAGIC):
            if dataset is not None:
                raise InputError("it is a SciDAC file, which has no datasets: leave dataset out")
            storage, xml = lime.read_propagator_header(file, size)
            header = PropagatorHeader(storage, facts_in_xml(xml))
        else:
            import h5py

            if not h5py.is_hdf5(path):
                raise unknown_format(start, "a propagator in a SciDAC or an HDF5 file")
            header = _hdf5_header(file, dataset)
        facts = dict(header.facts)
        for name, given in {"origin": origin, "time_boundary": time_boundary}.items():
            if given is not None and facts.get(name) is not None and not np.array_equal(given, facts[name]):
                raise InputError(f"its {name} is {facts[name]}, and not {given}: leave {name} out")
            facts[name] = facts.get(name) if given is None else given
        if facts["origin"] is not None:
            facts["origin"] = site(facts["origin"], header.storage.dims)
        if facts["time_boundary"] is not None:
            check_choice("time_boundary", facts["time_boundary"], get_args(TimeBoundary))
    return replace(header, facts=facts)


def _hdf5_header(raw: BinaryIO, name: str | None) -> PropagatorHeader:
    import h5py

    with h5py.File(raw) as file:
        shapes: dict[str, tuple[int, ...]] = {}
        file.visititems(lambda path, item: shapes.update({path: getattr(item, "shape", None) or ()}))
        found = [path for path, shape in shapes.items() if len(shape) >= 8 and shape[-4:] == QUARK_CELL]
        if not found:
            raise InputError("it has no dataset of the shape [t, z, y, x, 4, 4, 3, 3]")
        name = found[0] if name is None and len(found) == 1 else name and name.lstrip("/")
        if name not in found:
            raise InputError(f"its propagators are {', '.join(found[:20])}: name one as dataset")
        dataset = file[name]
        if dataset.ndim > 8:
            raise InputError(
                f"'{name}' holds a whole sweep: put the axes in the output's name, for a file for each point"
            )
        if dataset.dtype.kind != "c":
            raise InputError(f"'{name}' holds {dataset.dtype}, and not complex numbers")
        if dataset.is_virtual or dataset.external:
            raise InputError(f"'{name}' keeps its numbers in other files: load the file that has them")
        if (basis := dataset.attrs.get("gamma_basis", GAMMA_BASIS)) not in (GAMMA_BASIS, GAMMA_BASIS.encode()):
            raise InputError(f"its gamma_basis is {basis!r:.40}, but expected {GAMMA_BASIS}")
        checksum = tuple(np.ravel(dataset.attrs.get("scidac_checksum", ())).tolist()) or None
        storage = SiteStorage(HDF5, check_dims(dataset.shape[3::-1]), dataset.dtype, QUARK_CELL, 0, checksum)
        return PropagatorHeader(storage, facts_in(dataset), name)
