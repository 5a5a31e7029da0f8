"""The rules for gangs: all members start or none does, no member starts twice, and when one fails all end."""

from __future__ import annotations

from collections import defaultdict

from hpcflow.contexts.errors import GangAborted, WorkerLost, WorkersOccupied
from hpcflow.contexts.rules.dispatch.occupied_workers import LONG_TASK_SECONDS, worth_waiting_for
from hpcflow.contexts.rules.state.instructions import FailTask, NotifyMember
from hpcflow.contexts.rules.state.records import Gang, TaskRecord, WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState

GRACE = 2.0  # After an abort, members have this many seconds to end, so that each can report its own error.
# In the first drain, workers idle for up to this many seconds until all of a gang's are free.
DRAIN = 1.5 * LONG_TASK_SECONDS
URGENT_DRAIN = 30.0  # The same, for a gang that outranks the tasks that it waits for.
RESERVE_SECONDS = 0.1  # A worker waits this long for the next burst before it starts less urgent work.


def admit(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    """Take in a member that Dask wants computed. It fails if it has already started once, or if its gang cannot run."""
    state.gangs[gang] = None
    if task.started:
        address = gang.workers[gang.ranks[task]].address
        error = WorkerLost(f"Worker {address} took a gang's result with it, and a member never runs twice.")
        state.instructions.append(FailTask(task, gang.error or error))
    elif gang.error:
        state.instructions.append(FailTask(task, gang.error))
    elif gang.addresses:
        address = gang.addresses[gang.ranks[task]]
        if address not in state.workers:
            abort(state, gang, WorkerLost(f"Worker {address}, which the gang needs, has left the cluster."))
        elif gang.holds_state:
            _track_state(state, gang, state.workers[address].info.device)


def choose(state: SchedulerState, gang: Gang) -> list[WorkerRecord] | None:
    """The workers that the gang would take now, or None while its context has too few."""
    if gang.addresses:
        return [state.workers[address] for address in gang.addresses]
    restrictions = gang.members[0].restrictions
    hosts = defaultdict(list)
    for worker in sorted(gang.context.workers, key=lambda worker: worker.number):
        if restrictions.met_by(worker) and worker.status == "running":
            hosts[worker.info.host].append(worker)
    teams = sorted(hosts.values(), key=len, reverse=True)
    if gang.parallel:
        return teams[0] if teams else None
    workers = sorted((worker for team in teams for worker in team), key=lambda w: not has_room(state, w, gang))
    return workers[: gang.size] if len(workers) >= gang.size else None


def has_room(state: SchedulerState, worker: WorkerRecord, gang: Gang) -> bool:
    """Whether a member could start now: on an empty worker, or on a spare thread beside tasks that have proved long."""
    if not worker.available or not worker.sent:
        return worker.available
    spare = len(worker.sent) < worker.slots and not gang.parallel
    return spare and all(state.now() - task.sent_at >= LONG_TASK_SECONDS for task in worker.sent)


def drains(state: SchedulerState, gang: Gang, workers: list[WorkerRecord]) -> bool:
    """Whether to drain the gang's workers, which means sending them no other task until the gang has started.

    If long tasks outlast a drain, it is called off until they end. The idle workers would otherwise wait with the gang,
    perhaps for a task that needs them. Each drain may last as long as the gang has already waited, so in the end one
    succeeds.
    """
    now = state.now()
    gang.blockers = [task for task in gang.blockers if task.state == "sent" and task.worker in workers]
    if gang.blockers:
        return False
    if gang.waiting_since is None:
        gang.waiting_since = now
    if gang.draining_since is None:
        gang.draining_since = now
    running = [task for worker in workers if not has_room(state, worker, gang) for task in worker.sent]
    outranks = all(task.context.rank > gang.context.rank for task in running)
    if now - gang.draining_since > max(URGENT_DRAIN if outranks else DRAIN, gang.draining_since - gang.waiting_since):
        gang.blockers = [task for task in running if not (task.gang and task.gang.addresses)]
        if gang.blockers:
            gang.draining_since = None
    return not gang.blockers


def abort_blocked(state: SchedulerState) -> None:
    """Abort the gangs that wait behind long tasks, if their clients would now choose other workers for them."""
    for gang in state.gangs:
        if gang.fewest and not gang.error and all(member.state == "ready" for member in gang.members):
            workers = gang.context.on(gang.device(state.workers) or "cpu")
            occupied = {worker.address: state.occupied_for(worker) for worker in workers}
            if (occupied.keys() - worth_waiting_for(occupied, gang.size, gang.fewest)) & set(gang.addresses):
                abort(state, gang, WorkersOccupied("Long tasks occupy workers that the gang was to run on."))


def interrupt(state: SchedulerState, gang: Gang) -> None:
    """Ask an interruptible gang to return soon, if it is running and has not been asked."""
    if gang.interruptible and gang.members[0].state == "sent":
        gang.interruptible = False
        state.instructions.append(NotifyMember("interrupt", gang.members[0]))


def launch(state: SchedulerState, gang: Gang, workers: list[WorkerRecord]) -> None:
    """Register each member on its worker, and send it there."""
    gang.workers = tuple(workers)
    if not gang.solo:
        for worker in workers:
            worker.gang = gang
    for task, worker in zip(gang.members, workers, strict=False):
        task.started = True
        gang.registered.add(task)
        state.instructions.append(NotifyMember("register", task))
        state.send(task, worker)


def finished(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    """A member has returned. If its step holds state, its worker is briefly reserved for the next burst."""
    _free(state, task, gang)
    if gang.context.history.stateful_gangs:
        gang.workers[gang.ranks[task]].reserved = gang.context.rank, state.now() + RESERVE_SECONDS


def recalled(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    """The only member of a gang came back from its worker without having started."""
    task.started = False
    _release(state, task, gang)


def interrupted(state: SchedulerState, task: TaskRecord, gang: Gang, what: str) -> None:
    """A pending member has failed, was cancelled, or has lost its worker or an input. Abort its gang."""
    _free(state, task, gang)
    _release(state, task, gang)
    abort(state, gang, GangAborted(f"The gang stopped because its member {task.key} {what}."), GRACE)


def released(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    """Nobody holds the member's result any more. The gang is forgotten with its last member."""
    _release(state, task, gang)
    if not gang.registered and all(member.state == "idle" for member in gang.members):
        state.gangs.pop(gang, None)
        _track_state(state, gang, None)


def lose(state: SchedulerState, worker: WorkerRecord, what: str) -> None:
    """Abort the unfinished gangs that need this worker. `what` says what happened to it."""
    for gang in state.gangs:
        pending = any(member.state != "idle" for member in gang.members)
        if pending and (worker.address in gang.addresses or worker in gang.workers):
            abort(state, gang, WorkerLost(f"Worker {worker.address} {what}, and the gang cannot go on without it."))


def abort(state: SchedulerState, gang: Gang, error: Exception, grace: float = 0.0) -> None:
    """Fail the gang's members with `error`. Those that are running have `grace` seconds to end by themselves."""
    if gang.error and grace:
        return
    gang.error, gang.deadline = error, state.now() + grace
    state.ready_gangs.pop(gang, None)
    for task in gang.members:
        if task.state == "sent":
            state.instructions.append(NotifyMember("abort", task))
        elif task.state == "ready":
            state.withdraw(task)
        if task.state == "waiting" or (task.state == "sent" and not grace):
            state.instructions.append(FailTask(task, error))


def enforce_deadlines(state: SchedulerState) -> None:
    for gang in state.gangs:
        if gang.error and gang.deadline <= state.now():
            state.instructions.extend(FailTask(task, gang.error) for task in gang.members if task.state != "idle")


def holders(state: SchedulerState) -> set[str]:
    """The addresses of the workers that must not be scaled away, as a gang needs them or keeps its state there."""
    return {
        address
        for gang in state.gangs
        if gang.holds_state or any(member.state != "idle" for member in gang.members)
        for address in gang.addresses or [worker.address for worker in gang.workers]
    }


def _free(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    rank = gang.ranks[task]
    for worker in gang.workers if gang.parallel else gang.workers[rank : rank + 1]:
        if worker.gang is gang:
            worker.gang = None
            state.dirty_workers.add(worker)


def _release(state: SchedulerState, task: TaskRecord, gang: Gang) -> None:
    if task in gang.registered:
        gang.registered.remove(task)
        state.instructions.append(NotifyMember("release", task))


def _track_state(state: SchedulerState, gang: Gang, device: str | None) -> None:
    """Note that the gang now holds state on workers of this kind or, with None, that it no longer does."""
    history = gang.context.history
    if device:
        history.stateful_gangs[gang] = device
    else:
        device = history.stateful_gangs.pop(gang, None)
    if device:
        size = sum(other.size for other, kind in history.stateful_gangs.items() if kind == device)
        history.burst, history.burst_at = (size or gang.size, device), state.now()
