"""How many workers a context, and the whole cluster, could use."""

from __future__ import annotations

import math

from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import DEVICES, Context, Task
from hpcflow.contexts.rules.state.settings import Limits, Spec

MEMORY = 0.2  # seconds for which demand outlasts its cause, so that a gap between two waves of tasks moves no worker
PLANNING = 0.5  # the same for a step that has asked for its workers, and is planning for them
BURST_MEMORY = 1.5  # the same for a step that runs in bursts, which may stop to take a checkpoint


def limits(board: Board, spec: Spec, device: str) -> Limits:
    """On a cluster of GPUs alone, `workers` counts them unless `gpus` is given, so that settings carry over."""
    kinds = board.ceiling or board.present
    if kinds.get("gpu") and not (kinds.get("cpu") or board.present["cpu"]) and spec.gpus == Limits():
        return spec.workers if device == "gpu" else Limits()
    return spec.gpus if device == "gpu" else spec.workers


def _chosen_kinds(board: Board, spec: Spec) -> list[str]:
    """The kinds of worker for which a context has a size. It gets another kind only for tasks that ask for it.

    A size for GPUs is no choice of them if it is 0, or if the cluster is one of CPUs alone.
    """
    kinds = [kind for kind in DEVICES if limits(board, spec, kind) != Limits()]
    cpus_alone = (board.present["cpu"] or board.ceiling) and not (board.present["gpu"] or board.ceiling.get("gpu"))
    return [kind for kind in kinds if kind == "cpu" or not (cpus_alone or spec.gpus.max == 0)]


def possible_kinds(board: Board, line: list[Context], device: str | None) -> list[str]:
    """The kinds of worker that tasks for `device` could get in the first of a line of contexts, child before parent."""
    spec = line[0].spec
    allowed = [kind for kind in DEVICES if all(limits(board, each.spec, kind).max != 0 for each in line)]
    chosen = [device] if device else _chosen_kinds(board, spec) or DEVICES
    sized = [kind for kind in allowed if device is None and limits(board, spec, kind) != Limits()]
    return [kind for kind in chosen if kind in allowed] or sized


def bursting(board: Board, context: Context) -> bool:
    appetite = context.appetite
    return bool(appetite.holders) or board.now() - appetite.burst_at < BURST_MEMORY


def wanted(board: Board, context: Context, device: str) -> float:
    """How many workers of a kind the context's own tasks could keep busy, now or a moment ago."""
    if context.paused:
        return 0
    appetite, now = context.appetite, board.now()
    suits = (device, None) if device in (_chosen_kinds(board, context.spec) or DEVICES) else (device,)
    tasks = context.running_on[device]
    tasks += sum(lane.size for lane in context.queue.lanes.values() if lane.device(board.workers) in suits)
    count: float = math.ceil(tasks / board.slots())
    count += sum(
        math.inf if gang.parallel else gang.size
        for gang in board.ready_gangs
        if gang.context is context and gang.device(board.workers) in suits
    )
    if None in suits and (appetite.waiters or now - appetite.hungry_at < PLANNING):
        count = math.inf
    size, kind = appetite.burst
    if not bursting(board, context):
        appetite.declined = 0
    elif kind == device:
        fills = size >= len(context.on(device)) and size != appetite.declined
        count = math.inf if fills else max(count, size)
    peak, when = appetite.peaks.get(device, (0, now))
    if count >= peak or now - when > MEMORY:
        peak = count
        appetite.peaks[device] = count, now
    return peak


def smallest(board: Board, context: Context) -> int:
    """The fewest workers with which the context's waiting gangs can start."""
    return max((g.size for g in board.ready_gangs if g.context is context and not g.addresses), default=1)


def remaining_seconds(context: Context, peers: list[Context]) -> float:
    """Worker time until the context has finished, at its measured rate or else at that of its peers."""
    counters = context.counters
    flops = counters.pending_flops + sum(context.promised.values())
    by_flops = flops > 0

    def done(other: Context) -> float:
        return other.counters.finished_flops if by_flops else other.counters.finished_tasks

    measured = [context] if done(context) else [other for other in peers if done(other)]
    pace = sum(other.counters.busy_seconds for other in measured) / sum(map(done, measured)) if measured else 1.0
    return pace * (flops if by_flops else counters.pending_tasks)


def cluster_target(board: Board, seconds: float) -> int:
    """How many workers would get through the runnable tasks in about `seconds`, within every context's limits."""
    work = dict.fromkeys(board.contexts.values(), 0.0)
    steps, families = dict.fromkeys(work, 0), board.families()
    for context in board.queued:
        work[context] += sum(lane.size * board.estimate(lane.heap[0][3], None) for lane in context.queue.lanes.values())
    for worker in board.workers.values():
        for task in worker.sent:
            work[task.context] += max(task.estimate, board.now() - task.sent_at)
    for gang in board.gangs:
        if any(member.state in ("ready", "sent") for member in gang.members) and not gang.solo:
            steps[gang.context] += gang.size

    def target(context: Context) -> float:
        tasks = context.counters.ready_tasks + context.counters.running_tasks
        held = sum(gang.size for gang in context.appetite.holders)
        own = max(math.ceil(min(tasks, work[context] / seconds) / board.slots()), steps[context], held)
        own = 0 if context.paused else max(own, bool(context.appetite.waiters))
        total = own + sum(map(target, families[context]))
        return limits(board, context.spec, next(iter(_chosen_kinds(board, context.spec)), "cpu")).clamp(total)

    count = int(target(board.default))
    return count and count + sum(worker.expiring for worker in board.workers.values())


def stranded(board: Board, task: Task) -> bool:
    """Whether no worker of the cluster could run the task, whichever context had it."""
    return not any(task.needs.met_by(worker) for worker in board.workers.values())
