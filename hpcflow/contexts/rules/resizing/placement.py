"""From shares to particular workers, moving as few as possible.

The whole part of a share is workers of the context's own. The fractions are laid end to end over as many workers as
they add up to, and the contexts that meet on a worker share it.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from hpcflow.contexts.rules.state.model import Worker

ROUNDING = 1e-6


@dataclass(eq=False)
class Tenant:
    """A context among its siblings. Whatever its `share`, it gets `least` workers, and no more than `most`."""

    held: set[Worker]
    share: float
    least: int = 0
    most: float = math.inf
    fixed: bool = False  # it keeps just what it holds
    whole: bool = False  # it runs gangs, which gain nothing from a small part of a worker
    due: set[Worker] = field(default_factory=set)


def lay_out(pool: list[Worker], tenants: list[Tenant]) -> None:
    """Fill in each tenant's `due`. Earlier tenants choose first."""
    holders = Counter(worker for tenant in tenants for worker in tenant.held)
    free = {worker: None for worker in pool if worker.status == "running"}

    def give(tenant: Tenant, workers: list[Worker]) -> None:
        tenant.due.update(workers)
        for worker in workers:
            free.pop(worker, None)

    for tenant in tenants:
        if tenant.fixed:
            give(tenant, list(tenant.held))
    movable = [tenant for tenant in tenants if not tenant.fixed]
    own = {tenant: math.floor(tenant.share + ROUNDING) for tenant in movable}
    for tenant in sorted(movable, key=lambda tenant: len(tenant.held) - own[tenant]):  # those with least choice first
        kept = sorted((w for w in tenant.held if w in free), key=lambda w: (holders[w], not w.sent, w.number))
        give(tenant, kept[: own[tenant]])
    lacking = {tenant: own[tenant] - len(tenant.due) for tenant in movable}
    for group in _groups(movable, own):
        familiar = Counter(worker for tenant in group for worker in tenant.held if worker in free)
        best = sorted(familiar or free, key=lambda w: (-familiar[w], holders[w], w.number))[:1]
        for tenant in group:
            give(tenant, best)
    for tenant in movable:
        if lacking[tenant]:
            give(tenant, _nearest(tenant.due, {worker: holders[worker] for worker in free}, lacking[tenant]))
    load = Counter(worker for tenant in tenants for worker in tenant.due)
    for tenant in movable:
        if (missing := max(tenant.least, own[tenant]) - len(tenant.due)) > 0:
            others = (worker for worker in pool if worker not in tenant.due)
            costs = {w: 2 * load[w] - (w in tenant.held) + 4 * len(tenants) * (w.status != "running") for w in others}
            shared = _nearest(tenant.due, costs, missing)
            tenant.due.update(shared)
            load.update(shared)


def _groups(tenants: list[Tenant], own: dict[Tenant, int]) -> list[list[Tenant]]:
    """Who meets on each shared worker."""
    groups = defaultdict(list)
    start = 0.0
    for tenant in tenants:
        stop = start + tenant.share - own[tenant]
        if stop - start < ROUNDING:
            continue
        if tenant.whole and own[tenant]:
            places = range(math.floor(start + 0.5), math.floor(stop + 0.5))
        elif tenant.whole or own[tenant] + 2 > tenant.most:
            places = range(middle := math.floor((start + stop) / 2), middle + 1)
        else:
            places = range(math.floor(start + ROUNDING), math.ceil(stop - ROUNDING))
        for place in places:
            groups[place].append(tenant)
        start = stop
    return list(groups.values())


def _nearest(team: set[Worker], costs: dict[Worker, int], count: int) -> list[Worker]:
    """The `count` cheapest workers. Among equals, those nearest the team, by host, NUMA node and caches."""
    chosen: list[Worker] = []
    places = {place for worker in team for place in worker.places}
    ranked = sorted(costs, key=lambda worker: (costs[worker], bool(worker.sent), worker.places, worker.number))
    while (wanted := count - len(chosen)) and ranked:
        equals = [worker for worker in ranked if costs[worker] == costs[ranked[0]]]
        if len(equals) > wanted:
            near = {worker: len(places.intersection(worker.places)) for worker in equals}
            closest = max(near.values())
            equals = [worker for worker in equals if near[worker] == closest][: wanted if closest else 1]
        chosen += equals
        places.update(place for worker in equals for place in worker.places)
        taken = set(equals)
        ranked = [worker for worker in ranked if worker not in taken]
    return chosen
