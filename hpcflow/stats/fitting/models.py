"""What a fit needs of a model, and the simplest one: a constant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.observables import Observable

MASS_RANGE = (1e-4, 10.0)
"""A fit whose mass is outside this range has failed. Data that do not decay, or that change sign, drive the mass to
zero or to infinity, with a misleadingly small error.
"""


class Model(Protocol):
    """A function of some parameters that should describe the data. `failure` and `advice` tell of a fit that fails."""

    failure: ClassVar[str]
    advice: ClassVar[str]

    def values(self, parameters: Numbers) -> Numbers:
        """The model at each point."""

    def tangents(self, parameters: Numbers) -> Numbers:
        """The derivatives of the values, as [point, parameter]."""

    def search(self, data: Numbers, covariance: Numbers) -> Numbers:
        """Minima, best first and found without a start, or `ConvergenceError`. A row has parameters and chi-squared."""

    def solve(self, data: Numbers, covariance: Numbers, start: Numbers) -> Numbers:
        """Such a row for each of a stack of data, from a nearby start. They are NaN where the fit fails."""

    def require_determined(self, parameters: Observable) -> None:
        """Raise `ConvergenceError` if the errors show that the fit means nothing. By default any fit stands."""
        return


@dataclass(frozen=True)
class Constant(Model):
    """One value at all of so many points."""

    failure = "no constant fits"
    advice = "choose a window where the data show a plateau"

    points: int

    def values(self, parameters: Numbers) -> Numbers:
        return np.full(self.points, parameters[0])

    def tangents(self, parameters: Numbers) -> Numbers:
        return np.ones((self.points, 1))

    def search(self, data: Numbers, covariance: Numbers) -> Numbers:
        return self.solve(data[None], covariance, data[:1])

    def solve(self, data: Numbers, covariance: Numbers, start: Numbers) -> Numbers:
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        target, shape = (whiten @ data[..., None])[..., 0], whiten.sum(axis=-1)
        value = np.vecdot(target, shape) / np.vecdot(shape, shape)
        rest = target - value[..., None] * shape
        return np.stack([value, np.vecdot(rest, rest)], axis=-1)
