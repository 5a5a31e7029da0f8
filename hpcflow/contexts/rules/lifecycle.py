"""Making, changing and closing contexts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.feasibility import check
from hpcflow.contexts.rules.policies.scheduling import make_policy
from hpcflow.contexts.rules.resizing.demand import limits
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.state.ready_queue import ReadyQueue
from hpcflow.contexts.rules.state.records import DEFAULT, DEVICES, GPU_SLICE, ContextRecord
from hpcflow.contexts.rules.state.scheduler_state import DEPTH, SchedulerState
from hpcflow.contexts.rules.state.settings import Limits, named
from hpcflow.formula import suggest

REMEMBERED = 1000  # This many closed contexts are kept, so that their status can still be asked for.


def find(state: SchedulerState, name: str | None, closed: bool = False) -> ContextRecord:
    name = DEFAULT if name is None else name
    context = state.contexts.get(name) or (state.closed.get(name) if closed else None)
    if context is None:
        if name in state.closed:
            raise ContextError(f"Context {name!r} has closed. Open it again, or make it with standing=True.")
        raise ContextError(f"There is no context {name!r}{suggest(name, state.contexts)}")
    return context


def define(state: SchedulerState, settings: Mapping[str, Mapping[str, Any]], owner: str | None = None) -> None:
    """Create the contexts that are new and change the others, or raise and change nothing.

    `owner` is a client that keeps them open until it leaves.
    """
    specs = {name: context.spec for name, context in state.contexts.items()}
    changed = {name: (specs.get(name) or named(name)).updated(values) for name, values in settings.items()}
    check(state, specs | changed, changed)
    policies = {
        name: make_policy(spec.policy)
        for name, spec in changed.items()
        if name not in specs or "policy" in settings[name]
    }
    for name, spec in changed.items():
        if name not in specs:
            state.contexts[name] = ContextRecord(next(state.ids), spec, policies[name])
            state.queues[state.contexts[name]] = ReadyQueue(state.contexts[name])
            state.closed.pop(name, None)
        context = state.contexts[name]
        context.spec = spec
        _reserve_slices(state, context)
        if owner is not None:
            context.owners.append(owner)
            state.finishing.pop(context, None)
        if name in policies:
            context.policy, context.fault = policies[name], None
        if settings[name].keys() & {"policy", "task_priorities"}:
            state.requeue(context)
    _update_tree(state)
    rebalance(state)


def finish(state: SchedulerState, context: ContextRecord) -> None:
    """No more tasks will come: close the context once it has drained."""
    _refuse_default(context, "finished")
    if context.successor is None:
        state.finishing[context] = None


def leave(state: SchedulerState, context: ContextRecord, owner: str) -> None:
    if owner in context.owners:
        context.owners.remove(owner)
        if not (context.owners or context.spec.standing or context is state.default):
            finish(state, context)


def client_left(state: SchedulerState, client: str) -> None:
    for context in list(state.contexts.values()):
        context.promised.pop(client, None)
        if client not in state.queues[context].clients:
            context.client_times.pop(client, None)
        while client in context.owners:
            leave(state, context, client)
            if context in state.finishing and context.paused:  # Nobody is left to resume it.
                close(state, context, "its client left")


def close_drained(state: SchedulerState) -> None:
    while drained := [c for c in state.finishing if not c.tasks and not state.children(c)]:
        for context in drained:
            close(state, context, "drained")


def close(state: SchedulerState, context: ContextRecord, why: str) -> None:
    """Close a context. Its workers and pending tasks go to its inheritor, or else to its parent.

    Its children always go to its parent.
    """
    _refuse_default(context, "deleted")
    assert context.parent is not None
    successor = state.contexts[context.spec.inheritor] if context.spec.inheritor else context.parent
    del state.contexts[context.name]
    state.finishing.pop(context, None)
    state.closed[context.name], context.successor = context, successor
    if len(state.closed) > REMEMBERED:
        del state.closed[next(iter(state.closed))]
    for other in state.contexts.values():
        if other.spec.parent == context.name:
            other.spec = replace(other.spec, parent=context.spec.parent)
        if other.spec.inheritor == context.name:
            other.spec = replace(other.spec, inheritor=context.spec.inheritor)
    _update_tree(state)
    if context.spec.inheritor:
        _inherit(state, successor, context)
    for task in sorted(context.tasks, key=lambda task: (task.sent_at, task.number)):
        state.transfer(task, successor)
    for gang, device in context.history.stateful_gangs.items():
        if gang.context is successor:
            successor.history.stateful_gangs[gang] = device
    state.assign(context, set(), why)
    del state.queues[context]
    state.unbalanced = True


def gpu_part(context: ContextRecord) -> tuple[int, int] | None:
    """The part of each GPU for the context's tasks, as its first slice and its number of multiprocessors.

    A context without a part of its own uses its nearest ancestor's. None stands for the whole card.
    """
    if context.spec.multiprocessors:
        return context.gpu_slices.start, context.spec.multiprocessors
    return gpu_part(context.parent) if context.parent else None


def _reserve_slices(state: SchedulerState, context: ContextRecord) -> None:
    """Give the context the first run of free GPU slices that is long enough.

    It keeps them while other contexts come and go, because its running steps cannot move.
    """
    count = math.ceil((context.spec.multiprocessors or 0) / GPU_SLICE)
    if count == len(context.gpu_slices):
        return
    first, others = 0, (other.gpu_slices for other in state.contexts.values() if other is not context)
    for taken in sorted(filter(None, others), key=lambda slices: slices.start):
        if first + count > taken.start:
            first = taken.stop
    context.gpu_slices = range(first, first + count)


def _inherit(state: SchedulerState, successor: ContextRecord, context: ContextRecord) -> None:
    """Hand a closing context's workers on. An inheritor of fixed size grows, and one with a range takes what fits."""
    if successor.parent is None:
        return
    workers = set(successor.workers)
    for device in DEVICES:
        offered = sorted(set(context.on(device)) & successor.parent.workers - workers, key=lambda worker: worker.number)
        bounds = limits(state, successor.spec, device)
        if successor.spec.addresses is not None:
            successor.spec = replace(
                successor.spec, addresses=(*successor.spec.addresses, *(worker.address for worker in offered))
            )
        elif bounds.min == bounds.max and offered:
            size = Limits(bounds.min + len(offered), bounds.min + len(offered))
            successor.spec = (
                replace(successor.spec, workers=size)
                if bounds is successor.spec.workers
                else replace(successor.spec, gpus=size)
            )
        elif bounds.max is not None:
            offered = offered[: max(0, bounds.max - len(successor.on(device)))]
        workers.update(offered)
    state.assign(successor, workers, f"inherited from {context.name}")


def _update_tree(state: SchedulerState) -> None:
    """Derive each context's parent, rank, weight and paused flag from the settings, from the top down."""
    families: dict[str, list[ContextRecord]] = {}
    for context in state.contexts.values():
        if context is not state.default:
            families.setdefault(context.spec.parent or DEFAULT, []).append(context)

    def settle(context: ContextRecord, path: tuple[float, ...], weight: float, paused: bool) -> None:
        rank = (*path, -context.spec.priority, *(0,) * DEPTH)[:DEPTH]
        if rank != context.rank:
            context.rank, context.virtual_time = rank, state.virtual_time_at(rank) + context.charged_ahead / weight
        context.weight, was_paused, context.paused = weight, context.paused, paused or context.spec.paused
        if context.paused and not was_paused:
            for worker in state.workers.values():
                state.recall(worker, (task for task in worker.sent if task.context is context))
        if context.parent:
            state.assign(context, context.workers & context.parent.workers, "its parent changed")
        children = families.get(context.name, [])
        total = sum(child.spec.weight for child in children)
        for child in children:
            child.parent = context
            if context is state.default:  # Its own tasks compete with its children as one more of them.
                settle(child, (), child.spec.weight, False)
            else:
                settle(child, (*path, -context.spec.priority), weight * child.spec.weight / total, context.paused)

    settle(state.default, (), state.default.spec.weight, False)
    state.dirty_workers.update(state.workers.values())


def _refuse_default(context: ContextRecord, verb: str) -> None:
    if context.name == DEFAULT:
        raise ContextError(
            f"The default context cannot be {verb}: it holds every worker for as long as the cluster runs."
        )
