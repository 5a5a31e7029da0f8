"""Sends steps that are plain functions to the workers. Points that turn out to be quick are batched into one task."""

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
from hpcflow.workflow.execute.crash_suspects import CrashSuspects
from hpcflow.workflow.execute.task_worker import BATCH_SECONDS, StepCall, StepOutcome, block_number, run_calls
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.plan.nodes import StepNode

MAX_BATCH = 128
_SMALL_PAYLOAD = 1 << 20


class _CallPickler(pickle.Pickler):
    """Pickles a call without its large data.

    A block that is on a worker becomes an index into `blocks`, and a mapped array of the store becomes its file's name.
    """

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
class _QueuedCall:
    label: str
    payload: bytes
    blocks: list[Future[Any]]
    answer: asyncio.Future[StepOutcome]
    inputs: tuple[tuple[bytes, str], ...]


class TaskBatcher:
    """Submits calls as Dask tasks, in batches. `slots` is how many tasks the cluster runs at once."""

    def __init__(self, client: Client) -> None:
        self.client, self.slots, self.suspects = client, 1, CrashSuspects()
        self._seconds: dict[Step, float] = {}
        self._queues: dict[Step, list[_QueuedCall]] = defaultdict(list)
        self._sending: dict[Step, set[asyncio.Task[None]]] = defaultdict(set)

    def batch_size(self, step: Step) -> int:
        """How many points to put in one task: enough for half of `BATCH_SECONDS`, at the pace of the last batch."""
        seconds = self._seconds.get(step, BATCH_SECONDS)
        return max(1, min(MAX_BATCH, int(BATCH_SECONDS / 2 / max(seconds, 1e-6))))

    async def execute(self, node: StepNode, call: StepCall) -> StepOutcome:
        """Run one call on a worker.

        Dask cannot tell which task killed a worker. So a call whose workers keep dying runs again in a process of its
        own. If it crashes that process too, the other points of its step are isolated from the start.
        """
        self.suspects.started(node)
        done = await self._execute_or_isolate(node, call)
        if not done.signal:
            self.suspects.ended(node, done.crashed)
        return done

    async def _execute_or_isolate(self, node: StepNode, call: StepCall) -> StepOutcome:
        if not call.isolated and not self.suspects.isolates(node):
            try:
                return await self._execute(node, call)
            except KilledWorker:
                listener().incident(f"{node} starts again in a process of its own, as its workers keep dying")
        try:
            return await self._execute(node, replace(call, isolated=True))
        except KilledWorker:
            raise StepError("its worker died on every try, most likely for lack of memory") from None

    async def _execute(self, node: StepNode, call: StepCall) -> StepOutcome:
        pickler = _CallPickler(file := io.BytesIO())
        pickler.dump(call)
        answer = asyncio.get_running_loop().create_future()
        item = _QueuedCall(node.label, file.getvalue(), pickler.blocks, answer, OWNER.get().inputs)
        if item.blocks or len(item.payload) > _SMALL_PAYLOAD:
            self._send(node.step, [item])
        else:
            self._enqueue(node.step, [item])
        return await item.answer

    def cancel(self) -> None:
        self._queues.clear()
        for sending in set[asyncio.Task[None]]().union(*self._sending.values()):
            sending.cancel()

    def _enqueue(self, step: Step, items: list[_QueuedCall]) -> None:
        self._queues[step] += items
        asyncio.get_running_loop().call_soon(self._flush, step)

    def _flush(self, step: Step) -> None:
        """Send the full batches. A partial one waits for more calls, unless a worker would be left idle."""
        pending, size = self._queues[step], self.batch_size(step)
        while len(pending) >= size or (pending and len(self._sending[step]) <= self.slots):
            self._send(step, pending[:size])
            del pending[:size]

    def _send(self, step: Step, items: list[_QueuedCall]) -> None:
        self._sending[step].add(sending := asyncio.create_task(self._deliver(step, items)))
        sending.add_done_callback(self._sending[step].discard)
        sending.add_done_callback(lambda _: self._flush(step))

    async def _deliver(self, step: Step, items: list[_QueuedCall]) -> None:
        """Run a batch and answer its calls. If the task fails, each call is sent alone, to find the one at fault."""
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

    async def _submit(self, step: Step, items: list[_QueuedCall]) -> list[StepOutcome]:
        label = items[0].label[:100].encode(errors="replace").decode() + f" and {len(items) - 1} more" * (
            len(items) > 1
        )
        key = (f"{step.name}-{uuid.uuid4().hex}", label)
        payloads: Any = [item.payload for item in items]
        if len(payloads[0]) > _SMALL_PAYLOAD:
            await workers_of(self.client, None)  # Scattering would give up on a cluster whose workers are yet to come.
            [payloads] = await self.client.scatter([payloads], hash=False, asynchronous=True)
        inputs = tuple(dict.fromkeys(each for item in items for each in item.inputs))
        with owned(inputs=inputs), annotate(step.settings.context):
            future = self.client.submit(run_calls, payloads, *items[0].blocks, key=key)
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


def _translated(error: Exception, item: _QueuedCall) -> Exception:
    """`WorkerLost` if the task failed because its inputs were lost, and otherwise the error itself."""
    if any(block.status != "finished" for block in item.blocks) or type(error).__name__ == "FutureCancelledError":
        return WorkerLost(str(error))
    return error
