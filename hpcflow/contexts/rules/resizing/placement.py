"""Turning fractional shares into particular workers, while moving as few as possible.

For the whole part of its share, a context gets workers of its own. The fractions are laid end to end over as many
workers as they add up to, and the contexts whose fractions fall on one worker share it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hpcflow.contexts.rules.state.records import WorkerRecord

ROUNDING = 1e-6


@dataclass(eq=False)
class Allocation:
    """The workers that a context has `held` so far, and the `target` that it should hold.

    Whatever its `share`, the target has at least `least` workers and at most `most`.
    """

    held: set[WorkerRecord]
    share: float
    least: int = 0
    most: float = math.inf
    fixed: bool = False  # Its workers are named, so it keeps exactly those.
    whole: bool = False  # It runs gangs, which gain nothing from a small part of a worker.
    target: set[WorkerRecord] = field(default_factory=set)


def choose_workers(pool: list[WorkerRecord], allocations: list[Allocation]) -> None:
    """Fill in each allocation's `target`. Earlier allocations choose first."""
    holders = Counter(worker for allocation in allocations for worker in allocation.held)
    free = {worker: None for worker in pool if worker.status == "running"}

    def give(allocation: Allocation, workers: list[WorkerRecord]) -> None:
        allocation.target.update(workers)
        for worker in workers:
            free.pop(worker, None)

    for allocation in allocations:
        if allocation.fixed:
            give(allocation, list(allocation.held))
    movable = [allocation for allocation in allocations if not allocation.fixed]
    own = {allocation: math.floor(allocation.share + ROUNDING) for allocation in movable}
    for allocation in sorted(
        movable, key=lambda allocation: len(allocation.held) - own[allocation]
    ):  # Those with the least choice go first.
        kept = sorted((w for w in allocation.held if w in free), key=lambda w: (holders[w], not w.sent, w.number))
        give(allocation, kept[: own[allocation]])
    lacking = {allocation: own[allocation] - len(allocation.target) for allocation in movable}
    for group in _groups(movable, own):
        already_held = Counter(worker for allocation in group for worker in allocation.held if worker in free)
        best = sorted(already_held or free, key=lambda w: (-already_held[w], holders[w], w.number))[:1]
        for allocation in group:
            give(allocation, best)
    for allocation in movable:
        if lacking[allocation]:
            give(
                allocation,
                _nearest(allocation.target, {worker: holders[worker] for worker in free}, lacking[allocation]),
            )
    load = Counter(worker for allocation in allocations for worker in allocation.target)
    for allocation in movable:
        if (missing := max(allocation.least, own[allocation]) - len(allocation.target)) > 0:
            others = (worker for worker in pool if worker not in allocation.target)
            costs = {
                w: 2 * load[w] - (w in allocation.held) + 4 * len(allocations) * (w.status != "running") for w in others
            }
            shared = _nearest(allocation.target, costs, missing)
            allocation.target.update(shared)
            load.update(shared)


def _groups(allocations: list[Allocation], own: dict[Allocation, int]) -> list[list[Allocation]]:
    """For each shared worker, the allocations that share it. `own` is the whole part of each share."""
    groups = defaultdict(list)
    start = 0.0
    for allocation in allocations:
        stop = start + allocation.share - own[allocation]
        if stop - start < ROUNDING:
            continue
        if allocation.whole and own[allocation]:
            positions = range(math.floor(start + 0.5), math.floor(stop + 0.5))
        elif allocation.whole or own[allocation] + 2 > allocation.most:
            positions = range(middle := math.floor((start + stop) / 2), middle + 1)
        else:
            positions = range(math.floor(start + ROUNDING), math.ceil(stop - ROUNDING))
        for position in positions:
            groups[position].append(allocation)
        start = stop
    return list(groups.values())


def _nearest(team: set[WorkerRecord], costs: dict[WorkerRecord, int], count: int) -> list[WorkerRecord]:
    """The `count` cheapest workers. Among equals, those nearest the team, by host, NUMA node and caches."""
    chosen: list[WorkerRecord] = []
    domains = {domain for worker in team for domain in worker.domains}
    ranked = sorted(costs, key=lambda worker: (costs[worker], bool(worker.sent), worker.domains, worker.number))
    while (wanted := count - len(chosen)) and ranked:
        equals = [worker for worker in ranked if costs[worker] == costs[ranked[0]]]
        if len(equals) > wanted:
            near = {worker: len(domains.intersection(worker.domains)) for worker in equals}
            closest = max(near.values())
            equals = [worker for worker in equals if near[worker] == closest][: wanted if closest else 1]
        chosen += equals
        domains.update(domain for worker in equals for domain in worker.domains)
        taken = set(equals)
        ranked = [worker for worker in ranked if worker not in taken]
    return chosen
