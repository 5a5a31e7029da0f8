"""The scheduler plugin: it passes Dask's events to the rules, and has Dask carry out the rules' instructions."""

from __future__ import annotations

import asyncio
import logging
import zlib
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

from dask.typing import Key
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import Scheduler, TaskState, WorkerState
from tornado.ioloop import PeriodicCallback

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules import feasibility, lifecycle
from hpcflow.contexts.rules.decision_round import TICK, decide, tick, tick_seconds
from hpcflow.contexts.rules.dispatch import events, gangs
from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.state.instructions import FailTask, NotifyMember, RecallTasks, StartTask
from hpcflow.contexts.rules.state.records import Gang, Restrictions, TaskRecord, WorkerRecord, WorkerStatus
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.scheduler.dask_internals import DaskAdapter
from hpcflow.contexts.scheduler.handshake import Handshakes
from hpcflow.contexts.scheduler.task_owners import Owners
from hpcflow.contexts.scheduler.watchdog import Watchdog
from hpcflow.contexts.work_status import WorkerSource

logger = logging.getLogger(__name__)

STATUSES: dict[str, tuple[WorkerStatus, str]] = {
    "running": ("running", "resumed"),
    "paused": ("paused", "paused"),
    "closing_gracefully": ("gone", "was retired"),
    "closing": ("gone", "closed"),
}


@lru_cache(1)
def _packed_addresses(workers: tuple[WorkerRecord, ...]) -> bytes:
    """Each member is sent every member's address, which as plain text would be 30 MB for a gang of a thousand."""
    return zlib.compress("\n".join(worker.address for worker in workers).encode())


class ContextsPlugin(SchedulerPlugin):
    name = protocol.PLUGIN

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.state = SchedulerState()
        self.adapter = DaskAdapter(scheduler)
        self.watchdog = Watchdog(scheduler)
        self.handshakes = Handshakes(scheduler, self.watchdog, self.reconsider)
        self.owners = Owners()
        self.autoscaler: WorkerSource | None = None  # Our own autoscaler sets this, if the cluster has one.
        self.tasks: dict[Hashable, TaskRecord] = {}
        self.changed = asyncio.Event()  # It is set and cleared after each round of decisions.
        self._refused: dict[Hashable, ContextError] = {}
        self._loop = asyncio.get_running_loop()
        self._awake = False

    def attach(self) -> None:
        """Take over the scheduler's placement of tasks, and adopt the workers and tasks that it already has."""
        scheduler, state = self.scheduler, self.state
        scheduler.add_plugin(self, name=self.name)
        self.adapter.take_over(
            target=lambda seconds: demand.cluster_target(state, seconds),
            stranded=lambda ts: demand.stranded(state, self.tasks[ts.key]),
            dormant=lambda: all(c.paused or not c.counters.ready_tasks for c in state.contexts.values()),
            seceded=self._seceded,
            context_of=lambda ts: self.tasks[ts.key].context,
        )
        scheduler.stream_handlers[protocol.RECALLED] = self._recalled
        scheduler.stream_handlers[protocol.LEAVING] = self._leaving
        scheduler.stream_handlers[protocol.SHOW] = self._shown
        scheduler.periodic_callbacks[self.name] = ticker = PeriodicCallback(self._tick, TICK * 1000)
        ticker.start()
        for address in scheduler.workers:
            self.add_worker(scheduler, address)
        for ts in scheduler.tasks.values():
            self._adopt(ts)
        self.adapter.reschedule(list(scheduler.queued))
        self.wake()

    # Dask's events. None of these methods may cause a transition, so they leave the decisions to `act`, by calling
    # `wake`.

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: list[Key], **_: Any) -> None:
        """Make a record of each new task, and gather the members of each gang."""
        new = [scheduler.tasks[key] for key in tasks if key not in self.tasks]
        formed: dict[str, Gang] = {}
        for ts in sorted(new, key=lambda ts: ts.priority or ()):
            task = self._register(ts, client)
            if ts.annotations and (settings := ts.annotations.get(protocol.GANG)):
                task.gang = formed.setdefault(settings["epoch"], Gang(**settings))
                task.gang.members.append(task)
        for gang in formed.values():
            gang.members.sort(key=lambda task: task.key[1])  # type: ignore[index]
            addresses = ((task.annotations or {}).get(protocol.MEMBER_ADDRESS) for task in gang.members)
            gang.addresses = tuple(filter(None, addresses))

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "processing":
            return
        try:
            self._follow(self.scheduler.tasks[key], finish, details)
        except Exception:  # Dask's own log, where this would go, is silenced on our clusters.
            logger.exception("The contexts lost track of %s between %s and %s", key, start, finish)
        self.wake()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.watchdog.joined(worker)
        self.handshakes.worker_joined(worker)
        if worker not in self.state.workers and self.adapter.started(worker):
            joining = self.adapter.worker(worker)
            joining.excluded = self._excludes(worker)
            events.worker_joined(self.state, joining)
            self.wake()

    def reconsider(self, address: str) -> None:
        """Let a worker into the contexts or exclude it, after a change in its handshakes."""
        if worker := self.state.workers.get(address):
            events.worker_excluded(self.state, worker, self._excludes(address))
            self.wake()

    def _excludes(self, address: str) -> bool:
        return address in self.adapter.without_plugin or self.handshakes.excludes(address)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._change(worker, "gone", "died")

    def log_event(self, topic: str, msg: Any) -> None:
        action = msg.get("action") if isinstance(msg, dict) else None
        if action == "remove-worker" and topic == "all":  # Only here does Dask say why, and what the worker ran.
            steps = (self.tasks[key].step for key in msg["processing-tasks"] if key in self.tasks)
            self.watchdog.left(msg["worker"], msg["expected"], filter(None, steps))
            self.handshakes.worker_left(msg["worker"])
            self.adapter.without_plugin.discard(msg["worker"])
        elif action == "worker-status-change" and topic in self.scheduler.workers:
            if topic not in self.state.workers:  # It has started, or its retirement was called off.
                self.add_worker(self.scheduler, topic)
            elif msg["status"] in STATUSES:
                self._change(topic, *STATUSES[msg["status"]])

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        lifecycle.client_left(self.state, client)
        self.handshakes.client_left(client)
        self.owners.client_left(client)
        self.wake()

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[WorkerState]) -> list[WorkerState]:
        holders = gangs.holders(self.state)
        return [ws for ws in workers if ws.address not in holders]

    def _register(self, ts: TaskState, client: str) -> TaskRecord:
        state, annotations = self.state, ts.annotations or {}
        task = self.tasks[ts.key] = TaskRecord(ts.key, state.default, ts.prefix.name, client, annotations=annotations)
        task.number = next(state.numbers)
        if annotations:
            self.owners.add(task)
            try:
                if protocol.SUBMITTED_IN in annotations:
                    task.context = lifecycle.find(state, annotations[protocol.SUBMITTED_IN], closed=True)
                else:  # A collection remembers the context in which it was built, which may no longer exist.
                    task.context = state.contexts.get(annotations.get(protocol.CONTEXT, ""), state.default)
                if device := annotations.get(protocol.DEVICE):
                    feasibility.check_device(state, device)
                task.flops = float(annotations.get(protocol.FLOPS, 0))
            except (TypeError, ValueError) as error:
                self._refused[ts.key] = ContextError(str(error))
        return task

    def _adopt(self, ts: TaskState) -> None:
        self._register(ts, next((cs.client_key for cs in ts.who_wants or ()), ""))
        if ts.state in ("waiting", "queued"):
            self._follow(ts, "waiting", {})
        elif ts.state in ("no-worker", "processing"):
            self._follow(ts, "no-worker", {})
        if ts.processing_on and (worker := self.state.workers.get(ts.processing_on.address)):
            self.state.occupy(self.tasks[ts.key], worker)
            if ts in ts.processing_on.long_running:
                self._seceded(ts)

    def _follow(self, ts: TaskState, finish: str, details: dict[str, Any]) -> None:
        """Pass one of Dask's transitions to the rules. A ready task arrives here in the state `no-worker`."""
        state, key = self.state, ts.key
        task = self.tasks.get(key) or self._register(ts, "")
        if finish == "waiting":
            events.task_waiting(state, task)
            if key in self._refused:
                state.instructions.append(FailTask(task, self._refused[key]))
        elif finish == "no-worker" and key not in self._refused:
            task.priority, task.inputs = ts.priority or (0,), self.adapter.inputs(ts)
            if task.gang and task.gang.solo:
                task.restrictions = Restrictions(workers=frozenset(task.gang.addresses))
            else:
                task.restrictions = self.adapter.restrictions(
                    ts, (ts.annotations and ts.annotations.get(protocol.DEVICE)) or None
                )
            events.task_ready(state, task)
        elif finish == "memory":
            spans = details.get("startstops", ())
            seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
            if task.step and task.worker:
                self.owners.ran(task, self.watchdog.host(task.worker.address))
            events.task_finished(state, task, seconds, ts.nbytes)
        elif finish == "erred":
            events.task_stopped(state, task, "failed")
        elif finish in ("released", "forgotten"):
            if task.worker and task.worker.address not in self.scheduler.workers:
                # Dask releases a dead worker's tasks before it reports the death.
                self._change(task.worker.address, "gone", "died")
            wanted = finish == "released" and bool(ts.waiters or ts.who_wants)
            events.task_stopped(state, task, "was released", again=wanted)
            if finish == "forgotten":
                self.owners.remove(self.tasks.pop(key))
                self._refused.pop(key, None)

    def _change(self, address: str, status: WorkerStatus, what: str) -> None:
        if worker := self.state.workers.get(address):
            events.worker_changed(self.state, worker, status, what)
            self.wake()

    def _leaving(self, worker: str) -> None:
        if worker in self.state.workers:
            self.state.workers[worker].expiring = True

    def _shown(self, worker: str, key: Key, value: bytes) -> None:
        if (task := self.tasks.get(key)) and task.gang:
            task.gang.shown = bytes(value)

    def _seceded(self, ts: TaskState) -> None:
        self.state.vacate(self.tasks[ts.key])
        self.wake()

    def _recalled(self, worker: str, runs: Iterable[tuple[Key, int]]) -> None:
        tasks = self.scheduler.tasks
        back = [ts for key, run in runs if (ts := tasks.get(key)) and ts.state == "processing" and ts.run_id == run]
        for ts in back:
            events.task_recalled(self.state, self.tasks[ts.key])
        self.adapter.reschedule(back)

    # The rules' instructions to Dask.

    def wake(self) -> None:
        """Have `act` called soon, once for all the events that arrive until then."""
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self.act)

    def act(self) -> None:
        """Run the rules, and carry out their instructions until there are no more."""
        self._awake = False
        state = self.state
        while True:
            if not state.instructions:  # Pending failures go first, so that no task starts which is about to fail.
                decide(state)
            if not state.instructions:
                break
            instructions, state.instructions = state.instructions, []
            starts = []
            for instruction in instructions:
                if isinstance(instruction, StartTask):
                    starts.append((self._prepare(instruction), instruction.worker.address))
                elif isinstance(instruction, NotifyMember):
                    self._notify(instruction)
            self.adapter.start(starts)
            for instruction in instructions:
                if isinstance(instruction, RecallTasks):
                    self._recall(instruction)
                elif isinstance(instruction, FailTask) and self.tasks.get(instruction.task.key) is instruction.task:
                    self.adapter.fail(self._task_state(instruction.task), instruction.error)
        self.changed.set()
        self.changed.clear()

    def _tick(self) -> None:
        self.scheduler.periodic_callbacks[self.name].callback_time = 1000 * tick_seconds(self.state)
        self.watchdog.check()
        obstacles = self.watchdog.obstacles()
        for address, worker in self.state.workers.items():
            worker.silence, worker.blocked_on = self.watchdog.silence(address), obstacles.get(address, "")
        tick(self.state)
        self.act()

    def _task_state(self, task: TaskRecord) -> TaskState:
        return self.scheduler.tasks[task.key]  # type: ignore[index]

    def _prepare(self, instruction: StartTask) -> TaskState:
        """Dask's state of a task that is to start, annotated with the part of the GPU that it may use."""
        ts = self._task_state(instruction.task)
        part = lifecycle.gpu_part(instruction.task.context) if instruction.worker.info.device == "gpu" else None
        if part != (ts.annotations or {}).get(protocol.GPU_PART):  # An earlier start may have left another.
            ts.annotations = {**(ts.annotations or {}), protocol.GPU_PART: part}
        return ts

    def _recall(self, instruction: RecallTasks) -> None:
        runs = [
            (task.key, self._task_state(task).run_id) for task in instruction.tasks if task.worker is instruction.worker
        ]
        self.adapter.tell(instruction.worker.address, op=protocol.RECALL, runs=runs, if_blocked=instruction.if_blocked)

    def _notify(self, instruction: NotifyMember) -> None:
        gang = instruction.task.gang
        assert gang is not None
        rank = gang.ranks[instruction.task]
        details: dict[str, Any] = {}
        if instruction.event == "register":
            team = gang.workers if gang.parallel else gang.workers[rank : rank + 1]
            details = {
                "parallel": gang.parallel,
                "workers": _packed_addresses(gang.workers),
                "threads": sum(worker.info.threads * (worker.slots if gang.parallel else 1) for worker in team),
                "cores": [core for worker in team for core in worker.cores],
            }
        address = gang.workers[rank].address
        self.adapter.tell(address, op=protocol.MEMBER, event=instruction.event, epoch=gang.epoch, rank=rank, **details)
