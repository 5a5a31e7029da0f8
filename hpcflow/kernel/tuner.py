"""Choosing among ways to do the same thing, by timing them once on this machine.

Offer only candidates that give the same bits.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from hpcflow.kernel.cache import keep, recall
from hpcflow.kernel.device import Device

T = TypeVar("T")

_ROUNDS = 3
_HOPELESS = 1.3
_SHORTEST = 1e-3


def remembered(key: object, candidates: Sequence[T]) -> T | None:
    """The earlier choice among these candidates. They and the key are told apart by their `repr`."""
    choice = recall("tuning", repr((key, candidates)))
    return None if choice is None else candidates[int(choice)]


def remember(key: object, candidates: Sequence[T], choice: T) -> None:
    keep("tuning", repr((key, candidates)), str(candidates.index(choice)).encode())


def tune(device: Device, key: object, candidates: Sequence[T], run: Callable[[T], object]) -> T:
    """The candidate for which `run` is fastest, remembered by device and key. `run` must be safe to repeat."""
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
    for _ in range(_ROUNDS):
        best = {k: min(old, seconds(k, 1 + int(_SHORTEST / old))) for k, old in best.items()}
        best = {k: taken for k, taken in best.items() if taken <= _HOPELESS * min(best.values())}
    remember(key, candidates, choice := candidates[min(best, key=best.__getitem__)])
    return choice
