"""Scheduling policies: in which order a context's ready tasks run, and on which of its workers.

A context chooses one by name with its setting `policy`. To add one, subclass `Policy` and enter it in `POLICIES`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol, TypeVar

from hpcflow.contexts.errors import ContextError
from hpcflow.formula import suggest

BANDWIDTH = 200e6  # A rough rate of transfer between two workers, in bytes a second.


class TaskView(Protocol):
    """What a policy may read of a task. `TaskRecord` describes each attribute."""

    key: Hashable
    kind: str
    number: int
    priority: tuple[float, ...]
    flops: float
    inputs: Mapping[str, int] | None
    annotations: Mapping[str, Any] | None


class WorkerView(Protocol):
    """What a policy may read of a worker. `WorkerRecord` describes each attribute."""

    number: int
    slots: int
    backlog: float
    seconds: dict[str, float]

    @property
    def address(self) -> str: ...


W = TypeVar("W", bound=WorkerView)


class Policy:
    """Subclass it for a policy of your own. Its methods run in the scheduler, when a task becomes ready."""

    #: Whether a placed task waits for its worker, even while another is idle.
    binding = True
    #: Whether clients get equal worker time, whatever `order` says of one's tasks against another's.
    fair = False

    def order(self, task: TaskView) -> Any:
        """A sort key. Among tasks of equal priority, the lowest goes first."""
        return task.priority[1:]

    def place(self, task: TaskView, workers: Collection[W], queued: Mapping[W, float]) -> W | None:
        """One of `workers`, or None for the first that is free. `queued` has the seconds already placed on each."""
        return None


class Locality(Policy):
    """Dask's order, on the worker that holds most of the task's inputs unless another would idle."""

    binding = False
    fair = True

    def place(self, task: TaskView, workers: Collection[W], queued: Mapping[W, float]) -> W | None:
        if not (inputs := task.inputs):
            return None
        holders = (worker for worker in workers if worker.address in inputs)
        return max(holders, key=lambda worker: (inputs[worker.address], -worker.backlog), default=None)


class Fifo(Policy):
    """In the order of submission, on the first free worker."""

    binding = False

    def order(self, task: TaskView) -> Any:
        return task.number


class EarliestFinish(Policy):
    """On the worker where the task would end first, by the durations measured on each. Unmeasured kinds go anywhere."""

    def place(self, task: TaskView, workers: Collection[W], queued: Mapping[W, float]) -> W | None:
        measured = [worker.seconds[task.kind] for worker in workers if task.kind in worker.seconds]
        if not measured:
            return None
        hoped = min(measured)  # A worker that has not run one yet is taken to be the fastest, so that it gets tried.
        inputs = task.inputs or {}

        def finish(worker: W) -> tuple[float, int]:
            start = (worker.backlog + queued.get(worker, 0.0)) / worker.slots
            spared = inputs.get(worker.address, 0) / BANDWIDTH
            return start + worker.seconds.get(task.kind, hoped) - spared, worker.number

        return min(workers, key=finish)


POLICIES: dict[str, type[Policy]] = {"dask": Locality, "fifo": Fifo, "earliest_finish": EarliestFinish}


def make_policy(choice: object) -> Policy:
    """The policy that `choice` stands for: a name in `POLICIES`, "module:Class", a class or an instance."""
    if isinstance(choice, str) and ":" not in choice:
        if choice not in POLICIES:
            raise ContextError(f"There is no policy {choice!r}{suggest(choice, POLICIES)}")
        return POLICIES[choice]()
    try:
        found = pkgutil.resolve_name(choice) if isinstance(choice, str) else choice
        policy = found() if isinstance(found, type) and issubclass(found, Policy) else found
    except Exception as error:
        raise ContextError(f"The scheduler could not make the policy {choice!r}: {error!r}.") from None
    if not isinstance(policy, Policy):
        raise ContextError(f"The policy is {choice!r}; expected a name or a subclass of hpcflow.contexts.Policy.")
    return policy


def policy_name(policy: Policy) -> str:
    return next((name for name, kind in POLICIES.items() if type(policy) is kind), type(policy).__name__)
