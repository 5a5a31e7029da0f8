"""A workflow's structure: its params, axes, contexts, steps and outputs, and which axes each step repeats over."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from pydantic import ValidationError

from hpcflow.errors import InputError, Place
from hpcflow.formula import suggest
from hpcflow.ops import Arguments, Op, find_op
from hpcflow.ops.core.arguments import Typed
from hpcflow.ops.core.sketch import shown
from hpcflow.workflow.parse.file_keys import Sections, Settings
from hpcflow.workflow.parse.sweeps import Axis, make_axis
from hpcflow.workflow.parse.templates import (
    Broken,
    Gather,
    Pick,
    Reference,
    Spelling,
    children,
    compile_value,
    descendants,
    references,
)
from hpcflow.workflow.parse.toposort import limit_size, order_steps
from hpcflow.workflow.parse.validation_messages import findings
from hpcflow.workflow.plan.keys import Canon
from hpcflow.workflow.plan.template_values import Resolver, Unresolved
from hpcflow.yaml_document import MAX_DEPTH, MAX_VALUES, SourceError, Spelled, YamlDocument, unspelled

M = TypeVar("M", bound=Arguments)

Description: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]
"""A workflow's file, or the mapping that the file would hold."""


class WorkflowError(SourceError):
    """Everything that is wrong with a workflow. Nothing has run."""

    subject = "workflow"


@dataclass(frozen=True, eq=False)
class Step:
    """`op` is None where it is unknown. `scope` holds the params and axes that the op's formulas name."""

    name: str
    op: type[Op] | None
    settings: Settings
    arguments: dict[str, Any]
    scope: dict[str, Any] = field(default_factory=dict)
    axes: tuple[Axis, ...] = ()
    over: tuple[Axis, ...] = ()

    @property
    def place(self) -> Place:
        return ("steps", self.name)

    @property
    def bulky(self) -> bool:
        """Whether its fields live only until their last use."""
        keep = self.settings.keep
        return bool(self.op and self.op.declared.bulky) if keep is None else not keep


class Workflow:
    """Reading collects mistakes in `source` and goes on, so that planning can add its own to them.

    `values` replace params and axes. `steps` come after those that they use.
    """

    def __init__(self, description: Description, values: Mapping[str, Any] | None = None) -> None:
        if isinstance(description, Mapping):
            self.source, self.path = YamlDocument("workflow", {"hpcflow": 1, **description}, WorkflowError), None
        else:
            self.source, self.path = (
                YamlDocument.read(description, WorkflowError, spelled=True),
                Path(description).absolute(),
            )
        self.name = self.path.stem if self.path else "workflow"
        self.folder = self.path.parent if self.path else Path.cwd()
        self.params: dict[str, Any] = {}
        self.axes: dict[str, Axis] = {}
        self.steps: dict[str, Step] = {}
        self.values = dict(values or {})
        self._constants = Resolver(self.params, {}, _nothing, Canon(str))

        sections = self._sections()
        self.names = self._names(sections)
        self._read_params(sections["params"])
        self._read_axes(sections["sweep"])
        self.contexts = {name: self.constant(given, ("contexts", name)) for name, given in sections["contexts"].items()}
        order_steps(self, {name: self._read_step(name, given) for name, given in sections["steps"].items()})
        self.outputs = [
            (self.compile(name, ("outputs", name)), self.compile(value, ("outputs", name)), ("outputs", name))
            for name, value in sections["outputs"].items()
        ]
        limit_size(self)

    def validate(self, model: type[M], data: Any, place: Place) -> M | None:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            for finding in findings(error, model, data):
                self.source.report(finding.under(*place))
            return None

    def compile(self, value: Any, place: Place, spelling: Spelling = Spelling.IN_TEXT) -> Any:
        return compile_value(value, place, self.source, self.names, spelling)

    def constant(self, value: Any, place: Place, spelling: Spelling = Spelling.IN_TEXT) -> Any:
        """A value that may use the params read so far, or `Broken`."""
        template = self.compile(value, place, spelling)
        try:
            for reference in references(template):
                if reference.name not in self.params:
                    message = f"only params{' above this one' * (place[0] == 'params')} can be used here"
                    raise Unresolved(f"{message}, and '{reference.name}' is none", reference.place, reference.offset)
            if any(isinstance(inner, Pick) for inner in descendants(template)):
                raise Unresolved("'from' and 'at' pick a point only in steps and outputs", place)
            result = self._constants(template, {})
            if template is not value and not _fits(result):
                raise Unresolved(f"a value holds at most {MAX_VALUES:,} others, nested {MAX_DEPTH} deep", place)
            return result
        except Unresolved as error:
            self.report(error)
            return Broken(place, 0)

    def report(self, error: Unresolved, where: str = "") -> None:
        if str(error):
            self.source.complain(error.mistakes[0].at, f"{error}{where}", error.offset)

    def axes_of(self, *templates: Any) -> tuple[Axis, ...]:
        """The axes along which values vary, in the order of `sweep`."""
        names = set().union(*map(self.varying, templates))
        return tuple(axis for name, axis in self.axes.items() if name in names)

    def varying(self, template: Any) -> set[str]:
        inner = set[str]().union(*map(self.varying, children(template)))
        match template:
            case Reference(name=name) if name in self.steps:
                return {axis.name for axis in self.steps[name].axes}
            case Reference(name=name) if name in self.axes:
                return {name}
            case Pick():
                return (
                    self.varying(template.value).difference(template.at).union(*map(self.varying, template.at.values()))
                )
            case Gather():
                return inner.difference(template.axes)
        return inner

    def _sections(self) -> dict[str, dict[str, Any]]:
        data = self.source.data
        if not isinstance(data, dict):
            self.source.refuse(f"a workflow is a mapping with 'hpcflow: 1' and 'steps', but found {shown(data)}", 1, 1)
        if "hpcflow" not in data:
            self.source.complain((), "the format's version is missing; start the file with 'hpcflow: 1'")
        self.validate(Sections, {"hpcflow": 1, **unspelled(data)}, ())
        return {name: data[name] if isinstance(data.get(name), dict) else {} for name in Sections.model_fields}

    def _names(self, sections: dict[str, dict[str, Any]]) -> frozenset[str]:
        owners: dict[str, str] = {}
        for section in ("params", "sweep", "steps"):
            for name in list(sections[section]):
                if not re.fullmatch(r"[^\W\d]\w*", name):
                    message = f"'{name}' cannot be a name: use letters, digits and '_', and start with a letter"
                    self.source.complain((section, name), message, at_key=True)
                if owners.setdefault(name, section) != section:
                    self.source.complain(
                        (section, name), f"'{name}' is already a name under {owners[name]}; rename one", at_key=True
                    )
                    sections[section] = {other: value for other, value in sections[section].items() if other != name}
        settable = [*sections["params"], *sections["sweep"]]
        for name in self.values.keys() - set(settable):
            self.source.note(f"cannot set '{name}', which is no param or axis{suggest(name, settable)}")
        return frozenset(owners)

    def _read_params(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            self.params[name] = self._settable(name, value, ("params", name))

    def _settable(self, name: str, written: Any, place: Place) -> Any:
        return _typed(self.values[name]) if name in self.values else self.constant(written, place, Spelling.EVERYWHERE)

    def _read_axes(self, given: Mapping[str, Any]) -> None:
        for name, written in given.items():
            place = ("sweep", name)
            value = self._settable(name, written, place)
            if name in self.values and not (
                isinstance(value, list) or (isinstance(value, dict) and {"range", "glob"} & {*value})
            ):
                value = [value]
            self.axes[name] = Axis(name, [Broken(place, 0)])
            try:
                if not isinstance(value, Broken):
                    self.axes[name] = make_axis(name, value, self.folder)
            except InputError as error:
                self.source.complain(place, f"{error}{' (in the value that was set)' * (name in self.values)}")

    def _read_step(self, name: str, given: Any) -> Step:
        place = ("steps", name)
        unknown = Step(name, None, Settings(op=""), {})
        if not isinstance(given, dict):
            self.source.complain(place, f"a step is a mapping such as {{op: python, ...}}, but found {shown(given)}")
            return unknown
        own = {key: self.constant(value, (*place, key)) for key, value in given.items() if key in Settings.model_fields}
        settings = self.validate(Settings, {k: v for k, v in own.items() if not isinstance(v, Broken)}, place)
        op = None
        try:
            op = find_op(own["op"]) if isinstance(own.get("op"), str) else None
        except InputError as error:
            self.source.complain((*place, "op"), str(error))
        typed = {
            key: self.source.as_typed((*place, key), given[key]) for key in given if op and key in op.declared.words
        }
        arguments = {
            key: self.compile(value, (*place, key), _spelling(op, key))
            for key, value in (given | typed).items()
            if key not in own
        }
        step = replace(unknown, settings=settings or unknown.settings, arguments=arguments)
        if (context := step.settings.context) not in (None, "default", *self.contexts):
            message = f"'{context}' is not under contexts{suggest(context, self.contexts)}"
            self.source.complain((*place, "context"), message)
        formulas = [arguments.get(key) for key in (op.declared.formulas if op else ())]
        words = {word for text in self._texts(formulas) for word in re.findall(r"(?<![\w.])[^\W\d]\w*", text)}
        named = sorted(word for word in words if word in self.params or word in self.axes)
        return replace(step, op=op, scope={word: Reference(place, 0, word, ()) for word in named})

    def _texts(self, value: Any) -> Iterator[str]:
        """Every text that a value could hold, at any point of the sweep."""
        if isinstance(value, str):
            yield value
        elif isinstance(value, Reference):
            values = self.axes[value.name].values if value.name in self.axes else self.params.get(value.name)
            yield from self._texts(values)
        else:
            for item in (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else children(value)
            ):
                yield from self._texts(item)


def _spelling(op: type[Op] | None, argument: str) -> Spelling:
    if op and argument in op.declared.words:
        return Spelling.EVERYWHERE
    return Spelling.NOWHERE if op and argument in op.declared.formulas else Spelling.IN_TEXT


def _nothing(*_: Any) -> None:
    raise AssertionError("a constant uses no step")


def _typed(value: Any) -> Any:
    """A value that was set from outside: its paths start at the current directory."""
    if isinstance(value, dict):
        return {name: _typed(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_typed(item) for item in value]
    return Typed(value) if isinstance(value, str | Path) and not isinstance(value, Spelled) else value


def _fits(value: Any) -> bool:
    level, budget = [value], MAX_VALUES
    for _ in range(MAX_DEPTH):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        arrays = sum(getattr(item, "size", 0) for item in level)
        if (budget := budget - sum(map(len, nested)) - arrays) < 0:
            return False
        level = [inner for items in nested for inner in items]
    return not level
