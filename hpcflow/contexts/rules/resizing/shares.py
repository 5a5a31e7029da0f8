"""Weighted max-min fair division of a number of workers, by priority."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    """One context's demand: it must get `low` workers, and can use `high`."""

    low: float
    high: float
    priority: float = 0
    weight: float = 1


def divide(capacity: float, claims: Sequence[Claim]) -> list[float]:
    """Each claim's share, in fractions of workers.

    Every claim gets its `low`, even if together they exceed the capacity. The rest goes to one priority after another.
    Within a priority the shares are clamp(level * weight, low, high), at the highest level that the capacity allows.
    """
    shares = [claim.low for claim in claims]
    spare = capacity - sum(shares)
    by_priority = sorted(range(len(claims)), key=lambda k: -claims[k].priority)
    for _, indices in itertools.groupby(by_priority, key=lambda k: claims[k].priority):
        if spare <= 0:
            break
        tier = {k: claims[k] for k in indices}
        level = _level(list(tier.values()), spare)
        for k, claim in tier.items():
            shares[k] = max(claim.low, min(level * claim.weight, claim.high))
            spare -= shares[k] - claim.low
    return shares


def _level(claims: list[Claim], spare: float) -> float:
    """The level at which the claims use up `spare`. Their total is piecewise linear, so this walks its corners."""
    starts = [(claim.low / claim.weight, claim.weight) for claim in claims]
    stops = [(min(claim.high, claim.low + spare + 1) / claim.weight, -claim.weight) for claim in claims]
    level = slope = 0.0
    for corner, change in sorted(starts + stops, key=lambda pair: (pair[0], -pair[1])):
        if slope > 0 and slope * (corner - level) >= spare:
            return level + spare / slope
        spare -= slope * (corner - level)
        level, slope = corner, slope + change
    return level
