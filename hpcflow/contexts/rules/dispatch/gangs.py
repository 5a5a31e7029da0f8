"""Gangs: all members start or none does, none starts twice, and when one fails all end."""

from __future__ import annotations

from collections import defaultdict

from hpcflow.contexts.errors import GangAborted, WorkerLost, WorkersOccupied
from hpcflow.contexts.rules.dispatch.gang_workers import LONG, worth_waiting_for
from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import Fail, Gang, Task, Tell, Worker

GRACE = 2.0  # seconds for members to end by themselves after an abort, so that each can report its own error
DRAIN = 1.5 * LONG  # seconds for which workers idle at first, so that a gang can start on all of them
URGENT_DRAIN = 30.0  # the same, for a gang that outranks the tasks that it waits for
KEEP = 0.1  # seconds for which a worker waits for the next burst, rather than start less urgent work


def admit(board: Board, task: Task, gang: Gang) -> None:
    """A member is to be computed. Refuse if it has had its one start, or if its gang cannot run."""
    board.gangs[gang] = None
    if task.spent:
        address = gang.workers[gang.members.index(task)].address
        error = WorkerLost(f"Worker {address} took a gang's result with it, and a member never runs twice.")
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
    workers = sorted((worker for team in teams for worker in team), key=lambda w: not has_room(board, w, gang))
    return workers[: gang.size] if len(workers) >= gang.size else None


def has_room(board: Board, worker: Worker, gang: Gang) -> bool:
    """A member starts on an empty worker, or on a spare thread beside tasks that have proved long."""
    if not worker.available or not worker.sent:
        return worker.available
    spare = len(worker.sent) < worker.slots and not gang.parallel
    return spare and all(board.now() - task.sent_at >= LONG for task in worker.sent)


def drains(board: Board, gang: Gang, workers: list[Worker]) -> bool:
    """Whether to keep other tasks off the workers that a gang waits for.

    A drain that long tasks outlast is called off until they end, or the idle workers would wait with the gang, perhaps
    for a task that waits for them. Each drain may last as long as the gang has already waited, so one succeeds.
    """
    now = board.now()
    gang.blockers = [task for task in gang.blockers if task.state == "sent" and task.worker in workers]
    if gang.blockers:
        return False
    if gang.waiting_since is None:
        gang.waiting_since = now
    if gang.draining_since is None:
        gang.draining_since = now
    running = [task for worker in workers if not has_room(board, worker, gang) for task in worker.sent]
    outranks = all(task.context.rank > gang.context.rank for task in running)
    if now - gang.draining_since > max(URGENT_DRAIN if outranks else DRAIN, gang.draining_since - gang.waiting_since):
        gang.blockers = [task for task in running if not (task.gang and task.gang.addresses)]
        if gang.blockers:
            gang.draining_since = None
    return not gang.blockers


def displace(board: Board) -> None:
    """Hand back the gangs that have not started, if their clients would now choose other workers."""
    for gang in board.gangs:
        if gang.fewest and not gang.error and all(member.state == "ready" for member in gang.members):
            workers = gang.context.on(gang.device(board.workers) or "cpu")
            occupied = {worker.address: board.occupied_for(worker) for worker in workers}
            if (occupied.keys() - worth_waiting_for(occupied, gang.size, gang.fewest)) & set(gang.addresses):
                abort(board, gang, WorkersOccupied("Long tasks occupy workers that the gang was to run on."))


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
