"""The allocation that a run would need on a site: workers, memory, node-hours and disk, as a proposal states them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from hpcflow.machine import MEMORY_SHARE
from hpcflow.ops import Cost, Sketch
from hpcflow.workflow.parse.template_values import part_of
from hpcflow.workflow.plan.history import History, settings_of
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.plan.point_estimate import PointEstimate, estimate_point, spread_of
from hpcflow.workflow.plan.site import Site
from hpcflow.workflow.plan.step_queue import StepQueue, points_at_once

_SAMPLES = 48
_ENTRY_BYTES = 4096
"""What a result's entry takes on a disk, beside its arrays."""
_CHECKPOINT_SECONDS = 120
_CHECKPOINT_RESULTS = 3
"""A checkpoint is taken to be 1.5 times its step's result, and the old one stays until the new one is whole."""


@dataclass(frozen=True)
class StepAllocation:
    """What a step's `points` that are left to run would take.

    `workers`, `nodes` and `memory` are those of its largest point, and `seconds` and `iterations` are means over the
    points. `at_once` of them run together, on the `nodes_held` of whole jobs, for `hours` in all.
    """

    name: str
    op: str
    points: int
    workers: int
    nodes: int
    memory: int
    at_once: int
    nodes_held: int
    seconds: float | None
    iterations: float | None
    hours: float | None
    node_hours: float | None
    stored_bytes: int
    checkpoint_bytes: int
    learned: list[str]
    guessed: list[str]


@dataclass(frozen=True)
class Allocation:
    """The totals leave out the steps that are `unknown`. `jobs` counts those of the full wall time that they fill."""

    site: Site
    steps: list[StepAllocation]
    node_hours: float
    core_hours: float
    gpu_hours: float
    hours: float
    jobs: int | None
    most_nodes: int
    store_bytes: int
    output_bytes: int
    checkpoint_bytes: int
    unknown: list[str]
    too_large: list[str]


def allocation_for(
    site: Site, queue: StepQueue, history: History, outputs: Iterable[tuple[StepNode, tuple[str, ...]]]
) -> Allocation:
    """`outputs` has each part of a result that an output file would hold."""
    left = ([node for node in nodes if node in queue.todo] for nodes in queue.graph.nodes.values())
    steps = [_step_allocation(site, queue, history, nodes) for nodes in left if nodes]
    node_hours = sum(step.node_hours or 0 for step in steps)
    return Allocation(
        site,
        steps,
        node_hours,
        node_hours * site.workers * site.threads,
        node_hours * site.workers * (site.device == "gpu"),
        sum(step.hours or 0 for step in steps),
        math.ceil(node_hours * 3600 / (site.nodes_per_job * site.walltime)) if site.walltime else None,
        max((step.nodes_held for step in steps), default=0),
        sum(step.stored_bytes for step in steps),
        sum(_part(node, parts).nbytes for node, parts in outputs),
        max((step.checkpoint_bytes for step in steps), default=0),
        [step.name for step in steps if step.seconds is None],
        [
            f"the step '{step.name}' needs {step.nodes:,} nodes for its {step.memory / 1e9:,.1f} GB, and the profile "
            f"allows {site.nodes:,}" + "; raise jobs.max or nodes" * bool(site.walltime)
            for step in steps
            if step.nodes > site.nodes
        ],
    )


def _step_allocation(site: Site, queue: StepQueue, history: History, nodes: list[StepNode]) -> StepAllocation:
    step, independent = nodes[0].step, queue.independent_points(nodes[0].step.name)
    # At random, since every n-th point could have the same value of an inner axis, such as the heaviest mass.
    sample = random.Random(0).sample(nodes, min(len(nodes), _SAMPLES))
    found = {node: _point(site, queue, history, node, independent) for node in {*sample, nodes[0], nodes[-1]}}
    points = [found[node][0] for node in sample]
    workers = max(point.workers for point, _ in found.values())
    at_once = max(1, min(independent, site.nodes * site.workers // workers))
    held = -(-site.nodes_for(at_once * workers) // site.nodes_per_job) * site.nodes_per_job
    seconds = _mean(point.seconds for point in points)
    hours = node_hours = None
    if seconds is not None:
        busy = _mean(point.seconds and point.seconds * point.workers for point in points) or 0.0
        hours = seconds * -(-len(nodes) // at_once) / 3600
        node_hours = held * busy * len(nodes) / (at_once * workers) / 3600
    stored, guessed = _stored_bytes(queue, history, nodes)
    is_long = (seconds or 0) > _CHECKPOINT_SECONDS
    return StepAllocation(
        step.name,
        step.settings.op,
        len(nodes),
        workers,
        site.nodes_for(workers),
        max(cost.memory for _, cost in found.values()),
        at_once,
        held,
        seconds,
        _mean(point.iterations for point in points),
        hours,
        node_hours,
        stored,
        is_long * at_once * _CHECKPOINT_RESULTS * max(node.sketch.nbytes for node in found),
        sorted({text for point in points for text in point.learned}),
        sorted({text for point in points for text in point.guessed}) + guessed,
    )


def _point(
    site: Site, queue: StepQueue, history: History, node: StepNode, independent: int
) -> tuple[PointEstimate, Cost]:
    """A point is offered its share of the workers, as in a run, and at least as many as its memory takes."""
    recipe, total = queue.graph.recipe(node), site.nodes * site.workers
    op = recipe.instance.op
    cost = op.cost(1) if op else Cost()
    fewest = max(1, math.ceil(cost.memory / (MEMORY_SHARE * site.memory)))
    resources = site.resources(max(fewest, total // points_at_once(independent, total, fewest)))
    spread = spread_of(op, cost, resources, fewest)
    spread = spread._replace(workers=max(spread.workers, fewest))
    earlier = history.of(node.step.settings.op)
    return estimate_point(node.step.name, settings_of(recipe.content), cost, spread, resources, earlier), cost


def _stored_bytes(queue: StepQueue, history: History, nodes: list[StepNode]) -> tuple[int, list[str]]:
    """What the nodes add to the store, and what is guessed of that. A bulky step adds only the parts that are kept."""
    total, unknown, step = _ENTRY_BYTES * len(nodes), 0, nodes[0].step
    for node in nodes:
        policy = queue.keep_policy(node)
        kept = [_part(node, parts) for parts in policy.parts]
        if not policy.bulky or () in policy.parts:
            kept = [node.sketch, *(part for part in kept if part.on_request)]
        for sketch in kept:
            total += sketch.nbytes
            unknown += not sketch.nbytes
    if not unknown:
        return total, []
    if earlier := [each.stored_bytes for each in history.of(step.settings.op) if each.step == step.name]:
        return total + round(unknown * fmean(earlier)), []
    return total, ["no disk for results of unknown size"]


def _part(node: StepNode, parts: tuple[str, ...]) -> Sketch:
    sketch: Sketch = part_of(node.sketch, parts, node.step.name)
    return sketch


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
