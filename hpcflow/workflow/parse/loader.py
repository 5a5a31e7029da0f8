"""Reads a workflow file, section by section, into a `Workflow`."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from hpcflow.errors import InputError, Place
from hpcflow.formula import suggest
from hpcflow.ops import Op, find_op
from hpcflow.ops.core.arguments import CommandLineText
from hpcflow.ops.core.sketch import shown
from hpcflow.workflow.parse.sections import Sections, StepSettings
from hpcflow.workflow.parse.size_limit import limit_size
from hpcflow.workflow.parse.structure import Step, Workflow, WorkflowError
from hpcflow.workflow.parse.sweeps import Axis, make_axis
from hpcflow.workflow.parse.templates import Broken, Reference, Spelling, children
from hpcflow.workflow.parse.toposort import order_steps
from hpcflow.yaml_document import Spelled, YamlDocument, unspelled

Description: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A workflow's file, or the mapping that the file would hold."""


def load_workflow(description: Description, values: Mapping[str, Any] | None = None) -> Workflow:
    """`values` replace params and axes. Reading goes on after a mistake, so that planning can add its own to them."""
    if isinstance(description, Mapping):
        source, path = YamlDocument("workflow", {"hpcflow": 1, **description}, WorkflowError), None
    else:
        source, path = YamlDocument.read(description, WorkflowError, spelled=True), Path(description).absolute()
    workflow = Workflow(source, path, dict(values or {}))
    sections = _sections(workflow)
    workflow.names = _names(workflow, sections)
    _read_params(workflow, sections["params"])
    _read_axes(workflow, sections["sweep"])
    for name, given in sections["contexts"].items():
        workflow.contexts[name] = workflow.constant(given, ("contexts", name))
    order_steps(workflow, {name: _read_step(workflow, name, given) for name, given in sections["steps"].items()})
    for name, value in sections["outputs"].items():
        place = ("outputs", name)
        workflow.outputs.append((workflow.compile(name, place), workflow.compile(value, place), place))
    limit_size(workflow)
    return workflow


def _sections(workflow: Workflow) -> dict[str, dict[str, Any]]:
    data = workflow.source.data
    if not isinstance(data, dict):
        workflow.source.refuse(f"a workflow is a mapping with 'hpcflow: 1' and 'steps', but found {shown(data)}", 1, 1)
    if "hpcflow" not in data:
        workflow.source.complain((), "the format's version is missing; start the file with 'hpcflow: 1'")
    workflow.validate(Sections, {"hpcflow": 1, **unspelled(data)}, ())
    return {name: data[name] if isinstance(data.get(name), dict) else {} for name in Sections.model_fields}


def _names(workflow: Workflow, sections: dict[str, dict[str, Any]]) -> frozenset[str]:
    """Check the names of params, axes and steps, which share one namespace, and return them."""
    owners: dict[str, str] = {}
    for section in ("params", "sweep", "steps"):
        for name in list(sections[section]):
            if not re.fullmatch(r"[^\W\d]\w*", name):
                message = f"'{name}' cannot be a name: use letters, digits and '_', and start with a letter"
                workflow.source.complain((section, name), message, at_key=True)
            if owners.setdefault(name, section) != section:
                workflow.source.complain(
                    (section, name), f"'{name}' is already a name under {owners[name]}; rename one", at_key=True
                )
                sections[section] = {other: value for other, value in sections[section].items() if other != name}
    settable = [*sections["params"], *sections["sweep"]]
    for name in workflow.values.keys() - set(settable):
        workflow.source.note(f"cannot set '{name}', which is no param or axis{suggest(name, settable)}")
    return frozenset(owners)


def _read_params(workflow: Workflow, given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        workflow.params[name] = _settable(workflow, name, value, ("params", name))


def _settable(workflow: Workflow, name: str, written: Any, place: Place) -> Any:
    """The value of a param or an axis: what `--set` gave, or else what the file says."""
    return (
        _typed(workflow.values[name])
        if name in workflow.values
        else workflow.constant(written, place, Spelling.EVERYWHERE)
    )


def _read_axes(workflow: Workflow, given: Mapping[str, Any]) -> None:
    for name, written in given.items():
        place = ("sweep", name)
        value = _settable(workflow, name, written, place)
        if name in workflow.values and not (
            isinstance(value, list) or (isinstance(value, dict) and {"range", "glob"} & {*value})
        ):
            value = [value]
        workflow.axes[name] = Axis(name, [Broken(place, 0)])
        try:
            if not isinstance(value, Broken):
                workflow.axes[name] = make_axis(name, value, workflow.folder)
        except InputError as error:
            workflow.source.complain(place, f"{error}{' (in the value that was set)' * (name in workflow.values)}")


def _read_step(workflow: Workflow, name: str, given: Any) -> Step:
    place = ("steps", name)
    unknown = Step(name, None, StepSettings(op=""), {})
    if not isinstance(given, dict):
        workflow.source.complain(place, f"a step is a mapping such as {{op: python, ...}}, but found {shown(given)}")
        return unknown
    own = {
        key: workflow.constant(value, (*place, key)) for key, value in given.items() if key in StepSettings.model_fields
    }
    settings = workflow.validate(StepSettings, {k: v for k, v in own.items() if not isinstance(v, Broken)}, place)
    op = None
    try:
        op = find_op(own["op"]) if isinstance(own.get("op"), str) else None
    except InputError as error:
        workflow.source.complain((*place, "op"), str(error))
    typed = {
        key: workflow.source.as_typed((*place, key), given[key]) for key in given if op and key in op.declared.words
    }
    arguments = {
        key: workflow.compile(value, (*place, key), _spelling(op, key))
        for key, value in (given | typed).items()
        if key not in own
    }
    step = replace(unknown, settings=settings or unknown.settings, arguments=arguments)
    if (context := step.settings.context) not in (None, "default", *workflow.contexts):
        message = f"'{context}' is not under contexts{suggest(context, workflow.contexts)}"
        workflow.source.complain((*place, "context"), message)
    formulas = [arguments.get(key) for key in (op.declared.formulas if op else ())]
    words = {word for text in _texts(workflow, formulas) for word in re.findall(r"(?<![\w.])[^\W\d]\w*", text)}
    named = sorted(word for word in words if word in workflow.params or word in workflow.axes)
    return replace(step, op=op, scope={word: Reference(place, 0, word, ()) for word in named})


def _texts(workflow: Workflow, value: Any) -> Iterator[str]:
    """Every text that a value could hold, at any point of the sweep."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Reference):
        values = workflow.axes[value.name].values if value.name in workflow.axes else workflow.params.get(value.name)
        yield from _texts(workflow, values)
    else:
        for item in (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else children(value)
        ):
            yield from _texts(workflow, item)


def _spelling(op: type[Op] | None, argument: str) -> Spelling:
    """Where numbers in this argument stay as they were typed."""
    if op and argument in op.declared.words:
        return Spelling.EVERYWHERE
    return Spelling.NOWHERE if op and argument in op.declared.formulas else Spelling.IN_TEXT


def _typed(value: Any) -> Any:
    """Mark the texts in a value from `--set`, since as paths they start at the current directory."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_typed(item) for item in value]
    return CommandLineText(value) if isinstance(value, str | Path) and not isinstance(value, Spelled) else value
