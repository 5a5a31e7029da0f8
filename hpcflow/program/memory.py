"""The memory that a program needs, from the buffers that it declares with `create`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hpcflow.program.control_flow import Free, with_frees
from hpcflow.program.phases import If, Phase, Program, Rename, Repeat, Run


class Footprint(NamedTuple):
    """Bytes on one block: the most at any time, and what is left in the outputs."""

    peak: int
    outputs: int


def footprint(program: Program, block: int = 0) -> Footprint:
    """Inputs count for nothing, as they belong to whoever made them. Nor do values that a function returns."""
    sizes = dict[str, int]()
    peak = _peak(with_frees(program), sizes, block)
    return Footprint(peak, sum(sizes.get(name, 0) for name in program.outputs))


def _peak(phases: Iterable[Phase | Free], sizes: dict[str, int], block: int) -> int:
    """`sizes` has the bytes of each buffer before the phases, and is left with those after them."""
    peak = 0
    for phase in phases:
        match phase:
            case Free(names):
                for name in names:
                    sizes.pop(name, None)
            case Rename():
                phase(sizes)
            case Run() if phase.runs_on(block):
                new = {buffer.name: buffer.nbytes(block) for buffer in phase.creates}
                peak = max(peak, sum(sizes.values()) + sum(new.values()))
                sizes |= new
            case Repeat(body):  # The second pass starts with the buffers that the first one left.
                peak = max(peak, _peak([*body, *body] if phase.limit != 1 else body, sizes, block))
            case If(_, then, otherwise):
                other = sizes.copy()
                peak = max(peak, _peak(then, sizes, block), _peak(otherwise, other, block))
                sizes |= {name: max(size, sizes.get(name, 0)) for name, size in other.items()}
    return peak
