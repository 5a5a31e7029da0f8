"""An evolution after its arguments have been checked and compiled."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcflow.field import Distribution, Region
from hpcflow.formula import Expression
from hpcflow.halo.boundary import Boundary
from hpcflow.stencil.frontend.injection_sampling import Points, PointSource, Snapshot
from hpcflow.stencil.frontend.scheme import Scheme

STEPS_TAKEN = "steps"


@dataclass(frozen=True, eq=False)
class Problem:
    """What every block needs to know of an evolution.

    `names` are the fields. `main` is the one that evolves: it comes first in the result, and a picture of the result
    shows it. `updated` is the region that a step writes. The formulas of `reduce` and `until` call the scheme's
    reductions "0", "1" and so on, and `scope` has the params that they may use.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    names: tuple[str, ...]
    main: str
    boundaries: Sequence[Boundary]
    scheme: Scheme
    updated: Region
    interior: bool
    steps: int
    reduce: Mapping[str, Expression]
    until: Expression | None
    every: int
    receivers: Mapping[str, Points]
    snapshots: Mapping[str, Snapshot]
    scope: Mapping[str, Any]

    @property
    def intervals(self) -> list[int]:
        """The time loop must stop at each multiple of these numbers of steps, for a snapshot or to test `until`."""
        return [each.every for each in self.snapshots.values() if each.every] + [self.every] * (self.until is not None)

    @property
    def nbytes(self) -> int:
        """The memory of the buffers without their halos, of the snapshots and of the receivers' traces."""
        frames = (self.steps // s.every * math.prod(s.shape(self.shape)) for s in self.snapshots.values() if s.every)
        traces = self.steps * sum(len(points.cells) for points in self.receivers.values())
        return (len(self.scheme.models) * math.prod(self.shape) + sum(frames) + traces) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Setup:
    """A problem with what only the job needs. Each of `inits` is a formula, a number or an array."""

    problem: Problem
    inits: Sequence[Any]
    sources: Sequence[PointSource]
    distribution: Distribution | None
