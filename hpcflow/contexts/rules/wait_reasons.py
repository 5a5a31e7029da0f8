"""Putting into words what a step that is not running waits for."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice

from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.state.records import (
    ANYWHERE,
    DEVICES,
    ContextRecord,
    Restrictions,
    TaskRecord,
    WorkerRecord,
)
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.work_status import Wait

PAUSED_FOR_GOOD = 600.0  # After this many seconds, an idle paused worker is no longer expected to free its memory.


def of_tasks(state: SchedulerState, tasks: Collection[TaskRecord]) -> Wait | None:
    """What one step's tasks wait for, or None if any is running or all still wait for their inputs."""
    sent = {task: task.worker for task in tasks if task.worker}
    if blocked_on := next((worker.blocked_on for worker in sent.values() if worker.blocked_on), None):
        return Wait(blocked_on)
    if any(task in islice(worker.sent, worker.slots) for task, worker in sent.items()):
        return None
    if sent:
        return _busy(next(iter(sent.values())))
    if (task := next((task for task in tasks if task.state == "ready"), None)) is None:
        return None
    if not task.context.paused and task.gang and task.gang.addresses:
        team = [state.workers[address] for address in task.gang.addresses if address in state.workers]
        return _busy(max(team, key=state.occupied_for)) if team else None
    return of_context(state, task.context, task.restrictions)


def of_context(state: SchedulerState, context: ContextRecord, restrictions: Restrictions = ANYWHERE) -> Wait:
    """What work waits for, if it is tied to no particular worker of its context."""
    kind = f"a {restrictions.device.upper()} worker" if restrictions.device else "a worker"
    if context.paused:
        return Wait(f"the context '{context.name}', which is paused")
    lineage = [context]
    while parent := lineage[-1].parent:
        lineage.append(parent)
    for each in lineage:
        if each.spec.addresses and state.workers.keys().isdisjoint(each.spec.addresses):
            reason = f"the workers that the context '{each.name}' names, which have all left"
            return Wait(reason, stranded=True, for_good=not restrictions.named)
    if not (able := [worker for worker in state.workers.values() if restrictions.met_by(worker)]):
        return _absent(
            state, f"{kind}, and the cluster has none", [restrictions.device] if restrictions.device else DEVICES
        )
    if all(worker.excluded for worker in able):
        return Wait(f"{kind} that has passed the handshake", stranded=True)
    if not (own := context.workers.intersection(able)):
        kinds = [] if restrictions.named else demand.possible_kinds(state, lineage, restrictions.device)
        if kinds and not any(state.present[device] for device in kinds):
            reason = f"a {kinds[0].upper()} worker for the context '{context.name}', and the cluster has none"
            return _absent(state, reason, kinds)
        return Wait(f"{kind} in the context '{context.name}', which has none")
    if all(worker.status == "paused" for worker in own):
        stuck = all(state.now() - worker.status_since > PAUSED_FOR_GOOD and not worker.sent for worker in own)
        return Wait(f"{kind} that Dask has not paused for lack of memory", stranded=stuck)
    return Wait("a free worker")


def _absent(state: SchedulerState, reason: str, kinds: Collection[str]) -> Wait:
    """A wait for workers of `kinds` that the cluster lacks. It is for good if the cluster can never have them."""
    return Wait(reason, stranded=True, for_good=bool(state.ceiling) and not any(map(state.ceiling.get, kinds)))


def _busy(worker: WorkerRecord) -> Wait:
    if worker.status == "paused":
        return Wait(f"the worker {worker.address}, which Dask has paused for lack of memory")
    if not worker.sent:
        return Wait(f"its turn on the worker {worker.address}")
    task = next(iter(worker.sent))
    return Wait(f"the worker {worker.address}, which is busy with '{task.step or task.kind}'")
