"""How the scheduler state changes when something happens to a task or a worker."""

from __future__ import annotations

from typing import Literal

from hpcflow.contexts.rules.dispatch import gangs
from hpcflow.contexts.rules.state.records import TaskRecord, WorkerRecord, WorkerStatus
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState


def task_waiting(state: SchedulerState, task: TaskRecord) -> None:
    if task.state == "idle":
        state.submit(task)
        if task.gang:
            gangs.admit(state, task, task.gang)


def task_ready(state: SchedulerState, task: TaskRecord) -> None:
    task_waiting(state, task)
    if task.state == "waiting" and not (task.gang and (task.started or task.gang.error)):
        state.make_ready(task)


def task_finished(state: SchedulerState, task: TaskRecord, seconds: float, nbytes: int = 0) -> None:
    if task.state != "idle":
        state.finish(task, seconds, nbytes)
        if task.gang and task.gang.workers:
            gangs.finished(state, task, task.gang)


def task_recalled(state: SchedulerState, task: TaskRecord) -> None:
    """The task's worker has given it back without starting it."""
    state.withdraw(task)
    if task.gang:
        gangs.recalled(state, task, task.gang)


def task_stopped(
    state: SchedulerState, task: TaskRecord, how: Literal["failed", "was released"], again: bool = False
) -> None:
    """The task failed, was cancelled, or its result was freed. With `again`, it is still wanted and will wait anew."""
    pending, sent = task.state != "idle", task.state == "sent"
    seconds = state.now() - task.sent_at if sent and task.worker and next(iter(task.worker.sent), None) is task else 0
    if pending and again and not task.started:
        state.withdraw(task, seconds)
        return
    if pending:
        state.drop(task, seconds)
        task.context.counters.failed_tasks += how == "failed"
    if task.gang:
        if pending or how == "failed":  # A member whose input has failed was never pending.
            gangs.interrupted(state, task, task.gang, how)
        gangs.released(state, task, task.gang)


def worker_joined(state: SchedulerState, worker: WorkerRecord) -> None:
    worker.number = next(state.numbers)
    worker.joined_at = worker.status_since = state.now()
    state.workers[worker.address] = worker
    state.present[worker.info.device] += 1
    if not worker.excluded:
        state.assign(state.default, state.default.workers | {worker}, "a worker joined")


def worker_excluded(state: SchedulerState, worker: WorkerRecord, excluded: bool) -> None:
    """Take a worker out of all contexts because it has not passed a handshake, or let it in again."""
    if excluded != worker.excluded:
        worker.excluded = excluded
        if excluded:
            state.assign(state.default, state.default.workers - {worker}, "a worker has not passed the handshake")
        elif worker.status != "leaving":
            state.assign(state.default, state.default.workers | {worker}, "a worker joined")


def worker_changed(state: SchedulerState, worker: WorkerRecord, status: WorkerStatus, what: str) -> None:
    """The worker has a new status. `what` completes the sentence "The worker ...", for messages."""
    if status == worker.status:
        return
    worker.status, worker.status_since = status, state.now()
    state.unbalanced = True
    if status == "running" and not worker.excluded:
        state.assign(state.default, state.default.workers | {worker}, f"a worker {what}")
    elif status == "paused":
        state.recall(worker, worker.sent)
    else:
        state.assign(state.default, state.default.workers - {worker}, f"a worker {what}")
    if status == "gone":
        del state.workers[worker.address]
        state.present[worker.info.device] -= 1
        gangs.lose(state, worker, what)
