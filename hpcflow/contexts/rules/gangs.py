"""Gangs: all members start or none does, none starts twice, and when one fails all end."""

from __future__ import annotations

from collections import defaultdict

from hpcflow.contexts.errors import GangAborted, WorkerLost
from hpcflow.contexts.rules.board import Board
from hpcflow.contexts.rules.model import Fail, Gang, Task, Tell, Worker

GRACE = 2.0  # seconds for members to end by themselves after an abort, so that each can report its own error
KEEP = 0.1  # seconds for which a worker waits for the next burst, rather than start less urgent work


def admit(board: Board, task: Task, gang: Gang) -> None:
    """A member is to be computed. Refuse if it has had its one start, or if its gang cannot run."""
    board.gangs[gang] = None
    if task.spent:
        error = WorkerLost(f"The result of {task.key} was lost, and a gang's member never runs twice.")
        board.orders.append(Fail(task, gang.error or error))
    elif gang.error:
        board.orders.append(Fail(task, gang.error))
    elif gang.addresses:
        address = gang.addresses[gang.members.index(task)]
        if address not in board.workers:
            abort(board, gang, WorkerLost(f"Worker {address}, which the gang needs, has left the cluster."))
        elif gang.holds_state:
            _note_state(board, gang, board.workers[address].info.device)


def choose(board: Board, gang: Gang) -> list[Worker] | None:
    """The workers that the gang would take now, or None while its context has too few."""
    if gang.addresses:
        return [board.workers[address] for address in gang.addresses]
    needs = gang.members[0].needs
    hosts = defaultdict(list)
    for worker in sorted(gang.context.workers, key=lambda worker: worker.number):
        if needs.met_by(worker) and worker.status == "running":
            hosts[worker.info.host].append(worker)
    teams = sorted(hosts.values(), key=len, reverse=True)
    if gang.parallel:
        return teams[0] if teams else None
    workers = sorted((worker for team in teams for worker in team), key=lambda w: bool(w.sent or w.gang))
    return workers[: gang.size] if len(workers) >= gang.size else None


def launch(board: Board, gang: Gang, workers: list[Worker]) -> None:
    gang.workers = tuple(workers)
    if not gang.solo:
        for worker in workers:
            worker.gang = gang
    for task, worker in zip(gang.members, workers, strict=False):
        task.spent = True
        gang.enlisted.add(task)
        board.orders.append(Tell("enlist", task))
        board.send(task, worker)


def finished(board: Board, task: Task, gang: Gang) -> None:
    _free(board, task, gang)
    if gang.context.appetite.holders:
        gang.workers[gang.members.index(task)].kept = gang.context.rank, board.now() + KEEP


def recalled(board: Board, task: Task, gang: Gang) -> None:
    """A lone member came back from its worker unstarted."""
    task.spent = False
    _release(board, task, gang)


def interrupted(board: Board, task: Task, gang: Gang, what: str) -> None:
    """A member that was pending has failed, was cancelled, or has lost its worker or an input."""
    _free(board, task, gang)
    _release(board, task, gang)
    abort(board, gang, GangAborted(f"The gang stopped because its member {task.key} {what}."), GRACE)


def released(board: Board, task: Task, gang: Gang) -> None:
    """Nobody holds the member's result any more."""
    _release(board, task, gang)
    if not gang.enlisted and all(member.state == "idle" for member in gang.members):
        board.gangs.pop(gang, None)
        _note_state(board, gang, None)


def lose(board: Board, worker: Worker, what: str) -> None:
    for gang in board.gangs:
        pending = any(member.state != "idle" for member in gang.members)
        if pending and (worker.address in gang.addresses or worker in gang.workers):
            abort(board, gang, WorkerLost(f"Worker {worker.address} {what}, and the gang cannot go on without it."))


def abort(board: Board, gang: Gang, error: Exception, grace: float = 0.0) -> None:
    if gang.error and grace:
        return
    gang.error, gang.deadline = error, board.now() + grace
    board.ready_gangs.pop(gang, None)
    for task in gang.members:
        if task.state == "sent":
            board.orders.append(Tell("abort", task))
        elif task.state == "ready":
            board.withdraw(task)
        if task.state == "waiting" or (task.state == "sent" and not grace):
            board.orders.append(Fail(task, error))


def enforce_deadlines(board: Board) -> None:
    for gang in board.gangs:
        if gang.error and gang.deadline <= board.now():
            board.orders.extend(Fail(task, gang.error) for task in gang.members if task.state != "idle")


def holders(board: Board) -> set[str]:
    """The workers that must not be scaled away."""
    return {
        address
        for gang in board.gangs
        if gang.holds_state or any(member.state != "idle" for member in gang.members)
        for address in gang.addresses or [worker.address for worker in gang.workers]
    }


def _free(board: Board, task: Task, gang: Gang) -> None:
    rank = gang.members.index(task)
    for worker in gang.workers if gang.parallel else gang.workers[rank : rank + 1]:
        if worker.gang is gang:
            worker.gang = None
            board.stirred.add(worker)


def _release(board: Board, task: Task, gang: Gang) -> None:
    if task in gang.enlisted:
        gang.enlisted.remove(task)
        board.orders.append(Tell("release", task))


def _note_state(board: Board, gang: Gang, device: str | None) -> None:
    """The gang has come to hold state on workers of this kind or, with None, no longer does."""
    appetite = gang.context.appetite
    if device:
        appetite.holders[gang] = device
    else:
        device = appetite.holders.pop(gang, None)
    if device:
        size = sum(other.size for other, kind in appetite.holders.items() if kind == device)
        appetite.burst, appetite.burst_at = (size or gang.size, device), board.now()
