"""Steps whose ops are jobs: their progress and checkpoints, and moving fields between the workers and the store."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from hpcflow.ops import Sketch
from hpcflow.ops.user_code.step_task import timed_out
from hpcflow.program import Job, gather
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.observer import Observer
from hpcflow.store import CorruptError, Entry, Store
from hpcflow.workflow.execute.error_messages import explain
from hpcflow.workflow.execute.task_worker import StepOutcome
from hpcflow.workflow.plan.history import Work
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.plan.step_queue import StepResult
from hpcflow.workflow.records.codec import decode, encode, leaves_of
from hpcflow.workflow.records.leaves import KeepPolicy, is_remote, read_field, read_leaf, write_field, write_leaf

T = TypeVar("T")

log = logging.getLogger("hpcflow")

_QUICK_BYTES = 1 << 20
"""A leaf smaller than this is read at once on the event loop, which is quicker than handing it to a thread or a worker.
"""
_CHECKPOINT_SHARE = 0.05
"""The largest fraction of a step's time that may go to writing its checkpoints."""


@dataclass(frozen=True)
class ResultTransfer:
    """Loads one node's inputs and saves its result. The programs that do so run in the node's context."""

    driver: Driver
    store: Store
    node: StepNode

    async def drive(self, start: Callable[[], Job[T]], **options: Any) -> T:
        step = self.node.step
        return await self.driver.run(start, name=step.name, context=step.settings.context, **options)

    async def load(
        self, result: StepResult, tree: Any, local: bool = False, labelled: Callable[[Any, Any], None] | None = None
    ) -> Any:
        """Load the part of a result that `tree` describes.

        With `local`, fields come to this process. Otherwise large ones are read by the workers, and stay in
        `result.held` for the result's other users.
        """
        files, values = result.entry.files, {}
        for facts in leaves_of(tree):
            number, folder = facts["leaf"], self.store.data(result.entry.folder)
            value = result.held.get(number)
            if value is None and facts["is"] == "field" and not local and facts["bytes"] > _QUICK_BYTES:
                value = result.held[number] = await self.drive(partial(read_field, folder, facts, files[number]))
            elif value is None:
                read = partial(read_leaf, folder, facts, files[number])
                quick = sum(checksum.size for checksum in files[number]) < _QUICK_BYTES
                value = read() if quick else await asyncio.to_thread(read)
            elif local and is_remote(value):
                value = type(value).from_numpy(await self.drive(partial(gather.job, value)), value.distribution)
            values[number] = value
        return decode(tree, lambda facts: values[facts["leaf"]], labelled)

    async def save(self, value: Any, sketch: Sketch, keep_policy: KeepPolicy, name: str) -> StepOutcome:
        """Write a value's leaves to the data folder `name`. Its fields also stay in memory, in the outcome's `held`."""
        start, folder = time.time(), self.store.data(name)
        tree, leaves = encode(value, sketch)
        files = {}
        try:
            for number in sorted(keep_policy.choose(tree)):
                if is_remote(leaves[number]):
                    files[number] = await self.drive(partial(write_field, folder, number, leaves[number]))
                else:
                    files[number] = await asyncio.to_thread(write_leaf, folder, number, leaves[number])
        except BaseException:
            self.store.discard(name)
            raise
        held = {number: leaf for number, leaf in enumerate(leaves) if hasattr(leaf, "blocks")}
        return StepOutcome(start, time.time(), tree, files, held, name)


@dataclass
class JobObserver(Observer):
    """Runs one node's job, records its progress and phases, and saves a checkpoint about every `interval` seconds.

    Once `stopping` is set, it saves the next checkpoint and holds the job there. Until then the job is `unsaved`, if it
    is one that writes checkpoints and has run since its last.
    """

    transfer: ResultTransfer
    interval: float
    values: dict[str, Any]
    stopping: threading.Event = field(default_factory=threading.Event)
    phases: Counter[str] = field(default_factory=Counter)
    resumed: bool = False
    work: Work | None = None
    unsaved: bool = False
    _resumable: bool = False
    _due: float = 0.0

    async def run(self, start: Callable[[], Job[T]], share: Callable[[], int]) -> T:
        self._due = time.monotonic() + self.interval
        seconds = self.transfer.node.step.settings.timeout
        try:
            async with asyncio.timeout(seconds) as clock:
                return await self.transfer.drive(start, observer=self, share=share)
        except TimeoutError:
            if clock.expired():
                raise timed_out(seconds) from None
            raise

    def progress(self, program: str, values: Mapping[str, Any]) -> None:
        import numpy as np

        arrays = {name: np.real(np.asarray(value)) for name, value in values.items()}
        self.values.update({name: x.max().item() for name, x in arrays.items() if x.size and x.dtype.kind in "iuf"})

    def ran(
        self, program: str, workers: tuple[str, ...], start: float, stop: float, seconds: Mapping[str, float]
    ) -> None:
        self.phases.update(seconds or {program: stop - start})

    def worked(self, device: str, threads: int, workers: int, seconds: float) -> None:
        before = self.work or Work(0.0, 0)
        self.work = Work(before.seconds + workers * seconds, max(before.workers, workers), device, threads)

    def checkpoint_due(self) -> bool:
        self.unsaved = self._resumable
        return self.stopping.is_set() or time.monotonic() >= self._due

    async def save(self, state: Mapping[str, Any]) -> None:
        store, node, start = self.transfer.store, self.transfer.node, time.monotonic()
        before, folder = store.read(node.key, "checkpoints"), store.new_folder(node.key)
        try:
            done = await self.transfer.save(dict(state), Sketch(), KeepPolicy(), folder)
            provenance = {"step": node.step.name, "point": node.label, "stop": done.stop}
            store.write(Entry(node.key, done.tree, folder, done.files, provenance), "checkpoints")
        except OSError as error:
            store.discard(folder)
            log.warning("%s goes on without a new checkpoint: %s", node, explain(error))
        else:
            if before:
                store.discard(before.folder)
        now = time.monotonic()
        self._due = now + (self.interval and max(self.interval, (now - start) / _CHECKPOINT_SHARE))
        self.unsaved = False
        if self.stopping.is_set():
            await asyncio.Future()  # The run cancels it, once the other jobs have their checkpoints too.

    async def load(self) -> Mapping[str, Any] | None:
        self._resumable = True
        if (entry := self.transfer.store.read(self.transfer.node.key, "checkpoints")) is None:
            return None
        try:
            state: dict[str, Any] = await self.transfer.load(StepResult(entry), entry.tree)
        except CorruptError as error:
            log.warning("%s starts afresh: %s", self.transfer.node, error)
            return None
        self.resumed = True
        return state

    def remove_checkpoint(self) -> None:
        if entry := self.transfer.store.read(self.transfer.node.key, "checkpoints"):
            self.transfer.store.remove(entry, "checkpoints")
