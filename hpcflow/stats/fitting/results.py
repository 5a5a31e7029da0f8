"""What fits give."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.observables import Observable
from hpcflow.stats.resampling import with_errors


@dataclass(frozen=True, eq=False)
class Fit:
    """A mass with its `error`, for each correlator. `effective` has the effective masses, to judge the window by.

    `p_value` is the chance of a larger `chi2`, and `tau_int` the mass's integrated autocorrelation time. In a fit
    to several named correlators, the amplitudes, `first`, `last` and the effective masses are dicts by those names.
    """

    mass: Numbers
    error: Numbers
    amplitude: Any
    amplitude_error: Any
    chi2: Numbers
    dof: int
    p_value: Numbers
    correlated: bool
    first: Any
    last: Any
    samples: int
    effective: Any
    effective_error: Any
    tau_int: Numbers | float = math.nan
    _observables: Mapping[str, Observable] | None = field(default=None, repr=False, metadata={"is_part": False})

    def __str__(self) -> str:
        return f"mass {with_errors(self.mass, self.error)} {_circumstances(self)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class SpectrumFit(Fit):
    """A fit with `states`, priors or several correlators. Its `mass` and `amplitude` are the ground state's.

    `energies` and `amplitudes` have a last axis for the states, from the lightest up.
    """

    kind: ClassVar[str] = "fit"

    energies: Numbers
    energies_error: Numbers
    amplitudes: Any
    amplitudes_error: Any

    def __str__(self) -> str:
        return f"energies {with_errors(self.energies, self.energies_error)} {_circumstances(self)}"


@dataclass(frozen=True, eq=False)
class Plateau:
    """A fitted constant as `value`, with the `data` that it was fitted to. The other parts are those of `Fit`."""

    kind: ClassVar[str] = "fit"

    value: Numbers
    error: Numbers
    chi2: Numbers
    dof: int
    p_value: Numbers
    correlated: bool
    first: Any
    last: Any
    samples: int
    data: Any
    data_error: Any
    tau_int: Numbers | float
    _observables: Mapping[str, Observable] | None = field(default=None, repr=False, metadata={"is_part": False})

    def __str__(self) -> str:
        return f"{with_errors(self.value, self.error)} {_circumstances(self)}"


def _circumstances(fit: Fit | Plateau) -> str:
    chi2 = np.array2string(np.asarray(fit.chi2), precision=2, separator=", ", suppress_small=True)
    windows = f"{fit.first} to {fit.last}"
    if isinstance(fit.first, Mapping):
        windows = ", ".join(f"{first} to {fit.last[name]} in {name}" for name, first in fit.first.items())
    return (
        f"from {fit.samples} samples and t = {windows}, "
        f"{'uncorrelated ' * (not fit.correlated)}chi^2 {chi2} for {fit.dof} degrees of freedom"
    )
