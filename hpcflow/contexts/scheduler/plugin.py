"""The scheduler plugin: it tells the board what Dask does, and has Dask do what the board decides."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Hashable, Iterable
from typing import Any

from dask.typing import Key
from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.scheduler import Scheduler, TaskState, WorkerState
from tornado.ioloop import PeriodicCallback

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules import feasibility, lifecycle
from hpcflow.contexts.rules.decision_round import TICK, decide, tick
from hpcflow.contexts.rules.dispatch import events, gangs
from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import Fail, Gang, Needs, Recall, Start, Status, Task, Tell
from hpcflow.contexts.scheduler.dask_internals import Bridge
from hpcflow.contexts.scheduler.handshake import Admission
from hpcflow.contexts.scheduler.task_owners import Owners
from hpcflow.contexts.scheduler.watchdog import Watchdog
from hpcflow.contexts.work_status import Supply

logger = logging.getLogger(__name__)

STATUSES: dict[str, tuple[Status, str]] = {
    "running": ("running", "resumed"),
    "paused": ("paused", "paused"),
    "closing_gracefully": ("gone", "was retired"),
    "closing": ("gone", "closed"),
}


class ContextsPlugin(SchedulerPlugin):
    name = protocol.PLUGIN

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.board = Board()
        self.bridge = Bridge(scheduler)
        self.watchdog = Watchdog(scheduler)
        self.admission = Admission(scheduler, self.watchdog, self.reconsider)
        self.owners = Owners()
        self.supply: Supply | None = None  # as whatever scales the cluster says, if it is ours
        self.tasks: dict[Hashable, Task] = {}
        self.changed = asyncio.Event()  # pulsed after each round of decisions
        self._refused: dict[Hashable, ContextError] = {}
        self._loop = asyncio.get_running_loop()
        self._awake = False

    def attach(self) -> None:
        """Take charge, of the workers and tasks that are already there too."""
        scheduler, board = self.scheduler, self.board
        scheduler.add_plugin(self, name=self.name)
        self.bridge.take_over(
            target=lambda seconds: demand.cluster_target(board, seconds),
            stranded=lambda ts: demand.stranded(board, self.tasks[ts.key]),
            dormant=lambda: all(c.paused or not c.counters.ready_tasks for c in board.contexts.values()),
            seceded=self._seceded,
            context_of=lambda ts: self.tasks[ts.key].context,
        )
        scheduler.stream_handlers[protocol.RECALLED] = self._recalled
        scheduler.stream_handlers[protocol.LEAVING] = self._leaving
        scheduler.periodic_callbacks[self.name] = ticker = PeriodicCallback(self._tick, TICK * 1000)
        ticker.start()
        for address in scheduler.workers:
            self.add_worker(scheduler, address)
        for ts in scheduler.tasks.values():
            self._adopt(ts)
        self.bridge.reschedule(list(scheduler.queued))
        self.wake()

    # What Dask tells the plugin. None of these may cause a transition, so decisions wait for `wake`.

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: list[Key], **_: Any) -> None:
        new = [scheduler.tasks[key] for key in tasks if key not in self.tasks]
        formed: dict[str, Gang] = {}
        for ts in sorted(new, key=lambda ts: ts.priority or ()):
            task = self._register(ts, client)
            if ts.annotations and (settings := ts.annotations.get(protocol.GANG)):
                task.gang = formed.setdefault(settings["epoch"], Gang(**settings))
                task.gang.members.append(task)
        for gang in formed.values():
            gang.members.sort(key=lambda task: task.key[1])  # type: ignore[index]

    def transition(self, key: Key, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish == "processing":
            return
        try:
            self._follow(self.scheduler.tasks[key], finish, details)
        except Exception:  # the scheduler would log it where nobody looks
            logger.exception("The contexts lost track of %s between %s and %s", key, start, finish)
        self.wake()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.watchdog.joined(worker)
        self.admission.worker_joined(worker)
        if worker not in self.board.workers and self.bridge.started(worker):
            joining = self.bridge.worker(worker)
            joining.barred = self._bars(worker)
            events.worker_joined(self.board, joining)
            self.wake()

    def reconsider(self, address: str) -> None:
        """Let a worker into the contexts or keep it out, as its handshakes now stand."""
        if worker := self.board.workers.get(address):
            events.worker_barred(self.board, worker, self._bars(address))
            self.wake()

    def _bars(self, address: str) -> bool:
        return address in self.bridge.unequipped or self.admission.bars(address)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self._change(worker, "gone", "died")

    def log_event(self, topic: str, msg: Any) -> None:
        action = msg.get("action") if isinstance(msg, dict) else None
        if action == "remove-worker" and topic == "all":  # Only here does Dask say why, and what the worker ran.
            steps = (self.tasks[key].step for key in msg["processing-tasks"] if key in self.tasks)
            self.watchdog.left(msg["worker"], msg["expected"], filter(None, steps))
            self.admission.worker_left(msg["worker"])
            self.bridge.unequipped.discard(msg["worker"])
        elif action == "worker-status-change" and topic in self.scheduler.workers:
            if topic not in self.board.workers:  # it has started, or its retirement was called off
                self.add_worker(self.scheduler, topic)
            elif msg["status"] in STATUSES:
                self._change(topic, *STATUSES[msg["status"]])

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        lifecycle.client_left(self.board, client)
        self.admission.client_left(client)
        self.owners.client_left(client)
        self.wake()

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[WorkerState]) -> list[WorkerState]:
        holders = gangs.holders(self.board)
        return [ws for ws in workers if ws.address not in holders]

    def _register(self, ts: TaskState, client: str) -> Task:
        board, annotations = self.board, ts.annotations or {}
        task = self.tasks[ts.key] = Task(ts.key, board.default, ts.prefix.name, client, annotations=annotations)
        task.number = next(board.numbers)
        if annotations:
            self.owners.add(task)
            try:
                if protocol.SUBMITTED_IN in annotations:
                    task.context = lifecycle.find(board, annotations[protocol.SUBMITTED_IN], closed=True)
                else:  # a collection remembers where it was built, perhaps long ago or on another cluster
                    task.context = board.contexts.get(annotations.get(protocol.CONTEXT, ""), board.default)
                if device := annotations.get(protocol.DEVICE):
                    feasibility.check_device(board, device)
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
        if ts.processing_on and (worker := self.board.workers.get(ts.processing_on.address)):
            self.board.occupy(self.tasks[ts.key], worker)
            if ts in ts.processing_on.long_running:
                self._seceded(ts)

    def _follow(self, ts: TaskState, state: str, details: dict[str, Any]) -> None:
        board, key = self.board, ts.key
        task = self.tasks.get(key) or self._register(ts, "")
        if state == "waiting":
            events.task_waiting(board, task)
            if key in self._refused:
                board.orders.append(Fail(task, self._refused[key]))
        elif state == "no-worker" and key not in self._refused:
            task.priority, task.inputs = ts.priority or (0,), self.bridge.inputs(ts)
            if task.gang and task.gang.solo:
                task.needs = Needs(workers=frozenset(task.gang.addresses))
            else:
                task.needs = self.bridge.needs(ts, (ts.annotations and ts.annotations.get(protocol.DEVICE)) or None)
            events.task_ready(board, task)
        elif state == "memory":
            spans = details.get("startstops", ())
            seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
            if task.step and task.worker:
                self.owners.ran(task, self.watchdog.host(task.worker.address))
            events.task_finished(board, task, seconds, ts.nbytes)
        elif state == "erred":
            events.task_stopped(board, task, "failed")
        elif state in ("released", "forgotten"):
            if task.worker and task.worker.address not in self.scheduler.workers:
                self._change(task.worker.address, "gone", "died")  # Dask releases its tasks before it says so
            wanted = state == "released" and bool(ts.waiters or ts.who_wants)
            events.task_stopped(board, task, "was released", again=wanted)
            if state == "forgotten":
                self.owners.remove(self.tasks.pop(key))
                self._refused.pop(key, None)

    def _change(self, address: str, status: Status, what: str) -> None:
        if worker := self.board.workers.get(address):
            events.worker_changed(self.board, worker, status, what)
            self.wake()

    def _leaving(self, worker: str) -> None:
        if worker in self.board.workers:
            self.board.workers[worker].expiring = True

    def _seceded(self, ts: TaskState) -> None:
        self.board.vacate(self.tasks[ts.key])
        self.wake()

    def _recalled(self, worker: str, runs: Iterable[tuple[Key, int]]) -> None:
        tasks = self.scheduler.tasks
        back = [ts for key, run in runs if (ts := tasks.get(key)) and ts.state == "processing" and ts.run_id == run]
        for ts in back:
            events.task_recalled(self.board, self.tasks[ts.key])
        self.bridge.reschedule(back)

    # What the plugin tells Dask.

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._loop.call_soon(self.act)

    def act(self) -> None:
        """Decide, and carry the decisions out."""
        self._awake = False
        board = self.board
        while True:
            if not board.orders:  # failures go first, so that nothing is started which is about to fail
                decide(board)
            if not board.orders:
                break
            orders, board.orders = board.orders, []
            starts = []
            for order in orders:
                if isinstance(order, Start):
                    starts.append((self._prepare(order), order.worker.address))
                elif isinstance(order, Tell):
                    self._tell(order)
            self.bridge.start(starts)
            for order in orders:
                if isinstance(order, Recall):
                    self._recall(order)
                elif isinstance(order, Fail) and self.tasks.get(order.task.key) is order.task:
                    self.bridge.fail(self._state(order.task), order.error)
        self.changed.set()
        self.changed.clear()

    def _tick(self) -> None:
        self.watchdog.look()
        obstacles = self.watchdog.obstacles()
        for address, worker in self.board.workers.items():
            worker.silence, worker.obstacle = self.watchdog.silence(address), obstacles.get(address, "")
        tick(self.board)
        self.act()

    def _state(self, task: Task) -> TaskState:
        return self.scheduler.tasks[task.key]  # type: ignore[index]

    def _prepare(self, order: Start) -> TaskState:
        ts = self._state(order.task)
        part = lifecycle.gpu_part(order.task.context) if order.worker.info.device == "gpu" else None
        if part != (ts.annotations or {}).get(protocol.GPU_PART):  # as it may be from an earlier start
            ts.annotations = {**(ts.annotations or {}), protocol.GPU_PART: part}
        return ts

    def _recall(self, order: Recall) -> None:
        runs = [(task.key, self._state(task).run_id) for task in order.tasks if task.worker is order.worker]
        self.bridge.tell(order.worker.address, op=protocol.RECALL, runs=runs, if_blocked=order.if_blocked)

    def _tell(self, order: Tell) -> None:
        gang = order.task.gang
        assert gang is not None
        rank = gang.members.index(order.task)
        details: dict[str, Any] = {}
        if order.news == "enlist":
            team = gang.workers if gang.parallel else gang.workers[rank : rank + 1]
            details = {
                "parallel": gang.parallel,
                "workers": [worker.address for worker in gang.workers],
                "threads": sum(worker.info.threads * (worker.slots if gang.parallel else 1) for worker in team),
                "cores": [core for worker in team for core in worker.cores],
            }
        address = gang.workers[rank].address
        self.bridge.tell(address, op=protocol.MEMBER, news=order.news, epoch=gang.epoch, rank=rank, **details)
