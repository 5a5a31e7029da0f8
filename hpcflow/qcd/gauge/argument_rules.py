"""The rules for the arguments of the gauge measurements. They serve `check` too, so this imports no kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

from hpcflow.errors import InputError
from hpcflow.qcd.argument_rules import ALPHA, NumberRange

FlowAction = Literal["wilson", "symanzik", "zeuthen"]
GaugeCondition = Literal["coulomb", "landau"]

FLOW_TIME, FLOW_STEP = NumberRange("time", ge=0, le=10_000), NumberRange("step", gt=0, usual=0.02)
REFERENCE = NumberRange("reference", gt=0, usual=0.3)
GAUGE_TOLERANCE = NumberRange("tolerance", ge=1e-26, lt=1)
OVERRELAXATION = NumberRange("overrelaxation", ge=1, lt=2, usual=1.7)
HYP_ALPHAS = (0.75, 0.6, 0.3)
_MOST_FLOW_STEPS = 10**6


def count_flow_steps(time: float, step: float) -> int:
    """The fixed steps up to `time`, of which the last may be shorter. A remainder from rounding is no step."""
    if time / step > _MOST_FLOW_STEPS:
        raise InputError(f"a flow has at most {_MOST_FLOW_STEPS:,} steps: take a larger step, or leave it out")
    return math.ceil(time / step * (1 - 1e-12))


def loop_sides(name: str, given: Any, longest: int | None) -> list[int]:
    """The lengths of one side of some Wilson loops, which may be given as one number."""
    sides = list(given) if hasattr(given, "__len__") else [given]
    if not sides or not all(isinstance(n, Integral) and 1 <= int(n) <= (longest or math.inf) for n in sides):
        within = f"from 1 to {longest}, which is the longest that fits the lattice" if longest else "of 1 or more"
        raise InputError(f"{name} is a list of lengths {within}, but got {given!r:.60}")
    return list(map(int, sides))


def check_alphas(alpha: Sequence[float]) -> None:
    if not hasattr(alpha, "__len__") or len(alpha) != 3:
        raise InputError(f"alpha is three weights, such as {list(HYP_ALPHAS)}, but got {alpha!r:.60}")
    for each in alpha:
        ALPHA.check(each)
