"""Who runs what: gangs take drained workers in one total order, and tasks fill a short window on each of the rest."""

from __future__ import annotations

import math

from hpcflow.contexts.rules.dispatch import events, gangs
from hpcflow.contexts.rules.state.bookkeeping import UNMEASURED, Board
from hpcflow.contexts.rules.state.model import Gang, Recall, Standing, Task, Worker

# Dask keeps 1.1 tasks a thread on a worker. More hides the scheduler's latency but piles up results, so the window
# widens only for tasks that were measured to be short and small.
SATURATION = 1.1
WIDE_SECONDS = 0.05
SMALL_BYTES = 1 << 16
STALL = 0.15  # seconds by which a guess may be wrong before the tasks behind it are recalled
PAUSE_LIMIT = 10.0  # seconds that a gang waits for a paused worker


def dispatch(board: Board) -> None:
    claimed = _dispatch_gangs(board) if board.ready_gangs else set()
    stirred, board.stirred = board.stirred - claimed, claimed  # those are looked at again when their gang is gone
    if not board.queued:
        return
    workers = sorted((w for w in stirred if w.available and not _stocked(w)), key=lambda w: (len(w.sent), w.number))
    # Every free slot is filled before any task is sent ahead, and a round at a time, so that few tasks spread out.
    for ahead, spare in ((False, False), (False, True), (True, False)):
        hopeful = workers
        while hopeful and board.queued:
            hopeful = [worker for worker in hopeful if board.queued and _feed(board, worker, ahead, spare)]


def watch(board: Board, punctual: bool) -> None:
    """Undo what time has shown to be wrong. If the call is not `punctual`, workers' news may be late too."""
    now = board.now()
    board.stirred.update(board.workers.values())
    gangs.enforce_deadlines(board)
    gangs.displace(board)
    for worker in board.workers.values():
        if worker.status == "paused" and now - worker.status_since > PAUSE_LIMIT:
            gangs.lose(board, worker, f"has been paused for {PAUSE_LIMIT:g} s, probably short of memory")
        elif punctual and len(worker.sent) > worker.slots and _overfilled(board, worker):
            worker.stalled = True
            board.orders.append(Recall(worker, tuple(worker.sent), if_blocked=True))
    expiring = [worker for worker in board.default.workers if worker.expiring]
    if len(expiring) < len(board.default.workers):
        for worker in expiring:
            events.worker_changed(board, worker, "leaving", "nears its wall time")
    for context in list(board.queued):
        if context.policy.binding and context.queue.seconds and any(not w.sent for w in context.workers):
            board.requeue(context)


def _stocked(worker: Worker) -> bool:
    """A wide window is refilled only once half is gone, because each batch of messages has its price."""
    if len(worker.sent) < 16 * worker.slots or worker.backlog / worker.slots < WIDE_SECONDS / 2:
        return False
    rank = next(reversed(worker.sent)).context.rank
    return not any(context.rank < rank and context.queue.lanes for context in worker.contexts)


def _overfilled(board: Board, worker: Worker) -> bool:
    """Whether tasks were sent ahead on a guess that has proved far too short."""
    first, last = next(iter(worker.sent)), next(reversed(worker.sent))
    if board.now() - worker.progress_at > 2 * first.estimate + STALL:
        return True
    wide = len(worker.sent) - math.ceil(SATURATION * worker.slots)
    return wide * board.estimate(last, worker) / worker.slots > 2 * WIDE_SECONDS + STALL


def _dispatch_gangs(board: Board) -> set[Worker]:
    """Launch the gangs whose turn it is. Returns the workers that are being drained for others."""
    claimed: set[Worker] = set()
    for gang in sorted(board.ready_gangs, key=lambda gang: (_standing(board, gang), gang.members[0].priority)):
        context = gang.context
        workers = None if context.paused else gangs.choose(board, gang)
        if not workers or not claimed.isdisjoint(workers) or any(_owed(board, w, gang) for w in workers):
            continue
        if all(gangs.has_room(board, worker, gang) for worker in workers):
            claimed.update(workers)
            gangs.launch(board, gang, workers)
        elif gangs.drains(board, gang, workers):
            claimed.update(workers)
            # Tasks of equal rank are left to finish: recalled, they would come before the gang and be sent again.
            for worker in workers:
                board.recall(worker, (task for task in worker.sent if task.context.rank > context.rank))
    return claimed


def _standing(board: Board, gang: Gang) -> Standing:
    context = gang.context
    inside = all(board.workers[address] in context.workers for address in gang.addresses)
    return context.standing if inside else context.standing_as_guest(board.now())


def _owed(board: Board, worker: Worker, gang: Gang) -> bool:
    """Whether other work comes before a gang on this worker."""
    member = gang.members[0]
    if _kept_from(board, worker, member):
        return True
    rival = _next_task(board, worker, spare=False)
    if rival is None:
        return False
    if rival.context is member.context:
        return rival.priority < member.priority
    return rival.context.standing < _standing(board, gang)


def _kept_from(board: Board, worker: Worker, task: Task) -> bool:
    rank, until = worker.kept
    return task.context.rank > rank and task.context.appetite.courtesy_until < board.now() < until


def _feed(board: Board, worker: Worker, ahead: bool, spare: bool) -> bool:
    """Send the worker one task, if it has room for its next."""
    free = len(worker.sent) < worker.slots
    if not (free or ahead) or (task := _next_task(board, worker, spare)) is None or _kept_from(board, worker, task):
        return False
    if not free:
        last = next(reversed(worker.sent))
        if last.context.rank > task.context.rank and len(worker.sent) > worker.slots:
            board.recall(worker, [sent for sent in worker.sent if sent.context.rank > task.context.rank])
            return False
        if not _fits_ahead(board, worker, task):
            return False
    if task.gang:
        gangs.launch(board, task.gang, [worker])
    else:
        board.send(task, worker)
    return True


def _fits_ahead(board: Board, worker: Worker, task: Task) -> bool:
    wait = worker.backlog / worker.slots
    if worker.stalled or wait >= UNMEASURED:
        return False
    if len(worker.sent) < math.ceil(SATURATION * worker.slots):
        return True
    measure = board.measures.get(task.kind)
    return measure is not None and wait + measure.seconds < WIDE_SECONDS and measure.nbytes < SMALL_BYTES


def _next_task(board: Board, worker: Worker, spare: bool) -> Task | None:
    """The next task of the context whose turn it is: the highest priority, then the least time for its weight."""
    contexts = [context for context in worker.contexts | board.guests if context.queue.lanes and not context.paused]
    if len(contexts) > 1:
        contexts.sort(key=lambda c: (c.standing if worker in c.workers else c.standing_as_guest(board.now()), c.id))
    for context in contexts:
        try:
            task = context.queue.next_for(context, worker)
            if task is None and (spare or context is not contexts[-1]):  # its turn is not lost to locality
                task = context.queue.spare_for(context, worker)
        except Exception as error:  # a user's sort keys are compared here
            board.condemn(context, error)
        else:
            if task:
                return task
    return None
