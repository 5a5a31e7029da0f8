"""A field that is stored only on some time slices, and is zero on the others, as a quark source is."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Program, Run, read, redistribute


def slice_inputs(
    slices: Field, times: Sequence[int], distribution: Distribution, only: range | None = None
) -> Job[dict[str, Sequence[Any]]]:
    """The inputs "slices" and "shifts" of a program, where `slices[k]` is the time slice `times[k]`.

    "slices" has a block's stored time slices. "shifts" has a number for each time of the block: what to subtract from a
    site's plain index to find it in the slices, or -1 if the field is zero at that time. With `only`, it counts as
    zero at all other times.
    """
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
    return {"slices": (yield from redistribute.job(slices, sliced)).blocks, "shifts": shifts}


def dense(slices: Field, times: Sequence[int], distribution: Distribution) -> Job[Field]:
    """The field with all its time slices stored, cut as `distribution` is."""
    if len(times) == distribution.shape[0]:
        return (yield from redistribute.job(slices, distribution))
    inputs = yield from slice_inputs(slices, times, distribution)
    spread = Run(_spread, read("slices"), read("shifts"), makes="dense")
    outcome = yield Program("spread", len(distribution), [spread], inputs, ["dense"])
    return replace(slices, distribution=distribution, blocks=outcome.outputs["dense"])


def _spread(block: Block, slices: Array, shifts: Array) -> Array:
    whole = block.device.zeros((len(shifts), *slices.shape[1:]), slices.dtype)
    whole[shifts >= 0] = slices
    return whole


def time_slice(field: Field, time: int) -> Job[Field]:
    """One time slice, as a lattice with one time. It stays on the blocks that hold it."""
    whole = field.distribution
    parts = list(whole.overlaps((slice(time, time + 1), *(slice(0, length) for length in whole.shape[1:]))))
    phases = [Run(_take, read("field"), parts[0][1][0], makes="slice")]
    outcome = yield Program("slice", len(parts), phases, {"field": [field.blocks[k] for k, _, _ in parts]}, ["slice"])
    space = (tuple(filter(None, lengths)) for lengths in whole.chunks[1:])
    return replace(field, distribution=Distribution(((1,), *space)), blocks=outcome.outputs["slice"])


def _take(block: Block, array: Array, times: slice) -> Array:
    return block.device.copy(array[times])
