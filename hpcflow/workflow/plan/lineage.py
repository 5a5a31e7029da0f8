"""Which gauge configurations a result comes from, so that statistics never count one twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hpcflow.ops.core.planner_hooks import ENSEMBLE, Lineage
from hpcflow.store import digest
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.parse.templates import Container, Previous, descendants, references
from hpcflow.workflow.plan.nodes import NO_LINEAGE, Dependency, StepNode


def lineage_of(node: StepNode, steps: Mapping[str, Step]) -> Lineage:
    """The configurations that a node's result comes from.

    A gauge field is a new configuration, unless it is a smeared copy of another. Other results inherit the
    configurations of their inputs.
    """
    facts = node.sketch.facts
    if (node.sketch.kind == "gauge" and not facts) or _updates_gauge_field(node, steps):
        return Lineage(frozenset([node.key]))
    if not (uses := [use for use in node.uses if use.node.lineage is not NO_LINEAGE]) and not facts:
        return NO_LINEAGE
    gathered = _merged(use.node.lineage for use in uses if use.gather_index is not None)
    if len(gathered.configurations) > 1:
        # An ensemble counts as one thing, so that samples stay apart when each is compared with their mean.
        gathered = _as_one(gathered)
    inherited = _merged([gathered, *(use.node.lineage for use in uses if use.gather_index is None)])
    if node.step.starts_next and len(inherited.configurations) > 1:
        inherited = _as_one(inherited)  # Or else the sets would grow with every point of the chain.
    own = frozenset([facts["links"]] if facts.get("links") else [])
    return Lineage(
        inherited.configurations or own, inherited.is_open or facts.get("time_boundary") in ("open", "openqcd")
    )


def lineages_of_samples(template: Any, uses_of: Callable[[Any], Sequence[Dependency]]) -> list[Lineage]:
    """A lineage for each sample in an argument.

    The samples are the items of a list, or the points that `over` gathers. Any other argument is a single sample.
    """
    if isinstance(template, Container) and isinstance(template.items, list):
        return [_merged(use.node.lineage for use in uses_of(item)) for item in template.items]
    points = defaultdict(list)
    for use in uses_of(template):
        points[use.gather_index].append(use.node.lineage)
    return list(map(_merged, points.values()))


def gauge_chains(steps: Mapping[str, Step]) -> list[tuple[str, ...]]:
    """The axes of each chain of gauge fields: those that tell its streams apart, and then the one it runs along."""
    return [
        tuple(sorted((axis.name for axis in step.axes), key=step.chain_axes.__contains__))
        for step in steps.values()
        if step.starts_next and (_gives_gauge_field(step) or _starts_from_gauge_field(step, steps))
    ]


def _as_one(lineage: Lineage) -> Lineage:
    return Lineage(frozenset([ENSEMBLE + digest(" ".join(sorted(lineage.configurations)))]), lineage.is_open)


def _updates_gauge_field(node: StepNode, steps: Mapping[str, Step]) -> bool:
    """Whether it is a point of a chain in which a user's own code goes on from a gauge field."""
    return node.step.starts_next and node.sketch.kind == "any" and _starts_from_gauge_field(node.step, steps)


def _starts_from_gauge_field(step: Step, steps: Mapping[str, Step]) -> bool:
    templates = (inner for value in step.arguments.values() for inner in descendants(value))
    starts = (steps.get(r.name) for inner in templates if isinstance(inner, Previous) for r in references(inner.first))
    return any(start and _gives_gauge_field(start) for start in starts)


def _gives_gauge_field(step: Step) -> bool:
    return step.op is not None and step.op.declared.gives == "gauge"


def _merged(lineages: Iterable[Lineage]) -> Lineage:
    each = list(lineages)
    return Lineage(frozenset().union(*(one.configurations for one in each)), any(one.is_open for one in each))
