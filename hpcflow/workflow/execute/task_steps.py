"""The client's side of steps that are plain functions. Those that prove quick share Dask tasks."""

from __future__ import annotations

import asyncio
import io
import pickle
import uuid
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from distributed import Client, Future, KilledWorker

from hpcflow.contexts import WorkerLost, annotate, workers_of
from hpcflow.contexts.client.annotations import OWNER
from hpcflow.contexts.client.wait_monitor import listener, owned
from hpcflow.ops.user_code.step_task import StepError
from hpcflow.workflow.execute.task_worker import BATCH_SECONDS, Done, Work, block_number, perform_all
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.plan.sweep_graph import Node

MAX_BATCH = 128
_SMALL_PARCEL = 1 << 20


class _Packer(pickle.Pickler):
    """Leaves out the blocks that are on workers, and names a mapped array of the store by its file."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.blocks: list[Future[Any]] = []

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Future):
            self.blocks.append(thing)
            return block_number, (len(self.blocks) - 1,)
        if type(thing) is np.ndarray and isinstance(whole := thing.base, np.memmap):
            stored = not whole.flags.writeable and f"{whole.filename}".endswith(".npy")
            if stored and thing.__array_interface__ == whole.__array_interface__:
                return np.load, (whole.filename, "r")
        return NotImplemented


@dataclass
class _Item:
    label: str
    parcel: bytes
    blocks: list[Future[Any]]
    answer: asyncio.Future[Done]
    inputs: tuple[tuple[bytes, str], ...]


class Tasks:
    """`slots` is how many tasks the cluster runs at once."""

    def __init__(self, client: Client) -> None:
        self.client, self.slots = client, 1
        self._seconds: dict[Step, float] = {}
        self._crashing: set[Step] = set()
        self._queues: dict[Step, list[_Item]] = defaultdict(list)
        self._sending: dict[Step, set[asyncio.Task[None]]] = defaultdict(set)

    def batch_size(self, step: Step) -> int:
        """How many of a step's points to put in a task: half of what should fit, going by the last ones."""
        seconds = self._seconds.get(step, BATCH_SECONDS)
        return max(1, min(MAX_BATCH, int(BATCH_SECONDS / 2 / max(seconds, 1e-6))))

    async def perform(self, node: Node, work: Work) -> Done:
        """Dask cannot tell which task killed a worker. So a suspect runs again in a process of its own, and if it
        is guilty, so do the other points of its step."""
        if not work.apart and node.step not in self._crashing:
            try:
                return await self._perform(node, work)
            except KilledWorker:
                listener().incident(f"{node} starts again in a process of its own, as its workers keep dying")
        try:
            done = await self._perform(node, replace(work, apart=True))
        except KilledWorker:
            raise StepError("its worker died on every try, most likely for lack of memory") from None
        if done.crashed:
            self._crashing.add(node.step)
        return done

    async def _perform(self, node: Node, work: Work) -> Done:
        packer = _Packer(file := io.BytesIO())
        packer.dump(work)
        answer = asyncio.get_running_loop().create_future()
        item = _Item(node.label, file.getvalue(), packer.blocks, answer, OWNER.get().inputs)
        if item.blocks or len(item.parcel) > _SMALL_PARCEL:
            self._send(node.step, [item])
        else:
            self._enqueue(node.step, [item])
        return await item.answer

    def cancel(self) -> None:
        self._queues.clear()
        for sending in set[asyncio.Task[None]]().union(*self._sending.values()):
            sending.cancel()

    def _enqueue(self, step: Step, items: list[_Item]) -> None:
        self._queues[step] += items
        asyncio.get_running_loop().call_soon(self._flush, step)

    def _flush(self, step: Step) -> None:
        """A batch that is not full waits for more, as long as every worker has one."""
        queue, size = self._queues[step], self.batch_size(step)
        while len(queue) >= size or (queue and len(self._sending[step]) <= self.slots):
            self._send(step, queue[:size])
            del queue[:size]

    def _send(self, step: Step, items: list[_Item]) -> None:
        self._sending[step].add(sending := asyncio.create_task(self._deliver(step, items)))
        sending.add_done_callback(self._sending[step].discard)
        sending.add_done_callback(lambda _: self._flush(step))

    async def _deliver(self, step: Step, items: list[_Item]) -> None:
        try:
            done = await self._submit(step, items)
        except Exception as error:
            if len(items) > 1:
                for item in items:
                    self._send(step, [item])
            elif not items[0].answer.done():
                items[0].answer.set_exception(_translated(error, items[0]))
            return
        self._seconds[step] = (done[-1].stop - done[0].start) / len(done)
        for item, one in zip(items, done, strict=False):
            if not item.answer.done():
                item.answer.set_result(one)
        self._enqueue(step, items[len(done) :])

    async def _submit(self, step: Step, items: list[_Item]) -> list[Done]:
        label = items[0].label[:100].encode(errors="replace").decode() + f" and {len(items) - 1} more" * (
            len(items) > 1
        )
        key = (f"{step.name}-{uuid.uuid4().hex}", label)
        parcels: Any = [item.parcel for item in items]
        if len(parcels[0]) > _SMALL_PARCEL:
            await workers_of(self.client, None)  # Scattering would give up on a cluster whose workers are yet to come.
            [parcels] = await self.client.scatter([parcels], hash=False, asynchronous=True)
        inputs = tuple(dict.fromkeys(each for item in items for each in item.inputs))
        with owned(inputs=inputs), annotate(step.settings.context):
            future = self.client.submit(perform_all, parcels, *items[0].blocks, key=key)
        try:
            if error := await future.exception():
                raise error
            [done] = await self.client.gather([future], asynchronous=True, direct=False)
            return list(done)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise WorkerLost(f"what {step.name} needs was lost with a worker") from None
        finally:
            future.release()


def _translated(error: Exception, item: _Item) -> Exception:
    if any(block.status != "finished" for block in item.blocks) or type(error).__name__ == "FutureCancelledError":
        return WorkerLost(str(error))
    return error
