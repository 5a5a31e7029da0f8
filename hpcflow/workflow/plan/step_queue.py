"""What is still to run, in which order, and which fields are still needed. Plain data: nothing here knows Dask."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from hpcflow.store import Entry, Store
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.parse.sweeps import grid_indices, label_at
from hpcflow.workflow.plan.nodes import Dependency, StepNode
from hpcflow.workflow.plan.sweep_graph import SweepGraph
from hpcflow.workflow.records.codec import leaves_of
from hpcflow.workflow.records.leaves import KeepPolicy

QueuedNode: TypeAlias = tuple[tuple[int, ...], StepNode]
"""A ready node, after its place in the order."""


@dataclass(slots=True, eq=False)
class StepResult:
    """`held` has the fields that are in memory, by leaf. They go when the last of their `holders` has finished."""

    entry: Entry
    held: dict[int, Any] = field(default_factory=dict)
    holders: dict[StepNode, None] = field(default_factory=dict)

    def has(self, parts: tuple[str, ...], stored: bool = False) -> bool:
        numbers = (leaf["leaf"] for leaf in leaves_of(self.entry.tree, parts))
        return all(number in self.entry.files or (number in self.held and not stored) for number in numbers)


class Unavailable(Exception):
    """These results are damaged or lost, and must be made again."""

    def __init__(self, nodes: Iterable[StepNode], cause: str, corrupt: bool = False) -> None:
        super().__init__(cause)
        self.nodes, self.corrupt = list(nodes), corrupt


class StepQueue:
    """Works back from the outputs and the steps that nothing uses, and stops wherever the store has the answer.

    `todo` counts the results that each unfinished node waits for. Nodes become ready in the order of the sweep, with
    the axes of bulky steps outermost, so that all that needs a field runs soon after it is made.
    """

    def __init__(self, graph: SweepGraph, store: Store, outputs: Sequence[Dependency]) -> None:
        self.graph, self.store = graph, store
        self.results: dict[StepNode, StepResult] = {}
        self.todo: dict[StepNode, int] = {}
        self.ready: list[QueuedNode] = []
        self.failed: dict[StepNode, str] = {}
        self.blocked: set[StepNode] = set()
        self.holding: dict[Step, set[StepNode]] = defaultdict(set)
        self.counts: dict[str, Counter[str]] = {name: Counter() for name in graph.nodes}
        self._states: dict[StepNode, str] = {}
        self._users: dict[StepNode, list[tuple[StepNode, Dependency]]] = defaultdict(list)
        self._waiters: dict[StepNode, list[StepNode]] = defaultdict(list)
        self._kept: dict[StepNode, set[tuple[str, ...]]] = defaultdict(set)

        steps = graph.workflow.steps.values()
        self._rank = {step: rank for rank, step in enumerate(steps)}
        by_weight = sorted(steps, key=lambda step: not (step.op and step.op.declared.bulky) and not step.bulky)
        self._axes = list(dict.fromkeys(axis.name for step in by_weight for axis in step.axes))
        for use in outputs:
            self._kept[use.node].add(use.parts)
        used = {use.node for node in graph for use in node.uses}.union(self._kept)
        # Where others pick some points of a bulky step, the rest would be computed only to be freed.
        picked = {node.step for node in used if node.step.bulky}
        for node in graph:
            if node.step.settings.keep:
                self._kept[node].add(())
            if node in self._kept or not (node in used or node.step in picked):
                self.demand(node)

    def demand(self, node: StepNode) -> None:
        """See that a node's result will be in the store, with the fields that outputs hold."""
        result = self.find(node)
        if node not in self.todo and not (result and self._is_kept(node, result)):
            self._schedule(node)

    def keep_policy(self, node: StepNode) -> KeepPolicy:
        before = self.results.get(node)
        numbers = frozenset(before.entry.files if before else ())
        return KeepPolicy(node.step.bulky, tuple(self._kept.get(node, ())), numbers)

    def is_enough(self, node: StepNode, result: StepResult) -> bool:
        """Whether a result has every part that is still wanted of it."""
        wanted = (use.parts for user, use in self._users.get(node, ()) if user in self.todo)
        return self._is_kept(node, result) and all(map(result.has, wanted))

    def points_left(self, node: StepNode) -> tuple[list[tuple[int, ...]] | None, list[str]] | None:
        """The points of `over` that are left, or None for all, and the labels of the others. None if it cannot run."""
        lost = {use.gather_index for use in node.uses if use.node in self.failed or use.node in self.blocked}
        if None in lost or len(lost) > node.step.settings.allow_missing:
            return None
        if not lost:
            return None, []
        over = node.step.over
        labels = [label_at(over, gather_index) for gather_index in grid_indices(over) if gather_index in lost]
        left = [gather_index for gather_index in grid_indices(over) if gather_index not in lost]
        return (left, [f"{node}: {label}" for label in labels]) if left else None

    def may_be_missing(self, node: StepNode) -> bool:
        """Whether a node without a result was only wanted by other steps, which then either dropped it or failed."""
        return bool(self._users.get(node))

    def finish(self, node: StepNode, result: StepResult, made: bool) -> None:
        self.results[node] = result
        for user, use in self._users.get(node, ()):
            if user in self.todo:
                self._hold(result, user, use)
        self._free_unneeded(node, result)
        self._end(node, "ran" if made else "reused")

    def fail(self, node: StepNode, message: str | None) -> None:
        """With no message, the node is blocked by another's failure."""
        self.results.pop(node, None)
        if message is None:
            self.blocked.add(node)
        else:
            self.failed[node] = message
        self._end(node, "blocked" if message is None else "failed")

    def lose(self, node: StepNode, corrupt: bool) -> None:
        """Forget a result's fields in memory, or with `corrupt` the whole of it."""
        self.holding[node.step].discard(node)
        if result := self.results.get(node):
            result.held.clear()
            if corrupt:
                self.store.remove(self.results.pop(node).entry)

    def requeue(self, node: StepNode) -> None:
        """Put back a node that was started, after whatever it uses that is no longer there."""
        del self.todo[node]
        self._schedule(node)

    def push(self, node: StepNode) -> None:
        point = node.point
        order = (*(point.get(axis, -1) for axis in self._axes), self._rank[node.step])
        self.ready.append((order, node))

    def find(self, node: StepNode) -> StepResult | None:
        if node not in self._states and node not in self.todo and (entry := self.store.read(node.key)):
            self.results[node] = StepResult(replace(entry, provenance={"missing": entry.provenance["missing"]}))
            self._mark(node, "reused")
        return self.results.get(node)

    def _mark(self, node: StepNode, state: str) -> None:
        counts = self.counts[node.step.name]
        if before := self._states.get(node):
            counts[before] -= 1
        counts[state] += 1
        self._states[node] = state

    def _is_kept(self, node: StepNode, result: StepResult) -> bool:
        return all(result.has(parts, stored=True) for parts in self._kept.get(node, ()))

    def _schedule(self, first: StepNode) -> None:
        self.todo[first], stack = 0, [first]
        while stack:
            node = stack.pop()
            self._mark(node, "waiting")
            for use in node.uses:
                if use.node in self.failed or use.node in self.blocked:
                    continue
                self._users[use.node].append((node, use))
                if (result := self.find(use.node)) and result.has(use.parts):
                    self._hold(result, node, use)
                    continue
                self.todo[node] += 1
                self._waiters[use.node].append(node)
                if use.node not in self.todo:
                    self.todo[use.node] = 0
                    stack.append(use.node)
            if not self.todo[node]:
                self.push(node)

    @staticmethod
    def _hold(result: StepResult, user: StepNode, use: Dependency) -> None:
        fields = [leaf["leaf"] for leaf in leaves_of(result.entry.tree, use.parts) if leaf["is"] == "field"]
        if any(not use.local or number not in result.entry.files for number in fields):
            result.holders[user] = None

    def _free_unneeded(self, node: StepNode, result: StepResult) -> None:
        """Free what nothing needs. A field that only waits to be gathered holds up no other point of its step."""
        if not result.holders:
            result.held.clear()
        if result.held and any(not holder.step.over for holder in result.holders):
            self.holding[node.step].add(node)
        else:
            self.holding[node.step].discard(node)

    def _end(self, node: StepNode, state: str) -> None:
        del self.todo[node]
        self._mark(node, state)
        for use in node.uses:
            if (result := self.results.get(use.node)) and node in result.holders:
                del result.holders[node]
                self._free_unneeded(use.node, result)
        for waiter in self._waiters.pop(node, ()):
            self.todo[waiter] -= 1
            if not self.todo[waiter]:
                self.push(waiter)
