"""Who gets which workers.

A context that needs workers gets them at once, shared if need be: the dispatcher keeps priorities and weights on a
shared worker. The one that has too many gives up only those that another wants, and only after a while.
"""

from __future__ import annotations

import math

from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.resizing.placement import Tenant, lay_out
from hpcflow.contexts.rules.resizing.shares import Claim, divide
from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import DEVICES, Context, Worker
from hpcflow.contexts.rules.state.settings import Limits

PATIENCE = 0.5  # seconds for which a busy context keeps workers that are due to another
BURST_PATIENCE = 2.0  # longer where leaving means redistributing a step's state
COURTESY = 2.0  # seconds for which such a step then goes first on the workers that it must leave


def rebalance(board: Board, reason: str | None = None) -> None:
    """Resize every context towards what is due to it. A `reason` means that somebody asked, so nothing waits."""
    families = board.families()
    for device in DEVICES:
        if families and board.present[device]:
            wanted: dict[Context, float] = {}
            _gather(board, board.default, device, families, wanted)
            for parent in reversed(wanted):  # from the top down
                if parent in families:
                    _share_out(board, parent, device, {child: wanted[child] for child in families[parent]}, reason)
    board.unbalanced = False


def _gather(
    board: Board, context: Context, device: str, families: dict[Context, list[Context]], wanted: dict[Context, float]
) -> float:
    total = demand.wanted(board, context, device) if context.parent else 0
    total += sum(_gather(board, child, device, families, wanted) for child in families.get(context, ()))
    wanted[context] = total
    return demand.limits(board, context.spec, device).clamp(total)


def _share_out(board: Board, parent: Context, device: str, wanted: dict[Context, float], asked: str | None) -> None:
    pool = sorted(parent.on(device), key=lambda worker: worker.number)
    tenants = _tenants(board, parent, device, wanted, pool, asked)
    lay_out(pool, list(tenants.values()))
    heirs = {worker: context for context, tenant in reversed(tenants.items()) for worker in tenant.due}
    for context, tenant in tenants.items():
        gained = tenant.due - tenant.held
        spare = sorted(tenant.held - tenant.due, key=lambda worker: (worker not in heirs, -worker.number))
        lost = spare[: max(0, len(tenant.held) + len(gained) - int(min(tenant.most, len(pool))))]
        reason = _why_grow(board, context, device, tenant, lost) if gained else f"its maximum is {tenant.most}"
        contested = [worker for worker in spare[len(lost) :] if worker in heirs]
        if _must_yield(board, context, device, bool(contested), hurry=bool(asked) or not wanted[context]):
            lost, rival = lost + contested, heirs[contested[0]]
            why = "idle" if not wanted[context] else "outranked" if rival.rank < context.rank else "over its share"
            reason = reason if gained else f"{why}: {rival.name} needs workers"
        if gained or lost:
            board.assign(context, context.workers.difference(lost) | gained, asked or reason)


def _tenants(
    board: Board, parent: Context, device: str, wanted: dict[Context, float], pool: list[Worker], asked: str | None
) -> dict[Context, Tenant]:
    strategy, siblings = parent.spec.hypervisor, sorted(wanted, key=lambda context: context.rank)
    tenants, claims = {}, []
    for context in siblings:
        spec, bounds = context.spec, demand.limits(board, context.spec, device)
        if spec.addresses is not None:
            named = {board.workers[address] for address in spec.addresses if address in board.workers}
            board.assign(context, named & parent.workers, "its workers were named")
        held = set(context.on(device))
        low, high = bounds.min, bounds.clamp(wanted[context])
        if spec.addresses is not None:
            low = high = len(held)
            bounds = Limits(low, low)
        elif strategy == "application" and not asked:
            low = high = int(bounds.clamp(len(held)))
        weight = max(demand.remaining_seconds(context, siblings), 1e-9) if strategy == "finish" else spec.weight
        claims.append(Claim(low, high, spec.priority, weight))
        least = int(bounds.clamp(demand.smallest(board, context) if wanted[context] else 0))
        most = math.inf if bounds.max is None else bounds.max
        tenants[context] = Tenant(held, 0, least, most, spec.addresses is not None, demand.bursting(board, context))
    capacity = sum(worker.status == "running" for worker in pool)
    for (context, tenant), share in zip(tenants.items(), divide(capacity, claims), strict=True):
        tenant.share = share
        if strategy == "finish" and wanted[context]:  # so that a shared worker's time follows the shares too
            context.weight = max(share, 0.01) / max(capacity, 1) * (parent.weight if parent.parent else len(tenants))
    return tenants


def _must_yield(board: Board, context: Context, device: str, contested: bool, hurry: bool) -> bool:
    """Whether it has held workers that are due to another for long enough."""
    appetite, now = context.appetite, board.now()
    bursting = demand.bursting(board, context)
    patience = 0 if hurry else BURST_PATIENCE if bursting else PATIENCE
    if contested and now - appetite.surplus_since.setdefault(device, now) < patience:
        return False
    appetite.surplus_since.pop(device, None)
    if contested and bursting:
        appetite.courtesy_until = now + COURTESY
        if appetite.burst[0] < len(context.on(device)):
            appetite.declined = appetite.burst[0]
    return contested


def _why_grow(board: Board, context: Context, device: str, tenant: Tenant, lost: list[Worker]) -> str:
    if len(tenant.held) < (least := demand.limits(board, context.spec, device).min):
        return f"its minimum is {least}"
    if lost or len(tenant.due) <= len(tenant.held):
        return "making room for others"
    if context.parent and context.parent.spec.hypervisor == "finish":
        return "to finish with the others"
    ready = context.counters.ready_tasks
    return f"{ready:,} tasks are ready" if ready > 1 else "it has work for them"
