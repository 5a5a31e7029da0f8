"""Sending ready tasks and gangs to workers.

Gangs go first, in one order that all workers share, so two gangs cannot deadlock. Each of the other workers gets a task
for every thread, and a short window of further tasks that wait on the worker.
"""

from __future__ import annotations

import math

from hpcflow.contexts.rules.dispatch import events, gangs
from hpcflow.contexts.rules.state.instructions import RecallTasks
from hpcflow.contexts.rules.state.records import Gang, Precedence, TaskRecord, WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import UNMEASURED, SchedulerState

# Dask keeps 1.1 tasks a thread on a worker. More hides the scheduler's latency but piles up results, so the window
# widens only for tasks that were measured to be short and small.
SATURATION = 1.1
WIDE_SECONDS = 0.05
SMALL_BYTES = 1 << 16
STALL = 0.15  # A task may overrun its estimate by this many seconds before those behind it are recalled.
PAUSE_LIMIT = 10.0  # A gang waits this many seconds for a worker that Dask has paused.
TURN_SECONDS = 0.01  # An interruptible gang keeps its equals waiting for this many seconds for each of its members.


def dispatch(state: SchedulerState) -> None:
    """Launch the gangs that can start, and fill the windows of the workers for which something has changed."""
    claimed = _dispatch_gangs(state) if state.ready_gangs else set()
    # The claimed workers stay dirty, so that they are considered again when their gang has gone.
    dirty, state.dirty_workers = state.dirty_workers - claimed, claimed
    if not state.queued:
        return
    workers = sorted(
        (w for w in dirty if w.available and not _window_is_full(state, w)),
        key=lambda w: (len(w.sent), w.number),
    )
    # Three passes: free threads take their own tasks, then those placed on other workers, and only then are tasks sent
    # ahead. Each round gives a worker one task, so that a few tasks spread over all the workers.
    for ahead, spare in ((False, False), (False, True), (True, False)):
        candidates = workers
        while candidates and state.queued:
            candidates = [worker for worker in candidates if state.queued and _send_next(state, worker, ahead, spare)]


def correct_assignments(state: SchedulerState, on_time: bool) -> None:
    """Act on what only time reveals: missed deadlines, paused or expiring workers, and estimates that were too short.

    If this tick is not `on_time`, the workers' messages may be late too, so no worker is judged to have stalled.
    """
    now = state.now()
    state.dirty_workers.update(state.workers.values())
    gangs.enforce_deadlines(state)
    gangs.abort_blocked(state)
    _interrupt_gangs(state)
    for worker in state.workers.values():
        if worker.status == "paused" and now - worker.status_since > PAUSE_LIMIT:
            gangs.lose(state, worker, f"has been paused for {PAUSE_LIMIT:g} s, probably short of memory")
        elif on_time and len(worker.sent) > worker.slots and _overfilled(state, worker):
            worker.stalled = True
            state.instructions.append(RecallTasks(worker, tuple(worker.sent), if_blocked=True))
    expiring = [worker for worker in state.default.workers if worker.expiring]
    if len(expiring) < len(state.default.workers):
        for worker in expiring:
            events.worker_changed(state, worker, "leaving", "nears its wall time")
    for context in list(state.queued):
        if context.policy.binding and state.queues[context].seconds and any(not w.sent for w in context.workers):
            state.requeue(context)


def _interrupt_gangs(state: SchedulerState) -> None:
    """Interrupt the gangs whose context is paused, and those that keep more urgent work waiting, or equals for long."""
    for gang in state.gangs:
        if gang.interruptible and (first := gang.members[0]).state == "sent":
            tasks = [_next_task(state, worker, spare=True) for worker in gang.workers] if state.queued else []
            waiting = {task.context for task in tasks if task} | {
                other.context
                for other in state.ready_gangs
                if not (other.context.paused or set(gangs.choose(state, other) or ()).isdisjoint(gang.workers))
            }
            own, had_its_turn = gang.context.rank, state.now() - first.sent_at > TURN_SECONDS * gang.size
            if gang.context.paused or any(each.rank < own or (each.rank == own and had_its_turn) for each in waiting):
                gangs.interrupt(state, gang)


def _window_is_full(state: SchedulerState, worker: WorkerRecord) -> bool:
    """Whether to leave a wide window alone. It is refilled only when half empty, as each batch of messages costs time.

    A window never counts as full while a context of higher priority has tasks for the worker.
    """
    if len(worker.sent) < 16 * worker.slots or worker.backlog / worker.slots < WIDE_SECONDS / 2:
        return False
    rank = next(reversed(worker.sent)).context.rank
    return not any(context.rank < rank and state.queues[context].subqueues for context in worker.contexts)


def _overfilled(state: SchedulerState, worker: WorkerRecord) -> bool:
    """Whether tasks were sent ahead on an estimate that has proved far too short."""
    first, last = next(iter(worker.sent)), next(reversed(worker.sent))
    if state.now() - worker.progress_at > 2 * first.estimate + STALL:
        return True
    wide = len(worker.sent) - math.ceil(SATURATION * worker.slots)
    return wide * state.estimate(last, worker) / worker.slots > 2 * WIDE_SECONDS + STALL


def _dispatch_gangs(state: SchedulerState) -> set[WorkerRecord]:
    """Launch the gangs whose turn it is. Return the workers that gangs have taken or are draining."""
    claimed: set[WorkerRecord] = set()
    for gang in sorted(state.ready_gangs, key=lambda gang: (_precedence(state, gang), gang.members[0].priority)):
        context = gang.context
        workers = None if context.paused else gangs.choose(state, gang)
        if (
            not workers
            or not claimed.isdisjoint(workers)
            or any(_other_work_comes_first(state, w, gang) for w in workers)
        ):
            continue
        if all(gangs.has_room(state, worker, gang) for worker in workers):
            claimed.update(workers)
            gangs.launch(state, gang, workers)
        elif gangs.drains(state, gang, workers):
            claimed.update(workers)
            # Tasks of equal rank are left to finish. If recalled, they would precede the gang and be sent again.
            for worker in workers:
                state.recall(worker, (task for task in worker.sent if task.context.rank > context.rank))
    return claimed


def _precedence(state: SchedulerState, gang: Gang) -> Precedence:
    context = gang.context
    inside = all(state.workers[address] in context.workers for address in gang.addresses)
    return context.precedence if inside else context.precedence_outside(state.now())


def _other_work_comes_first(state: SchedulerState, worker: WorkerRecord, gang: Gang) -> bool:
    """Whether the worker is reserved, or has a task to run that precedes the gang."""
    member = gang.members[0]
    if _reserved_against(state, worker, member):
        return True
    rival = _next_task(state, worker, spare=False)
    if rival is None:
        return False
    if rival.context is member.context:
        return rival.priority < member.priority
    return rival.context.precedence < _precedence(state, gang)


def _reserved_against(state: SchedulerState, worker: WorkerRecord, task: TaskRecord) -> bool:
    """Whether the worker is waiting for the next burst of a gang that outranks the task."""
    rank, until = worker.reserved
    return task.context.rank > rank and task.context.history.handover_until < state.now() < until


def _send_next(state: SchedulerState, worker: WorkerRecord, ahead: bool, spare: bool) -> bool:
    """Send the worker its next task if it has room, and say whether it got one.

    With `ahead`, the task may wait behind others on the worker. With `spare`, it may be one that was placed elsewhere.
    """
    free = len(worker.sent) < worker.slots
    if (
        not (free or ahead)
        or (task := _next_task(state, worker, spare)) is None
        or _reserved_against(state, worker, task)
    ):
        return False
    if not free:
        last = next(reversed(worker.sent))
        if last.context.rank > task.context.rank and len(worker.sent) > worker.slots:
            state.recall(worker, [sent for sent in worker.sent if sent.context.rank > task.context.rank])
            return False
        if not _fits_ahead(state, worker, task):
            return False
    if task.gang:
        gangs.launch(state, task.gang, [worker])
    else:
        state.send(task, worker)
    return True


def _fits_ahead(state: SchedulerState, worker: WorkerRecord, task: TaskRecord) -> bool:
    """Whether the task may wait on a worker whose threads are all taken."""
    wait = worker.backlog / worker.slots
    if worker.stalled or wait >= UNMEASURED:
        return False
    if len(worker.sent) < math.ceil(SATURATION * worker.slots):
        return True
    stats = state.task_stats.get(task.kind)
    return stats is not None and wait + stats.seconds < WIDE_SECONDS and stats.nbytes < SMALL_BYTES


def _next_task(state: SchedulerState, worker: WorkerRecord, spare: bool) -> TaskRecord | None:
    """The worker's next task: from the context of highest priority, and among equals of least virtual time."""
    contexts = [
        context
        for context in worker.contexts | state.restricted
        if state.queues[context].subqueues and not context.paused
    ]
    if len(contexts) > 1:
        contexts.sort(key=lambda c: (c.precedence if worker in c.workers else c.precedence_outside(state.now()), c.id))
    for context in contexts:
        try:
            task = state.queues[context].next_for(worker)
            # A context must not lose its turn because its tasks were placed on other workers.
            if task is None and (spare or context is not contexts[-1]):
                task = state.queues[context].spare_for(worker)
        except Exception as error:  # The sort keys of a user's policy are compared here, and may raise.
            state.fail_policy(context, error)
        else:
            if task:
                return task
    return None
