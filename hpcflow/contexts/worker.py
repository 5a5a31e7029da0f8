"""The worker plugin: it keeps gangs' members, and gives back tasks that have not started."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import psutil
from dask.typing import Key
from distributed.core import Status
from distributed.diagnostics.plugin import WorkerPlugin
from distributed.worker import Worker
from distributed.worker_state_machine import FreeKeysEvent

from hpcflow.contexts import protocol
from hpcflow.contexts.green import on_part_of_gpu

logger = logging.getLogger(__name__)

LONGEST_NOTICE = 600  # seconds before the end of its lifetime at which a worker starts to hand its work over


@dataclass(eq=False)
class Member:
    """A gang's member, as its own code sees it. Code that waits for other members must watch `aborted`."""

    epoch: str
    rank: int
    workers: tuple[str, ...]
    parallel: bool = False
    threads: int = 1
    cores: tuple[int, ...] = ()
    aborted: threading.Event = field(default_factory=threading.Event)
    _callbacks: list[Callable[[], object]] = field(default_factory=list, repr=False)
    _holds: set[str] = field(default_factory=lambda: {"future"}, repr=False)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    def on_release(self, callback: Callable[[], object]) -> None:
        """Have `callback` called on this worker, once the member has returned and its future is released or failed."""
        self._callbacks.append(callback)

    def hold(self, holder: str) -> None:
        with self._lock:
            self._holds.add(holder)

    def let_go(self, holder: str) -> None:
        with self._lock:
            self._holds.discard(holder)
            if self._holds:
                return
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception:
                logger.exception("A gang member's release callback failed")


@dataclass(frozen=True)
class _OnPartOfGpu:
    """Stands in for a task's `run_spec`, because the current stream must be set on the thread that runs the task."""

    task: Any
    part: tuple[int, int]

    def __call__(self, inputs: Any) -> Any:
        with on_part_of_gpu(*self.part):
            return self.task(inputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)


class ContextsWorkerPlugin(WorkerPlugin):
    name = protocol.PLUGIN

    async def setup(self, worker: Worker) -> None:
        self.worker = worker
        self.members: dict[tuple[str, int], Member] = {}
        worker.stream_handlers[protocol.MEMBER] = self._hear
        worker.stream_handlers[protocol.RECALL] = self._recall
        from_dask_cuda = any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)
        if from_dask_cuda and "GPU" not in worker.state.total_resources:
            await worker.set_resources(GPU=1)
        worker.batched_send({"op": protocol.HELLO})
        if worker.lifetime:
            notice = min(worker.lifetime / 4, LONGEST_NOTICE)
            age = 0 if worker.status == Status.init else time.time() - psutil.Process().create_time()
            worker.loop.call_later(max(worker.lifetime - age - notice, 0), self._give_notice)

    def transition(self, key: Key, start: str, finish: str, **_: Any) -> None:
        if finish == "executing":
            ts: Any = self.worker.state.tasks[key]
            if (part := ts.annotations.get(protocol.GPU_PART)) and not ts.run_spec.is_coro:
                ts.run_spec = _OnPartOfGpu(ts.run_spec, part)

    def _give_notice(self) -> None:
        self.worker.batched_send({"op": protocol.LEAVING})

    def teardown(self, worker: Worker) -> None:
        for epoch, rank in list(self.members):
            self._hear("release", epoch, rank)

    def _hear(self, news: str, epoch: str, rank: int, **details: Any) -> None:
        if news == "enlist":
            self.members[epoch, rank] = Member(epoch, rank, **details)
        elif member := self.members.get((epoch, rank)):
            member.aborted.set()
            if news == "release":
                del self.members[epoch, rank]
                member.let_go("future")

    def _recall(self, runs: Iterable[tuple[Key, int]], if_blocked: bool) -> None:
        if if_blocked and self.worker.state.executing_count < self.worker.state.nthreads:
            return  # they are only waiting for their inputs to arrive
        tasks = self.worker.state.tasks
        unstarted = [
            (key, run)
            for key, run in runs
            if (ts := tasks.get(key)) and ts.run_id == run and ts.state in ("waiting", "ready", "constrained")
        ]
        if unstarted:
            self.worker.handle_stimulus(FreeKeysEvent(keys=[key for key, _ in unstarted], stimulus_id=protocol.RECALL))
            self.worker.batched_send({"op": protocol.RECALLED, "runs": unstarted})
