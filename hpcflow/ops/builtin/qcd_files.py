"""The lattice ops that read files."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from hpcflow.errors import InputError, Mistake
from hpcflow.lattice.extents import check_blocks
from hpcflow.ops.builtin.qcd_arguments import GAUGE_FILES, Four, GivesGauge, dims_of, gauge_sketch
from hpcflow.ops.core.arguments import InputPath, Unkeyed
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd.io.format_detection import read_header


class LoadGauge(GivesGauge, name="qcd.load", runs="hpcflow.qcd:load", gives="gauge", bulky=True, exports=GAUGE_FILES):
    """Read an ILDG, SciDAC, MILC or NERSC gauge file, and verify its checksum and its links."""

    path: InputPath
    """The file. Its contents tell its format."""
    dims: Four | None = None
    """The extents x, y, z and t, for a file that does not state them."""
    blocks: Unkeyed[Four | None] = None
    """How many blocks to cut x, y, z and t into."""

    def sketch(self) -> Sketch:
        # A corrupt file fails its own step, so that the rest of an ensemble still runs.
        with suppress(InputError):
            return gauge_sketch(read_header(self.path, self.dims).dims)
        return gauge_sketch(None)

    def mistakes(self) -> Iterator[Mistake]:
        if self.blocks and (dims := dims_of(self.sketch())):
            yield from checked("blocks", check_blocks, self.blocks, dims)

    def cost(self, workers: int) -> Cost:
        return Cost(self.sketch().nbytes / 5e8, self.sketch().nbytes)
