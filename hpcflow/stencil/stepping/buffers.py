"""The phases that make a block's buffers, and that turn them back into plain blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hpcflow.formula import Expression
from hpcflow.kernel import Array
from hpcflow.program import Block
from hpcflow.stencil.frontend.statements import INDICES, STEP
from hpcflow.stencil.frontend.terms import value_of
from hpcflow.stencil.schedule.halo_layout import HaloLayout

_SLAB_CELLS = {"cpu": 2**17, "gpu": 2**23}
_STAGGER_BYTES = 640


def start(block: Block, layout: HaloLayout, slot: int, init: Any) -> Array:
    """A field's buffer, from a number, a formula or the block of an array."""
    buffer, problem = _allocate(block, layout, slot), layout.problem
    owned = buffer[layout.shadow.owned(block.index)]
    if isinstance(init, Expression):
        region = layout.distribution.region(block.index)
        first, *others = np.ix_(*(np.arange(span.start, span.stop, dtype=float) for span in region))
        for slab in _slabs(block, owned.shape):
            values = value_of(
                init, {**problem.scope, **dict(zip(INDICES, (first[slab], *others), strict=False)), STEP: 0}
            )
            owned[slab] = block.device.asarray(np.asarray(values, problem.dtype))
    else:
        owned[...] = init
    layers = range(len(buffer))[layout.layers(block.index)]
    for (across, *rest), value in layout.schedule(slot).values_outside(block.index):
        buffer[max(across.start, layers.start) : min(across.stop, layers.stop), *rest] = value
    return buffer


def spare(block: Block, layout: HaloLayout, slot: int, model: Array) -> Array:
    """A scratch buffer. It starts as a copy of `model`, for the sake of the cells that no step writes."""
    buffer = _allocate(block, layout, slot)
    buffer[layout.layers(block.index)] = model[layout.layers(block.index)]
    return buffer


def compact(block: Block, layout: HaloLayout, buffer: Array) -> Array:
    """The block without its halo. Its cells move to the front of their own buffer, so that no second one is needed."""
    owned = buffer[layout.shadow.owned(block.index)]
    plain = buffer.reshape(-1)[: owned.size].reshape(owned.shape)
    for slab in _slabs(block, owned.shape):
        # Source and target may overlap. NumPy allows for that, but CuPy may call cudaMemcpy, which does not.
        plain[slab] = owned[slab] if block.device.kind == "cpu" else owned[slab].copy()
    return plain


def _allocate(block: Block, layout: HaloLayout, slot: int) -> Array:
    """Each slot's buffer starts at another offset within a page.

    Large arrays would otherwise all start at the same one, and a store to one would stall loads from the others.
    """
    shape, dtype = layout.shape(block.index), layout.problem.dtype
    offset = slot * _STAGGER_BYTES // dtype.itemsize
    return block.device.empty(offset + math.prod(shape), dtype)[offset:].reshape(shape)


def _slabs(block: Block, shape: Sequence[int]) -> Iterator[slice]:
    thickness = max(1, _SLAB_CELLS[block.device.kind] // max(1, math.prod(shape[1:])))
    return (slice(first, first + thickness) for first in range(0, shape[0], thickness))
