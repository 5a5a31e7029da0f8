"""A context's ready queue. Finding a worker's next task takes a time that hardly depends on the number of tasks."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpcflow.contexts.rules.state.records import ANYWHERE, ContextRecord, Restrictions, TaskRecord, WorkerRecord

# The task's priority level, the policy's sort key, the entry's id, and the task.
Entry = tuple[float, Any, int, TaskRecord]


@dataclass(eq=False)
class Subqueue:
    """A heap of one client's tasks that have the same restrictions and the same `home`, where the policy placed them.

    A removed task stays in the heap until it reaches the top. Its `entry_id` then no longer matches the entry's.
    """

    client: str
    restrictions: Restrictions
    home: WorkerRecord | None
    heap: list[Entry] = field(default_factory=list)
    size: int = 0

    def head(self) -> Entry:
        heap = self.heap
        while heap[0][2] != heap[0][3].entry_id:
            heapq.heappop(heap)
        return heap[0]

    def device(self, workers: Mapping[str, WorkerRecord]) -> str | None:
        """The kind of worker that its tasks need, if it matters."""
        named = (workers[address].info.device for address in self.restrictions.workers if address in workers)
        return self.restrictions.device or next(named, "gpu" if "GPU" in dict(self.restrictions.resources) else None)

    @property
    def addresses(self) -> list[str | None]:
        """The workers that look in this subqueue for their tasks. None stands for all."""
        if self.home:
            return [self.home.address]
        restrictions = self.restrictions
        return (
            [*restrictions.workers]
            if restrictions.workers and not (restrictions.hosts or restrictions.loose)
            else [None]
        )


def admits(context: ContextRecord, restrictions: Restrictions, worker: WorkerRecord) -> bool:
    """Whether a task with these restrictions may run on the worker.

    A task stays in its context, unless its own `workers=` or `resources=` leave it no worker there.
    """
    inside = worker in context.workers
    if restrictions is ANYWHERE or (inside and restrictions.met_by(worker)):
        return inside
    if restrictions.loose:
        possible = inside and restrictions.device in (None, worker.info.device)
    else:
        possible = (restrictions.named or bool(restrictions.resources and context.workers)) and restrictions.met_by(
            worker
        )
    return possible and not any(restrictions.met_by(other) for other in context.workers)


class ReadyQueue:
    """The ready tasks of one context, in subqueues that are indexed by the workers that may take from them."""

    def __init__(self, context: ContextRecord) -> None:
        self.context = context
        self._subqueue_of: dict[TaskRecord, Subqueue] = {}
        self.subqueues: dict[tuple[str, Restrictions, WorkerRecord | None], Subqueue] = {}
        # The estimated time of the tasks that are placed on each worker.
        self.seconds: defaultdict[WorkerRecord, float] = defaultdict(float)
        self.clients: Counter[str] = Counter()  # The number of subqueues of each client.
        self._by_worker: dict[str | None, dict[Subqueue, None]] = {}

    def __iter__(self) -> Iterator[TaskRecord]:
        for subqueue in self.subqueues.values():
            yield from (task for _, _, entry_id, task in subqueue.heap if entry_id == task.entry_id)

    def push(self, task: TaskRecord, client: str, home: WorkerRecord | None, level: float, order: Any) -> bool:
        """Add a task, and say whether it is the first of its subqueue."""
        key = client, task.restrictions, home
        if (subqueue := self.subqueues.get(key)) is None:
            subqueue = self.subqueues[key] = Subqueue(*key)
            self.clients[client] += 1
            for address in subqueue.addresses:
                self._by_worker.setdefault(address, {})[subqueue] = None
        self._subqueue_of[task], task.entry_id = subqueue, next(_ENTRY_IDS)
        subqueue.size += 1
        if home:
            self.seconds[home] += task.estimate
        heapq.heappush(subqueue.heap, (level, order, task.entry_id, task))
        return subqueue.size == 1

    def remove(self, task: TaskRecord) -> None:
        if (subqueue := self._subqueue_of.pop(task, None)) is None:
            return
        task.entry_id = 0
        subqueue.size -= 1
        if subqueue.home:
            self.seconds[subqueue.home] -= task.estimate
        if not subqueue.size:
            del self.subqueues[subqueue.client, subqueue.restrictions, subqueue.home]
            self.clients -= Counter([subqueue.client])
            for address in subqueue.addresses:
                del self._by_worker[address][subqueue]
                if not self._by_worker[address]:
                    del self._by_worker[address]
            if subqueue.home and subqueue.home.address not in self._by_worker:
                del self.seconds[subqueue.home]

    def next_for(self, worker: WorkerRecord) -> TaskRecord | None:
        """The first of the tasks that are placed on this worker or on none."""
        context = self.context
        own, shared = self._by_worker.get(worker.address, ()), self._by_worker.get(None, ())
        return _first(
            context, [subqueue for subqueue in (*own, *shared) if admits(context, subqueue.restrictions, worker)]
        )

    def spare_for(self, worker: WorkerRecord) -> TaskRecord | None:
        """A task to steal, for a worker that would otherwise idle: the first of those that are placed on others."""
        context = self.context
        if worker not in context.workers or context.policy.binding:
            return None
        spare = (
            subqueue
            for subqueue in self.subqueues.values()
            if subqueue.home and subqueue.home is not worker and admits(context, subqueue.restrictions, worker)
        )
        return _first(context, list(itertools.islice(spare, 8)))

    def rehome(self, worker: WorkerRecord) -> None:
        """Let any worker take the tasks that were placed on one which has left the context."""
        for subqueue in [subqueue for subqueue in self._by_worker.get(worker.address, ()) if subqueue.home is worker]:
            for level, order, entry_id, task in subqueue.heap:
                if entry_id == task.entry_id:
                    self.remove(task)
                    self.push(task, subqueue.client, None, level, order)


_ENTRY_IDS = itertools.count(1)


def _first(context: ContextRecord, subqueues: list[Subqueue]) -> TaskRecord | None:
    """The first task of these subqueues: by priority, then by its client's time so far, then by the policy."""
    if len(subqueues) < 2:
        return subqueues[0].head()[3] if subqueues else None

    def turn(subqueue: Subqueue) -> tuple[float, float, Any, int, TaskRecord]:
        level, order, entry_id, task = subqueue.head()
        return level, context.client_times.get(subqueue.client, 0.0), order, entry_id, task

    return min(map(turn, subqueues))[4]
