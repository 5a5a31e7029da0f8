"""The board: every context, worker and task, and the bookkeeping as a task moves from state to state."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable

from hpcflow.contexts.errors import PolicyError
from hpcflow.contexts.rules.state.model import (
    ANYWHERE,
    DEFAULT,
    Context,
    Fail,
    Gang,
    Measure,
    Order,
    Recall,
    Resize,
    Start,
    Stretch,
    Task,
    Worker,
)
from hpcflow.contexts.rules.state.policies import Locality, policy_name
from hpcflow.contexts.rules.state.ready_queue import Queue, admits
from hpcflow.contexts.rules.state.settings import Spec

DEPTH = 8  # of nested contexts
UNMEASURED = 0.5  # seconds expected of a kind of task that has not run yet
OVERHEAD = 2e-4  # seconds that a worker spends on any task
LINGER = 0.3  # seconds for which a context still counts as busy, to bridge the gap between two bursts


class Board:
    """What the rules decide piles up in `orders`, for whoever drives the board to carry out."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        spec = Spec(DEFAULT, task_priorities=(-math.inf, math.inf), standing=True)
        self.default = Context(0, spec, Locality(), Queue(), rank=(0,) * DEPTH)
        self.contexts = {DEFAULT: self.default}
        self.closed: dict[str, Context] = {}  # the latest, for their counters
        self.workers: dict[str, Worker] = {}
        self.gangs: dict[Gang, None] = {}  # with a member that is pending or holds a result
        self.ready_gangs: dict[Gang, None] = {}
        self.queued: dict[Context, None] = {}  # contexts with a task in their queue
        self.guests: set[Context] = set()  # those of them with a task that might run outside
        self.stirred: set[Worker] = set()  # workers for which something has changed since the last dispatch
        self.measures: dict[str, Measure] = {}
        self.orders: list[Order] = []
        self.resizes: deque[Resize] = deque(maxlen=500)
        self.numbers = itertools.count(1)
        self.ids = itertools.count(1)
        self.finishing: dict[Context, None] = {}  # to be closed once drained
        self.present: Counter[str] = Counter()  # workers, by device
        self.ceiling: dict[str, float] = {}  # how many the cluster is known to be able to have
        self.unbalanced = False  # the hypervisor should look before the next dispatch
        self.ticked_at = now()

    def submit(self, task: Task) -> None:
        """The task is to be computed, for the first time or again."""
        while task.context.successor:
            task.context = task.context.successor
        task.state, task.number = "waiting", task.number or next(self.numbers)
        task.context.tasks.add(task)
        counters = task.context.counters
        counters.submitted_tasks += 1
        counters.pending_tasks += 1
        counters.pending_flops += task.flops

    def make_ready(self, task: Task) -> None:
        context, counters = task.context, task.context.counters
        if not (counters.ready_tasks or counters.running_tasks):
            self._wake(context)
        task.state = "ready"
        counters.ready_tasks += 1
        counters.ready_flops += task.flops
        if task.gang is None or task.gang.solo:
            self.enqueue(task)
        elif all(member.state == "ready" for member in reversed(task.gang.members)):
            self.ready_gangs[task.gang] = None

    def enqueue(self, task: Task) -> None:
        context, policy = task.context, task.context.policy
        if context.fault:
            self.orders.append(Fail(task, context.fault))
            return
        client = task.client if policy.fair else ""
        if client not in context.queue.clients:
            self._join(context, client)
        low, high = context.spec.task_priorities
        workers = context.workers
        if task.needs is not ANYWHERE:
            workers = {worker for worker in workers if task.needs.met_by(worker)}
        try:
            home = policy.place(task, workers, context.queue.seconds) if workers else None
            if home is not None and home not in workers:
                raise ValueError(f"place() returned {home!r:.80}, which is not one of the workers offered")
            task.estimate = self.estimate(task, home)
            context.queue.push(task, client, home, -min(max(-task.priority[0], low), high), policy.order(task))
        except (Exception, SystemExit) as error:
            self.orders.append(Fail(task, self.condemn(context, error)))
        else:
            self.queued[context] = None
            if task.lane and task.lane.size == 1:  # every worker has already been offered the older lanes
                self.stirred |= context.workers
                if task.needs is not ANYWHERE:
                    self.guests.add(context)
                    self.stirred.update(w for w in self.workers.values() if task.needs.met_by(w))

    def requeue(self, context: Context) -> None:
        """Order and place the context's ready tasks afresh."""
        tasks = sorted(context.queue, key=lambda task: task.ticket)
        for task in tasks:
            self._dequeue(task)
        for task in tasks:
            self.enqueue(task)

    def condemn(self, context: Context, error: BaseException) -> Exception:
        """Fail the context's ready tasks, now and until it gets another policy."""
        context.fault = fault = PolicyError(
            f"The policy {policy_name(context.policy)} of context {context.name!r} failed with {error!r}. "
            "Correct it and set the context's policy again."
        )
        for task in list(context.queue):
            self._dequeue(task)
            self.orders.append(Fail(task, fault))
        return fault

    def estimate(self, task: Task, worker: Worker | None) -> float:
        measure = self.measures.get(task.kind)
        if measure is None:
            return UNMEASURED
        return OVERHEAD + (worker.seconds.get(task.kind, measure.seconds) if worker else measure.seconds)

    def send(self, task: Task, worker: Worker) -> None:
        self.occupy(task, worker)
        self.orders.append(Start(task, worker))

    def occupy(self, task: Task, worker: Worker) -> None:
        """Count a ready task as on its way to the worker, and charge its context the time that it should take."""
        self.withdraw(task)
        task.state, task.worker, task.estimate = "sent", worker, self.estimate(task, worker)
        task.sent_at = self.now()
        if not worker.sent:
            worker.progress_at = task.sent_at
        task.context.advance += task.estimate
        task.context.counters.running_tasks += 1
        task.context.running_on[worker.info.device] += 1
        worker.sent[task] = None
        worker.backlog += task.estimate
        self._charge(task, task.estimate)

    def withdraw(self, task: Task, seconds: float = 0.0) -> None:
        """Take a ready or sent task back to waiting. It has used `seconds` of its worker."""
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
            task.context.advance = task.context.advance - task.estimate if counters.running_tasks else 0.0
            counters.busy_seconds += seconds
            task.context.active_at = self.now()
            task.worker, task.recalling = None, False
        task.state = "waiting"

    def vacate(self, task: Task) -> None:
        """The task no longer takes a slot: it has ended, or has seceded from its worker's threads."""
        if (worker := task.worker) and task in worker.sent:
            del worker.sent[task]
            self.stirred.add(worker)
            worker.backlog = worker.backlog - task.estimate if worker.sent else 0.0
            if not worker.sent:
                worker.stalled = False

    def finish(self, task: Task, seconds: float, nbytes: int = 0) -> None:
        if worker := task.worker:
            measure = self.measures.setdefault(task.kind, Measure(seconds, nbytes))
            measure.seconds += (seconds - measure.seconds) / 2
            measure.nbytes = max(nbytes, measure.nbytes / 2)
            worker.seconds[task.kind] = (worker.seconds.get(task.kind, seconds) + seconds) / 2
            worker.stalled, worker.progress_at = False, self.now()
            for served in task.gang.workers if task.gang and task.gang.parallel else (worker,):
                self._record(served, task.context.name, seconds)
        task.context.counters.finished_tasks += 1
        task.context.counters.finished_flops += task.flops
        self.drop(task, seconds + OVERHEAD)

    def drop(self, task: Task, seconds: float = 0.0) -> None:
        """The task has ended, in whichever way."""
        self.withdraw(task, seconds)
        task.state, task.inputs = "idle", None
        task.context.tasks.remove(task)
        counters = task.context.counters
        counters.pending_tasks -= 1
        counters.pending_flops = counters.pending_flops - task.flops if counters.pending_tasks else 0.0

    def transfer(self, task: Task, heir: Context) -> None:
        """Move a pending task to another context, in the state that it is in."""
        state, worker, inputs, recalling = task.state, task.worker, task.inputs, task.recalling
        self.drop(task)
        task.context, task.inputs = heir, inputs
        self.submit(task)
        if state == "ready":
            self.make_ready(task)
        elif worker:
            self.occupy(task, worker)
            task.recalling = recalling
            if not admits(heir, task.needs, worker):
                self.recall(worker, [task])

    def recall(self, worker: Worker, tasks: Iterable[Task]) -> None:
        """Ask for sent tasks back. Only the worker knows which have not started, so they stay until it answers."""
        wanted = tuple(task for task in tasks if not task.recalling and (task.gang is None or task.gang.solo))
        for task in wanted:
            task.recalling = True
        if wanted:
            self.orders.append(Recall(worker, wanted))

    def assign(self, context: Context, workers: set[Worker], reason: str) -> None:
        """Make these the context's workers. Its descendants lose what it loses."""
        if workers == context.workers:
            return
        before, lost = len(context.workers), context.workers - workers
        self.resizes.append(Resize(self.now(), context.name, before, len(workers), reason))
        for worker in workers ^ context.workers:
            worker.contexts ^= {context}
        self.stirred |= workers
        context.workers = workers
        self.unbalanced = True
        for worker in lost:
            self.recall(
                worker, (t for t in worker.sent if t.context is context and not admits(context, t.needs, worker))
            )
        if context.policy.binding and (context.queue.seconds or not before):
            self.requeue(context)
        else:
            for worker in lost:
                context.queue.rehome(worker)
        for child in self.children(context) if lost else ():
            self.assign(child, child.workers - lost, reason)

    def children(self, context: Context) -> list[Context]:
        return [other for other in self.contexts.values() if other.parent is context]

    def families(self) -> defaultdict[Context, list[Context]]:
        """Every context's children, in one pass."""
        families = defaultdict(list)
        for context in self.contexts.values():
            if context.parent:
                families[context.parent].append(context)
        return families

    def family(self, context: Context) -> list[Context]:
        """The context and its descendants, each after its parent."""
        families = self.families()

        def line(member: Context) -> list[Context]:
            return [member, *(descendant for child in families[member] for descendant in line(child))]

        return line(context)

    def slots(self) -> int:
        """How many tasks a worker runs at once, going by the first."""
        return next((worker.slots for worker in self.workers.values()), 1)

    def occupied_for(self, worker: Worker) -> float:
        """For how long a worker has had no thread for a gang. Other programs' bursts do not count: they take turns."""
        running = list(itertools.islice(worker.sent, worker.slots))
        if len(running) < worker.slots or any(task.gang and task.gang.addresses for task in running):
            return worker.silence
        return max(worker.silence, self.now() - max(worker.progress_at, *(task.sent_at for task in running)))

    def busy(self, context: Context) -> bool:
        counters = context.counters
        return bool(counters.ready_tasks or counters.running_tasks) or self.now() - context.active_at < LINGER

    def clock_at(self, rank: tuple[float, ...]) -> float:
        """Where a newcomer to this rank starts: level with whoever is furthest behind."""
        peers = (context for context in self.contexts.values() if context.rank == rank and self.busy(context))
        return min((peer.clock - peer.advance / peer.weight for peer in peers), default=0.0)

    def _dequeue(self, task: Task) -> None:
        queue = task.context.queue
        queue.remove(task)
        if not queue.lanes:
            self.queued.pop(task.context, None)
            self.guests.discard(task.context)

    def _wake(self, context: Context) -> None:
        """A context earns no credit while it has nothing to run."""
        if not self.busy(context):
            context.clock = self.clock_at(context.rank)
            self.unbalanced = True

    def _join(self, context: Context, client: str) -> None:
        """Nor does a client."""
        clocks = context.client_clocks
        others = [clocks[other] for other in context.queue.clients if other in clocks]
        clocks[client] = max(clocks.get(client, 0.0), min(others, default=max(clocks.values(), default=0.0)))

    def _charge(self, task: Task, seconds: float) -> None:
        context = task.context
        if task.gang and task.gang.parallel:
            seconds *= len(task.gang.workers)
        context.clock += seconds / context.weight
        if task.client in context.client_clocks:
            context.client_clocks[task.client] += seconds

    def _record(self, worker: Worker, context: str, seconds: float) -> None:
        now, served = self.now(), worker.served
        if served and served[-1].context == context and now - seconds - served[-1].stop < 0.1:
            served[-1].stop = now
        else:
            served.append(Stretch(context, now - seconds, now))
