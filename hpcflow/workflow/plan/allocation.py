"""The allocation that a run would need on a site: workers, memory, node-hours and disk, as a proposal states them."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from hpcflow.machine import MEMORY_SHARE
from hpcflow.ops import Cost, Sketch
from hpcflow.workflow.plan.history import History, settings_of
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.plan.point_estimate import PointEstimate, estimate_point, spread_of
from hpcflow.workflow.plan.scaling import UNKNOWN_DISK, Scaling, part_sketch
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
    points. `at_once` of them run together, on the `nodes_held` of whole jobs, for `hours` in all. `is_least` says
    that the times are only lower bounds.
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
    is_least: bool


@dataclass(frozen=True)
class Allocation:
    """The totals are lower bounds if the time of any step is `unknown`.

    `jobs` counts those of the full wall time that they fill.
    """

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

    @property
    def disk_is_least(self) -> bool:
        return any(UNKNOWN_DISK in step.guessed for step in self.steps)


def allocation_for(
    site: Site, queue: StepQueue, history: History, outputs: Iterable[tuple[StepNode, tuple[str, ...]]]
) -> Allocation:
    """`outputs` has each part of a result that an output file would hold."""
    left = ([node for node in nodes if node in queue.todo] for nodes in queue.graph.nodes.values())
    scaling = Scaling(history)
    steps = [_step_allocation(site, queue, scaling, nodes) for nodes in left if nodes]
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
        sum(_output_bytes(scaling, node, parts) for node, parts in outputs),
        max((step.checkpoint_bytes for step in steps), default=0),
        [step.name for step in steps if step.seconds is None or step.is_least],
        [
            f"the step '{step.name}' needs {step.nodes:,} nodes for its {step.memory / 1e9:,.1f} GB, and the profile "
            f"allows {site.nodes:,}" + "; raise jobs.max or nodes" * bool(site.walltime)
            for step in steps
            if step.nodes > site.nodes
        ],
    )


def _step_allocation(site: Site, queue: StepQueue, scaling: Scaling, nodes: list[StepNode]) -> StepAllocation:
    step, independent = nodes[0].step, queue.independent_points(nodes[0].step.name)
    # At random, since every n-th point could have the same value of an inner axis, such as the heaviest mass.
    sample = random.Random(0).sample(nodes, min(len(nodes), _SAMPLES))
    found = {node: _point(site, queue, scaling, node, independent) for node in {*sample, nodes[0], nodes[-1]}}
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
    stored, guessed = _stored_bytes(queue, scaling, nodes)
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
        any(point.is_least for point in points),
    )


def _point(
    site: Site, queue: StepQueue, scaling: Scaling, node: StepNode, independent: int
) -> tuple[PointEstimate, Cost]:
    """A point is offered its share of the workers, as in a run, and at least as many as its memory takes."""
    recipe, total, inputs = queue.graph.recipe(node), site.nodes * site.workers, scaling.inputs(node)
    op = recipe.instance.op
    stated = op.cost(1) if op else Cost()
    cost = (scaled := scaling.cost(node, inputs, stated)) or stated
    fewest = max(1, math.ceil(cost.memory / (MEMORY_SHARE * site.memory)))
    resources = site.resources(max(fewest, total // points_at_once(independent, total, fewest)))
    spread = spread_of(op, cost, resources, fewest, inputs.dims if scaled else None)
    spread = spread._replace(workers=max(spread.workers, fewest))
    earlier = scaling.history.of(node.step.settings.op)
    estimate = estimate_point(node.step.name, settings_of(recipe.content), inputs, cost, spread, resources, earlier)
    if scaled and scaled.seconds and not stated.is_least:
        estimate.guessed.append("only the memory of its inputs and its result, since a user's function made its fields")
    return estimate, cost


def _stored_bytes(queue: StepQueue, scaling: Scaling, nodes: list[StepNode]) -> tuple[int, list[str]]:
    """What the nodes add to the store, and what is guessed of that. A bulky step adds only the parts that are kept."""
    total, guessed = float(_ENTRY_BYTES * len(nodes)), set[str]()
    for node in nodes:
        policy = queue.keep_policy(node)
        kept = list(policy.parts)
        if not policy.bulky or () in kept:
            kept = [(), *(parts for parts in kept if part_sketch(node, parts).on_request)]
        for parts in kept:
            known = part_sketch(node, parts).nbytes
            size, guess = (known, "") if known else scaling.learned_bytes(node, parts)
            total += size
            guessed.add(guess)
    return round(total), sorted(guessed - {""})


def _output_bytes(scaling: Scaling, node: StepNode, parts: tuple[str, ...]) -> int:
    """An output holds every number of a shape, so a source, though stored as one time slice, is a whole propagator."""
    sketch = part_sketch(node, parts)
    whole = sketch if sketch.shape is None else Sketch(shape=sketch.shape, dtype=sketch.dtype)
    return whole.nbytes or round(scaling.learned_bytes(node, parts)[0])


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
