"""The lattice ops that read files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from hpcflow.errors import InputError, Mistake
from hpcflow.lattice.extents import check_blocks
from hpcflow.ops.builtin.qcd.arguments import (
    GAUGE_FILES,
    QUARK_FILES,
    Four,
    GivesGauge,
    GivesQuark,
    dims_of,
    gauge_sketch,
    known,
    quark_sketch,
)
from hpcflow.ops.core.arguments import InputPath, Unkeyed
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.qcd.argument_rules import TimeBoundary
from hpcflow.qcd.io.format_detection import looks_open_in_time, read_header
from hpcflow.qcd.io.propagator_headers import read_propagator_header
from hpcflow.validation import Natural


class _Loads(HasPlannerHooks):
    """A corrupt file fails its own step and not the check, so that the rest of an ensemble still runs."""

    def mistakes(self) -> Iterator[Mistake]:
        if (blocks := dict(self)["blocks"]) and (dims := dims_of(self.sketch())):
            yield from checked("blocks", check_blocks, blocks, dims)

    def cost(self, workers: int) -> Cost:
        return Cost(self.sketch().nbytes / 5e8, self.sketch().nbytes)


class LoadGauge(
    _Loads, GivesGauge, name="qcd.load", runs="hpcflow.qcd:load", gives="gauge", bulky=True, exports=GAUGE_FILES
):
    """Read an ILDG, SciDAC, MILC, NERSC or openQCD gauge file, and verify its checksum and its links."""

    path: InputPath
    """The file. Its contents tell its format."""
    dims: Four | None = None
    """The extents x, y, z and t, for a file that does not state them."""
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into."""

    def sketch(self) -> Sketch:
        with suppress(InputError):
            storage = read_header(self.path, self.dims)
            is_open = looks_open_in_time(self.path, storage)
            return replace(gauge_sketch(storage.dims), parts={"open_time": sketch_of(True)} if is_open else {})
        return gauge_sketch(None)


class LoadPropagator(
    _Loads,
    GivesQuark,
    name="qcd.load_propagator",
    runs="hpcflow.qcd:load_propagator",
    gives="propagator",
    bulky=True,
    exports=QUARK_FILES,
):
    """Read a propagator with its origin, boundary and action, from a SciDAC file such as Chroma's or from HDF5."""

    path: InputPath
    """The file. Its contents tell its format."""
    dataset: str | None = None
    """Which one, if an HDF5 file holds several."""
    origin: Annotated[list[Natural], Field(min_length=4, max_length=4)] | None = None
    """The site x, y, z, t of its source, for a file that does not state it."""
    time_boundary: TimeBoundary | None = None
    """For a file that does not state it."""
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into."""

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(path := arguments["path"], Path):
            with suppress(InputError):
                given = (known(arguments.get(name)) for name in ("dataset", "origin", "time_boundary"))
                stated = read_propagator_header(path, *given).facts
                action, fingerprint = stated.get("action"), stated.get("configuration")
                names = "origin", "source", "source_smearing", "time_boundary", "smeared", "action"
                return {name: stated.get(name) for name in names} | {
                    "twisted_mass": action.twisted_mass if action else None,
                    "links": None if fingerprint is None else f"fingerprint {fingerprint!r}",
                }
        return {}

    def sketch(self) -> Sketch:
        with suppress(InputError):
            return quark_sketch(read_propagator_header(self.path, self.dataset).storage.dims)
        return quark_sketch(None)
