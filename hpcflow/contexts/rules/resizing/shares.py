"""Dividing a number of workers among claims."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Claim:
    low: float
    high: float
    priority: float = 0
    weight: float = 1


def divide(capacity: float, claims: Sequence[Claim]) -> list[float]:
    """Each claim's share, in fractions of workers.

    Every claim gets its `low`, even if they then overlap. The rest goes to one priority after another, and within a
    priority the shares are clamp(level * weight, low, high) at the highest level that the capacity allows.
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
    """The total is piecewise linear in the level: walk its corners until `spare` is used."""
    starts = [(claim.low / claim.weight, claim.weight) for claim in claims]
    stops = [(min(claim.high, claim.low + spare + 1) / claim.weight, -claim.weight) for claim in claims]
    level = slope = 0.0
    for corner, change in sorted(starts + stops, key=lambda pair: (pair[0], -pair[1])):
        if slope > 0 and slope * (corner - level) >= spare:
            return level + spare / slope
        spare -= slope * (corner - level)
        level, slope = corner, slope + change
    return level
