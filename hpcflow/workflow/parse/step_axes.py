"""Works out which axes a step repeats over, and which it gathers with `over`."""

from __future__ import annotations

import typing
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from hpcflow.formula import suggest
from hpcflow.workflow.parse.structure import Step, Workflow
from hpcflow.workflow.parse.templates import Broken, Container, Gather, Pick, Previous, contain, descendants, references


def with_axes(workflow: Workflow, step: Step, axes_known: bool) -> Step:
    """The step with its axes, and with the arguments that it gathers wrapped in `Gather`.

    `axes_known` is false if a step that it uses has a mistake. That step's axes are then unknown, so an axis that seems
    to be missing is not reported.
    """
    check_picks(workflow, step.arguments.values(), axes_known)
    varying = {axis.name: axis for axis in workflow.axes_of(*step.arguments.values())}
    over = step.settings.gathered
    for index, name in enumerate(over):
        place = (*step.place, "over", index)
        if name not in workflow.axes:
            workflow.source.complain(place, f"'{name}' is no axis of the sweep{suggest(name, workflow.axes)}")
        elif name in step.scope or name in over[:index]:
            cause = "used in a formula" if name in step.scope else "named twice"
            workflow.source.complain(place, f"'{name}' is {cause}, so it cannot be gathered")
        elif (
            name not in varying
            and axes_known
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
    """Wrap a value in `Gather` if it varies along the step's `over` axes.

    Each entry of a mapping is gathered by itself, and so is each item of an argument that the op declares as a list.
    """
    varying = workflow.varying(value)
    axes = tuple(axis.name for axis in step.over if axis.name in varying)
    if not axes:
        return value
    if isinstance(value, Container) and isinstance(value.items, dict):
        return contain({name: _gathered(workflow, item, step) for name, item in value.items.items()}, value.place)
    if isinstance(value, Container) and is_list:
        return contain([_gathered(workflow, item, step) for item in value.items], value.place)
    return Gather(value.place, 0, value, tuple(a.name for a in step.over) if step.settings.allow_missing else axes)


def check_picks(workflow: Workflow, templates: Collection[Any], axes_known: bool = True) -> None:
    """Check that each `{from, at}` names axes along which its value varies, and points known before the run.

    Also check that each `{previous, along, first}` names an axis.
    """
    for inner in (inner for template in templates for inner in descendants(template)):
        if isinstance(inner, Previous) and inner.along not in workflow.axes:
            message = f"'{inner.along}' is no axis of the sweep{suggest(inner.along.lstrip('$'), workflow.axes)}"
            workflow.source.complain((*inner.place, "along"), message)
    for pick in (inner for template in templates for inner in descendants(template) if isinstance(inner, Pick)):
        varying = workflow.varying(pick.value)
        for name, value in list(pick.at.items()):
            place = (*pick.place, "at", name)
            if name not in varying and (axes_known or name not in workflow.axes):
                workflow.source.complain(
                    place, f"the value does not vary along '{name}'{suggest(name, varying)}", at_key=True
                )
                pick.at[name] = Broken(place, 0)
            elif any(reference.name not in {**workflow.params, **workflow.axes} for reference in references(value)):
                workflow.source.complain(place, "a point is picked before anything runs, so not by a step's result")
                pick.at[name] = Broken(place, 0)
