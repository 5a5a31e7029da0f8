"""Choosing among ways to do the same thing, by timing them once on this machine.

Offer only candidates that give the same bits.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import TypeVar

from hpcflow.kernel.cache import keep, recall
from hpcflow.kernel.device import Device

T = TypeVar("T")

_ROUNDS = 3
_CLEARLY_FASTER = 0.98
"""The share of the default's time that another candidate must get below. A smaller gain is within the noise."""
_HOPELESS = 1.3
"""A candidate that takes this many times as long as the fastest is not timed again."""
_SHORTEST_SECONDS = 1e-3
"""A shorter run is repeated within one timing."""


def winner(default: T, timings: Mapping[T, Sequence[float]]) -> T:
    """The rule of every tuner: the lowest median time wins, but the default stays unless it is clearly beaten."""
    seconds = {candidate: median(times) for candidate, times in timings.items()}
    fastest = min(seconds, key=seconds.__getitem__)
    return fastest if seconds[fastest] < _CLEARLY_FASTER * seconds[default] else default


def remembered(key: object, candidates: Sequence[T]) -> T | None:
    """The earlier choice among these candidates, or None. The candidates and the key are compared by their `repr`."""
    choice = recall("tuning", repr((key, candidates)))
    return None if choice is None else candidates[int(choice)]


def remember(key: object, candidates: Sequence[T], choice: T) -> None:
    keep("tuning", repr((key, candidates)), str(candidates.index(choice)).encode())


def tune(device: Device, key: object, candidates: Sequence[T], run: Callable[[T], object]) -> T:
    """The candidate for which `run` is fastest, or the first in a near tie. It is remembered by device and key.

    `run` must be safe to repeat.
    """
    key = (device.name, device.threads, key)
    if (choice := candidates[0] if len(candidates) == 1 else remembered(key, candidates)) is not None:
        return choice

    def seconds(k: int, repeats: int = 1) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            run(candidates[k])
        device.synchronize()
        return (time.perf_counter() - start) / repeats

    best = {k: seconds(k) for k in range(len(candidates))}  # This pass compiles.
    timings: dict[int, list[float]] = {k: [] for k in best}
    for _ in range(_ROUNDS):
        for k, least in best.items():
            timings[k].append(taken := seconds(k, 1 + int(_SHORTEST_SECONDS / least)))
            best[k] = min(least, taken)
        best = {k: taken for k, taken in best.items() if taken <= _HOPELESS * min(best.values())}
    remember(key, candidates, choice := candidates[winner(0, timings)])
    return choice
