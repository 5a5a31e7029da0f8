"""Making, changing and closing contexts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.feasibility import check
from hpcflow.contexts.rules.resizing.demand import limits
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.state.bookkeeping import DEPTH, Board
from hpcflow.contexts.rules.state.model import DEFAULT, DEVICES, GPU_SLICE, Context
from hpcflow.contexts.rules.state.policies import make_policy
from hpcflow.contexts.rules.state.ready_queue import Queue
from hpcflow.contexts.rules.state.settings import Limits, named
from hpcflow.formula import suggest

REMEMBERED = 1000  # closed contexts


def find(board: Board, name: str | None, closed: bool = False) -> Context:
    name = DEFAULT if name is None else name
    context = board.contexts.get(name) or (board.closed.get(name) if closed else None)
    if context is None:
        if name in board.closed:
            raise ContextError(f"Context {name!r} has closed. Open it again, or make it with standing=True.")
        raise ContextError(f"There is no context {name!r}{suggest(name, board.contexts)}")
    return context


def define(board: Board, settings: Mapping[str, Mapping[str, Any]], owner: str | None = None) -> None:
    """Make the contexts that are new and change the rest: all of them, or none. `owner` keeps them open."""
    specs = {name: context.spec for name, context in board.contexts.items()}
    changed = {name: (specs.get(name) or named(name)).updated(values) for name, values in settings.items()}
    check(board, specs | changed, changed)
    policies = {
        name: make_policy(spec.policy)
        for name, spec in changed.items()
        if name not in specs or "policy" in settings[name]
    }
    for name, spec in changed.items():
        if name not in specs:
            board.contexts[name] = Context(next(board.ids), spec, policies[name], Queue())
            board.closed.pop(name, None)
        context = board.contexts[name]
        context.spec = spec
        _reserve_slices(board, context)
        if owner is not None:
            context.owners.append(owner)
            board.finishing.pop(context, None)
        if name in policies:
            context.policy, context.fault = policies[name], None
        if settings[name].keys() & {"policy", "task_priorities"}:
            board.requeue(context)
    _relate(board)
    rebalance(board)


def finish(board: Board, context: Context) -> None:
    """No more tasks will come: close the context once it has drained."""
    _refuse_default(context, "finished")
    if context.successor is None:
        board.finishing[context] = None


def leave(board: Board, context: Context, owner: str) -> None:
    if owner in context.owners:
        context.owners.remove(owner)
        if not (context.owners or context.spec.standing or context is board.default):
            finish(board, context)


def client_left(board: Board, client: str) -> None:
    for context in list(board.contexts.values()):
        context.promised.pop(client, None)
        if client not in context.queue.clients:
            context.client_clocks.pop(client, None)
        while client in context.owners:
            leave(board, context, client)
            if context in board.finishing and context.paused:  # nobody is left to resume it
                close(board, context, "its client left")


def close_drained(board: Board) -> None:
    while drained := [c for c in board.finishing if not c.tasks and not board.children(c)]:
        for context in drained:
            close(board, context, "drained")


def close(board: Board, context: Context, why: str) -> None:
    """Its workers and its pending tasks go to its inheritor, or else to its parent, which also gets its children."""
    _refuse_default(context, "deleted")
    assert context.parent is not None
    heir = board.contexts[context.spec.inheritor] if context.spec.inheritor else context.parent
    del board.contexts[context.name]
    board.finishing.pop(context, None)
    board.closed[context.name], context.successor = context, heir
    if len(board.closed) > REMEMBERED:
        del board.closed[next(iter(board.closed))]
    for other in board.contexts.values():
        if other.spec.parent == context.name:
            other.spec = replace(other.spec, parent=context.spec.parent)
        if other.spec.inheritor == context.name:
            other.spec = replace(other.spec, inheritor=context.spec.inheritor)
    _relate(board)
    if context.spec.inheritor:
        _inherit(board, heir, context)
    for task in sorted(context.tasks, key=lambda task: (task.sent_at, task.number)):
        board.transfer(task, heir)
    for gang, device in context.appetite.holders.items():
        if gang.context is heir:
            heir.appetite.holders[gang] = device
    board.assign(context, set(), why)
    board.unbalanced = True


def gpu_part(context: Context) -> tuple[int, int] | None:
    """The first slice and the number of multiprocessors that it, or its nearest ancestor with any, owns of a GPU."""
    if context.spec.multiprocessors:
        return context.gpu_slices.start, context.spec.multiprocessors
    return gpu_part(context.parent) if context.parent else None


def _reserve_slices(board: Board, context: Context) -> None:
    """The first gap that is large enough. A context stays there while others come and go, as its running steps do."""
    count = math.ceil((context.spec.multiprocessors or 0) / GPU_SLICE)
    if count == len(context.gpu_slices):
        return
    first, others = 0, (other.gpu_slices for other in board.contexts.values() if other is not context)
    for taken in sorted(filter(None, others), key=lambda slices: slices.start):
        if first + count > taken.start:
            first = taken.stop
    context.gpu_slices = range(first, first + count)


def _inherit(board: Board, heir: Context, context: Context) -> None:
    """An heir of a fixed size grows by what it inherits. One with a range takes what fits."""
    if heir.parent is None:
        return
    workers = set(heir.workers)
    for device in DEVICES:
        offered = sorted(set(context.on(device)) & heir.parent.workers - workers, key=lambda worker: worker.number)
        bounds = limits(board, heir.spec, device)
        if heir.spec.addresses is not None:
            heir.spec = replace(heir.spec, addresses=(*heir.spec.addresses, *(worker.address for worker in offered)))
        elif bounds.min == bounds.max and offered:
            size = Limits(bounds.min + len(offered), bounds.min + len(offered))
            heir.spec = (
                replace(heir.spec, workers=size) if bounds is heir.spec.workers else replace(heir.spec, gpus=size)
            )
        elif bounds.max is not None:
            offered = offered[: max(0, bounds.max - len(heir.on(device)))]
        workers.update(offered)
    board.assign(heir, workers, f"inherited from {context.name}")


def _relate(board: Board) -> None:
    """Derive what follows from the settings and the tree: parents, ranks, weights and who is paused."""
    families: dict[str, list[Context]] = {}
    for context in board.contexts.values():
        if context is not board.default:
            families.setdefault(context.spec.parent or DEFAULT, []).append(context)

    def settle(context: Context, path: tuple[float, ...], weight: float, paused: bool) -> None:
        rank = (*path, -context.spec.priority, *(0,) * DEPTH)[:DEPTH]
        if rank != context.rank:
            context.rank, context.clock = rank, board.clock_at(rank) + context.advance / weight
        context.weight, was_paused, context.paused = weight, context.paused, paused or context.spec.paused
        if context.paused and not was_paused:
            for worker in board.workers.values():
                board.recall(worker, (task for task in worker.sent if task.context is context))
        if context.parent:
            board.assign(context, context.workers & context.parent.workers, "its parent changed")
        children = families.get(context.name, [])
        total = sum(child.spec.weight for child in children)
        for child in children:
            child.parent = context
            if context is board.default:  # its own tasks compete with its children as one more of them
                settle(child, (), child.spec.weight, False)
            else:
                settle(child, (*path, -context.spec.priority), weight * child.spec.weight / total, context.paused)

    settle(board.default, (), board.default.spec.weight, False)
    board.stirred.update(board.workers.values())


def _refuse_default(context: Context, verb: str) -> None:
    if context.name == DEFAULT:
        raise ContextError(
            f"The default context cannot be {verb}: it holds every worker for as long as the cluster runs."
        )
