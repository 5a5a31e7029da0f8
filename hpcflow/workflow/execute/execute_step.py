"""Executes one node: loads its inputs, checks its arguments, locks its key, runs its op and stores the result."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import platform
import socket
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import hpcflow
from hpcflow.cluster.signals import SignalWatch
from hpcflow.contexts import WorkerLost
from hpcflow.contexts.client.planning_thread import in_planning_thread
from hpcflow.contexts.client.requests import request
from hpcflow.contexts.client.wait_monitor import listener, owned
from hpcflow.ops import Op, Sketch
from hpcflow.ops.user_code.step_task import StepError, StepTask, as_current
from hpcflow.program import Job
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.store import CorruptError, Entry, FileLocks
from hpcflow.workflow.execute.error_messages import explain
from hpcflow.workflow.execute.job_steps import JobObserver, ResultTransfer
from hpcflow.workflow.execute.memory_budget import MemoryBudget
from hpcflow.workflow.execute.task_steps import TaskBatcher
from hpcflow.workflow.execute.task_worker import StepCall, StepOutcome
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.plan.history import Work
from hpcflow.workflow.plan.nodes import Dependency, StepNode
from hpcflow.workflow.plan.step_queue import StepQueue, StepResult, Unavailable, points_at_once
from hpcflow.workflow.plan.sweep_graph import OpInstance, Recipe
from hpcflow.workflow.records.codec import decode, subtree

log = logging.getLogger("hpcflow")

T = TypeVar("T")

_MANY_USES = 256
_USER_CODE = "hpcflow.ops.user_code."
_OWN_FILES = "If a program wrote to it, have it write in its own folder, and name that file under `files`"


class Claimed(Exception):
    """Another run, or an equal step of this one, is computing the same key."""


@cache
def job_of(op: type[Op]) -> Callable[..., Job[Any]] | None:
    """The generator function that implements an op as a job, or None if the op is a plain function."""
    implementation = resolve_name(op.declared.runs)
    function = getattr(implementation, "job", implementation)
    return function if function is not implementation or inspect.isgeneratorfunction(function) else None


@cache
def _versions() -> dict[str, str]:
    import distributed
    import numpy

    found = {"python": platform.python_version(), "numpy": numpy.__version__, "distributed": distributed.__version__}
    return {"hpcflow": hpcflow.__version__, **found}


class StepExecutor:
    """Executes the nodes that `StepScheduler` starts.

    `progress` has the latest progress values of each running job, and `flops_done` the flops that each context has
    finished. A `private` cluster is one that this command started on this machine, so its workers are known to see the
    same files. `planned_memory` is what the plan expects of each step that is a job. Once `stopping` is set, each job
    writes a checkpoint and goes no further.
    """

    def __init__(
        self, queue: StepQueue, driver: Driver, locks: FileLocks, run: str, checkpoint: float, private: bool = False
    ) -> None:
        self.private = private
        self.short_of_memory: set[StepNode] = set()
        self.queue, self.graph, self.store = queue, queue.graph, queue.store
        self.driver, self.locks, self.run, self.checkpoint = driver, locks, run, checkpoint
        self.tasks, self.memory, self.workers = TaskBatcher(driver.client), MemoryBudget(), 1
        self.progress: dict[StepNode, dict[str, Any]] = {}
        self.flops_done: dict[str, float] = defaultdict(float)
        # Counted once, so that how a job is split, and with it its last bits, never depends on timing.
        self._points = {name: queue.independent_points(name) for name in queue.counts}
        self._claimed: set[str] = set()
        self.planned_memory: dict[Step, int] = {}
        self.stopping = threading.Event()
        self._observers: dict[StepNode, JobObserver] = {}

    def has_unsaved_work(self) -> bool:
        """Whether a job has made progress that it can still write to the store. Any thread may ask."""
        return any(observer.unsaved for observer in self._observers.copy().values())

    async def execute(
        self, node: StepNode, kept: list[tuple[int, ...]] | None, dropped: list[str]
    ) -> tuple[StepResult, bool]:
        """The node's result, and whether it had to be computed.

        `kept` and `dropped` are the points of `over` that are left and those that failed, from `StepQueue.points_left`.
        """
        with owned(
            step=node.step.name, store=os.fsencode(self.store.root), memory=self.planned_memory.get(node.step, 0)
        ):
            try:
                return await self._execute(node, kept, dropped)
            finally:
                self._observers.pop(node, None)

    async def _execute(
        self, node: StepNode, kept: list[tuple[int, ...]] | None, dropped: list[str]
    ) -> tuple[StepResult, bool]:
        recipe = await self._planned(node, partial(self.graph.recipe, node, kept))
        try:
            instance = (
                await self._load_arguments(node, recipe, kept) if recipe.uses and recipe.text else recipe.instance
            )
            if not instance.op:
                raise StepError("\n".join(mistake.message for mistake in instance.mistakes))
            # A file or a function whose name another step computed is known only now, and must join the key.
            planned = set(recipe.instance.files)
            files = [path for path in instance.files if not path.is_relative_to(self.store.root)]
            late = [path for path in files if path not in planned] + instance.code[len(recipe.instance.code) :]
            if late or dropped:
                recipe = replace(recipe, key=await asyncio.to_thread(self.graph.hasher, [recipe.key, late, dropped]))
            with self._claim(recipe.key):
                node.key = self.graph.reads.key(recipe.key)
                if (entry := self.store.read(node.key)) and self.queue.is_enough(node, StepResult(entry)):
                    return StepResult(entry), False
                return await self._compute(node, recipe, instance.op, files, dropped), True
        except WorkerLost as error:
            await request(self.driver.client, "may_go_on")
            raise Unavailable(self._nodes_with_lost_fields(recipe.uses), str(error)) from None

    @staticmethod
    async def _planned(node: StepNode, function: Callable[[], T]) -> T:
        """Check or price a node's op. That is too quick to be worth a thread, unless it is a job or gathers much."""
        is_slow = len(node.uses) > _MANY_USES or (node.step.op and job_of(node.step.op))
        return await in_planning_thread(function) if is_slow else function()

    async def _load_arguments(self, node: StepNode, recipe: Recipe, kept: list[tuple[int, ...]] | None) -> OpInstance:
        """Load the results that a node uses, and check its arguments again with their real values."""
        transfer, values = ResultTransfer(self.driver, self.store, node), dict[Any, Any]()
        resolver = self.graph.resolver(lambda use: values[use[:3]], self.graph.gathered(node, kept))

        def labelled(value: Any, facts: Any) -> None:
            labels = {name: decode(along, str) for name, along in facts["labels"].items()}
            resolver.sketches[id(value)] = Sketch(axes=tuple(facts["axes"]), labels=labels, value=value)

        for number, use in enumerate(recipe.uses, 1):
            if number % _MANY_USES == 0:
                await asyncio.sleep(0)  # Small results load without waiting, which would hold up the event loop.
            if use[:3] in values:
                continue
            result = self.queue.results.get(use.node)
            if result is None or not result.has(use.parts):
                raise Unavailable([], f"the result of {use.node} was lost")
            try:
                tree = subtree(result.entry.tree, use.parts, str(use.node))
                values[use[:3]] = await transfer.load(result, tree, use.local, labelled)
            except CorruptError as error:
                stale = self.queue.results.get(use.node) is not result
                raise Unavailable([] if stale else [use.node], str(error), corrupt=True) from None
        return await self._planned(node, partial(self.graph.instantiate, node, resolver))

    def _nodes_with_lost_fields(self, uses: list[Dependency]) -> list[StepNode]:
        """The inputs whose fields were lost with a worker.

        If Dask does not know yet, all that have fields in memory.
        """
        held = {use.node: result.held for use in uses if (result := self.queue.results.get(use.node)) and result.held}
        states = {
            node: {getattr(block, "status", "finished") for leaf in leaves.values() for block in leaf.blocks}
            for node, leaves in held.items()
        }
        return [node for node in held if states[node] != {"finished"}] or list(held)

    @contextmanager
    def _claim(self, key: str) -> Iterator[None]:
        """Lock a key against other runs and against equal steps of this run, or raise `Claimed`."""
        number = 1 + int(key[:15], 16)
        if key in self._claimed or not self.locks.take(number):
            raise Claimed
        self._claimed.add(key)
        try:
            yield
        finally:
            self._claimed.discard(key)
            self.locks.release(number)

    async def _compute(
        self, node: StepNode, recipe: Recipe, op: Op, files: list[Path], dropped: list[str]
    ) -> StepResult:
        """Run the op, with retries, once there is memory for it. Then write its entry to the store."""
        hashes = list(map(self.graph.hasher.hash_file, files))
        cost = await self._planned(node, partial(op.cost, self.workers))
        transfer = ResultTransfer(self.driver, self.store, node)
        inputs = () if self.private else tuple(zip(map(os.fsencode, files), hashes, strict=True))
        retries = node.step.settings.retries
        self.short_of_memory.add(node)
        async with self.memory.reserve(cost.memory):
            self.short_of_memory.remove(node)
            for retry in range(1, retries + 2):
                observer = self._observers[node] = JobObserver(transfer, self.checkpoint, {}, self.stopping)
                try:
                    with owned(inputs=inputs, fewest=self._fewest_workers(cost.memory), memory=cost.memory):
                        outcome = await self._attempt(node, op, observer, cost.memory)
                    break
                except Exception as error:
                    if retry > retries or isinstance(error, WorkerLost | Unavailable):
                        raise
                    cause = explain(error).strip().rpartition("\n")[2]
                    listener().incident(f"{node} failed, and starts again (retry {retry} of {retries}): {cause}")
                finally:
                    self.progress.pop(node, None)
        # Only `hpcflow plan` reads this, to learn how the op's cost on one core compares with the truth.
        work, alone = observer.work or Work(outcome.stop - outcome.start), cost
        if cost.seconds and self.workers > 1:
            alone = await self._planned(node, partial(op.cost, 1))
        work = replace(work, expected=alone.seconds, iterations=alone.iterations)
        upstream = (self.queue.results[use.node] for use in recipe.uses if use.node in self.queue.results)
        inherited = (label for result in upstream for label in result.entry.provenance["missing"])
        provenance = {
            "step": node.step.name,
            "point": node.label,
            "recipe": recipe.content,
            "inputs": dict(zip(map(str, files), hashes, strict=True)),
            "reads": outcome.reads,
            "missing": list(dict.fromkeys([*inherited, *dropped])),
            "versions": _versions(),
            "hosts": outcome.hosts or [socket.gethostname()],
            "context": node.step.context,
            "run": self.run,
            "start": outcome.start,
            "stop": outcome.stop,
            "phases": observer.phases,
            "resumed": observer.resumed,
            "work": vars(work) if work.expected else None,
        }
        try:
            for path, before in zip(files, hashes, strict=True):
                if self.graph.hasher.hash_file(path) != before:
                    observer.remove_checkpoint()
                    raise StepError(f"'{path}' changed while the step was reading it; run again. {_OWN_FILES}")
            if outcome.reads or node.key != recipe.key:
                node.key = self.graph.reads.remember(recipe.key, outcome.reads)
            self.store.write(entry := Entry(node.key, outcome.tree, outcome.folder, outcome.files, provenance))
        except BaseException:
            self.store.discard(outcome.folder)
            raise
        if job_of(type(op)):
            observer.remove_checkpoint()
        self.flops_done[node.step.context] += cost.flops
        # The rest of the provenance stays in the store only, since for a large sweep it would fill the memory.
        return StepResult(replace(entry, provenance={"missing": provenance["missing"]}), outcome.held)

    def _share(self, node: StepNode, memory: int) -> int:
        """Among how many points the workers are divided: all of the step's, as far as each still gets enough memory."""
        return points_at_once(self._points[node.step.name], self.workers, self._fewest_workers(memory))

    def _fewest_workers(self, memory: int) -> int:
        """How many workers it takes to hold this many bytes."""
        return max(1, -(-memory // self.memory.each)) if self.memory.each else 1

    async def _attempt(self, node: StepNode, op: Op, observer: JobObserver, memory: int) -> StepOutcome:
        """Try the op once: as a job through the driver, or as a plain function in a Dask task."""
        arguments, keep_policy, timeout = op.arguments(), self.queue.keep_policy(node), node.step.settings.timeout
        if job := job_of(type(op)):
            self.progress[node], start = observer.values, time.time()
            task = StepTask(self.run, self.store.base, self.store.data(self.store.new_folder(node.key)), timeout)
            with owned(trace="" if self.private else node.key), as_current(task):
                async with _void_after_signal() if op.declared.runs.startswith(_USER_CODE) else nullcontext():
                    value = await observer.run(lambda: job(**arguments), lambda: self._share(node, memory))
                observer.unsaved = True
                outcome = await observer.transfer.save(value, op.sketch(), keep_policy, self.store.new_folder(node.key))
            hosts = () if self.private else await request(self.driver.client, "hosts", trace=node.key)
            return replace(outcome, start=start, hosts=tuple(hosts), reads=task.reads)
        isolated = timeout is not None and not op.declared.stops_itself
        call = StepCall(
            op.declared.runs,
            arguments,
            _without_values(op.sketch()),
            keep_policy,
            self.store,
            node.key,
            self.run,
            timeout,
            isolated,
        )
        outcome = await self.tasks.execute(node, call)
        if outcome.signal:
            if outcome.folder:
                self.store.discard(outcome.folder)
            raise _cut_short(outcome.signal)
        for warning in outcome.warnings:
            log.warning("%s: %s", node, warning)
        if outcome.failure is not None:
            raise StepError(outcome.failure)
        return outcome


def _cut_short(signal: str) -> Unavailable:
    return Unavailable([], f"{signal} came while it ran, and may have cut it short")


@asynccontextmanager
async def _void_after_signal() -> AsyncIterator[None]:
    """Discard the result or the failure of a user's code that runs in this process, if a signal comes meanwhile."""
    watch = await asyncio.to_thread(SignalWatch)
    try:
        yield
    except Exception:
        if not (signal := await asyncio.to_thread(watch.end)):
            raise
    else:
        signal = await asyncio.to_thread(watch.end)
    if signal:
        raise _cut_short(signal)


def _without_values(sketch: Sketch) -> Sketch:
    """A copy of the sketch that is cheap to send, without the arguments' values that an op may have put in it."""
    parts = sketch.parts and {name: _without_values(part) for name, part in sketch.parts.items()}
    return replace(sketch, value=None, parts=parts)
