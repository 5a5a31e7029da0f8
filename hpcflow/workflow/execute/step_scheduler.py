"""Works through an agenda on the client's event loop, with a bounded number of steps in flight."""

from __future__ import annotations

import asyncio
import heapq
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TypeAlias

from hpcflow.contexts import define
from hpcflow.contexts.client.requests import ceiling, request
from hpcflow.contexts.client.wait_monitor import listener
from hpcflow.contexts.timeouts import timeout
from hpcflow.errors import InputError
from hpcflow.machine import MEMORY_SHARE
from hpcflow.ops.user_code.step_task import stop_commands
from hpcflow.workflow.execute.execute_step import Claimed, Performer, job_of
from hpcflow.workflow.execute.task_worker import explain
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.plan.ready_queue import Agenda, Turn, Unavailable
from hpcflow.workflow.plan.sweep_graph import Node

log = logging.getLogger("hpcflow")

Lane: TypeAlias = tuple[str | None, bool]
"""A context, and whether the nodes are jobs."""

MAX_LOSSES = 5
_POLL_SECONDS = 0.25
_MOST_COMING = 256
_SAMPLED = 1000
"""How many of the first nodes in a queue are looked at, to name the steps that wait in it."""
_WHOLE = 1 << 10
"""The weight of one task or job in a window. A step in a batch weighs its share of that."""


class Runner:
    """Each context has a window for its jobs and one for its tasks, so that a busy context holds up no other.

    `flops` has those of one point of each step whose op counts them. `require_memory(bytes, workers)` refuses the
    steps that the cluster could never hold. `waits` is replaced now and then: what steps wait for, as far as it knows.
    """

    def __init__(
        self,
        agenda: Agenda,
        performer: Performer,
        flops: Mapping[Step, float],
        require_memory: Callable[[int, int], None],
    ) -> None:
        self.agenda, self.performer, self.client = agenda, performer, performer.driver.client
        self._flops = flops
        self._require_memory: Callable[[int, int], None] | None = require_memory
        self._is_outgrown = False
        self.waits: dict[str, str] = {}
        self._claimed: set[Node] = set()
        self.running: dict[Node, asyncio.Task[None]] = {}
        self._load: Counter[Lane] = Counter()
        self._lanes: dict[Lane, list[Turn]] = defaultdict(list)
        self._parked: dict[Step, list[Turn]] = defaultdict(list)
        self._losses: Counter[Node] = Counter()
        self._open: dict[str, list[str]] = {}
        self._wake = asyncio.Event()

    async def run(self) -> None:
        workflow = self.agenda.graph.workflow
        if workflow.contexts:
            await define(self.client, {name: given or {} for name, given in workflow.contexts.items()})
        self._open = {name: [] for name in workflow.contexts}
        for step in workflow.steps.values():
            self._open.get(step.settings.context or "", []).append(step.name)
        await self._survey()
        surveys = asyncio.create_task(self._keep_surveying())
        try:
            while self.agenda.todo:
                self._wake.clear()
                if not self._is_outgrown:
                    self._launch()
                await self._leave_contexts()
                await self._wake.wait()
                if surveys.done():
                    surveys.result()
            await self._account()
        finally:
            surveys.cancel()
            if tasks := list(self.running.values()):
                self.performer.tasks.cancel()
                for task in tasks:
                    task.cancel()
                stopping = asyncio.ensure_future(self.client.run(stop_commands, self.performer.run, on_error="ignore"))
                await asyncio.wait([*tasks, stopping], timeout=0.5)
                stopping.cancel()
            with suppress(OSError):
                await asyncio.wait_for(self._leave_contexts(every=True), 0.2 if tasks else 5)

    async def _leave_contexts(self, every: bool = False) -> None:
        """A context with no step left closes, unless another run holds it, and its workers go to its inheritor."""
        for name, steps in list(self._open.items()):
            if every or not any(self.agenda.counts[step]["waiting"] for step in steps):
                del self._open[name]
                await request(self.client, "leave", ordered=True, name=name)

    async def _survey(self) -> None:
        threads = await self.client.nthreads()
        self.performer.workers, self.performer.tasks.slots = max(1, len(threads)), max(1, sum(threads.values()))
        workers, most, steady = await request(self.client, "capacity", ceiling=ceiling(self.client))
        memory = [worker.memory for worker in workers]
        if workers:
            self.performer.memory.resize([int(each * MEMORY_SHARE) for each in memory])
        self._is_outgrown = bool(workers) and not self._fits(memory, most, steady)

    def _fits(self, memory: list[int], most: float, steady: float) -> bool:
        """Whether the cluster can hold every step. If not, the run is refused once workers have stopped joining."""
        if self._require_memory and most < math.inf:
            try:  # Workers that are to come count as the largest here.
                self._require_memory(sum(memory) + (int(most) - len(memory)) * max(memory), int(most))
            except InputError:
                if steady > timeout("no-workers"):
                    raise
                return False
        self._require_memory = None
        return True

    def _own_waits(self) -> dict[str, str]:
        """What holds back the steps of which no point has been handed to the cluster."""
        counts, waits = self.agenda.counts, {}
        if self._is_outgrown:
            reason = "more workers, as those that have joined have too little memory for this run"
            return {name: reason for name in self.agenda.graph.nodes if counts[name]["waiting"]}
        for name, nodes in self.agenda.graph.nodes.items():
            if counts[name]["waiting"]:
                used = dict.fromkeys(use.node.step.name for use in nodes[0].uses)
                waits[name] = ", ".join(f"'{step}'" for step in used if counts[step]["waiting"])
        waits = {name: f"the results of {steps}" for name, steps in waits.items() if steps}
        waits |= {turn[1].step.name: "a free worker" for queue in self._lanes.values() for turn in queue[:_SAMPLED]}
        waits |= {step.name: "other steps to use its results" for step, parked in self._parked.items() if parked}
        waits |= {node.step.name: "another run or step that is computing the same result" for node in self._claimed}
        waits |= {node.step.name: "memory that other steps hold" for node in self.performer.short_of_memory}
        for node in self.running.keys() - self.performer.short_of_memory - self._claimed:
            waits.pop(node.step.name, None)
        return waits

    async def _account(self) -> None:
        """Tell the contexts what has been computed since the last time, and what is left."""
        left: dict[str, float] = defaultdict(float)
        for step, flops in self._flops.items():
            left[step.settings.context or "default"] += flops * self.agenda.counts[step.name]["waiting"]
        for name, remaining in left.items():
            finished = self.performer.flops_done.pop(name, 0)
            await request(self.client, "account", name=name, remaining=remaining, finished=finished)

    async def _keep_surveying(self) -> None:
        try:
            while True:
                await self._account()
                await asyncio.sleep(1)
                await self._survey()
                self.waits = self._own_waits()
                self._wake.set()
        finally:
            self._wake.set()

    def _launch(self) -> None:
        """Start the earliest ready nodes that fit. A step whose fields pile up waits, unless nothing else can run."""
        for step, parked in self._parked.items():
            self._unpark(parked, self._room(step))
        self._fill(throttled=True)
        if not self.running and (waiting := [parked for parked in self._parked.values() if parked]):
            self._unpark(min(waiting), self.performer.workers)
            self._fill(throttled=False)

    def _unpark(self, parked: list[Turn], count: int) -> None:
        self.agenda.ready += [heapq.heappop(parked) for _ in range(min(count, len(parked)))]

    def _fill(self, throttled: bool) -> None:
        while self.agenda.ready:
            step = (turn := self.agenda.ready.pop())[1].step
            heapq.heappush(self._lanes[step.settings.context, is_job(step)], turn)
        for lane, queue in self._lanes.items():
            window = self._window(jobs=lane[1])
            while queue and self._load[lane] + (weight := self._weight(queue[0][1].step)) <= window:
                node = (turn := heapq.heappop(queue))[1]
                if throttled and self._room(node.step) <= 0:
                    heapq.heappush(self._parked[node.step], turn)
                else:
                    self._load[lane] += weight
                    self.running[node] = asyncio.create_task(self._see_to(node, lane, weight))

    def _room(self, step: Step) -> int:
        """How many more of a step's results may wait in memory for their users."""
        return self.performer.workers + 1 - len(self.agenda.holding[step])

    def _weight(self, step: Step) -> int:
        return _WHOLE // self.performer.tasks.batch_size(step)

    def _window(self, jobs: bool) -> int:
        """A little more than the workers can run hides the client's delays. One that can grow is shown the demand."""
        workers = self.performer.workers
        coming = int(min(max(ceiling(self.client) - workers, 0), _MOST_COMING))
        return _WHOLE * (coming + (workers + 1 if jobs else 4 * self.performer.tasks.slots))

    async def _see_to(self, node: Node, lane: Lane, weight: int) -> None:
        try:
            if (gaps := self.agenda.gaps(node)) is None:
                self.agenda.fail(node, None)
            else:
                self.agenda.finish(node, *await self.performer.perform(node, *gaps))
        except Claimed:
            self._claimed.add(node)
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._offer_again, node)
        except Unavailable as loss:
            self._recover(node, loss)
        except Exception as error:
            self.agenda.fail(node, explain(error))
        finally:
            self._load[lane] -= weight
            del self.running[node]
            self._wake.set()

    def _offer_again(self, node: Node) -> None:
        self._claimed.discard(node)
        self.agenda.push(node)
        self._wake.set()

    def _recover(self, node: Node, loss: Unavailable) -> None:
        for lost in loss.nodes:
            log.warning("%s will be computed again: %s", lost, loss)
            with suppress(OSError):
                self.agenda.lose(lost, loss.corrupt)
        self._losses[node] += 1
        if self._losses[node] > MAX_LOSSES + len(node.uses):
            self.agenda.fail(node, f"gave up after {self._losses[node]} losses, the last because {loss}")
        else:
            listener().incident(f"{node} starts again: {loss}")
            self.agenda.again(node)


def is_job(step: Step) -> bool:
    """An implementation that cannot be imported fails its own nodes, when they start."""
    try:
        return bool(step.op and job_of(step.op))
    except Exception:
        return False
