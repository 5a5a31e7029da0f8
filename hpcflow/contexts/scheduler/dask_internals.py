"""The one module that reaches into the internals of Dask's scheduler.

Dask asks `decide_worker_non_rootish` where a ready task should go, and parks the task in the state `no-worker` if the
answer is None. The adapter answers None until the rules have chosen a worker. A false worker restriction would park a
task too, but Dask's P2P shuffle reads and rewrites restrictions.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import dask
import distributed
from dask.utils import parse_timedelta
from distributed.core import Status, error_message
from distributed.metrics import monotonic
from distributed.scheduler import Scheduler, TaskState, WorkerState, heartbeat_interval
from distributed.shuffle._core import barrier_key
from distributed.system import MEMORY_LIMIT

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.protocol import CONTEXT, SUBMITTED_IN
from hpcflow.contexts.rules.state.records import ANYWHERE, ContextRecord, Restrictions, WorkerInfo, WorkerRecord

STIMULUS = "hpcflow"
WIDELY_SHARED = 4  # An input with this many dependents per worker will be copied everywhere, so placement ignores it.
SUPPORTED = "2026.7.1 up to 2026.11"  # These are versions of distributed.

HEARTBEATS_A_SECOND = 35  # Dask's own limit, 200, would take a twentieth of the scheduler's time.
LONGEST_HEARTBEAT = 30.0  # In seconds, unless Dask's own interval is longer.


@cache
def heartbeat_seconds(workers: int) -> float:
    """The time between a worker's heartbeats, in a cluster of so many."""
    return max(heartbeat_interval(workers), min(workers / HEARTBEATS_A_SECOND, LONGEST_HEARTBEAT))


def check_internals(scheduler: Scheduler) -> None:
    """Refuse a scheduler that lacks something which the adapter replaces, since Dask would ignore the replacement."""
    attributes = {
        "Scheduler": (
            scheduler,
            "is_rootish",
            "decide_worker_non_rootish",
            "bulk_schedule_unrunnable_after_adding_worker",
            "adaptive_target",
            "_check_unrunnable_task_timeouts",
            "check_idle",
            "unrunnable",
            "validate",
            "_workers_added_total",
        ),
        "WorkStealing": (scheduler.extensions.get("stealing"), "put_key_in_stealable"),
        "ShuffleSchedulerPlugin": (scheduler.plugins.get("shuffle"), "_calculate_worker_for"),
    }
    entries = {
        "handlers": ("adaptive_target", "heartbeat_worker"),
        "stream_handlers": ("long-running", "update-graph"),
        "periodic_callbacks": ("idle-timeout",),
    }
    missing = [
        f"{kind}.{name}"
        for kind, (owner, *names) in attributes.items()
        for name in names
        if owner is not None and not hasattr(owner, str(name))
    ]
    missing += [
        f"Scheduler.{table}[{key!r}]"
        for table, keys in entries.items()
        for key in keys
        if key not in getattr(scheduler, table, ())
    ]
    if missing:
        raise ContextError(
            f"The scheduler runs distributed {distributed.__version__}, which has no {', '.join(missing)}. "
            f"hpcflow supports distributed {SUPPORTED}: install one of those where the scheduler runs."
        )


class DaskAdapter:
    """Reads Dask's state for the rules, and makes Dask start, fail and reschedule tasks."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._chosen: dict[TaskState, WorkerState] = {}
        self.adaptive = False  # Whether anything has asked how far to scale the cluster.
        self.without_plugin: set[str] = set()  # These workers lack our plugin so far, and would fail on its messages.
        self._graphs: set[asyncio.Future[None]] = set()

    def take_over(
        self,
        *,
        target: Callable[[float], int],
        stranded: Callable[[TaskState], bool],
        dormant: Callable[[], bool],
        seceded: Callable[[TaskState], None],
        context_of: Callable[[TaskState], ContextRecord],
    ) -> None:
        """Replace Dask's placement, so that from now on only `start` starts a task.

        Dask would take all parked tasks for unrunnable, so it asks the rules instead. `target` gives the number of
        workers for adaptive scaling. `stranded` says whether a task has no possible worker, and `dormant` whether all
        parked tasks are in paused contexts.
        """
        scheduler: Any = self.scheduler
        scheduler.is_rootish = lambda ts: False
        scheduler.decide_worker_non_rootish = self._chosen.get
        scheduler.bulk_schedule_unrunnable_after_adding_worker = lambda ws: {}
        if stealing := scheduler.extensions.get("stealing"):
            stealing.put_key_in_stealable = lambda ts: None
            for ts in list(stealing.key_stealable):
                stealing.remove_key_from_stealable(ts)
        self._answer_adaptive_target(target)
        self._correct_timeouts(stranded, dormant)
        self._pace_heartbeats()
        self._confine_shuffles(context_of)
        self._follow_graphs(context_of)
        long_running = scheduler.stream_handlers["long-running"]

        def secede(key: Any, **message: Any) -> None:
            long_running(key=key, **message)
            ts = scheduler.tasks.get(key)
            if ts and ts.processing_on and ts in ts.processing_on.long_running:
                seceded(ts)

        scheduler.stream_handlers["long-running"] = secede

    def start(self, placements: Iterable[tuple[TaskState, str]]) -> None:
        """Move parked tasks to `processing`, each on the worker whose address comes with it."""
        workers = self.scheduler.workers
        self._chosen.update((ts, workers[address]) for ts, address in placements)
        validate = self.scheduler.validate
        try:
            # Dask's validation objects to an actor that had to wait, though nothing else does.
            self.scheduler.validate = validate and not any(ts.actor for ts in self._chosen)
            self.scheduler.transitions({ts.key: "processing" for ts in reversed(self._chosen)}, STIMULUS)
        finally:
            self.scheduler.validate = validate
            self._chosen.clear()

    def reschedule(self, tasks: Iterable[TaskState]) -> None:
        self.scheduler.transitions({ts.key: "released" for ts in tasks}, STIMULUS)

    def fail(self, ts: TaskState, error: Exception) -> None:
        message = error_message(error)
        details: dict[str, Any] = {"exception": message["exception"], "traceback": message["traceback"]}
        if ts.state == "waiting":  # Dask has no transition from this state that takes an error.
            ts.exception, ts.traceback, ts.exception_blame = details["exception"], details["traceback"], ts
            self.scheduler.transitions({ts.key: "erred"}, STIMULUS)
        elif ts.state in ("no-worker", "processing"):
            if ts.processing_on:
                details["worker"] = ts.processing_on.address
                self.tell(ts.processing_on.address, op="free-keys", keys=[ts.key], stimulus_id=STIMULUS)
            details |= {"cause": ts.key, "exception_text": repr(error), "traceback_text": ""}
            self.scheduler.transitions(self.scheduler.transition(ts.key, "erred", STIMULUS, **details), STIMULUS)

    def tell(self, address: str, **message: Any) -> None:
        """Send a message that reaches the worker in order with its tasks."""
        if address in self.scheduler.stream_comms and address not in self.without_plugin:
            self.scheduler.worker_send(address, message)

    async def graphs_taken(self) -> None:
        """Wait until the graphs that have arrived have been turned into tasks."""
        if self._graphs:
            await asyncio.wait(self._graphs)

    def restrictions(self, ts: TaskState, device: str | None) -> Restrictions:
        if not (device or ts.worker_restrictions or ts.host_restrictions or ts.resource_restrictions):
            return ANYWHERE
        return Restrictions(
            device,
            frozenset(ts.worker_restrictions or ()),
            frozenset(self.scheduler.coerce_hostname(host) for host in ts.host_restrictions or ()),
            tuple(sorted((ts.resource_restrictions or {}).items())),
            ts.loose_restrictions,
        )

    def inputs(self, ts: TaskState) -> dict[str, int] | None:
        """The bytes of the task's inputs that each worker holds, by address."""
        if not ts.dependencies:
            return None
        held: Counter[str] = Counter()
        widely = WIDELY_SHARED * len(self.scheduler.workers)
        for dependency in ts.dependencies:
            if len(dependency.dependents) < widely:
                for ws in dependency.who_has or ():
                    held[ws.address] += dependency.get_nbytes()
        return held

    def started(self, address: str) -> bool:
        """Whether the worker runs and its device is known. On a host with GPUs, only its plugin can tell the device."""
        ws = self.scheduler.workers[address]
        known = "gpu" not in ws.extra or "hpcflow" in ws.extra or ws.resources.get("GPU")
        return bool(known) and ws.status in (Status.running, Status.paused)

    def never_had_a_worker(self) -> bool:
        return not self.scheduler._workers_added_total

    def worker(self, address: str) -> WorkerRecord:
        ws = self.scheduler.workers[address]
        ours = ws.extra.get("hpcflow", {})
        device = "gpu" if ws.resources.get("GPU") else "cpu"
        memory = ws.memory_limit or MEMORY_LIMIT
        if device == "gpu":
            memory = ours.get("device_memory") or ws.extra.get("gpu", {}).get("memory-total") or memory
        info = WorkerInfo(address, ws.host, device, int(memory), ours.get("threads", 1), ws.server_id)
        domains = tuple(f"{ws.host} {domain}" for domain in ("", *ours.get("domains", ())))
        worker = WorkerRecord(info, ws.nthreads, ws.resources, tuple(ours.get("cores", ())), domains)
        worker.status = "running" if ws.status == Status.running else "paused"
        return worker

    def _answer_adaptive_target(self, target: Callable[[float], int]) -> None:
        scheduler: Any = self.scheduler

        def adaptive_target(target_duration: Any = None) -> int:
            self.adaptive = True
            seconds = parse_timedelta(target_duration or dask.config.get("distributed.adaptive.target-duration"))
            wanted, present = target(seconds), len(scheduler.workers)
            if sum(ws.nbytes for ws in scheduler.workers.values()) > 0.6 * (scheduler.total_memory or math.inf):
                wanted = max(wanted, 2 * present)
            return wanted if wanted >= present else max(wanted, present - len(scheduler.workers_to_close()))

        scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = adaptive_target

    def _correct_timeouts(self, stranded: Callable[[TaskState], bool], dormant: Callable[[], bool]) -> None:
        """Show `no-workers-timeout` only the stranded tasks, and `idle-timeout` only those that could run."""
        scheduler: Any = self.scheduler
        check_timeouts = scheduler._check_unrunnable_task_timeouts

        def check_stranded(timestamp: float, **arguments: Any) -> Any:
            parked = scheduler.unrunnable
            overdue = itertools.takewhile(lambda ts: parked[ts] + scheduler.no_workers_timeout < timestamp, parked)
            for ts in [ts for ts in overdue if not stranded(ts)]:
                del parked[ts]
                parked[ts] = monotonic()
            return check_timeouts(timestamp, **arguments)

        def check_idle() -> Any:
            parked = scheduler.unrunnable
            scheduler.unrunnable = {} if dormant() else parked
            try:
                return type(scheduler).check_idle(scheduler)
            finally:
                scheduler.unrunnable = parked

        scheduler._check_unrunnable_task_timeouts = check_stranded
        scheduler.check_idle = scheduler.periodic_callbacks["idle-timeout"].callback = check_idle
        scheduler.handlers["check_idle"] = check_idle

    def _pace_heartbeats(self) -> None:
        """Space out a large cluster's heartbeats, and those of Dask's periodic checks that visit every worker."""
        scheduler = self.scheduler
        heartbeat, callbacks = scheduler.handlers["heartbeat_worker"], scheduler.periodic_callbacks
        slow = [each for name, each in callbacks.items() if name in ("monitor", "stealing") or name.startswith("amm-")]
        usual = {callback: callback.callback_time for callback in slow}

        def paced(**message: Any) -> Any:
            answer, workers = heartbeat(**message), len(scheduler.workers)
            for callback, milliseconds in usual.items():
                callback.callback_time = max(milliseconds, 10 * workers)
            return answer | {"heartbeat-interval": heartbeat_seconds(workers)}

        scheduler.handlers["heartbeat_worker"] = paced

    def _confine_shuffles(self, context_of: Callable[[TaskState], ContextRecord]) -> None:
        """Keep a P2P shuffle in its context. Dask pins its outputs to the workers that its barrier task may use."""
        shuffles: Any = self.scheduler.plugins.get("shuffle")
        if shuffles is None:
            return
        spread = shuffles._calculate_worker_for

        def spread_in_context(spec: Any) -> Any:
            barrier = self.scheduler.tasks[barrier_key(spec.id)]
            own = barrier.worker_restrictions
            barrier.worker_restrictions = own or {worker.address for worker in context_of(barrier).workers}
            try:
                return spread(spec)
            finally:
                barrier.worker_restrictions = own

        shuffles._calculate_worker_for = spread_in_context

    def _follow_graphs(self, context_of: Callable[[TaskState], ContextRecord]) -> None:
        """Track the graphs that are being taken in, and note their context. A task's graph inherits the task's."""
        update_graph = self.scheduler.stream_handlers["update-graph"]

        async def followed(**message: Any) -> None:
            annotations = message["annotations"] = dict(message.get("annotations") or {})
            if CONTEXT in annotations:  # Under this name, the annotations of the graph's layers would override it.
                annotations[SUBMITTED_IN] = annotations.pop(CONTEXT)
            elif submitter := self.scheduler.tasks.get(message["submitting_task"]):
                annotations[SUBMITTED_IN] = context_of(submitter).name
            taken = asyncio.get_running_loop().create_future()
            self._graphs.add(taken)
            try:
                await update_graph(**message)
            finally:
                self._graphs.remove(taken)
                taken.set_result(None)

        self.scheduler.stream_handlers["update-graph"] = followed
