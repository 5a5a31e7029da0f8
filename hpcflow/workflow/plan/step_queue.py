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
"""A ready node, preceded by its sort key."""


@dataclass(slots=True, eq=False)
class StepResult:
    """A node's entry in the store, with those of its fields that are in memory."""

    entry: Entry
    held: dict[int, Any] = field(default_factory=dict)
    """The fields that are in memory, by their leaves' numbers."""
    holders: dict[StepNode, None] = field(default_factory=dict)
    """The unfinished nodes that need those fields. The fields are freed when the last of these has finished."""

    def has(self, parts: tuple[str, ...], stored: bool = False) -> bool:
        """Whether every leaf of a part is in the store or in memory. With `stored`, only the store counts."""
        numbers = (leaf["leaf"] for leaf in leaves_of(self.entry.tree, parts))
        return all(number in self.entry.files or (number in self.held and not stored) for number in numbers)


class Unavailable(Exception):
    """These results are damaged or lost, and must be made again."""

    def __init__(self, nodes: Iterable[StepNode], cause: str, corrupt: bool = False) -> None:
        super().__init__(cause)
        self.nodes, self.corrupt = list(nodes), corrupt


def points_at_once(points: int, workers: int, fewest: int) -> int:
    """Among how many of a step's independent points the workers are divided, if each needs at least `fewest`."""
    return max(1, min(points, workers // fewest))


class StepQueue:
    """The nodes that must still run, and the results that they wait for.

    It works back from the outputs and from the steps that nothing uses, and stops wherever the store has the result.
    `todo` maps each unfinished node to the number of results that it waits for. At zero, the node moves to `ready`.

    Ready nodes sort in the order of the sweep, with the axes of bulky steps outermost. So everything that needs a field
    runs soon after the field is made, and the field can be freed early. The axes of chains are innermost, so
    that few streams are under way at once. `holding` has, for each step, the nodes whose fields are waiting in memory.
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
        chained = frozenset().union(*(step.chain_axes for step in steps))
        self._axes.sort(key=chained.__contains__)
        for use in outputs:
            self._kept[use.node].add(use.parts)
        used = {use.node for node in graph for use in node.uses}.union(self._kept)
        # If only some points of a bulky step are used, the others are skipped: their fields would be freed at once.
        picked = {node.step for node in used if node.step.bulky and not node.step.chain_axes}
        for node in graph:
            if node.step.settings.keep:
                self._kept[node] |= {(), *((name,) for name in node.sketch.parts or ())}
            if node in self._kept or not (node in used or node.step in picked):
                self.demand(node)

    def demand(self, node: StepNode) -> None:
        """Schedule a node, unless the store already has its result with every field that outputs need."""
        result = self.find(node)
        if node not in self.todo and not (result and self._is_kept(node, result)):
            self._schedule(node)

    def independent_points(self, name: str) -> int:
        """How many of a step's unfinished points could run at once. Of each chain, that is one."""
        if not (step := self.graph.workflow.steps[name]).chain_axes:
            return self.counts[name]["waiting"]
        free = [k for k, axis in enumerate(step.axes) if axis.name not in step.chain_axes]
        return len({tuple(node.index[k] for k in free) for node in self.graph.nodes[name] if node in self.todo})

    def keep_policy(self, node: StepNode) -> KeepPolicy:
        before = self.results.get(node)
        numbers = frozenset(before.entry.files if before else ())
        return KeepPolicy(node.step.bulky, tuple(self._kept.get(node, ())), numbers)

    def is_enough(self, node: StepNode, result: StepResult) -> bool:
        """Whether a result has every part that is still wanted of it."""
        wanted = (use.parts for user, use in self._users.get(node, ()) if user in self.todo)
        return self._is_kept(node, result) and all(map(result.has, wanted))

    def points_left(self, node: StepNode) -> tuple[list[tuple[int, ...]] | None, list[str]] | None:
        """Which points a node can gather, given the failures so far. None means that the node cannot run at all.

        Otherwise the result is the points of `over` that are left, or None if all are, and the labels of those that
        dropped out.
        """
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
        """Whether a node without a result has users, which then either let it drop out or failed in their turn."""
        return bool(self._users.get(node))

    def finish(self, node: StepNode, result: StepResult, made: bool) -> None:
        """Record a node's result. `made` says that it was computed, and not found in the store."""
        self.results[node] = result
        for user, use in self._users.get(node, ()):
            if user in self.todo:
                self._hold(result, user, use)
        self._free_unneeded(node, result)
        self._end(node, "ran" if made else "reused")

    def fail(self, node: StepNode, message: str | None) -> None:
        """Record a failure. With no message, the node did not run, because something that it uses has failed."""
        self.results.pop(node, None)
        if message is None:
            self.blocked.add(node)
        else:
            self.failed[node] = message
        self._end(node, "blocked" if message is None else "failed")

    def lose(self, node: StepNode, corrupt: bool) -> None:
        """Forget a result's fields in memory. If it is `corrupt`, also remove it from the store."""
        self.holding[node.step].discard(node)
        if result := self.results.get(node):
            result.held.clear()
            if corrupt:
                self.store.remove(self.results.pop(node).entry)

    def requeue(self, node: StepNode) -> None:
        """Schedule a started node again, together with whichever of its inputs have been lost."""
        del self.todo[node]
        self._schedule(node)

    def push(self, node: StepNode) -> None:
        """Mark a node as ready."""
        point = node.point
        order = (*(point.get(axis, -1) for axis in self._axes), self._rank[node.step])
        self.ready.append((order, node))

    def find(self, node: StepNode) -> StepResult | None:
        """A node's result, if it has one. The store is asked only about nodes that have no state yet."""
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
        """Add a node to `todo`, and with it every node upstream whose result is needed and missing."""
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
        """Keep a result's fields in memory for a user, unless that user can just as well read them from the store."""
        fields = [leaf["leaf"] for leaf in leaves_of(result.entry.tree, use.parts) if leaf["is"] == "field"]
        if any(not use.local or number not in result.entry.files for number in fields):
            result.holders[user] = None

    def _free_unneeded(self, node: StepNode, result: StepResult) -> None:
        """Free a result's fields if no node needs them, and bring `holding` up to date.

        A field that only waits to be gathered does not count in `holding`: the gather needs the step's other points
        too, so they must not be held back. Nor does one that only waits for the next point of its chain.
        """
        if not result.holders:
            result.held.clear()
        if result.held and any(not holder.step.over and holder.step is not node.step for holder in result.holders):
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
