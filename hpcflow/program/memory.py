"""The memory that a program needs, from the buffers that it declares with `create`."""

from __future__ import annotations

from typing import NamedTuple

from hpcflow.program.control_flow import Free, with_frees
from hpcflow.program.phases import Program, Rename, Run, flatten


class Footprint(NamedTuple):
    """Bytes on one block: the most at any time, and what is left in the outputs."""

    peak: int
    outputs: int


def footprint(program: Program, block: int = 0) -> Footprint:
    """Inputs count for nothing, as they belong to whoever made them. Nor do values that a function returns."""
    sizes, peak = dict[str, int](), 0
    for event in with_frees(program):
        if isinstance(event, Free):
            sizes = {name: size for name, size in sizes.items() if name not in event.names}
            continue
        for phase in flatten([event]):
            if isinstance(phase, Rename):
                phase(sizes)
            elif isinstance(phase, Run) and phase.runs_on(block):
                new = {buffer.name: buffer.nbytes(block) for buffer in phase.creates}
                peak = max(peak, sum(sizes.values()) + sum(new.values()))
                sizes |= new
    return Footprint(peak, sum(sizes.get(name, 0) for name in program.outputs))
