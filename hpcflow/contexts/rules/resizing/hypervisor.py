"""The hypervisor: it resizes the children of each context, as the parent's resize policy directs.

A context that needs workers gets them at once. If need be it shares them, since the dispatcher respects priorities and
weights on a shared worker. A context with too many gives up only those that another wants, after a delay.
"""

from __future__ import annotations

import math

from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.resizing.placement import Allocation, choose_workers
from hpcflow.contexts.rules.resizing.shares import Claim, divide
from hpcflow.contexts.rules.state.records import DEVICES, ContextRecord, WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.rules.state.settings import Limits

SHRINK_DELAY = 0.5  # For this many seconds, a busy context keeps workers that are due to another.
BURST_SHRINK_DELAY = 2.0  # A step that runs in bursts keeps them longer, as leaving means redistributing its state.
HANDOVER_SECONDS = 2.0  # For this long, such a step then goes first on the workers that it must leave.


def rebalance(state: SchedulerState, reason: str | None = None) -> None:
    """Resize every context towards its share. A `reason` means that somebody asked for it, so no delay applies."""
    families = state.families()
    for device in DEVICES:
        if families and state.present[device]:
            wanted: dict[ContextRecord, float] = {}
            _total_demand(state, state.default, device, families, wanted)
            for parent in reversed(wanted):  # Parents come before their children.
                if parent in families:
                    _resize_children(
                        state, parent, device, {child: wanted[child] for child in families[parent]}, reason
                    )
    state.unbalanced = False


def _total_demand(
    state: SchedulerState,
    context: ContextRecord,
    device: str,
    families: dict[ContextRecord, list[ContextRecord]],
    wanted: dict[ContextRecord, float],
) -> float:
    """Enter in `wanted` the demand of the context and of each descendant, with that of their children included."""
    total = demand.wanted(state, context, device) if context.parent else 0
    total += sum(_total_demand(state, child, device, families, wanted) for child in families.get(context, ()))
    wanted[context] = total
    return demand.limits(state, context.spec, device).clamp(total)


def _resize_children(
    state: SchedulerState, parent: ContextRecord, device: str, wanted: dict[ContextRecord, float], asked: str | None
) -> None:
    """Grow and shrink a parent's children on one kind of worker, and record the reason for each change."""
    pool = sorted(parent.on(device), key=lambda worker: worker.number)
    allocations = _allocations(state, parent, device, wanted, pool, asked)
    choose_workers(pool, list(allocations.values()))
    next_holders = {
        worker: context for context, allocation in reversed(allocations.items()) for worker in allocation.target
    }
    for context, allocation in allocations.items():
        gained = allocation.target - allocation.held
        spare = sorted(
            allocation.held - allocation.target, key=lambda worker: (worker not in next_holders, -worker.number)
        )
        lost = spare[: max(0, len(allocation.held) + len(gained) - int(min(allocation.most, len(pool))))]
        reason = _why_grow(state, context, device, allocation, lost) if gained else f"its maximum is {allocation.most}"
        contested = [worker for worker in spare[len(lost) :] if worker in next_holders]
        if _must_yield(state, context, device, bool(contested), hurry=bool(asked) or not wanted[context]):
            lost, rival = lost + contested, next_holders[contested[0]]
            why = "idle" if not wanted[context] else "outranked" if rival.rank < context.rank else "over its share"
            reason = reason if gained else f"{why}: {rival.name} needs workers"
        if gained or lost:
            state.assign(context, context.workers.difference(lost) | gained, asked or reason)


def _allocations(
    state: SchedulerState,
    parent: ContextRecord,
    device: str,
    wanted: dict[ContextRecord, float],
    pool: list[WorkerRecord],
    asked: str | None,
) -> dict[ContextRecord, Allocation]:
    """Each child's share of the `pool`, with the bounds that the choice of particular workers must keep."""
    policy, siblings = parent.resize_policy, sorted(wanted, key=lambda context: context.rank)
    allocations, claims, weights = {}, [], {}
    for context in siblings:
        spec, bounds = context.spec, demand.limits(state, context.spec, device)
        if spec.addresses is not None:
            named = {state.workers[address] for address in spec.addresses if address in state.workers}
            state.assign(context, named & parent.workers, "its workers were named")
        held = set(context.on(device))
        low, high = bounds.min, bounds.clamp(wanted[context])
        if spec.addresses is not None:
            low = high = len(held)
            bounds = Limits(low, low)
        elif not (policy.automatic or asked):
            low = high = int(bounds.clamp(len(held)))
        weight = weights[context] = policy.weight(context, siblings)
        claims.append(Claim(low, high, spec.priority, spec.weight if weight is None else weight))
        least = int(bounds.clamp(demand.largest_gang(state, context) if wanted[context] else 0))
        most = math.inf if bounds.max is None else bounds.max
        allocations[context] = Allocation(
            held, 0, least, most, spec.addresses is not None, demand.bursting(state, context)
        )
    capacity = sum(worker.status == "running" for worker in pool)
    for (context, allocation), share in zip(allocations.items(), divide(capacity, claims), strict=True):
        allocation.share = share
        if weights[context] is not None and wanted[context]:  # A shared worker's time must follow the shares too.
            total = parent.weight if parent.parent else len(allocations)
            context.weight = max(share, 0.01) / max(capacity, 1) * total
    return allocations


def _must_yield(state: SchedulerState, context: ContextRecord, device: str, contested: bool, hurry: bool) -> bool:
    """Whether the context must now give up the workers that are due to another. With `hurry` there is no delay."""
    history, now = context.history, state.now()
    bursting = demand.bursting(state, context)
    delay = 0 if hurry else BURST_SHRINK_DELAY if bursting else SHRINK_DELAY
    if contested and now - history.surplus_since.setdefault(device, now) < delay:
        return False
    history.surplus_since.pop(device, None)
    if contested and bursting:
        history.handover_until = now + HANDOVER_SECONDS
        if history.burst[0] < len(context.on(device)):
            history.declined_size = history.burst[0]
    return contested


def _why_grow(
    state: SchedulerState, context: ContextRecord, device: str, allocation: Allocation, lost: list[WorkerRecord]
) -> str:
    """The reason that the dashboard shows for a context's new workers."""
    if len(allocation.held) < (least := demand.limits(state, context.spec, device).min):
        return f"its minimum is {least}"
    if lost or len(allocation.target) <= len(allocation.held):
        return "making room for others"
    if context.parent and (reason := context.parent.resize_policy.reason_to_grow):
        return reason
    ready = context.counters.ready_tasks
    return f"{ready:,} tasks are ready" if ready > 1 else "it has work for them"
