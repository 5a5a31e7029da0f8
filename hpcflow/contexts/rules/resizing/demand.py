"""How many workers a context, and the whole cluster, could use."""

from __future__ import annotations

import math

from hpcflow.contexts.rules.state.records import DEVICES, ContextRecord, TaskRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.rules.state.settings import ContextSpec, Limits

DEMAND_SECONDS = 0.2  # Demand is remembered for this long, so that a gap between two waves of tasks moves no worker.
PLANNING_SECONDS = 0.5  # The same, for a step that has asked for its workers and is planning for them.
BURST_SECONDS = 1.5  # The same, for a step that runs in bursts and may stop to write a checkpoint.


def limits(state: SchedulerState, spec: ContextSpec, device: str) -> Limits:
    """A context's limits for one kind of worker.

    On a cluster of GPUs alone, `workers` counts them unless `gpus` is given, so that the same settings work there.
    """
    kinds = state.ceiling or state.present
    if kinds.get("gpu") and not (kinds.get("cpu") or state.present["cpu"]) and spec.gpus == Limits():
        return spec.workers if device == "gpu" else Limits()
    return spec.gpus if device == "gpu" else spec.workers


def _chosen_kinds(state: SchedulerState, spec: ContextSpec) -> list[str]:
    """The kinds of worker for which a context has a size. It gets another kind only for tasks that ask for it.

    A size for GPUs does not count if it is 0, or if the cluster has only CPUs.
    """
    kinds = [kind for kind in DEVICES if limits(state, spec, kind) != Limits()]
    cpus_alone = (state.present["cpu"] or state.ceiling) and not (state.present["gpu"] or state.ceiling.get("gpu"))
    return [kind for kind in kinds if kind == "cpu" or not (cpus_alone or spec.gpus.max == 0)]


def possible_kinds(state: SchedulerState, lineage: list[ContextRecord], device: str | None) -> list[str]:
    """The kinds of worker that a context's tasks for `device` could get. `lineage` runs from the context upwards."""
    spec = lineage[0].spec
    allowed = [kind for kind in DEVICES if all(limits(state, each.spec, kind).max != 0 for each in lineage)]
    chosen = [device] if device else _chosen_kinds(state, spec) or DEVICES
    sized = [kind for kind in allowed if device is None and limits(state, spec, kind) != Limits()]
    return [kind for kind in chosen if kind in allowed] or sized


def bursting(state: SchedulerState, context: ContextRecord) -> bool:
    """Whether the context runs a step in bursts, or did a moment ago."""
    history = context.history
    return bool(history.stateful_gangs) or state.now() - history.burst_at < BURST_SECONDS


def wanted(state: SchedulerState, context: ContextRecord, device: str) -> float:
    """How many workers of a kind the context's own tasks could keep busy, now or a moment ago."""
    if context.paused:
        return 0
    history, now = context.history, state.now()
    suits = (device, None) if device in (_chosen_kinds(state, context.spec) or DEVICES) else (device,)
    tasks = context.running_on[device]
    tasks += sum(
        subqueue.size
        for subqueue in state.queues[context].subqueues.values()
        if subqueue.device(state.workers) in suits
    )
    count: float = math.ceil(tasks / state.slots())
    count += sum(
        math.inf if gang.parallel else gang.size
        for gang in state.ready_gangs
        if gang.context is context and gang.device(state.workers) in suits
    )
    if None in suits and (history.waiters or now - history.planned_at < PLANNING_SECONDS):
        count = math.inf
    size, kind = history.burst
    if not bursting(state, context):
        history.declined_size = 0
    elif kind == device:
        # A gang that fills its context might use more workers, unless it has been offered more and left them idle.
        fills = size >= len(context.on(device)) and size != history.declined_size
        count = math.inf if fills else max(count, size)
    peak, when = history.peaks.get(device, (0, now))
    if count >= peak or now - when > DEMAND_SECONDS:
        peak = count
        history.peaks[device] = count, now
    return peak


def largest_gang(state: SchedulerState, context: ContextRecord) -> int:
    """The size of the context's largest waiting gang, which is the fewest workers with which all can start."""
    return max((g.size for g in state.ready_gangs if g.context is context and not g.addresses), default=1)


def cluster_target(state: SchedulerState, seconds: float) -> int:
    """How many workers would get through the runnable tasks in about `seconds`, within every context's limits."""
    work = dict.fromkeys(state.contexts.values(), 0.0)
    steps, families = dict.fromkeys(work, 0), state.families()
    for context in state.queued:
        work[context] += sum(
            subqueue.size * state.estimate(subqueue.heap[0][3], None)
            for subqueue in state.queues[context].subqueues.values()
        )
    for worker in state.workers.values():
        for task in worker.sent:
            work[task.context] += max(task.estimate, state.now() - task.sent_at)
    for gang in state.gangs:
        if any(member.state in ("ready", "sent") for member in gang.members) and not gang.solo:
            steps[gang.context] += gang.size

    def target(context: ContextRecord) -> float:
        tasks = context.counters.ready_tasks + context.counters.running_tasks
        held = sum(gang.size for gang in context.history.stateful_gangs)
        own = max(math.ceil(min(tasks, work[context] / seconds) / state.slots()), steps[context], held)
        own = 0 if context.paused else max(own, bool(context.history.waiters))
        total = own + sum(map(target, families[context]))
        return limits(state, context.spec, next(iter(_chosen_kinds(state, context.spec)), "cpu")).clamp(total)

    count = int(target(state.default))
    return count and count + sum(worker.expiring for worker in state.workers.values())


def stranded(state: SchedulerState, task: TaskRecord) -> bool:
    """Whether no worker of the cluster could run the task, whichever context had it."""
    return not any(task.restrictions.met_by(worker) for worker in state.workers.values())
