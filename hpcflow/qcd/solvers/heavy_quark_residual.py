"""The heavy-quark residual: making a solution accurate on the time slices where it is tiny.

A heavy quark falls by many decades along t. A residual that is small beside the source can be as large as the whole
solution far from it, and a correlator there is then noise. So the solve is restarted until every slice is resolved. A
restart counts the residual on the unresolved slices alone, where rounding errors are as small as the solution.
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

LOOSEST_TOLERANCE = 1e-8
"""A looser tolerance asks for an approximate solution, and gets no restarts."""
SOLUTION_OVER_RESIDUAL = 1e3
"""A time slice is resolved once |A x| on it is this many times the residual."""
_DEEPEST_REDUCTION, _SMALLEST = 1e-10, 1e-125
"""One restart asks for no deeper reduction than the first, and no residual is taken below the second."""
_CANCELLED = 0.1
"""A slice counts as at least this share of what hops into it, however much of that cancels."""


class Restart(NamedTuple):
    """The residual must fall by `reduction` where `slice_mask`, by time and right-hand side, is 1."""

    slice_mask: NDArray[np.float64]
    reduction: float


def next_restart(solution: Field, action: Action, residuals: NDArray[Any]) -> Job[Restart | None]:
    """The restart that a batch's right-hand sides need, or None if all their slices are resolved.

    `residuals` has the norm of each one's residual, on the slices that counted in the last run.
    """
    distribution, measure = solution.distribution, Run(_slice_norms, read("x"), makes="norms")
    outcome = yield Program("slices", len(distribution), [measure], {"x": solution.blocks}, scalars=["norms"])
    squares = np.zeros((distribution.shape[0], len(residuals)))
    for block, norms in enumerate(outcome.scalars["norms"]):
        squares[distribution.region(block)[0]] += norms
    sizes = _sizes(np.sqrt(squares), action)
    ratio = sizes / np.maximum(residuals, _SMALLEST)
    ratio[~np.isin(np.arange(len(ratio)), action.quark_times(len(ratio)))] = np.inf
    if not (unresolved := (ratio < SOLUTION_OVER_RESIDUAL) & (residuals > _SMALLEST)).any():
        return None
    return Restart(
        unresolved.astype(float),
        max(float(ratio[unresolved].min()) / (10 * SOLUTION_OVER_RESIDUAL), _DEEPEST_REDUCTION),
    )


def _sizes(norms: NDArray[Any], action: Action) -> NDArray[Any]:
    """An estimate of |A x| by time and right-hand side, from |x|.

    Where hops cancel, as behind a projected wall in a free field, x is only their rounding error, and no restart can
    get below that. So a slice also counts what reaches it in two hops, which is the rounding in an even site's
    residual.
    """
    diagonal, reached = max(math.hypot(action.diagonal, action.twisted_mass), 1), norms
    for _ in range(2):
        padded = np.pad(reached, ((1, 1), (0, 0)), "constant" if action.is_open else "wrap")
        reached = np.maximum(reached, np.maximum(padded[:-2], padded[2:]) / diagonal)
    return diagonal * np.maximum(norms, _CANCELLED * reached)  # type: ignore[no-any-return]


def _slice_norms(block: Block, x: Array) -> Array:
    """|x|^2 by time and right-hand side."""
    xp, cell = block.device.xp, x.shape[4:]
    slices = (each.view(np.float64).reshape(-1, 2 * math.prod(cell)) for each in x)
    squares = xp.stack([xp.einsum("nk,nk->k", reals, reals) for reals in slices])
    return squares.reshape(-1, *cell, 2).sum((1, 3, 5)).reshape(len(x), -1)
