"""One node's way from ready to stored: load what it uses, check it, claim its key, run it and write its entry."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import platform
import socket
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import hpcflow
from hpcflow.contexts import WorkerLost
from hpcflow.contexts.client.requests import request
from hpcflow.contexts.client.wait_monitor import listener, owned
from hpcflow.ops import Op, Sketch
from hpcflow.ops.user_code.step_task import StepError
from hpcflow.program import Job
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.store import CorruptError, Entry, Locks
from hpcflow.workflow.execute.job_steps import Follower, Porter
from hpcflow.workflow.execute.task_steps import Tasks
from hpcflow.workflow.execute.task_worker import Done, Work, explain
from hpcflow.workflow.plan.ready_queue import Agenda, Result, Unavailable
from hpcflow.workflow.plan.sweep_graph import Instance, Node, Recipe, Use
from hpcflow.workflow.records.codec import decode, subtree

log = logging.getLogger("hpcflow")

_OWN_FILES = "If a program wrote to it, have it write in its own folder, and name that file under `files`"


class Claimed(Exception):
    """Another run, or an equal step of this one, is computing the same key."""


@cache
def job_of(op: type[Op]) -> Callable[..., Job[Any]] | None:
    """The generator function that implements an op, or None for a plain function."""
    implementation = resolve_name(op.declared.runs)
    function = getattr(implementation, "job", implementation)
    return function if function is not implementation or inspect.isgeneratorfunction(function) else None


@cache
def _versions() -> dict[str, str]:
    import distributed
    import numpy

    found = {"python": platform.python_version(), "numpy": numpy.__version__, "distributed": distributed.__version__}
    return {"hpcflow": hpcflow.__version__, **found}


@dataclass
class Memory:
    """Lets steps start while their estimates fit together, and always one."""

    total: int = 0
    each: int = 0
    _taken: int = 0
    _freed: asyncio.Event = field(default_factory=asyncio.Event)

    def resize(self, workers: list[int]) -> None:
        """A worker with no limit has 0."""
        self.total, self.each = sum(workers) if all(workers) else sys.maxsize, min(workers, default=0)
        self._freed.set()

    @asynccontextmanager
    async def reserve(self, size: int) -> AsyncIterator[None]:
        while size and self._taken and self._taken + size > self.total:
            self._freed.clear()
            await self._freed.wait()
        self._taken += size
        try:
            yield
        finally:
            self._taken -= size
            self._freed.set()


class Performer:
    """`watched` has the latest progress of each job that is running, and `flops_done` each context's flops.

    The workers of a `private` cluster are this process's own, and see the files that it sees.
    """

    def __init__(
        self, agenda: Agenda, driver: Driver, locks: Locks, run: str, checkpoint: float, private: bool = False
    ) -> None:
        self.private = private
        self.short_of_memory: set[Node] = set()
        self.agenda, self.graph, self.store = agenda, agenda.graph, agenda.store
        self.driver, self.locks, self.run, self.checkpoint = driver, locks, run, checkpoint
        self.tasks, self.memory, self.workers = Tasks(driver.client), Memory(), 1
        self.watched: dict[Node, dict[str, Any]] = {}
        self.flops_done: dict[str, float] = defaultdict(float)
        # Counted once, so that how a job is split, and with it its last bits, never depends on timing.
        self._points = {name: counts["waiting"] for name, counts in agenda.counts.items()}
        self._claimed: set[str] = set()

    async def perform(self, node: Node, kept: list[tuple[int, ...]] | None, dropped: list[str]) -> tuple[Result, bool]:
        """The node's result, and whether it was computed here. It gathers only the `kept` points."""
        with owned(step=node.step.name, store=os.fsencode(self.store.root)):
            return await self._perform(node, kept, dropped)

    async def _perform(self, node: Node, kept: list[tuple[int, ...]] | None, dropped: list[str]) -> tuple[Result, bool]:
        recipe = self.graph.recipe(node, kept)
        try:
            instance = await self._arrive(node, recipe, kept) if recipe.uses and recipe.text else recipe.instance
            if not instance.op:
                raise StepError("\n".join(mistake.message for mistake in instance.mistakes))
            # A file or a function whose name another step computed is known only now.
            planned = set(recipe.instance.files)
            files = [path for path in instance.files if not path.is_relative_to(self.store.root)]
            late = [path for path in files if path not in planned] + instance.code[len(recipe.instance.code) :]
            if late or dropped:
                recipe = replace(recipe, key=self.graph.canon([recipe.key, late, dropped]))
            with self._claim(recipe.key):
                node.key = self.graph.reads.key(recipe.key)
                if (entry := self.store.read(node.key)) and self.agenda.is_enough(node, Result(entry)):
                    return Result(entry), False
                return await self._compute(node, recipe, instance.op, files, dropped), True
        except WorkerLost as error:
            raise Unavailable(self._suspects(recipe.uses), str(error)) from None

    async def _arrive(self, node: Node, recipe: Recipe, kept: list[tuple[int, ...]] | None) -> Instance:
        porter, values = Porter(self.driver, self.store, node), dict[Any, Any]()
        resolver = self.graph.resolver(lambda use: values[use[:3]], self.graph.gathered(node, kept))

        def labelled(value: Any, facts: Any) -> None:
            labels = {name: decode(along, str) for name, along in facts["labels"].items()}
            resolver.outlines[id(value)] = Sketch(axes=tuple(facts["axes"]), labels=labels, value=value)

        for use in recipe.uses:
            if use[:3] in values:
                continue
            result = self.agenda.results.get(use.node)
            if result is None or not result.has(use.parts):
                raise Unavailable([], f"the result of {use.node} was lost")
            try:
                tree = subtree(result.entry.tree, use.parts, str(use.node))
                values[use[:3]] = await porter.load(result, tree, use.local, labelled)
            except CorruptError as error:
                stale = self.agenda.results.get(use.node) is not result
                raise Unavailable([] if stale else [use.node], str(error), corrupt=True) from None
        return self.graph.instantiate(node, resolver)

    def _suspects(self, uses: list[Use]) -> list[Node]:
        """The nodes whose fields went with a worker, or all that hold any if none is known to have."""
        held = {use.node: result.held for use in uses if (result := self.agenda.results.get(use.node)) and result.held}
        states = {
            node: {getattr(block, "status", "finished") for leaf in leaves.values() for block in leaf.blocks}
            for node, leaves in held.items()
        }
        return [node for node in held if states[node] != {"finished"}] or list(held)

    @contextmanager
    def _claim(self, key: str) -> Iterator[None]:
        number = 1 + int(key[:15], 16)
        if key in self._claimed or not self.locks.take(number):
            raise Claimed
        self._claimed.add(key)
        try:
            yield
        finally:
            self._claimed.discard(key)
            self.locks.release(number)

    async def _compute(self, node: Node, recipe: Recipe, op: Op, files: list[Path], dropped: list[str]) -> Result:
        hashes = list(map(self.graph.canon.hash_file, files))
        cost, porter = op.cost(self.workers), Porter(self.driver, self.store, node)
        inputs = () if self.private else tuple(zip(map(os.fsencode, files), hashes, strict=True))
        retries = node.step.settings.retries
        self.short_of_memory.add(node)
        async with self.memory.reserve(cost.memory):
            self.short_of_memory.remove(node)
            for retry in range(1, retries + 2):
                follower = Follower(porter, self.checkpoint, {})
                try:
                    with owned(inputs=inputs, fewest=self._fewest(cost.memory)):
                        done = await self._attempt(node, op, follower, cost.memory)
                    break
                except Exception as error:
                    if retry > retries or isinstance(error, WorkerLost):
                        raise
                    cause = explain(error).strip().rpartition("\n")[2]
                    listener().incident(f"{node} failed, and starts again (retry {retry} of {retries}): {cause}")
                finally:
                    self.watched.pop(node, None)
        upstream = (self.agenda.results[use.node] for use in recipe.uses if use.node in self.agenda.results)
        inherited = (label for result in upstream for label in result.entry.provenance["missing"])
        provenance = {
            "step": node.step.name,
            "point": node.label,
            "recipe": recipe.content,
            "inputs": dict(zip(map(str, files), hashes, strict=True)),
            "reads": done.reads,
            "missing": list(dict.fromkeys([*inherited, *dropped])),
            "versions": _versions(),
            "hosts": done.hosts or [socket.gethostname()],
            "context": node.step.settings.context or "default",
            "run": self.run,
            "start": done.start,
            "stop": done.stop,
            "phases": follower.phases,
            "resumed": follower.resumed,
        }
        try:
            for path, before in zip(files, hashes, strict=True):
                if self.graph.canon.hash_file(path) != before:
                    follower.forget()
                    raise StepError(f"'{path}' changed while the step was reading it; run again. {_OWN_FILES}")
            if done.reads or node.key != recipe.key:
                node.key = self.graph.reads.remember(recipe.key, done.reads)
            self.store.write(entry := Entry(node.key, done.tree, done.folder, done.files, provenance))
        except BaseException:
            self.store.discard(done.folder)
            raise
        if job_of(type(op)):
            follower.forget()
        self.flops_done[node.step.settings.context or "default"] += cost.flops
        # The store has the rest, and a hundred thousand copies of it would fill the memory.
        return Result(replace(entry, provenance={"missing": provenance["missing"]}), done.held)

    def _share(self, node: Node, memory: int) -> int:
        """How many of a step's points divide the workers: all of them, if each then has memory enough."""
        return max(1, min(self._points[node.step.name], self.workers // self._fewest(memory)))

    def _fewest(self, memory: int) -> int:
        """How many workers it takes to hold this much."""
        return max(1, -(-memory // self.memory.each)) if self.memory.each else 1

    async def _attempt(self, node: Node, op: Op, follower: Follower, memory: int) -> Done:
        arguments, keeping, timeout = op.arguments(), self.agenda.keeping(node), node.step.settings.timeout
        if job := job_of(type(op)):
            self.watched[node], start = follower.values, time.time()
            with owned(trace="" if self.private else node.key):
                value = await follower.run(lambda: job(**arguments), lambda: self._share(node, memory))
                done = await follower.porter.save(value, op.sketch(), keeping, self.store.new_folder(node.key))
            hosts = () if self.private else await request(self.driver.client, "hosts", trace=node.key)
            return replace(done, start=start, hosts=tuple(hosts))
        apart = timeout is not None and not op.declared.stops_itself
        work = Work(
            op.declared.runs, arguments, _bare(op.sketch()), keeping, self.store, node.key, self.run, timeout, apart
        )
        done = await self.tasks.perform(node, work)
        for warning in done.warnings:
            log.warning("%s: %s", node, warning)
        if done.failure is not None:
            raise StepError(done.failure)
        return done


def _bare(sketch: Sketch) -> Sketch:
    """Without the values of arguments, which an op may have passed on in its own sketch."""
    parts = sketch.parts and {name: _bare(part) for name, part in sketch.parts.items()}
    return replace(sketch, value=None, parts=parts)
