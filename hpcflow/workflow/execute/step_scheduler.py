"""Decides which ready nodes to start, so that the workers are busy and only a bounded number of steps is in flight."""

from __future__ import annotations

import asyncio
import heapq
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypeAlias

from hpcflow.contexts import define
from hpcflow.contexts.client.planning_thread import in_planning_thread
from hpcflow.contexts.client.requests import ceiling, request
from hpcflow.contexts.client.wait_monitor import listener
from hpcflow.contexts.timeouts import timeout
from hpcflow.errors import InputError
from hpcflow.machine import MEMORY_SHARE
from hpcflow.ops.user_code.step_task import stop_commands
from hpcflow.workflow.execute.error_messages import explain
from hpcflow.workflow.execute.execute_step import Claimed, StepExecutor, job_of
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.plan.step_queue import QueuedNode, StepQueue, Unavailable

log = logging.getLogger("hpcflow")

Lane: TypeAlias = tuple[str | None, bool]
"""Nodes queue separately for each context, and for jobs (True) and plain functions (False)."""

MAX_LOSSES = 5
_POLL_SECONDS = 0.25
_MAX_EXPECTED_WORKERS = 256
_SAMPLED = 1000
"""How many of the first nodes in a queue are looked at, to name the steps that wait in it."""
_TASK_WEIGHT = 1 << 10
"""What one task or job counts against a lane's window. A node in a batch counts its share of this."""


class StepScheduler:
    """Runs a `StepQueue` until it is empty, on the client's event loop.

    Each lane has a window, which limits its nodes in flight, so that a busy context holds up no other.

    `flops` has the flops of one point, for each step whose op counts them. `require_memory(bytes, workers)` raises if a
    step could never fit on such a cluster. `waits` says what each step is waiting for, and is renewed every second.
    """

    def __init__(
        self,
        queue: StepQueue,
        executor: StepExecutor,
        flops: Mapping[Step, float],
        require_memory: Callable[[int, int], None],
    ) -> None:
        self.queue, self.executor, self.client = queue, executor, executor.driver.client
        self._flops = flops
        self._require_memory: Callable[[int, int], None] | None = require_memory
        self._lacks_memory = False
        self.waits: dict[str, str] = {}
        self._claimed: set[StepNode] = set()
        self.running: dict[StepNode, asyncio.Task[None]] = {}
        self._load: Counter[Lane] = Counter()
        self._lanes: dict[Lane, list[QueuedNode]] = defaultdict(list)
        self._throttled: dict[Step, list[QueuedNode]] = defaultdict(list)
        self._losses: Counter[StepNode] = Counter()
        self._open: dict[str, list[str]] = {}
        self._wake = asyncio.Event()

    async def run(self) -> None:
        workflow = self.queue.graph.workflow
        if workflow.contexts:
            await define(self.client, {name: given or {} for name, given in workflow.contexts.items()})
        self._open = {name: [] for name in workflow.contexts}
        for step in workflow.steps.values():
            self._open.get(step.settings.context or "", []).append(step.name)
        await self._poll_workers()
        polling = asyncio.create_task(self._keep_polling())
        try:
            while self.queue.todo:
                self._wake.clear()
                if not (self._lacks_memory or self.executor.stopping.is_set()):
                    self._launch()
                await self._leave_contexts()
                await self._wake.wait()
                if polling.done():
                    polling.result()
            await self._report_flops()
        finally:
            polling.cancel()
            if tasks := list(self.running.values()):
                self.executor.tasks.cancel()
                for task in tasks:
                    task.cancel()
                stopping = asyncio.ensure_future(self.client.run(stop_commands, self.executor.run, on_error="ignore"))
                await asyncio.wait([*tasks, stopping], timeout=0.5)
                stopping.cancel()
            with suppress(OSError):
                await asyncio.wait_for(self._leave_contexts(every=True), 0.2 if tasks else 5)

    async def _leave_contexts(self, every: bool = False) -> None:
        """Leave each context that has no step left. Unless another run holds it, its workers go to its inheritor."""
        for name, steps in list(self._open.items()):
            if every or not any(self.queue.counts[step]["waiting"] for step in steps):
                del self._open[name]
                await request(self.client, "leave", ordered=True, name=name)

    async def _poll_workers(self) -> None:
        """Update the number of workers and their memory."""
        threads = await self.client.nthreads()
        self.executor.workers, self.executor.tasks.slots = max(1, len(threads)), max(1, sum(threads.values()))
        workers, most, steady = await request(self.client, "capacity", ceiling=ceiling(self.client))
        memory = [worker.memory for worker in workers]
        if workers:
            self.executor.memory.resize([int(each * MEMORY_SHARE) for each in memory])
        self._lacks_memory = bool(workers) and not await self._fits(memory, most, steady)

    async def _fits(self, memory: list[int], most: float, steady: float) -> bool:
        """Whether every step fits on the cluster at its largest, which is `most` workers.

        If not, the run is refused once the number of workers has been `steady` for long enough.
        """
        if self._require_memory and most < math.inf:
            try:  # Workers that have yet to join are taken to be as large as the largest so far.
                available = sum(memory) + (int(most) - len(memory)) * max(memory)
                await in_planning_thread(partial(self._require_memory, available, int(most)))
            except InputError:
                if steady > timeout("no-workers"):
                    raise
                return False
        self._require_memory = None
        return True

    def _own_waits(self) -> dict[str, str]:
        """For each step that has no point on the cluster, the reason why."""
        counts, waits = self.queue.counts, {}
        if self._lacks_memory:
            reason = "more workers, as those that have joined have too little memory for this run"
            return {name: reason for name in self.queue.graph.nodes if counts[name]["waiting"]}
        for name, nodes in self.queue.graph.nodes.items():
            if counts[name]["waiting"]:
                used = dict.fromkeys(use.node.step.name for use in nodes[0].uses)
                waits[name] = ", ".join(f"'{step}'" for step in used if counts[step]["waiting"])
        waits = {name: f"the results of {steps}" for name, steps in waits.items() if steps}
        waits |= {queued[1].step.name: "a free worker" for heap in self._lanes.values() for queued in heap[:_SAMPLED]}
        waits |= {
            step.name: "other steps to use its results" for step, held_back in self._throttled.items() if held_back
        }
        waits |= {node.step.name: "another run or step that is computing the same result" for node in self._claimed}
        waits |= {node.step.name: "memory that other steps hold" for node in self.executor.short_of_memory}
        for node in self.running.keys() - self.executor.short_of_memory - self._claimed:
            waits.pop(node.step.name, None)
        return waits

    async def _report_flops(self) -> None:
        """Tell each context how many flops it has finished since the last report, and how many are left."""
        left: dict[str, float] = defaultdict(float)
        for step, flops in self._flops.items():
            left[step.context] += flops * self.queue.counts[step.name]["waiting"]
        for name, remaining in left.items():
            finished = self.executor.flops_done.pop(name, 0)
            await request(self.client, "account", name=name, remaining=remaining, finished=finished)

    async def _keep_polling(self) -> None:
        try:
            while True:
                await self._report_flops()
                await asyncio.sleep(1)
                await self._poll_workers()
                self.waits = self._own_waits()
                self._wake.set()
        finally:
            self._wake.set()

    def _launch(self) -> None:
        """Start the earliest ready nodes that fit in their windows.

        A step with too many fields waiting in memory is throttled, unless nothing else can run.
        """
        for step, held_back in self._throttled.items():
            self._release(held_back, self._room(step))
        self._fill(throttled=True)
        if not self.running and (waiting := [held_back for held_back in self._throttled.values() if held_back]):
            self._release(min(waiting), self.executor.workers)
            self._fill(throttled=False)

    def _release(self, held_back: list[QueuedNode], count: int) -> None:
        self.queue.ready += [heapq.heappop(held_back) for _ in range(min(count, len(held_back)))]

    def _fill(self, throttled: bool) -> None:
        while self.queue.ready:
            step = (queued := self.queue.ready.pop())[1].step
            heapq.heappush(self._lanes[step.settings.context, is_job(step)], queued)
        for lane, heap in self._lanes.items():
            window = self._window(jobs=lane[1])
            while heap and self._load[lane] + (weight := self._weight(heap[0][1].step)) <= window:
                node = (queued := heapq.heappop(heap))[1]
                if throttled and self._room(node.step) <= 0:
                    heapq.heappush(self._throttled[node.step], queued)
                else:
                    self._load[lane] += weight
                    self.running[node] = asyncio.create_task(self._run_node(node, lane, weight))

    def _room(self, step: Step) -> int:
        """How many more of a step's results may wait in memory for their users."""
        return self.executor.workers + 1 - len(self.queue.holding[step])

    def _weight(self, step: Step) -> int:
        return _TASK_WEIGHT // self.executor.tasks.batch_size(step)

    def _window(self, jobs: bool) -> int:
        """The weight that a lane may have in flight.

        It is a little more than the workers can run, which hides the client's delays. A cluster that can grow also gets
        work for the workers that it lacks, so that it sees the demand.
        """
        workers = self.executor.workers
        coming = int(min(max(ceiling(self.client) - workers, 0), _MAX_EXPECTED_WORKERS))
        return _TASK_WEIGHT * (coming + (workers + 1 if jobs else 4 * self.executor.tasks.slots))

    async def _run_node(self, node: StepNode, lane: Lane, weight: int) -> None:
        try:
            if (points_left := self.queue.points_left(node)) is None:
                self.queue.fail(node, None)
            else:
                self.queue.finish(node, *await self.executor.execute(node, *points_left))
        except Claimed:
            self._claimed.add(node)
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._offer_again, node)
        except Unavailable as loss:
            self._recover(node, loss)
        except Exception as error:
            self.queue.fail(node, explain(error))
        finally:
            self._load[lane] -= weight
            del self.running[node]
            self._wake.set()

    def _offer_again(self, node: StepNode) -> None:
        self._claimed.discard(node)
        self.queue.push(node)
        self._wake.set()

    def _recover(self, node: StepNode, loss: Unavailable) -> None:
        """Queue a node again after one of its inputs was lost or found damaged."""
        for lost in loss.nodes:
            log.warning("%s will be computed again: %s", lost, loss)
            with suppress(OSError):
                self.queue.lose(lost, loss.corrupt)
        self._losses[node] += 1
        if self._losses[node] > MAX_LOSSES + len(node.uses):
            self.queue.fail(node, f"gave up after {self._losses[node]} losses, the last because {loss}")
        else:
            listener().incident(f"{node} starts again: {loss}")
            self.queue.requeue(node)


def is_job(step: Step) -> bool:
    """Whether a step's op is a job. One that cannot be imported counts as none, and fails when its nodes start."""
    try:
        return bool(step.op and job_of(step.op))
    except Exception:
        return False
