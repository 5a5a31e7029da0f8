"""What a run would do, and why. Nothing here runs users' code, starts a cluster or writes a result."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcflow.errors import InputError
from hpcflow.machine import usable_cores
from hpcflow.ops import Cost
from hpcflow.ops.core.sketch import shown
from hpcflow.store import FileHashes, Store, UndeclaredInputs
from hpcflow.workflow.parse.loader import Description, load_workflow
from hpcflow.workflow.parse.structure import Workflow
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.plan.output_files import expand_outputs
from hpcflow.workflow.plan.step_queue import StepQueue
from hpcflow.workflow.plan.sweep_graph import SweepGraph
from hpcflow.workflow.records.summary import last_summary

if TYPE_CHECKING:
    from hpcflow.workflow.plan.allocation import Allocation

_SAMPLES = 16
"""How many points of a step are sampled to estimate the cost of all."""

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class StepPlan:
    """One row of `hpcflow plan`.

    `reasons` counts the points that would run, by the cause. `seconds` is an estimate of their total time on one core,
    or None if there is none.
    """

    name: str
    op: str
    context: str
    uses: list[str]
    points: int
    to_run: int
    stored: int
    reasons: dict[str, int] = field(default_factory=dict)
    seconds: float | None = None
    memory: int = 0
    note: str = ""


class Plan:
    """A checked workflow, compared with what a store holds. Making one raises `WorkflowError` with every mistake."""

    def __init__(self, workflow: Workflow, out: PathLike | None = None, store: PathLike | None = None) -> None:
        self.workflow, self.started = workflow, time.time()
        self.out = Path(out) if out is not None else Path("results", workflow.name)
        self.store = Store(store if store is not None else self.out / ".store")
        self._hashes = FileHashes(self.store)
        self._hashes.deferred = set()
        if workflow.contexts:
            from hpcflow.workflow.parse.contexts import check_contexts

            check_contexts(workflow)
        self._expand()

    def _expand(self) -> None:
        self.graph = SweepGraph(self.workflow, self._hashes, UndeclaredInputs(self.store, self.workflow.folder))
        self.outputs = expand_outputs(self.graph, self.out, self.store)
        self.workflow.source.check()

    @property
    def unread_bytes(self) -> int:
        """The size of the input files that `hash_inputs` has yet to read."""
        return sum(path.stat().st_size for path in self._hashes.deferred or ())

    def hash_inputs(self) -> None:
        """Hash the input files that are new or changed, which makes the keys final. A mere check never needs to."""
        unread, self._hashes.deferred = self._hashes.deferred, None
        if unread:
            from multiprocessing.pool import ThreadPool  # Unlike an executor's, its threads do not delay Ctrl-C.

            with ThreadPool(min(8, usable_cores())) as pool:
                pool.map(self._hashes, unread, chunksize=1)
            pool.join()
            vars(self).pop("queue", None)
            self._expand()

    @cached_property
    def queue(self) -> StepQueue:
        """What is left to run. Without a store that is everything, so the input files need not be hashed yet."""
        if self.store.base.is_dir():
            self.hash_inputs()
        return StepQueue(self.graph, self.store, [use for _, uses in self.outputs.values() for use in uses])

    def steps(self, workers: int | None = None) -> list[StepPlan]:
        before, plans = self.store.recall_run(self.out), []
        # Not `self.graph`: making the queue may hash changed files, and that replaces the graph.
        for name, nodes in self.queue.graph.nodes.items():
            step, todo = self.workflow.steps[name], [node for node in nodes if node in self.queue.todo]
            costs = self.costs(name, workers or usable_cores())
            ends = nodes[:1] if step.chain_axes else [nodes[0], nodes[-1]]  # Only later points use `previous`.
            seconds = [cost.seconds for cost in costs if cost.seconds] or self._past_seconds(before.get(name, {}))
            plans.append(
                StepPlan(
                    name,
                    step.settings.op,
                    step.context,
                    list(dict.fromkeys(use.node.step.name for node in ends for use in node.uses)),
                    len(nodes),
                    len(todo),
                    sum(node in self.queue.results and node not in self.queue.todo for node in nodes),
                    dict(Counter(self._reason(node, before.get(name)) for node in todo).most_common()),
                    sum(seconds) / len(seconds) * len(todo) if seconds else None,
                    max((cost.memory for cost in costs), default=0),
                    next((cost.note for cost in costs if cost.note), ""),
                )
            )
        return plans

    def costs(self, name: str, workers: int) -> list[Cost]:
        """The estimated costs of a sample of the step's points that are left to run."""
        todo = [node for node in self.queue.graph.nodes[name] if node in self.queue.todo]
        samples = [*todo[:: max(1, len(todo) // _SAMPLES)], *todo[-1:]]
        ops = (self.graph.instantiate(node, self.graph.sketch_resolver([])).op for node in dict.fromkeys(samples))
        return [op.cost(workers) for op in ops if op]

    def allocation(self, cluster: PathLike, workers: int | None = None) -> Allocation:
        """What the run would need on the cluster of a profile, which is neither started nor reached."""
        from hpcflow.workflow.plan.allocation import allocation_for
        from hpcflow.workflow.plan.history import History
        from hpcflow.workflow.plan.site import read_site

        site, queue, current = read_site(cluster, workers), self.queue, self.current_outputs()
        stored = ([node.key for node in nodes if node in queue.results] for nodes in queue.graph.nodes.values())
        history = History(
            self.store, [*stored, *(list(keys.values()) for keys in self.store.recall_run(self.out).values())]
        )
        uses = (use for output, (_, uses) in self.outputs.items() if output.name not in current for use in uses)
        return allocation_for(site, queue, history, ((use.node, use.parts) for use in uses))

    def require_memory(self, available: int, workers: int) -> None:
        if complaints := self.too_large(available, workers, "the workers have"):
            raise InputError("\n".join(complaints))

    def too_large(self, available: int, workers: int, who_has: str) -> list[str]:
        """A sentence for each step that has points to run, and needs more than the `available` bytes."""
        needs = {name: max((c.memory for c in self.costs(name, workers)), default=0) for name in self.graph.nodes}
        return [
            f"the step '{name}' needs about {needed / 1e9:,.1f} GB of memory, and {who_has} "
            f"{available / 1e9:,.1f} GB; make it smaller, or choose a larger --cluster"
            for name, needed in needs.items()
            if needed > available
        ]

    def current_outputs(self) -> set[str]:
        """The outputs that are on disk as this workflow would write them."""
        recorded = summary.outputs if (summary := last_summary(self.out)) else {}
        return {
            output.name
            for output, (key, _) in self.outputs.items()
            if (old := recorded.get(output.name))
            and (old.key, old.signature) == (key, signature(self.out / output.name))
        }

    def _past_seconds(self, keys: Mapping[str, str]) -> list[float]:
        samples = list(keys.values())[:: max(1, len(keys) // _SAMPLES)]
        return [
            entry.provenance["stop"] - entry.provenance["start"] for entry in map(self.store.read, samples) if entry
        ]

    def _reason(self, node: StepNode, before: Mapping[str, str] | None) -> str:
        """Why a node must run, in words. `before` has the step's key at each point of the last run."""
        if node in self.queue.results:
            return "its fields were freed, and are needed again"
        if self.store.path(node.key).exists():
            return "its stored result is damaged"
        if self.store.read(node.key, "checkpoints"):
            return "resumes from its checkpoint"
        if before is None:
            return "new"
        if node.label not in before:
            return "new point"
        if (entry := self.store.read(before[node.label])) is None:
            return "not finished last time"
        old, new = entry.provenance["recipe"], self.graph.recipe(node).content
        if (old["op"], old["version"]) != (new["op"], new["version"]):
            return "its op changed" if old["op"] != new["op"] else f"{new['op']} has a new version"
        changes = [*_changes(old["arguments"], new["arguments"]), *_changes(old["scope"], new["scope"])]
        if not changes and old.get("code") != new["code"]:
            return "its code changed"
        changes += [f"{name} changed" for name in self.graph.reads.changed(entry.provenance.get("reads", {}))]
        if entry.provenance["missing"]:
            return "points were missing last time"
        return ", ".join(changes[:3]) or "an input file changed, or its path comes from a step"


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The differences between the arguments of two recipes, in words."""
    changes = []
    for name in {**old, **new}:
        was, now = old.get(name), new.get(name)
        if repr(was) == repr(now):
            continue
        if isinstance(was, dict) and isinstance(now, dict) and not any(key.startswith("$") for key in now):
            changes += _changes(was, now) or [f"{name} has another order"]
        elif "'$Code'" in repr(now):
            changes.append("its code changed")
        elif "'$" in repr([was, now]):
            changes.append(f"{'the file in ' * ('$sha256' in repr(now))}{name} changed")
        else:
            changes.append(f"{name}: {shown(was)} -> {shown(now)}")
    return changes


def signature(path: Path) -> str:
    """An output's size and time, which change when someone else replaces or edits it."""
    try:
        found = [file.stat() for file in (path.rglob("*") if path.is_dir() else [path])]
    except OSError:
        return "absent"
    return f"{sum(status.st_size for status in found)} {max((status.st_mtime_ns for status in found), default=0)}"


def check_workflow(description: Description, values: Mapping[str, Any] | None = None) -> dict[str, int]:
    """The number of points of each step, or a `WorkflowError` with every mistake."""
    return {name: len(nodes) for name, nodes in Plan(load_workflow(description, values)).graph.nodes.items()}


def plan_workflow(
    description: Description,
    values: Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    store: PathLike | None = None,
) -> Plan:
    return Plan(load_workflow(description, values), out, store)
