"""How long each step of a flow is.

The flow damps each mode of a field at its own rate r, and a step h misses the mode's energy by (r h)^4 / 12. The first
two stages of a step show the rates that matter, and so set the next step. No step is taken twice, which would need a
further copy of the links.

Where the force grows, the flow is leaving a saddle of the action, and magnifies the errors of all earlier steps. No
single step shows that. So such a flow is repeated with half the steps' lengths, until two passes agree.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

FIRST_STEP = 2.0**-10
"""No adaptive step is shorter, except at the end."""
_RESOLUTION = 2.0**-12
"""Adaptive steps are multiples of this, so that they do not feel how a sum over blocks was rounded."""
_ERROR = 2.5e-6
"""The relative error of the energy that the steps aim at, with a margin below the promised 1e-5."""
_NOISE = 1e-24
"""A squared force at a site that is below this may be rounding error."""
_AGREEMENT = 3e-5
"""Of two passes. The error of a third-order scheme's finer pass is a seventh of their difference."""
_SHORT_FLOW = 1
"""Up to this time, no error has been magnified enough to matter."""
_FASTEST_RATES = {"wilson": 16, "symanzik": 80 / 3, "zeuthen": 20}
"""Bounds on the rates of a free field."""


def stable_step(action: str) -> float:
    """The longest step with which every mode decays."""
    return 2.5 / _FASTEST_RATES[action]


def next_step(products: NDArray[Any], step: float, now: float, end: float, action: str, halvings: int) -> float:
    """The step to take from `now`, after one of length `step`, in the pass that follows so many `halvings`.

    The `products` are the means of A.A, A.C and C.C, where A is the first stage's exponent, which is h Z / 4, and C is
    2 h^2 (dZ/dt) / 9.
    """
    aa, ac, cc = products
    # Even a faint mode must be followed until it has decayed, which the fast ones do first.
    longest = min(0.85 * stable_step(action), 0.035 * now + 4 * FIRST_STEP)
    if aa > _NOISE * step**2 and cc > 0:
        rate, spread = 9 / 8 * math.sqrt(cc / aa) / step, max(0, 1 - ac**2 / (aa * cc))
        # The errors of a single mode add up over the whole flow. With a spread of rates they decay with the fast modes.
        # They grow with the force, as when an instanton falls through the lattice.
        spread *= ac < 0
        longest = min(longest, (12 * _ERROR * (1 / (rate * end) + 5 * spread)) ** (1 / 3) / rate)
    return max(FIRST_STEP, _RESOLUTION * math.floor(longest / 2**halvings / _RESOLUTION))


def adaptive_time(now: float, step: float, end: float) -> float:
    """Where a step ends. The last two share what is left, so that neither is very short."""
    return end if now + step >= end else min(now + step, (now + end) / 2)


def magnifies_errors(times: NDArray[Any], plaquette: NDArray[Any]) -> bool:
    """Whether the force, whose square is the plaquette's slope, ever grew by more than rounding in a long flow."""
    return bool(times[-1] > _SHORT_FLOW and (np.diff(np.diff(plaquette) / np.diff(times)) > 1e-10).any())


def passes_agree(coarse: NDArray[Any], fine: NDArray[Any]) -> bool:
    """Whether the finer of two passes, each as [time, energy], has the promised accuracy."""
    from scipy.interpolate import CubicSpline

    return np.allclose(coarse[1], CubicSpline(*fine)(coarse[0]), rtol=_AGREEMENT, atol=_NOISE)
