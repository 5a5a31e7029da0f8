"""Where sources add to the fields, and where receivers and snapshots take values from them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Region
from hpcflow.formula import Expression
from hpcflow.kernel import to_host
from hpcflow.stencil.frontend.statements import STEP
from hpcflow.stencil.frontend.terms import value_of

_ON_CELL = 1e-9
"""A position this near to a cell is taken to be on it."""


@dataclass(frozen=True, eq=False)
class Points:
    """Positions in a field, which may lie between cells.

    Each position is spread over the cells around it: the point `owners[c]` has the weight `weights[c]` in the cell
    `cells[c]`. `shape` is () for a single point, and otherwise holds their number.
    """

    field: int
    shape: tuple[int, ...]
    cells: NDArray[np.int64]
    weights: NDArray[np.float64]
    owners: NDArray[np.int64]

    @classmethod
    def between_cells(cls, field: int, positions: NDArray[np.float64], updated: Region) -> Points:
        """Each position, or the only one, takes its value from the cells around it by linear interpolation."""
        rows = positions.reshape(-1, len(updated))
        rows = np.where(abs(rows - rows.round()) < _ON_CELL, rows.round(), rows)
        first, last = ([span.start for span in updated], [span.stop - 1 for span in updated])
        if len(outside := rows[~((rows >= first) & (rows <= last)).all(axis=1)]):
            raise InputError(
                f"the position {outside[0].tolist()} is outside the updated cells, which run from {first} to {last}"
            )
        corners = np.array(list(product((0, 1), repeat=len(updated))))
        cells = np.floor(rows)[:, None] + corners
        weights = (1 - abs(cells - rows[:, None])).prod(axis=2)
        used = weights > 0
        return cls(field, positions.shape[:-1], cells[used].astype(np.int64), weights[used], used.nonzero()[0])

    def interpolate(self, samples: NDArray[Any]) -> NDArray[Any]:
        """The points' values at each step, from the `samples` of their cells, which are indexed [step, cell]."""
        starts = np.searchsorted(self.owners, np.arange(math.prod(self.shape)))
        values = np.add.reduceat(samples * self.weights, starts, axis=1)
        return values.astype(samples.dtype).reshape(len(samples), *self.shape)


@dataclass(frozen=True, eq=False)
class PointSource:
    """`signal` is a formula of the step number, a number, or an array by step and perhaps by point."""

    points: Points
    signal: Any

    def amounts(self, steps: int, scope: Mapping[str, Any]) -> NDArray[np.float64]:
        """What is added to each of the points' cells after each step, indexed [step, cell]."""
        signal = self.signal
        if isinstance(signal, Expression):
            signal = value_of(signal, {**scope, STEP: np.arange(float(steps))})
        by_step = np.atleast_1d(np.asarray(to_host(signal), np.float64))[:steps]
        by_point = np.broadcast_to(by_step.reshape(len(by_step), -1), (steps, math.prod(self.points.shape)))
        return by_point[:, self.points.owners] * self.points.weights


@dataclass(frozen=True)
class Snapshot:
    """A copy of a field after each `every` steps, or else at the end. The indices in `at` fix axes, to take a slice."""

    field: int
    every: int | None
    at: tuple[int | None, ...]

    def shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(length for length, index in zip(shape, self.at, strict=True) if index is None)
