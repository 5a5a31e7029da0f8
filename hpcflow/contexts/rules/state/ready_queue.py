"""A context's ready tasks, kept so that finding a worker's next one does not depend on how many there are."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpcflow.contexts.rules.state.records import ANYWHERE, ContextRecord, Restrictions, TaskRecord, WorkerRecord

Entry = tuple[float, Any, int, TaskRecord]


@dataclass(eq=False)
class Subqueue:
    """A heap of tasks that the same workers may run. Removed tasks stay in it, with a void ticket."""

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
        """Under which workers it is filed; None stands for all."""
        if self.home:
            return [self.home.address]
        restrictions = self.restrictions
        return (
            [*restrictions.workers]
            if restrictions.workers and not (restrictions.hosts or restrictions.loose)
            else [None]
        )


def admits(context: ContextRecord, restrictions: Restrictions, worker: WorkerRecord) -> bool:
    """Whether a task may run on the worker.

    It stays in its context, unless its own `workers=` or `resources=` leave it no worker there.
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
    def __init__(self, context: ContextRecord) -> None:
        self.context = context
        self._subqueue_of: dict[TaskRecord, Subqueue] = {}
        self.subqueues: dict[tuple[str, Restrictions, WorkerRecord | None], Subqueue] = {}
        self.seconds: defaultdict[WorkerRecord, float] = defaultdict(
            float
        )  # expected of the tasks placed on each worker
        self.clients: Counter[str] = Counter()  # how many lanes each has
        self._by_worker: dict[str | None, dict[Subqueue, None]] = {}

    def __iter__(self) -> Iterator[TaskRecord]:
        for subqueue in self.subqueues.values():
            yield from (task for _, _, entry_id, task in subqueue.heap if entry_id == task.entry_id)

    def push(self, task: TaskRecord, client: str, home: WorkerRecord | None, level: float, order: Any) -> bool:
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
        """The first of the tasks that are meant for this worker or for any."""
        context = self.context
        own, shared = self._by_worker.get(worker.address, ()), self._by_worker.get(None, ())
        return _first(
            context, [subqueue for subqueue in (*own, *shared) if admits(context, subqueue.restrictions, worker)]
        )

    def spare_for(self, worker: WorkerRecord) -> TaskRecord | None:
        """For a worker that would idle: the first task that is meant for another, which cannot start it now."""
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
        """Open to all the tasks that were placed on a worker which has left the context."""
        for subqueue in [subqueue for subqueue in self._by_worker.get(worker.address, ()) if subqueue.home is worker]:
            for level, order, entry_id, task in subqueue.heap:
                if entry_id == task.entry_id:
                    self.remove(task)
                    self.push(task, subqueue.client, None, level, order)


_ENTRY_IDS = itertools.count(1)


def _first(context: ContextRecord, subqueues: list[Subqueue]) -> TaskRecord | None:
    if len(subqueues) < 2:
        return subqueues[0].head()[3] if subqueues else None

    def turn(subqueue: Subqueue) -> tuple[float, float, Any, int, TaskRecord]:
        level, order, entry_id, task = subqueue.head()
        return level, context.client_times.get(subqueue.client, 0.0), order, entry_id, task

    return min(map(turn, subqueues))[4]
