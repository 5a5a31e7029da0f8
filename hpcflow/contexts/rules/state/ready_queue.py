"""A context's ready tasks, kept so that finding a worker's next one does not depend on how many there are."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from hpcflow.contexts.rules.state.model import ANYWHERE, Context, Needs, Task, Worker

Entry = tuple[float, Any, int, Task]


@dataclass(eq=False)
class Lane:
    """A heap of tasks that the same workers may run. Removed tasks stay in it, with a void ticket."""

    client: str
    needs: Needs
    home: Worker | None
    heap: list[Entry] = field(default_factory=list)
    size: int = 0

    def head(self) -> Entry:
        heap = self.heap
        while heap[0][2] != heap[0][3].ticket:
            heapq.heappop(heap)
        return heap[0]

    def device(self, workers: Mapping[str, Worker]) -> str | None:
        """The kind of worker that its tasks need, if it matters."""
        named = (workers[address].info.device for address in self.needs.workers if address in workers)
        return self.needs.device or next(named, "gpu" if "GPU" in dict(self.needs.resources) else None)

    @property
    def addresses(self) -> list[str | None]:
        """Under which workers it is filed; None stands for all."""
        if self.home:
            return [self.home.address]
        needs = self.needs
        return [*needs.workers] if needs.workers and not (needs.hosts or needs.loose) else [None]


def admits(context: Context, needs: Needs, worker: Worker) -> bool:
    """Whether a task may run on the worker.

    It stays in its context, unless its own `workers=` or `resources=` leave it no worker there.
    """
    inside = worker in context.workers
    if needs is ANYWHERE or (inside and needs.met_by(worker)):
        return inside
    if needs.loose:
        possible = inside and needs.device in (None, worker.info.device)
    else:
        possible = (needs.named or bool(needs.resources and context.workers)) and needs.met_by(worker)
    return possible and not any(needs.met_by(other) for other in context.workers)


class Queue:
    def __init__(self) -> None:
        self.lanes: dict[tuple[str, Needs, Worker | None], Lane] = {}
        self.seconds: defaultdict[Worker, float] = defaultdict(float)  # expected of the tasks placed on each worker
        self.clients: Counter[str] = Counter()  # how many lanes each has
        self._filed: dict[str | None, dict[Lane, None]] = {}

    def __iter__(self) -> Iterator[Task]:
        for lane in self.lanes.values():
            yield from (task for _, _, ticket, task in lane.heap if ticket == task.ticket)

    def push(self, task: Task, client: str, home: Worker | None, level: float, order: Any) -> None:
        key = client, task.needs, home
        if (lane := self.lanes.get(key)) is None:
            lane = self.lanes[key] = Lane(*key)
            self.clients[client] += 1
            for address in lane.addresses:
                self._filed.setdefault(address, {})[lane] = None
        task.lane, task.ticket = lane, next(_TICKETS)
        lane.size += 1
        if home:
            self.seconds[home] += task.estimate
        heapq.heappush(lane.heap, (level, order, task.ticket, task))

    def remove(self, task: Task) -> None:
        if (lane := task.lane) is None:
            return
        task.lane, task.ticket = None, 0
        lane.size -= 1
        if lane.home:
            self.seconds[lane.home] -= task.estimate
        if not lane.size:
            del self.lanes[lane.client, lane.needs, lane.home]
            self.clients -= Counter([lane.client])
            for address in lane.addresses:
                del self._filed[address][lane]
                if not self._filed[address]:
                    del self._filed[address]
            if lane.home and lane.home.address not in self._filed:
                del self.seconds[lane.home]

    def next_for(self, context: Context, worker: Worker) -> Task | None:
        """The first of the tasks that are meant for this worker or for any."""
        own, shared = self._filed.get(worker.address, ()), self._filed.get(None, ())
        return _first(context, [lane for lane in (*own, *shared) if admits(context, lane.needs, worker)])

    def spare_for(self, context: Context, worker: Worker) -> Task | None:
        """For a worker that would idle: the first task that is meant for another, which cannot start it now."""
        if worker not in context.workers or context.policy.binding:
            return None
        spare = (
            lane
            for lane in self.lanes.values()
            if lane.home and lane.home is not worker and admits(context, lane.needs, worker)
        )
        return _first(context, list(itertools.islice(spare, 8)))

    def rehome(self, worker: Worker) -> None:
        """Open to all the tasks that were placed on a worker which has left the context."""
        for lane in [lane for lane in self._filed.get(worker.address, ()) if lane.home is worker]:
            for level, order, ticket, task in lane.heap:
                if ticket == task.ticket:
                    self.remove(task)
                    self.push(task, lane.client, None, level, order)


_TICKETS = itertools.count(1)


def _first(context: Context, lanes: list[Lane]) -> Task | None:
    if len(lanes) < 2:
        return lanes[0].head()[3] if lanes else None

    def turn(lane: Lane) -> tuple[float, float, Any, int, Task]:
        level, order, ticket, task = lane.head()
        return level, context.client_clocks.get(lane.client, 0.0), order, ticket, task

    return min(map(turn, lanes))[4]
