"""Sorts a workflow's steps so that each comes after those that it uses, and reports cycles."""

from __future__ import annotations

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from hpcflow.workflow.parse.chains import with_chains
from hpcflow.workflow.parse.step_axes import with_axes
from hpcflow.workflow.parse.structure import Step, Workflow
from hpcflow.workflow.parse.templates import PREVIOUS_FORM, references_by_point


def order_steps(workflow: Workflow, steps: dict[str, Step]) -> None:
    """Add the steps to the workflow, each with its axes and after those that it uses at the same point."""
    uses = {
        name: {
            r.name: r
            for value in step.arguments.values()
            for r, along in references_by_point(value)
            if r.name in steps and not along
        }
        for name, step in steps.items()
    }
    while True:
        try:
            order = list(TopologicalSorter(uses).static_order())
            break
        except CycleError as error:
            cycle = error.args[1][::-1]
            message = f"steps use each other in a circle: {' -> '.join(cycle)}; remove one of those references"
            message += f", or for a chain write {PREVIOUS_FORM}" * bool(workflow.axes)
            workflow.source.complain(uses[cycle[0]][cycle[1]].place, message)
            for name in cycle:
                steps[name], uses[name] = replace(steps[name], op=None, arguments={}), {}
    steps = with_chains(workflow, {name: steps[name] for name in order})
    for name in order:
        workflow.steps[name] = with_axes(
            workflow, steps[name], axes_known=all(workflow.steps[other].op for other in uses[name])
        )
