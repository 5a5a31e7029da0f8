"""The scheduler state: every context, worker and task, with the bookkeeping of each task's transitions."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from hpcflow.contexts.errors import PolicyError
from hpcflow.contexts.rules.policies.scheduling import Locality, policy_name
from hpcflow.contexts.rules.state.instructions import FailTask, Instruction, RecallTasks, StartTask
from hpcflow.contexts.rules.state.ready_queue import ReadyQueue, admits
from hpcflow.contexts.rules.state.records import (
    ANYWHERE,
    DEFAULT,
    BusyInterval,
    ContextRecord,
    Gang,
    Resize,
    TaskRecord,
    TaskStats,
    WorkerRecord,
)
from hpcflow.contexts.rules.state.settings import ContextSpec

DEPTH = 8  # Contexts nest at most this deep.
UNMEASURED = 0.5  # A kind of task that has not run yet is expected to take this many seconds.
OVERHEAD = 2e-4  # A worker spends about this many seconds on any task, however short.
LINGER = 0.3  # A context counts as busy for this many seconds after its last task, to cover the gap between bursts.


class SchedulerState:
    """All that the rules know. They append their decisions to `instructions`, for the caller to carry out.

    A task goes from idle through `submit` to waiting, `make_ready` to ready, `send` to sent, and `finish` or `drop`
    back to idle. A dictionary whose values are None serves as an ordered set.
    """

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        spec = ContextSpec(DEFAULT, task_priorities=(-math.inf, math.inf), standing=True)
        self.default = ContextRecord(0, spec, Locality(), rank=(0,) * DEPTH)
        self.contexts = {DEFAULT: self.default}
        self.queues = {self.default: ReadyQueue(self.default)}
        self.closed: dict[str, ContextRecord] = {}  # The latest closed contexts, kept for their counters.
        self.workers: dict[str, WorkerRecord] = {}
        self.gangs: dict[Gang, None] = {}  # These have a member that is pending or holds a result.
        self.ready_gangs: dict[Gang, None] = {}
        self.queued: dict[ContextRecord, None] = {}  # These contexts have a task in their ready queue.
        self.restricted: set[ContextRecord] = set()  # These have a queued task that might run outside them.
        self.dirty_workers: set[WorkerRecord] = set()  # The next dispatch need consider only these workers.
        self.task_stats: dict[str, TaskStats] = {}
        self.instructions: list[Instruction] = []
        self.resizes: deque[Resize] = deque(maxlen=500)
        self.numbers = itertools.count(1)
        self.ids = itertools.count(1)
        self.finishing: dict[ContextRecord, None] = {}  # These close once they have drained.
        self.present: Counter[str] = Counter()  # The number of workers, by device.
        self.ceiling: dict[str, float] = {}  # By device, the most workers that the cluster can have, if that is known.
        self.unbalanced = False  # The hypervisor must run before the next dispatch.
        self.ticked_at = now()

    def submit(self, task: TaskRecord) -> None:
        """Count a task as waiting, when it is to be computed for the first time or again."""
        while task.context.successor:
            task.context = task.context.successor
        task.state, task.number = "waiting", task.number or next(self.numbers)
        task.context.tasks.add(task)
        counters = task.context.counters
        counters.submitted_tasks += 1
        counters.pending_tasks += 1
        counters.pending_flops += task.flops

    def make_ready(self, task: TaskRecord) -> None:
        """The task's inputs are there. It joins the ready queue, or waits for the other members of its gang."""
        context, counters = task.context, task.context.counters
        if not (counters.ready_tasks or counters.running_tasks):
            self._activate(context)
        task.state = "ready"
        counters.ready_tasks += 1
        counters.ready_flops += task.flops
        if task.gang is None or task.gang.solo:
            self.enqueue(task)
        elif all(member.state == "ready" for member in reversed(task.gang.members)):
            self.ready_gangs[task.gang] = None

    def enqueue(self, task: TaskRecord) -> None:
        """Put a ready task in its context's queue, in the order and on the worker that the policy chooses."""
        context, policy, queue = task.context, task.context.policy, self.queues[task.context]
        if context.fault:
            self.instructions.append(FailTask(task, context.fault))
            return
        client = task.client if policy.fair else ""
        if client not in queue.clients:
            self._add_client(context, client)
        low, high = context.spec.task_priorities
        workers = context.workers
        if task.restrictions is not ANYWHERE:
            workers = {worker for worker in workers if task.restrictions.met_by(worker)}
        try:
            home = policy.place(task, workers, queue.seconds) if workers else None
            if home is not None and home not in workers:
                raise ValueError(f"place() returned {home!r:.80}, which is not one of the workers offered")
            task.estimate = self.estimate(task, home)
            first = queue.push(task, client, home, -min(max(-task.priority[0], low), high), policy.order(task))
        except (Exception, SystemExit) as error:
            self.instructions.append(FailTask(task, self.fail_policy(context, error)))
        else:
            self.queued[context] = None
            if first:  # The workers have already been offered the older subqueues.
                self.dirty_workers |= context.workers
                if task.restrictions is not ANYWHERE:
                    self.restricted.add(context)
                    self.dirty_workers.update(w for w in self.workers.values() if task.restrictions.met_by(w))

    def requeue(self, context: ContextRecord) -> None:
        """Order and place the context's ready tasks afresh."""
        tasks = sorted(self.queues[context], key=lambda task: task.entry_id)
        for task in tasks:
            self._dequeue(task)
        for task in tasks:
            self.enqueue(task)

    def fail_policy(self, context: ContextRecord, error: BaseException) -> Exception:
        """The context's policy has raised. Its ready tasks fail, now and until it gets another policy."""
        context.fault = fault = PolicyError(
            f"The policy {policy_name(context.policy)} of context {context.name!r} failed with {error!r}. "
            "Correct it and set the context's policy again."
        )
        for task in list(self.queues[context]):
            self._dequeue(task)
            self.instructions.append(FailTask(task, fault))
        return fault

    def estimate(self, task: TaskRecord, worker: WorkerRecord | None) -> float:
        """The seconds that the task should take, on this worker if one is given."""
        stats = self.task_stats.get(task.kind)
        if stats is None:
            return UNMEASURED
        return OVERHEAD + (worker.seconds.get(task.kind, stats.seconds) if worker else stats.seconds)

    def send(self, task: TaskRecord, worker: WorkerRecord) -> None:
        self.occupy(task, worker)
        self.instructions.append(StartTask(task, worker))

    def occupy(self, task: TaskRecord, worker: WorkerRecord) -> None:
        """Count a ready task as sent to the worker, and charge its context the estimated time."""
        self.withdraw(task)
        task.state, task.worker, task.estimate = "sent", worker, self.estimate(task, worker)
        task.sent_at = self.now()
        if not worker.sent:
            worker.progress_at = task.sent_at
        task.context.charged_ahead += task.estimate
        task.context.counters.running_tasks += 1
        task.context.running_on[worker.info.device] += 1
        worker.sent[task] = None
        worker.backlog += task.estimate
        self._charge(task, task.estimate)

    def withdraw(self, task: TaskRecord, seconds: float = 0.0) -> None:
        """Take a ready or sent task back to waiting, and charge the `seconds` that it used in place of the estimate."""
        counters = task.context.counters
        if task.state == "ready":
            self._dequeue(task)
            if task.gang:
                self.ready_gangs.pop(task.gang, None)
            counters.ready_tasks -= 1
            counters.ready_flops = counters.ready_flops - task.flops if counters.ready_tasks else 0.0
        elif task.worker:
            task.context.running_on[task.worker.info.device] -= 1
            self.vacate(task)
            self._charge(task, seconds - task.estimate)
            counters.running_tasks -= 1
            task.context.charged_ahead = task.context.charged_ahead - task.estimate if counters.running_tasks else 0.0
            counters.busy_seconds += seconds
            task.context.active_at = self.now()
            task.worker, task.recalling = None, False
        task.state = "waiting"

    def vacate(self, task: TaskRecord) -> None:
        """The task no longer takes a slot: it has ended, or has seceded from its worker's threads."""
        if (worker := task.worker) and task in worker.sent:
            del worker.sent[task]
            self.dirty_workers.add(worker)
            worker.backlog = worker.backlog - task.estimate if worker.sent else 0.0
            if not worker.sent:
                worker.stalled = False

    def finish(self, task: TaskRecord, seconds: float, nbytes: int = 0) -> None:
        """The task has given its result. Learn its duration and size, and count it."""
        if worker := task.worker:
            stats = self.task_stats.setdefault(task.kind, TaskStats(seconds, nbytes))
            stats.seconds += (seconds - stats.seconds) / 2
            stats.nbytes = max(nbytes, stats.nbytes / 2)
            worker.seconds[task.kind] = (worker.seconds.get(task.kind, seconds) + seconds) / 2
            worker.stalled, worker.progress_at = False, self.now()
            for served in task.gang.workers if task.gang and task.gang.parallel else (worker,):
                self._record(served, task.context.name, seconds)
        task.context.counters.finished_tasks += 1
        task.context.counters.finished_flops += task.flops
        self.drop(task, seconds + OVERHEAD)

    def drop(self, task: TaskRecord, seconds: float = 0.0) -> None:
        """The task has ended, in whichever way."""
        self.withdraw(task, seconds)
        task.state, task.inputs = "idle", None
        task.context.tasks.remove(task)
        counters = task.context.counters
        counters.pending_tasks -= 1
        counters.pending_flops = counters.pending_flops - task.flops if counters.pending_tasks else 0.0

    def transfer(self, task: TaskRecord, successor: ContextRecord) -> None:
        """Move a pending task to another context, in the state that it is in."""
        state, worker, inputs, recalling = task.state, task.worker, task.inputs, task.recalling
        self.drop(task)
        task.context, task.inputs = successor, inputs
        self.submit(task)
        if state == "ready":
            self.make_ready(task)
        elif worker:
            self.occupy(task, worker)
            task.recalling = recalling
            if not admits(successor, task.restrictions, worker):
                self.recall(worker, [task])

    def recall(self, worker: WorkerRecord, tasks: Iterable[TaskRecord]) -> None:
        """Ask for sent tasks back. Only the worker knows which have not started, so they stay until it answers."""
        wanted = tuple(task for task in tasks if not task.recalling and (task.gang is None or task.gang.solo))
        for task in wanted:
            task.recalling = True
        if wanted:
            self.instructions.append(RecallTasks(worker, wanted))

    def assign(self, context: ContextRecord, workers: set[WorkerRecord], reason: str) -> None:
        """Make these the context's workers. Its descendants lose what it loses."""
        if workers == context.workers:
            return
        before, lost = len(context.workers), context.workers - workers
        self.resizes.append(Resize(self.now(), context.name, before, len(workers), reason))
        for worker in workers ^ context.workers:
            worker.contexts ^= {context}
        self.dirty_workers |= workers
        context.workers = workers
        self.unbalanced = True
        for worker in lost:
            self.recall(
                worker, (t for t in worker.sent if t.context is context and not admits(context, t.restrictions, worker))
            )
        if context.policy.binding and (self.queues[context].seconds or not before):
            self.requeue(context)
        else:
            for worker in lost:
                self.queues[context].rehome(worker)
        for child in self.children(context) if lost else ():
            self.assign(child, child.workers - lost, reason)

    def children(self, context: ContextRecord) -> list[ContextRecord]:
        return [other for other in self.contexts.values() if other.parent is context]

    def families(self) -> defaultdict[ContextRecord, list[ContextRecord]]:
        """Every context's children, in one pass."""
        families = defaultdict(list)
        for context in self.contexts.values():
            if context.parent:
                families[context.parent].append(context)
        return families

    def family(self, context: ContextRecord) -> list[ContextRecord]:
        """The context and its descendants, each after its parent."""
        families = self.families()

        def lineage(member: ContextRecord) -> list[ContextRecord]:
            return [member, *(descendant for child in families[member] for descendant in lineage(child))]

        return lineage(context)

    def slots(self) -> int:
        """How many tasks a worker runs at once, going by the first."""
        return next((worker.slots for worker in self.workers.values()), 1)

    def occupied_for(self, worker: WorkerRecord) -> float:
        """The seconds for which a worker has had no free thread for a gang.

        The bursts of other programs do not count, because gangs take turns.
        """
        running = list(itertools.islice(worker.sent, worker.slots))
        if len(running) < worker.slots or any(task.gang and task.gang.addresses for task in running):
            return worker.silence
        return max(worker.silence, self.now() - max(worker.progress_at, *(task.sent_at for task in running)))

    def busy(self, context: ContextRecord) -> bool:
        counters = context.counters
        return bool(counters.ready_tasks or counters.running_tasks) or self.now() - context.active_at < LINGER

    def virtual_time_at(self, rank: tuple[float, ...]) -> float:
        """The virtual time at which a context starts in this rank: that of the busy peer which is furthest behind."""
        peers = (context for context in self.contexts.values() if context.rank == rank and self.busy(context))
        return min((peer.virtual_time - peer.charged_ahead / peer.weight for peer in peers), default=0.0)

    def _dequeue(self, task: TaskRecord) -> None:
        queue = self.queues[task.context]
        queue.remove(task)
        if not queue.subqueues:
            self.queued.pop(task.context, None)
            self.restricted.discard(task.context)

    def _activate(self, context: ContextRecord) -> None:
        """A context has work again. It starts level with its peers, as it earns no credit while it is idle."""
        if not self.busy(context):
            context.virtual_time = self.virtual_time_at(context.rank)
            self.unbalanced = True

    def _add_client(self, context: ContextRecord, client: str) -> None:
        """A client has tasks here again. It starts level with the others, as it earns no credit while idle."""
        times = context.client_times
        others = [times[other] for other in self.queues[context].clients if other in times]
        times[client] = max(times.get(client, 0.0), min(others, default=max(times.values(), default=0.0)))

    def _charge(self, task: TaskRecord, seconds: float) -> None:
        context = task.context
        if task.gang and task.gang.parallel:
            seconds *= len(task.gang.workers)
        context.virtual_time += seconds / context.weight
        if task.client in context.client_times:
            context.client_times[task.client] += seconds

    def _record(self, worker: WorkerRecord, context: str, seconds: float) -> None:
        """Add the last `seconds` to the worker's timeline on the dashboard."""
        now, served = self.now(), worker.served
        if served and served[-1].context == context and now - seconds - served[-1].stop < 0.1:
            served[-1].stop = now
        else:
            served.append(BusyInterval(context, now - seconds, now))
