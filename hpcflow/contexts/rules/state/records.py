"""The rules' records of workers, tasks, gangs and contexts."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from hpcflow.contexts.rules.counters import Counters
from hpcflow.contexts.rules.policies.resizing import RESIZE_POLICIES, ResizePolicy
from hpcflow.contexts.rules.policies.scheduling import Policy
from hpcflow.contexts.rules.state.settings import ContextSpec

DEFAULT = "default"
DEVICES = ("cpu", "gpu")
GPU_SLICE = 8  # A GPU is divided in slices of this many multiprocessors, which every card allows.
NEVER = -math.inf

Precedence = tuple[tuple[float, ...], float]  # A context's rank and virtual time. The lowest goes first.
WorkerStatus = Literal["running", "leaving", "paused", "gone"]


@dataclass(frozen=True)
class WorkerInfo:
    """One worker: a GPU, or a team of `threads` cores, that may use `memory` bytes.

    `id` tells it from a later worker at the same address. Only `workers_of` fills in the last two: `occupied` is the
    seconds for which tasks have taken all its threads, and `held_up` says that it would not answer a question now.
    """

    address: str
    host: str
    device: str = "cpu"
    memory: int = 0
    threads: int = 1
    id: str = ""
    occupied: float = field(default=0.0, compare=False)
    held_up: bool = field(default=False, compare=False)


@dataclass(eq=False)
class WorkerRecord:
    """A worker as the rules see it.

    One that is leaving or `excluded` is in no context, and runs only the tasks that name it.
    """

    info: WorkerInfo
    slots: int = 1  # It runs this many tasks at once.
    resources: Mapping[str, float] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    domains: tuple[str, ...] = ()  # Labels of its host, its NUMA node and its caches.
    number: int = 0  # Workers are numbered in the order in which they joined.
    status: WorkerStatus = "running"
    status_since: float = 0.0
    joined_at: float = 0.0
    expiring: bool = False  # It is near its wall time, and leaves as soon as another worker can take over.
    excluded: bool = False  # It has not passed a client's handshake.
    silence: float = 0.0  # The seconds since its last heartbeat, or 0 if that is no longer than usual.
    blocked_on: str = ""  # What its tasks wait for, if it may be dead or cannot reach a peer.
    sent: dict[TaskRecord, None] = field(default_factory=dict)  # Its running tasks, and then those that wait.
    backlog: float = 0.0  # The estimated seconds of the tasks in `sent`.
    contexts: set[ContextRecord] = field(default_factory=set)  # The contexts that hold it.
    progress_at: float = 0.0  # When it last ended a task, or stopped being idle.
    stalled: bool = False  # Its task is slower than estimated, so nothing is sent ahead.
    gang: Gang | None = None
    # Until the time, it takes only work of this rank or better.
    reserved: tuple[tuple[float, ...], float] = ((), NEVER)  # What the dashboard's timeline shows.
    seconds: dict[str, float] = field(default_factory=dict)  # The duration of each kind of task on this worker.
    served: deque[BusyInterval] = field(default_factory=lambda: deque(maxlen=500))

    @property
    def address(self) -> str:
        return self.info.address

    @property
    def available(self) -> bool:
        return self.status in ("running", "leaving") and self.gang is None and not self.silence


@dataclass
class BusyInterval:
    """A time during which a worker served one context."""

    context: str
    start: float
    stop: float


@dataclass(frozen=True)
class Restrictions:
    """What a task asks of its worker. With `loose`, all but the device are only preferences."""

    device: str | None = None
    workers: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset()
    resources: tuple[tuple[str, float], ...] = ()
    loose: bool = False

    @property
    def named(self) -> bool:
        return bool(self.workers or self.hosts)

    def met_by(self, worker: WorkerRecord) -> bool:
        info = worker.info
        return (
            self.device in (None, info.device)
            and (not self.named or info.address in self.workers or info.host in self.hosts)
            and all(worker.resources.get(name, 0) >= amount for name, amount in self.resources)
        )


ANYWHERE = Restrictions()


@dataclass(eq=False, slots=True)
class TaskRecord:
    """A task as the rules see it. It is "idle" before it is wanted and after it has ended."""

    key: Hashable
    context: ContextRecord
    kind: str = ""  # Tasks of one kind are expected to take equally long.
    client: str = ""
    priority: tuple[float, ...] = (0,)  # Dask's: the lowest goes first. It starts with the user's, negated.
    flops: float = 0.0
    restrictions: Restrictions = ANYWHERE
    annotations: Mapping[str, Any] | None = None
    inputs: Mapping[str, int] | None = None  # The bytes of its inputs that each worker holds, by address.
    number: int = 0  # Tasks are numbered in the order of submission.
    state: Literal["idle", "waiting", "ready", "sent"] = "idle"
    gang: Gang | None = None
    entry_id: int = 0  # Its entry in the ready queue, or 0 if it has none.
    worker: WorkerRecord | None = None
    estimate: float = 0.0  # Its expected duration in seconds.
    sent_at: float = 0.0
    recalling: bool = False  # Its worker has been asked to give it back.
    step: str = ""  # The workflow's step or the job that it belongs to, if any.
    started: bool = False  # It is a gang's member that has been launched, and must never be again.


@dataclass(eq=False)
class Gang:
    """Tasks that start together, each alone on its worker. `epoch` is the gang's unique name.

    Without `addresses`, the rules choose the workers. A `parallel` gang has one member, which takes the cores of all
    the context's workers on one host. With `fewest`, the gang is aborted if it would wait behind long tasks while that
    many workers are free, so that its client can place it again. An `interruptible` gang runs for long, but returns
    soon when it is asked to.
    """

    epoch: str
    size: int
    addresses: tuple[str, ...] = ()
    holds_state: bool = False
    parallel: bool = False
    fewest: int = 0
    interruptible: bool = False
    shown: bytes = b""  # What its first member has left for the client.
    members: list[TaskRecord] = field(default_factory=list)
    workers: tuple[WorkerRecord, ...] = ()
    registered: set[TaskRecord] = field(default_factory=set)  # The members that their workers know of.
    error: Exception | None = None
    deadline: float = math.inf  # The members of an aborted gang must have ended by this time.
    waiting_since: float | None = None  # When its first drain began.
    draining_since: float | None = None
    # While these tasks, which outlasted a drain, still run, the gang's workers take other work.
    blockers: list[TaskRecord] = field(default_factory=list)

    @property
    def context(self) -> ContextRecord:
        return self.members[0].context

    @cached_property
    def ranks(self) -> dict[TaskRecord, int]:
        return {member: rank for rank, member in enumerate(self.members)}

    @property
    def solo(self) -> bool:
        """Whether it is one task on a named worker, which queues like any other task."""
        return len(self.addresses) == 1

    def device(self, workers: Mapping[str, WorkerRecord]) -> str | None:
        return workers[self.addresses[0]].info.device if self.addresses else self.members[0].restrictions.device


@dataclass(eq=False)
class ContextRecord:
    """A context as the rules see it: its settings, its workers and its account of worker time."""

    id: int
    spec: ContextSpec
    policy: Policy
    parent: ContextRecord | None = None
    workers: set[WorkerRecord] = field(default_factory=set)
    counters: Counters = field(default_factory=Counters)
    tasks: set[TaskRecord] = field(default_factory=set)  # Its pending tasks.
    running_on: Counter[str] = field(default_factory=Counter)  # The number of its sent tasks, by device.
    promised: dict[str, float] = field(default_factory=dict)  # The flops that each client has yet to submit.
    owners: list[str] = field(default_factory=list)  # The clients that keep it open, once for each opening.
    gpu_slices: range = range(0)  # The slices that it owns of each of its GPUs.
    paused: bool = False  # It or an ancestor is paused.
    successor: ContextRecord | None = None  # Once it has closed, this context takes its tasks.
    fault: Exception | None = None  # The error of its scheduling policy, if that has failed.
    rank: tuple[float, ...] = ()  # Its ancestors' priorities and then its own, negated. The lowest goes first.
    weight: float = 1.0
    virtual_time: float = 0.0  # Worker time divided by weight, as in fair queuing: the lowest goes next.
    charged_ahead: float = 0.0  # The estimated seconds of its sent tasks, which the virtual time already includes.
    client_times: dict[str, float] = field(default_factory=dict)  # The worker time that each client has had.
    active_at: float = NEVER
    history: DemandHistory = field(default_factory=lambda: DemandHistory())

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def resize_policy(self) -> ResizePolicy:
        """How its children are resized."""
        return RESIZE_POLICIES[self.spec.hypervisor]

    @property
    def precedence(self) -> Precedence:
        return self.rank, self.virtual_time

    def precedence_outside(self, now: float) -> Precedence:
        """Its precedence on a worker that it does not hold.

        A step that has just lost a worker goes first there, so that it can move its state away the sooner.
        """
        return ((), 0.0) if now < self.history.handover_until else self.precedence

    def on(self, device: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers if worker.info.device == device]


@dataclass
class DemandHistory:
    """What the hypervisor remembers of a context's recent demand."""

    waiters: int = 0  # This many callers wait for the context's first worker.
    planned_at: float = NEVER  # When a step last asked for its workers, and could have used any number.
    # By device, the recent peak of demand and its time.
    peaks: dict[str, tuple[float, float]] = field(default_factory=dict)
    # By device, since when it has held workers that are due to another context.
    surplus_since: dict[str, float] = field(default_factory=dict)
    stateful_gangs: dict[Gang, str] = field(default_factory=dict)  # Its gangs that hold state, with their device.
    burst: tuple[int, str] = (0, "cpu")  # The number and the device of the workers that those gangs last took.
    burst_at: float = NEVER
    handover_until: float = NEVER  # Until then, it goes first on the workers that it has lost.
    declined_size: int = 0  # A gang of this size was offered more workers, and left them idle.
    rate_sample: tuple[float, float] = (NEVER, 0.0)  # A time, and the flops that had finished by then.


@dataclass(slots=True)
class TaskStats:
    """The recent duration and result size of one kind of task."""

    seconds: float
    nbytes: float


@dataclass(frozen=True)
class Resize:
    """One change in a context's number of workers, for the dashboard."""

    time: float
    context: str
    before: int
    after: int
    reason: str
