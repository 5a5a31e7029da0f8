"""Time slices on which a solution is too faint for its residual.

A heavy quark falls by many decades along t. A residual that is small beside the source can be as large as the whole
solution far from it, and a correlator there is then noise. So a solve goes on in further *rounds*, each of which
looks at the residual on the faint slices alone, where rounding is as small as the solution.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Field
from hpcflow.kernel import Array
from hpcflow.program import Block, Job, Program, Run, read
from hpcflow.qcd.action import Action
from hpcflow.qcd.fields import QUARK_CELL

LOOSEST = 1e-8
"""A looser tolerance asks for an approximate solution, and gets no further rounds."""
CLARITY = 1e3
"""How far a slice of A x must stand above the residual."""
_DEEPEST_FALL, _SMALLEST = 1e-10, 1e-125
_CANCELLED = 0.1
"""The share of what hops into a slice that counts as its size, however much of that cancels."""


class Round(NamedTuple):
    """`watched` is 1 for the faint slices of each column, and there the residual has to `fall`."""

    watched: NDArray[np.float64]
    fall: float


def next_round(solution: Field, action: Action, first: int, residuals: NDArray[Any]) -> Job[Round | None]:
    """For the columns from `first` on, given the norms of their residuals on the slices that were last watched."""
    distribution, measure = solution.distribution, Run(_slice_norms, read("x"), makes="norms")
    outcome = yield Program("slices", len(distribution), [measure], {"x": solution.blocks}, scalars=["norms"])
    squares = np.zeros((distribution.shape[0], 12))
    for block, norms in enumerate(outcome.scalars["norms"]):
        squares[distribution.region(block)[0]] += norms
    sizes = _sizes(np.sqrt(squares[:, first : first + len(residuals)]), action)
    clarity = sizes / np.maximum(residuals, _SMALLEST)
    if not (faint := (clarity < CLARITY) & (residuals > _SMALLEST)).any():
        return None
    return Round(faint.astype(float), max(float(clarity[faint].min()) / (10 * CLARITY), _DEEPEST_FALL))


def _sizes(norms: NDArray[Any], action: Action) -> NDArray[Any]:
    """About |A x| by time and column, from |x|.

    Where hops cancel, as behind a projected wall in a free field, x is only their rounding, and no round can get below
    that. An even site's residual has the rounding of two hops.
    """
    diagonal, reached = max(math.hypot(action.diagonal, action.twisted_mass), 1), norms
    for _ in range(2):
        padded = np.pad(reached, ((1, 1), (0, 0)), "constant" if action.time_boundary == "open" else "wrap")
        reached = np.maximum(reached, np.maximum(padded[:-2], padded[2:]) / diagonal)
    return diagonal * np.maximum(norms, _CANCELLED * reached)  # type: ignore[no-any-return]


def _slice_norms(block: Block, x: Array) -> Array:
    """|x|^2 by time and column."""
    xp = block.device.xp
    slices = (each.view(np.float64).reshape(-1, 2 * math.prod(QUARK_CELL)) for each in x)
    squares = xp.stack([xp.einsum("nk,nk->k", reals, reals) for reals in slices])
    return squares.reshape(-1, *QUARK_CELL, 2).sum((1, 3, 5)).reshape(-1, 12)
