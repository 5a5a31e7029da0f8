"""Who gets which workers.

A context that needs workers gets them at once, shared if need be: the dispatcher already keeps priorities and weights on
a shared worker. The one that has too many gives up only those that another wants, and only after a while.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

from hpcflow.contexts.rules import demand
from hpcflow.contexts.rules.board import Board
from hpcflow.contexts.rules.model import DEVICES, Context, Worker
from hpcflow.contexts.rules.shares import Claim, divide

PATIENCE = 0.5  # seconds for which a busy context keeps workers that are due to another
BURST_PATIENCE = 2.0  # longer where leaving means redistributing a step's state
COURTESY = 2.0  # seconds for which such a step then goes first on the workers that it must leave
ROUNDING = 1e-6


@dataclass
class _Due:
    """What is due to one context, of one kind of worker."""

    context: Context
    wanted: float
    share: float = 0.0
    count: int = 0


def rebalance(board: Board, reason: str | None = None) -> None:
    """Resize every context towards what is due to it. A `reason` means that somebody asked, so nothing waits."""
    families: defaultdict[Context, list[Context]] = defaultdict(list)
    for context in board.contexts.values():
        if context.parent:
            families[context.parent].append(context)
    for device in DEVICES:
        if families and board.present[device]:
            wanted: dict[Context, float] = {}
            _gather(board, board.default, device, families, wanted)
            for parent in reversed(wanted):  # from the top down
                if parent in families:
                    dues = [_Due(child, wanted[child]) for child in families[parent]]
                    _share_out(board, parent, device, dues, reason)
    board.unbalanced = False


def _gather(
    board: Board, context: Context, device: str, families: dict[Context, list[Context]], wanted: dict[Context, float]
) -> float:
    total = demand.wanted(board, context, device) if context.parent else 0
    total += sum(_gather(board, child, device, families, wanted) for child in families.get(context, ()))
    wanted[context] = total
    return demand.limits(board, context.spec, device).clamp(total)


def _share_out(board: Board, parent: Context, device: str, dues: list[_Due], asked: str | None) -> None:
    pool = sorted(parent.on(device), key=lambda worker: worker.number)
    _count(board, parent, device, dues, len(pool), asked)
    holders: defaultdict[Worker, list[_Due]] = defaultdict(list)
    for due in dues:
        for worker in due.context.on(device):
            holders[worker].append(due)
    table = _Table(board, device, pool, holders)
    dues.sort(key=lambda due: (due.context.spec.addresses is None, due.context.rank, -due.count))
    for due in dues:
        table.fit_limits(due)
    for due in dues:
        if due.context.spec.addresses is None:
            table.grow(due, asked or ("to finish with the others" if parent.spec.hypervisor == "finish" else None))
    for due in reversed(dues):
        if due.context.spec.addresses is None:
            table.shrink(due, asked)
            table.untangle(due)


def _count(board: Board, parent: Context, device: str, dues: list[_Due], capacity: int, asked: str | None) -> None:
    strategy, siblings = parent.spec.hypervisor, [due.context for due in dues]
    claims = []
    for due in dues:
        spec, held = due.context.spec, len(due.context.on(device))
        bounds = demand.limits(board, spec, device)
        weight = max(demand.remaining_seconds(due.context, siblings), 1e-9) if strategy == "finish" else spec.weight
        low, high = bounds.min, bounds.clamp(due.wanted)
        if spec.addresses is not None:
            low = high = held
        elif strategy == "application" and not asked:
            low = high = int(bounds.clamp(held))
        claims.append(Claim(low, high, spec.priority, weight))
    start = 0.0
    for due, share in zip(dues, divide(capacity, claims), strict=True):
        # Laid end to end, shares that meet inside a worker both get it. A gang gains nothing from part of a worker.
        if abs(share - round(share)) < ROUNDING:
            count = round(share)
        elif demand.bursting(board, due.context):
            count = math.floor(start + share + 0.5) - math.floor(start + 0.5)
        else:
            count = math.ceil(start + share - ROUNDING) - math.floor(start + ROUNDING)
        start += share
        if due.wanted:
            count = max(count, demand.smallest(board, due.context))
        due.share, due.count = share, min(int(demand.limits(board, due.context.spec, device).clamp(count)), capacity)
        if strategy == "finish" and due.wanted:
            due.context.weight = max(share, 0.01) / max(capacity, 1) * (parent.weight if parent.parent else len(dues))


@dataclass
class _Table:
    """One parent's workers of one kind, and which of its children hold each."""

    board: Board
    device: str
    pool: list[Worker]
    holders: defaultdict[Worker, list[_Due]]

    def fit_limits(self, due: _Due) -> None:
        spec, held = due.context.spec, due.context.on(self.device)
        if spec.addresses is not None:
            named = set(spec.addresses)
            self._move(due, {w for w in self.pool if w.address in named}, "its workers were named")
            due.share = due.count = len(due.context.on(self.device))
        elif (most := demand.limits(self.board, spec, self.device).max) is not None and len(held) > most:
            kept = sorted(held, key=lambda worker: (self._load(worker, due), not worker.sent, worker.number))[:most]
            self._move(due, set(kept), f"its maximum is {most}")

    def grow(self, due: _Due, reason: str | None) -> None:
        held = set(due.context.on(self.device))
        if len(held) >= due.count:
            return
        free = {worker: self._load(worker, due) for worker in self.pool if worker not in held}
        self._move(due, _nearest(held, free, due.count - len(held), self.holders), reason or self._why_grow(due))

    def shrink(self, due: _Due, asked: str | None) -> None:
        context, now = due.context, self.board.now()
        held, since = context.on(self.device), context.appetite.surplus_since
        contested = [worker for worker in held if self._rivals(worker, due)] if len(held) > due.count else []
        if not contested:
            since.pop(self.device, None)
            return
        bursting = bool(due.wanted) and demand.bursting(self.board, context)
        patience = 0 if asked or not due.wanted else BURST_PATIENCE if bursting else PATIENCE
        if now - since.setdefault(self.device, now) < patience:
            return
        contested.sort(key=lambda worker: (-self._load(worker, due), -worker.number))
        lost = contested[: len(held) - due.count]
        if bursting:
            context.appetite.courtesy_until = now + COURTESY
            if context.appetite.burst[0] < len(held):
                context.appetite.declined = context.appetite.burst[0]
        rival = self._rivals(lost[0], due)[0].context
        why = "idle" if not due.wanted else "outranked" if rival.rank < context.rank else "over its share"
        self._move(due, set(held).difference(lost), asked or f"{why}: {rival.name} needs workers")
        del since[self.device]

    def untangle(self, due: _Due) -> None:
        """Stop sharing a worker while another stands unused."""
        held = set(due.context.on(self.device))
        if len(held) > due.count or not (shared := [worker for worker in held if self._staying(worker, due)]):
            return
        free = {worker: 0.0 for worker in self.pool if worker not in held and not self._rivals(worker, due)}
        if left := sorted(shared, key=lambda worker: -worker.number)[: len(free)]:
            self._move(due, _nearest(held.difference(left), free, len(left), self.holders), "a worker came free")

    def _why_grow(self, due: _Due) -> str:
        if due.count <= (least := demand.limits(self.board, due.context.spec, self.device).min):
            return f"its minimum is {least}"
        ready = due.context.counters.ready_tasks
        return f"{ready} tasks are ready" if ready > 1 else "it has work for them"

    def _rivals(self, worker: Worker, due: _Due) -> list[_Due]:
        return [other for other in self.holders[worker] if other is not due and other.count]

    def _staying(self, worker: Worker, due: _Due) -> bool:
        """Whether a rival holds the worker, and has none too many."""
        return any(len(other.context.on(self.device)) <= other.count for other in self._rivals(worker, due))

    def _load(self, worker: Worker, due: _Due) -> float:
        """How much of the worker is due to others. A paused one is of no use."""
        load = sum(max(other.share, 0.01) / len(other.context.workers) for other in self._rivals(worker, due))
        return round(load, 6) + (worker.status != "running") * len(self.pool)

    def _move(self, due: _Due, workers: set[Worker], reason: str) -> None:
        held = set(due.context.on(self.device))
        for worker in held - workers:
            self.holders[worker] = [other for other in self.holders[worker] if other is not due]
        for worker in workers - held:
            self.holders[worker].append(due)
        self.board.assign(due.context, due.context.workers - held | workers, reason)


def _nearest(
    held: set[Worker], free: dict[Worker, float], count: int, holders: dict[Worker, list[_Due]]
) -> set[Worker]:
    """`held` and `count` more: the least loaded, and among those the ones that share most with the workers it has."""
    chosen = set(held)
    places = {place for worker in held for place in worker.places}
    ranked = sorted(free, key=lambda w: (free[w], len(holders[w]), bool(w.sent), w.places, w.number))
    while count > 0 and ranked:
        equals = [worker for worker in ranked if free[worker] == free[ranked[0]]]
        if len(equals) > count:
            near = {worker: len(places.intersection(worker.places)) for worker in equals}
            closest = max(near.values())
            equals = [worker for worker in equals if near[worker] == closest][: count if closest else 1]
        chosen.update(equals)
        places.update(place for worker in equals for place in worker.places)
        ranked, count = [worker for worker in ranked if worker not in chosen], count - len(equals)
    return chosen
