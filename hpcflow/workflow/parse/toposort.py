"""The order of a workflow's steps, and the axes that each repeats over and gathers."""

from __future__ import annotations

import math
import typing
from collections.abc import Iterable
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING, Any

from hpcflow.formula import suggest
from hpcflow.workflow.parse.sweeps import MAX_STEPS
from hpcflow.workflow.parse.templates import Broken, Container, Gather, Pick, children, contain, descendants, references

if TYPE_CHECKING:
    from hpcflow.workflow.parse.structure import Step, Workflow

MAX_REFERENCES = 20_000_000


def order_steps(workflow: Workflow, steps: dict[str, Step]) -> None:
    """Add the steps to the workflow, each with its axes and after those that it uses."""
    uses = {
        name: {r.name: r for value in step.arguments.values() for r in references(value) if r.name in steps}
        for name, step in steps.items()
    }
    while True:
        try:
            order = list(TopologicalSorter(uses).static_order())
            break
        except CycleError as error:
            cycle = error.args[1][::-1]
            message = f"steps use each other in a circle: {' -> '.join(cycle)}; remove one of those references"
            workflow.source.complain(uses[cycle[0]][cycle[1]].place, message)
            for name in cycle:
                steps[name], uses[name] = replace(steps[name], op=None, arguments={}), {}
    for name in order:
        workflow.steps[name] = _sweep(
            workflow, steps[name], sound=all(workflow.steps[other].op for other in uses[name])
        )


def _sweep(workflow: Workflow, step: Step, sound: bool) -> Step:
    """Give a step its axes. It is `sound` if those of the steps that it uses can be relied on."""
    check_picks(workflow, step.arguments.values(), sound)
    varying = {axis.name: axis for axis in workflow.axes_of(*step.arguments.values())}
    over = [step.settings.over] if isinstance(step.settings.over, str) else step.settings.over
    for index, name in enumerate(over):
        place = (*step.place, "over", index)
        if name not in workflow.axes:
            workflow.source.complain(place, f"'{name}' is no axis of the sweep{suggest(name, workflow.axes)}")
        elif name in step.scope or name in over[:index]:
            cause = "used in a formula" if name in step.scope else "named twice"
            workflow.source.complain(place, f"'{name}' is {cause}, so it cannot be gathered")
        elif (
            name not in varying
            and sound
            and not any(isinstance(t, Broken) for v in step.arguments.values() for t in descendants(v))
        ):
            workflow.source.complain(place, f"no argument varies along '{name}', so there is nothing to gather")
    if step.settings.allow_missing and not over:
        workflow.source.complain((*step.place, "allow_missing"), "allow_missing needs `over` beside it", at_key=True)
    step = replace(step, over=tuple(varying[name] for name in dict.fromkeys(over) if name in varying))
    fields = step.op.model_fields if step.op else {}
    lists = {f.alias or name for name, f in fields.items() if typing.get_origin(f.annotation) is list}
    arguments = {name: _gathered(workflow, value, step, name in lists) for name, value in step.arguments.items()}
    return replace(step, arguments=arguments, axes=workflow.axes_of(*arguments.values(), *step.scope.values()))


def _gathered(workflow: Workflow, value: Any, step: Step, is_list: bool = False) -> Any:
    """Each entry of a mapping is an argument of its own, and so is each item where the op asks for a list."""
    varying = workflow.varying(value)
    axes = tuple(axis.name for axis in step.over if axis.name in varying)
    if not axes:
        return value
    if isinstance(value, Container) and isinstance(value.items, dict):
        return contain({name: _gathered(workflow, item, step) for name, item in value.items.items()}, value.place)
    if isinstance(value, Container) and is_list:
        return contain([_gathered(workflow, item, step) for item in value.items], value.place)
    return Gather(value.place, 0, value, tuple(a.name for a in step.over) if step.settings.allow_missing else axes)


def check_picks(workflow: Workflow, templates: Iterable[Any], sound: bool = True) -> None:
    for pick in (inner for template in templates for inner in descendants(template) if isinstance(inner, Pick)):
        varying = workflow.varying(pick.value)
        for name, value in list(pick.at.items()):
            place = (*pick.place, "at", name)
            if name not in varying and (sound or name not in workflow.axes):
                workflow.source.complain(
                    place, f"the value does not vary along '{name}'{suggest(name, varying)}", at_key=True
                )
                pick.at[name] = Broken(place, 0)
            elif any(reference.name not in {**workflow.params, **workflow.axes} for reference in references(value)):
                workflow.source.complain(place, "a point is picked before anything runs, so not by a step's result")
                pick.at[name] = Broken(place, 0)


def limit_size(workflow: Workflow) -> None:
    def count(template: Any) -> int:
        axes = template.axes if isinstance(template, Gather) else ()
        return math.prod(len(workflow.axes[name]) for name in axes) * (sum(map(count, children(template))) or 1)

    steps = links = 0
    sizes = [(step.place, step.axes, step.arguments.values()) for step in workflow.steps.values()]
    for place, axes, templates in [
        *sizes,
        *((place, workflow.axes_of(name, value), [value]) for name, value, place in workflow.outputs),
    ]:
        points = math.prod(map(len, axes))
        steps, links = steps + points * (place[0] == "steps"), links + points * sum(map(count, templates))
        if steps > MAX_STEPS or links > MAX_REFERENCES:
            workflow.source.complain(
                place,
                f"here the sweep reaches {steps:,} steps with {links:,} values, "
                f"and the limits are {MAX_STEPS:,} and {MAX_REFERENCES:,}; run it in parts",
            )
            workflow.source.check()
