"""Finds the chains of a workflow: the steps that use their own earlier points, directly or through other steps."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hpcflow.workflow.parse.structure import Step, Workflow
from hpcflow.workflow.parse.templates import references_by_point


def with_chains(workflow: Workflow, steps: dict[str, Step]) -> dict[str, Step]:
    """The steps, with their places in chains.

    A reference to an earlier point may name a step that comes later. So if there is one, every step is first entered in
    the workflow with its axes.
    """
    links = [
        (name, reference.name, along)
        for name, step in steps.items()
        for value in step.arguments.values()
        for reference, along in references_by_point(value)
        if reference.name in steps
    ]
    if not any(along for *_, along in links):
        return steps
    uses, users = ({name: set[str]() for name in steps} for _ in range(2))
    for user, used, _ in links:
        uses[user].add(used)
        users[used].add(user)
    steps = dict(steps)
    for user, used, along in links:
        if along and (circle := _reached(used, uses) & _reached(user, users)):
            steps |= {name: replace(steps[name], chain_axes=steps[name].chain_axes.union(along)) for name in circle}
            steps[used] = replace(steps[used], starts_next=True)
    _enter_with_axes(workflow, steps)
    return steps


def _reached(start: str, edges: Mapping[str, set[str]]) -> set[str]:
    found, stack = {start}, [start]
    while stack:
        stack += (new := edges[stack.pop()] - found)
        found |= new
    return found


def _enter_with_axes(workflow: Workflow, steps: Mapping[str, Step]) -> None:
    """The steps of a chain take axes from each other, so they are visited until none gains one."""
    workflow.steps.update(steps)
    growing = True
    while growing:
        growing = False
        for name, step in workflow.steps.items():
            varying = workflow.axes_of(*step.arguments.values(), *step.scope.values())
            if (axes := tuple(axis for axis in varying if axis.name not in step.settings.gathered)) != step.axes:
                workflow.steps[name], growing = replace(step, axes=axes), True
