"""Which tasks belong to which step of which client's work, so that the scheduler can say what each step waits for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hpcflow.contexts import protocol
from hpcflow.contexts.rules import wait_reasons
from hpcflow.contexts.rules.state.records import TaskRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.work_status import Wait


def _owner(task: TaskRecord) -> tuple[str, str, str] | None:
    """The fields `watch`, `step` and `trace` of the `Owner` that submitted the task."""
    owner: tuple[str, str, str] | None = (task.annotations or {}).get(protocol.OWNER)
    return owner


class Owners:
    def __init__(self) -> None:
        self._tasks: dict[str, dict[TaskRecord, None]] = {}  # The key is the id of a wait monitor.
        self._waiters: list[tuple[str, str, Callable[[], Wait | None]]] = []
        self._hosts: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))

    def add(self, task: TaskRecord) -> None:
        if owner := _owner(task):
            task.step = owner[1]
            self._tasks.setdefault(owner[0], {})[task] = None

    def remove(self, task: TaskRecord) -> None:
        if owner := _owner(task):
            del self._tasks[owner[0]][task]
            if not self._tasks[owner[0]]:
                del self._tasks[owner[0]]

    def ran(self, task: TaskRecord, host: str) -> None:
        if (owner := _owner(task)) and owner[2]:
            self._hosts[task.client][owner[2]].add(host)

    def hosts(self, client: str, trace: str) -> list[str]:
        """Where the tasks with this trace have run since the last time that the client asked."""
        return sorted(self._hosts[client].pop(trace, ()))

    def client_left(self, client: str) -> None:
        self._hosts.pop(client, None)

    @contextmanager
    def waiting(self, waiter: tuple[str, str] | None, reason: Callable[[], Wait | None]) -> Iterator[None]:
        """Note that, inside this block, a step has submitted nothing yet as it lacks workers, for a `reason`."""
        entry = (*(waiter or ("", "")), reason)
        self._waiters.append(entry)
        try:
            yield
        finally:
            self._waiters.remove(entry)

    def waits(self, state: SchedulerState, watch: str) -> dict[str, Wait]:
        """What each of a wait monitor's steps waits for. Steps that are running are left out."""
        steps = defaultdict(list)
        for task in self._tasks.get(watch, ()):
            if task.state != "idle":
                steps[task.step].append(task)
        found = {step: wait for owner, step, reason in self._waiters if owner == watch and (wait := reason())}
        return found | {step: wait for step, tasks in steps.items() if (wait := wait_reasons.of_tasks(state, tasks))}
