"""The plain data that the rules decide on."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hpcflow.contexts.rules.counters import Counters
from hpcflow.contexts.rules.policies.resizing import RESIZE_POLICIES, ResizePolicy
from hpcflow.contexts.rules.policies.scheduling import Policy
from hpcflow.contexts.rules.state.settings import ContextSpec

DEFAULT = "default"
DEVICES = ("cpu", "gpu")
GPU_SLICE = 8  # multiprocessors: a multiple of every card's smallest part
NEVER = -math.inf

Precedence = tuple[tuple[float, ...], float]  # a rank and a clock: the lowest goes first
WorkerStatus = Literal["running", "leaving", "paused", "gone"]


@dataclass(frozen=True)
class WorkerInfo:
    """One worker: a GPU, or a team of `threads` cores, that may use `memory` bytes.

    `id` tells it from a later worker at the same address. In an answer of `workers_of`, tasks have `occupied` all its
    threads for that many seconds, and it may be `held_up`, so that it would not answer a question now.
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
    """A worker as the rules see it."""

    info: WorkerInfo
    slots: int = 1
    resources: Mapping[str, float] = field(default_factory=dict)
    cores: tuple[int, ...] = ()
    domains: tuple[str, ...] = ()  # labels of its host, its NUMA node and its caches
    number: int = 0
    status: WorkerStatus = "running"
    status_since: float = 0.0
    joined_at: float = 0.0
    expiring: bool = False  # near its wall time: it leaves as soon as another worker can take over
    excluded: bool = False  # it has not passed a client's handshake
    silence: float = 0.0  # seconds for which it has not been heard, if that is longer than usual
    blocked_on: str = ""  # what its tasks wait for, if it is silent and not known to be alive, or cannot reach a peer
    sent: dict[TaskRecord, None] = field(default_factory=dict)
    backlog: float = 0.0  # seconds expected of `sent`
    contexts: set[ContextRecord] = field(default_factory=set)  # that hold it
    progress_at: float = 0.0  # when it last ended a task, or stopped being idle
    stalled: bool = False  # what it runs is slower than expected, so nothing is sent ahead
    gang: Gang | None = None
    reserved: tuple[tuple[float, ...], float] = ((), NEVER)  # for work of this rank or better, until this time
    seconds: dict[str, float] = field(default_factory=dict)  # measured here, by kind of task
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
    """What a task asks of its worker. `loose` makes all but the device a wish."""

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
    """A task. A policy may read `key`, `kind`, `priority`, `number`, `flops`, `inputs` and `annotations`."""

    key: Hashable
    context: ContextRecord
    kind: str = ""  # tasks of a kind are expected to take equally long
    client: str = ""
    priority: tuple[float, ...] = (0,)  # Dask's: the lowest goes first, and the user's priority, negated, leads
    flops: float = 0.0
    restrictions: Restrictions = ANYWHERE
    annotations: Mapping[str, Any] | None = None
    inputs: Mapping[str, int] | None = None  # bytes of its inputs, by the address that holds them
    number: int = 0  # in order of submission
    state: Literal["idle", "waiting", "ready", "sent"] = "idle"
    gang: Gang | None = None
    entry_id: int = 0
    worker: WorkerRecord | None = None
    estimate: float = 0.0
    sent_at: float = 0.0
    recalling: bool = False
    step: str = ""  # the workflow's step or the job that it belongs to, if any
    started: bool = False  # a gang's member that has had its one start


@dataclass(eq=False)
class Gang:
    """Tasks that start together, each alone on its worker.

    Without `addresses` the rules choose the workers. A `parallel` gang has one member, for which all the context's
    workers on one host sleep. With `fewest`, its client would rather place it again, on at least that many workers,
    than have it wait behind long tasks.
    """

    epoch: str
    size: int
    addresses: tuple[str, ...] = ()
    holds_state: bool = False
    parallel: bool = False
    fewest: int = 0
    members: list[TaskRecord] = field(default_factory=list)
    workers: tuple[WorkerRecord, ...] = ()
    registered: set[TaskRecord] = field(default_factory=set)  # members that their workers know of
    error: Exception | None = None
    deadline: float = math.inf  # for the members of an aborted gang to end by themselves
    waiting_since: float | None = None  # when it first had its workers drained
    draining_since: float | None = None
    blockers: list[TaskRecord] = field(default_factory=list)  # that outlasted a drain: until they end, others may start

    @property
    def context(self) -> ContextRecord:
        return self.members[0].context

    @property
    def solo(self) -> bool:
        """One task on a named worker, which queues like any other."""
        return len(self.addresses) == 1

    def device(self, workers: Mapping[str, WorkerRecord]) -> str | None:
        return workers[self.addresses[0]].info.device if self.addresses else self.members[0].restrictions.device


@dataclass(eq=False)
class ContextRecord:
    id: int
    spec: ContextSpec
    policy: Policy
    parent: ContextRecord | None = None
    workers: set[WorkerRecord] = field(default_factory=set)
    counters: Counters = field(default_factory=Counters)
    tasks: set[TaskRecord] = field(default_factory=set)  # that are pending
    running_on: Counter[str] = field(default_factory=Counter)  # its sent tasks, by device
    promised: dict[str, float] = field(default_factory=dict)  # flops that each client has yet to submit
    owners: list[str] = field(default_factory=list)  # a client for each time that it was opened
    gpu_slices: range = range(0)  # that it owns, of each of its GPUs
    paused: bool = False  # by its own setting or an ancestor's
    successor: ContextRecord | None = None  # once closed: who takes its tasks
    fault: Exception | None = None  # of its policy
    rank: tuple[float, ...] = ()  # the lowest goes first
    weight: float = 1.0
    virtual_time: float = 0.0  # worker time over weight: among equals, the one behind goes next
    charged_ahead: float = 0.0  # the part of the clock that is a guess, for tasks that have not ended
    client_times: dict[str, float] = field(default_factory=dict)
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
        """On a worker that it has just lost, where it goes first so as to be gone the sooner."""
        return ((), 0.0) if now < self.history.handover_until else self.precedence

    def on(self, device: str) -> list[WorkerRecord]:
        return [worker for worker in self.workers if worker.info.device == device]


@dataclass
class DemandHistory:
    """What the hypervisor remembers of a context."""

    waiters: int = 0  # callers waiting for its first worker
    planned_at: float = NEVER  # when it last could have used any number of workers
    peaks: dict[str, tuple[float, float]] = field(default_factory=dict)  # by device: recent demand, and its time
    surplus_since: dict[str, float] = field(default_factory=dict)  # by device
    stateful_gangs: dict[Gang, str] = field(default_factory=dict)  # its gangs that hold state, and their device
    burst: tuple[int, str] = (0, "cpu")  # how many workers of which device they last took
    burst_at: float = NEVER
    handover_until: float = NEVER
    declined_size: int = 0  # a gang of this size was offered more workers, and left them idle
    rate_sample: tuple[float, float] = (NEVER, 0.0)  # a time, and the flops finished by then


@dataclass(slots=True)
class TaskStats:
    seconds: float
    nbytes: float


@dataclass(frozen=True)
class Resize:
    time: float
    context: str
    before: int
    after: int
    reason: str
