"""A workflow once it has been read: its params, axes, contexts, steps and outputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from hpcflow.errors import Place
from hpcflow.ops import Arguments, Op
from hpcflow.workflow.parse.argument_mistakes import validation_mistakes
from hpcflow.workflow.parse.sections import StepSettings
from hpcflow.workflow.parse.sweeps import Axis
from hpcflow.workflow.parse.template_values import Resolver, Unresolved
from hpcflow.workflow.parse.templates import (
    Broken,
    Gather,
    Pick,
    Previous,
    Reference,
    Spelling,
    children,
    compile_value,
    descendants,
    references,
)
from hpcflow.yaml_document import MAX_DEPTH, MAX_VALUES, SourceError, YamlDocument

M = TypeVar("M", bound=Arguments)


class WorkflowError(SourceError):
    """Everything that is wrong with a workflow. Nothing has run."""

    subject = "workflow"


@dataclass(frozen=True, eq=False)
class Step:
    """One entry under `steps`. Its `arguments` are plain values or templates."""

    name: str
    op: type[Op] | None
    """None if the op is unknown, or the step has another mistake that keeps it from being planned."""
    settings: StepSettings
    arguments: dict[str, Any]
    scope: dict[str, Any] = field(default_factory=dict)
    """References to the params and axes that the op's formulas use by name."""
    axes: tuple[Axis, ...] = ()
    """The axes that the step repeats over."""
    over: tuple[Axis, ...] = ()
    """The axes that it gathers."""
    chain_axes: frozenset[str] = frozenset()
    """The axes along which it is part of a chain: each of its points waits for the one before."""
    starts_next: bool = False
    """Whether the next point of a chain starts from its result."""

    @property
    def place(self) -> Place:
        return ("steps", self.name)

    @property
    def context(self) -> str:
        return self.settings.context or "default"

    @property
    def bulky(self) -> bool:
        """Whether its large fields are freed after their last use, instead of being stored.

        What a chain goes on from is stored by default, since making it again would take every point before it.
        """
        keep = self.settings.keep
        return bool(self.op and self.op.declared.bulky and not self.starts_next) if keep is None else not keep


@dataclass(eq=False)
class Workflow:
    """A workflow as `load_workflow` fills it in. Mistakes collect in `source`, so that all are reported at once."""

    source: YamlDocument
    path: Path | None
    values: dict[str, Any]
    """What `--set` gave, in place of params and axes."""
    names: frozenset[str] = frozenset()
    """The params, axes and steps that a `$` may refer to."""
    params: dict[str, Any] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    contexts: dict[str, Any] = field(default_factory=dict)
    steps: dict[str, Step] = field(default_factory=dict)
    """Each comes after those that it uses at the same point."""
    outputs: list[tuple[Any, Any, Place]] = field(default_factory=list)
    """The templates of each output's name and value, and its place in the file."""

    def __post_init__(self) -> None:
        self.name = self.path.stem if self.path else "workflow"
        self.folder = self.path.parent if self.path else Path.cwd()
        self._constants = Resolver(self.params, {}, fetch=_no_steps, hasher=_no_steps)

    def validate(self, model: type[M], data: Any, place: Place) -> M | None:
        """The data as a `model`, or None once its mistakes have been reported."""
        try:
            return model.model_validate(data)
        except ValidationError as error:
            for mistake in validation_mistakes(error, model, data):
                self.source.report(mistake.under(*place))
            return None

    def compile(self, value: Any, place: Place, spelling: Spelling = Spelling.IN_TEXT) -> Any:
        return compile_value(value, place, self.source, self.names, spelling)

    def constant(self, value: Any, place: Place, spelling: Spelling = Spelling.IN_TEXT) -> Any:
        """Evaluate a value that may use only the params read so far. After a mistake, the result is `Broken`."""
        template = self.compile(value, place, spelling)
        try:
            for reference in references(template):
                if reference.name not in self.params:
                    message = f"only params{' above this one' * (place[0] == 'params')} can be used here"
                    raise Unresolved(f"{message}, and '{reference.name}' is none", reference.place, reference.offset)
            if any(isinstance(inner, Pick) for inner in descendants(template)):
                raise Unresolved("'from' and 'at' pick a point only in steps and outputs", place)
            if any(isinstance(inner, Previous) for inner in descendants(template)):
                raise Unresolved("'previous' and 'along' name a point only in steps and outputs", place)
            result = self._constants(template, {})
            if template is not value and not _fits(result):
                raise Unresolved(f"a value holds at most {MAX_VALUES:,} others, nested {MAX_DEPTH} deep", place)
            return result
        except Unresolved as error:
            self.report(error)
            return Broken(place, 0)

    def report(self, error: Unresolved) -> None:
        if str(error):
            self.source.complain(error.mistakes[0].at, str(error), error.offset)

    def axes_of(self, *templates: Any) -> tuple[Axis, ...]:
        """The axes along which values vary, in the order of `sweep`."""
        names = set().union(*map(self.varying, templates))
        return tuple(axis for name, axis in self.axes.items() if name in names)

    def varying(self, template: Any) -> set[str]:
        """The names of the axes along which a template's value varies."""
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
            case Previous():
                return inner | {template.along}
            case Gather():
                return inner.difference(template.axes)
        return inner


def _no_steps(*_: Any) -> NoReturn:
    raise AssertionError("a constant uses no step")


def _fits(value: Any) -> bool:
    """Whether a value keeps to the limits on size and depth that hold for the file itself."""
    level, budget = [value], MAX_VALUES
    for _ in range(MAX_DEPTH):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        arrays = sum(getattr(item, "size", 0) for item in level)
        if (budget := budget - sum(map(len, nested)) - arrays) < 0:
            return False
        level = [inner for items in nested for inner in items]
    return not level
