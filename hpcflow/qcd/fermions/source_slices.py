"""A source as the solver reads it: each block holds only those of its time slices on which the source is not zero."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Program, Run, read, redistribute
from hpcflow.qcd.fields import COMPLEX, QUARK_CELL, Propagator, Source


def _times(source: Source | Propagator) -> Sequence[int]:
    return source.times if isinstance(source, Source) else range(source.dims[3])


def source_inputs(
    source: Source | Propagator, distribution: Distribution, only: range | None = None
) -> Job[dict[str, Sequence[Any]]]:
    """The inputs "slices" and "shifts" of a program.

    "slices" has a block's stored time slices. "shifts" has a number for each time of the block: what to subtract from a
    site's plain index to find it in the slices, or -1 if the source is zero at that time. With `only`, it counts as
    zero at all other times.
    """
    times = _times(source)
    cuts = [bisect_left(times, edge) for edge in distribution.edges[0]]
    sliced = Distribution((tuple(high - low for low, high in pairwise(cuts)), *distribution.chunks[1:]))
    shifts = []
    for block in range(len(distribution)):
        shape, present = distribution.block_shape(block), np.array(times[sliced.region(block)[0]], int)
        present -= distribution.origin(block)[0]
        shifts.append(shift := np.full(shape[0], -1))
        shift[present] = (present - np.arange(len(present))) * math.prod(shape[1:])
        if only is not None:
            shift[~np.isin(distribution.origin(block)[0] + np.arange(shape[0]), only)] = -1
    return {"slices": (yield from redistribute.job(source.values, sliced)).blocks, "shifts": shifts}


def dense(quark: Source | Propagator, distribution: Distribution) -> Job[Field]:
    """The field with all its time slices stored, cut as `distribution` is."""
    if isinstance(quark, Propagator):
        return (yield from redistribute.job(quark.values, distribution))
    inputs = yield from source_inputs(quark, distribution)
    spread = Run(_spread, read("slices"), read("shifts"), makes="dense")
    outcome = yield Program("spread", len(distribution), [spread], inputs, ["dense"])
    return Field(distribution, outcome.outputs["dense"], COMPLEX, QUARK_CELL)


def _spread(block: Block, slices: Array, shifts: Array) -> Array:
    whole = block.device.zeros((len(shifts), *slices.shape[1:]), COMPLEX)
    whole[shifts >= 0] = slices
    return whole
