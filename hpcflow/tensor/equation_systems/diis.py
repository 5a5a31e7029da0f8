"""Pulay's direct inversion in the iterative subspace, on each worker's blocks.

A pass takes x to x'. The next pass starts from the combination of the last few x', with weights that sum to one, whose
combined change x' - x is least.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.kernel import Array, to_host
from hpcflow.program import Block, quietly


@quietly
def record(
    block: Block,
    passes: int,
    gram: Array,
    histories: tuple[Array, ...],
    new: tuple[Array, ...],
    old: tuple[Array, ...],
    is_counted: list[bool],
) -> Array:
    """Keep x' and x' - x, and give this worker's part of the inner products of that change with the earlier ones.

    Each history has the shape (2, passes kept, *block). `is_counted` is false for a replicated tensor that another
    worker counts.
    """
    slot, filled, row = (passes - 1) % len(gram), min(passes, len(gram)), block.device.zeros(len(gram), np.float64)
    for history, after, before, counted in zip(histories, new, old, is_counted, strict=True):
        history[0, slot] = after
        block.device.xp.subtract(after, before, out=history[1, slot, ...])
        if counted and after.size:
            changes = history[1].reshape(len(gram), -1).view(after.real.dtype)
            row[:filled] += changes[:filled] @ changes[slot]
    return row


def weights(gram: NDArray[Any]) -> NDArray[Any] | None:
    """The weights w that minimise w.G.w with sum(w) = 1, or None if the Gram matrix G is degenerate.

    The changes shrink by orders of magnitude, so G is first scaled to a unit diagonal.
    """
    if not (np.isfinite(gram).all() and gram.diagonal().all()):
        return None
    scale = np.sqrt(gram.diagonal().min() / gram.diagonal())
    bordered = np.block([[gram * np.outer(scale, scale) / gram.diagonal().min(), scale[:, None]], [scale, 0]])
    found = np.linalg.lstsq(bordered, np.eye(len(bordered))[-1], rcond=1e-13)[0][:-1] * scale
    return np.asarray(found / found.sum())


@quietly
def extrapolate(
    block: Block,
    passes: int,
    stop: Array,
    row: Array,
    gram: Array,
    histories: tuple[Array, ...],
    new: tuple[Array, ...],
) -> None:
    """Add `row` to the Gram matrix, and replace the `new` tensors by the best combination of their histories.

    The last pass is left as it is, so that its results agree with each other.
    """
    slot, filled = (passes - 1) % len(gram), min(passes, len(gram))
    gram[slot] = gram[:, slot] = row
    if not stop and (found := weights(to_host(gram)[:filled, :filled])) is not None:
        for history, values in zip(histories, new, strict=True):
            if values.size:
                mix = block.device.asarray(found.astype(values.dtype))
                values[...] = (mix @ history[0, :filled].reshape(filled, -1)).reshape(values.shape)
