"""What the board does when it hears of a task or a worker."""

from __future__ import annotations

from typing import Literal

from hpcflow.contexts.rules.dispatch import gangs
from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import Status, Task, Worker


def task_waiting(board: Board, task: Task) -> None:
    if task.state == "idle":
        board.submit(task)
        if task.gang:
            gangs.admit(board, task, task.gang)


def task_ready(board: Board, task: Task) -> None:
    task_waiting(board, task)
    if task.state == "waiting" and not (task.gang and (task.spent or task.gang.error)):
        board.make_ready(task)


def task_finished(board: Board, task: Task, seconds: float, nbytes: int = 0) -> None:
    if task.state != "idle":
        board.finish(task, seconds, nbytes)
        if task.gang and task.gang.workers:
            gangs.finished(board, task, task.gang)


def task_recalled(board: Board, task: Task) -> None:
    """Its worker gave it back without starting it."""
    board.withdraw(task)
    if task.gang:
        gangs.recalled(board, task, task.gang)


def task_stopped(board: Board, task: Task, how: Literal["failed", "was released"], again: bool = False) -> None:
    """It failed, was cancelled, or its result was freed. With `again` it is still wanted, and will be waiting."""
    pending, sent = task.state != "idle", task.state == "sent"
    seconds = board.now() - task.sent_at if sent and task.worker and next(iter(task.worker.sent), None) is task else 0
    if pending and again and not task.spent:
        board.withdraw(task, seconds)
        return
    if pending:
        board.drop(task, seconds)
        task.context.counters.failed_tasks += how == "failed"
    if task.gang:
        if pending:
            gangs.interrupted(board, task, task.gang, how)
        gangs.released(board, task, task.gang)


def worker_joined(board: Board, worker: Worker) -> None:
    worker.number = next(board.numbers)
    worker.joined_at = worker.status_since = board.now()
    board.workers[worker.address] = worker
    board.present[worker.info.device] += 1
    if not worker.barred:
        board.assign(board.default, board.default.workers | {worker}, "a worker joined")


def worker_barred(board: Board, worker: Worker, barred: bool) -> None:
    if barred != worker.barred:
        worker.barred = barred
        if barred:
            board.assign(board.default, board.default.workers - {worker}, "a worker has not passed the handshake")
        elif worker.status != "leaving":
            board.assign(board.default, board.default.workers | {worker}, "a worker joined")


def worker_changed(board: Board, worker: Worker, status: Status, what: str) -> None:
    """`what` ends the sentence "The worker ..."."""
    if status == worker.status:
        return
    worker.status, worker.status_since = status, board.now()
    board.unbalanced = True
    if status == "running" and not worker.barred:
        board.assign(board.default, board.default.workers | {worker}, f"a worker {what}")
    elif status == "paused":
        board.recall(worker, worker.sent)
    else:
        board.assign(board.default, board.default.workers - {worker}, f"a worker {what}")
    if status == "gone":
        del board.workers[worker.address]
        board.present[worker.info.device] -= 1
        gangs.lose(board, worker, what)
