"""The workflow at every point of its sweep: a node for each, with its key, its sketch and the results that it uses."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hpcflow.errors import InputError, Mistake
from hpcflow.ops import Op, Sketch
from hpcflow.ops.core.arguments import ValidationContext
from hpcflow.ops.core.planner_hooks import HasPlannerHooks, TakesSamples
from hpcflow.store import UndeclaredInputs, digest
from hpcflow.workflow.parse.argument_mistakes import validation_mistakes
from hpcflow.workflow.parse.sections import StepSettings
from hpcflow.workflow.parse.structure import Workflow
from hpcflow.workflow.parse.sweeps import grid_indices
from hpcflow.workflow.parse.template_values import Point, Resolver, Unresolved, part_of
from hpcflow.workflow.parse.templates import Container, Reference, Template
from hpcflow.workflow.plan.keys import KeyHasher
from hpcflow.workflow.plan.lineage import gauge_chains, lineage_of, lineages_of_samples
from hpcflow.workflow.plan.nodes import NO_LINEAGE, Dependency, StepNode
from hpcflow.workflow.plan.step_mistakes import StepMistakes


@dataclass
class OpInstance:
    """A node's op with its arguments, as far as they are known and valid."""

    op: Op | None
    """None if there are mistakes, or if an argument that must be a plain value is the result of an unfinished step."""
    given: dict[str, Any]
    """The arguments before validation."""
    scope: dict[str, Any]
    files: list[Path]
    code: list[str]
    mistakes: list[Mistake]
    sketch: Sketch


@dataclass(frozen=True)
class Recipe:
    """Everything that decides a node's result. `text` is its canonical JSON, and `key` is the hash of that."""

    key: str
    text: str
    instance: OpInstance
    uses: list[Dependency]

    @property
    def content(self) -> dict[str, Any]:
        content: dict[str, Any] = json.loads(self.text)
        return content


class SweepGraph:
    """The nodes of every step, each with its key.

    Mistakes are reported to `workflow.source`.
    """

    def __init__(self, workflow: Workflow, hash_file: Callable[[Path], str], reads: UndeclaredInputs) -> None:
        self.workflow, self.hasher, self.reads = workflow, KeyHasher(hash_file), reads
        steps = workflow.steps.values()
        self.nodes = {step.name: [StepNode(step, index) for index in grid_indices(step.axes)] for step in steps}
        self.inputs: set[Path] = set()
        self._memo: dict[Any, Any] = {}
        self._has_lineages = False
        self._gauge_chains = gauge_chains(workflow.steps)
        self._unkeyed = {step.op: step.op.unkeyed() for step in workflow.steps.values() if step.op}
        self._unkeyed_defaults = {op: op.unkeyed_defaults() for op in self._unkeyed}
        self._mistakes = {step: StepMistakes() for step in steps}
        self._last_sketch = dict.fromkeys(steps, Sketch())
        for node in self:
            self._expand(node)
        for step, mistakes in self._mistakes.items():
            for mistake in mistakes.summary(len(self.nodes[step.name])):
                workflow.source.report(mistake.under(*step.place))

    def __iter__(self) -> Iterator[StepNode]:
        return (node for nodes in self.nodes.values() for node in nodes)

    def node(self, name: str, point: Point) -> StepNode:
        offset = 0
        for axis in self.workflow.steps[name].axes:
            offset = offset * len(axis) + point[axis.name]
        return self.nodes[name][offset]

    def resolver(self, fetch: Callable[[Dependency], Any], kept: Sequence[tuple[int, ...]] | None = None) -> Resolver:
        """A resolver that gets steps' results from `fetch`. `kept` lists the points to gather, if not all."""

        def fetch_reference(reference: Reference, point: Point, resolver: Resolver) -> Any:
            return fetch(
                Dependency(self.node(reference.name, point), reference.parts, resolver.local, resolver.gather_index)
            )

        return Resolver(self.workflow.params, self.workflow.axes, fetch_reference, self.hasher, kept)

    def sketch_resolver(self, uses: list[Dependency], kept: Sequence[tuple[int, ...]] | None = None) -> Resolver:
        """A resolver that gives sketches for steps' results, and appends each result that it is asked for to `uses`."""

        def fetch(use: Dependency) -> Sketch:
            uses.append(use)
            part: Sketch = part_of(use.node.sketch, use.parts, use.node.step.name)
            return replace(part, value=None, origin=".".join((use.node.key, *use.parts)))

        return self.resolver(fetch, kept)

    @staticmethod
    def gathered(node: StepNode, kept: Sequence[tuple[int, ...]] | None) -> Sequence[tuple[int, ...]] | None:
        """The points that a node gathers as a flat list, or None if it gathers the whole grid of its `over` axes.

        A grid cannot have holes. So with `allow_missing` several axes always make one list, even if no point is
        missing.
        """
        flat = kept is None and node.step.settings.allow_missing and len(node.step.over) > 1
        return list(grid_indices(node.step.over)) if flat else kept

    def recipe(self, node: StepNode, kept: Sequence[tuple[int, ...]] | None = None) -> Recipe:
        """A node's recipe, from the present keys of the nodes that it uses and the present contents of its files."""
        step, uses = node.step, list[Dependency]()
        assert step.op
        instance = self.instantiate(node, self.sketch_resolver(uses, self.gathered(node, kept)))
        arguments, version = _arguments(instance.op, instance.given), step.op.declared.version
        if issubclass(step.op, HasPlannerHooks) and not instance.mistakes:
            version = step.op.version_for(arguments)
        if isinstance(instance.op, HasPlannerHooks) and (earlier := instance.op.as_earlier_version()):
            version, arguments = earlier[0], {**arguments, **earlier[1]}
        for name, default in self._unkeyed_defaults[step.op].items():
            if type(value := arguments.get(name)) is type(default) and value == default:
                arguments = {other: value for other, value in arguments.items() if other != name}
        content = {
            "op": step.op.declared.name,
            "version": version,
            "arguments": {name: value for name, value in arguments.items() if name not in self._unkeyed[step.op]},
            "scope": instance.scope,
            "files": instance.files,
            "code": instance.code,
        }
        text = "" if instance.mistakes else self.hasher.text(content)
        return Recipe(digest(text), text, instance, uses)

    def instantiate(self, node: StepNode, resolver: Resolver) -> OpInstance:
        """Resolve a node's arguments and check them, as far as their values are known."""
        step, point, mistakes = node.step, node.point, list[Mistake]()
        assert step.op

        def resolve(template: Any) -> Any:
            try:
                return resolver(template, point)
            except Unresolved as error:
                mistakes.extend(replace(mistake, at=mistake.at[2:]) for mistake in error.mistakes)
                return Sketch(origin="")

        given = {
            name: resolve(value) if isinstance(value, Template) else value for name, value in step.arguments.items()
        }
        scope = {name: resolve(reference) for name, reference in step.scope.items()}
        unresolved = {mistake.at[:1] for mistake in mistakes}
        context = ValidationContext(self.workflow.folder, self._memo, resolver.sketches)
        op, sketch = None, None
        try:
            op = step.op.model_validate(given, context=context)
            if not mistakes:
                op._scope = scope
                if isinstance(op, TakesSamples):
                    self._describe_samples(op, node, resolver.kept)
                mistakes += op.mistakes()
            sketch = None if mistakes else op.sketch()
        except ValidationError as error:
            found = validation_mistakes(error, step.op, given, also=tuple(StepSettings.model_fields))
            mistakes += [mistake for mistake in found if mistake.at_key or mistake.at[:1] not in unresolved]
        except (InputError, OSError, OverflowError, UnicodeError) as error:
            mistakes.append(Mistake(str(error)))
        sketch = sketch or Sketch(step.op.declared.gives)
        if issubclass(step.op, HasPlannerHooks) and not mistakes:
            sketch = replace(sketch, facts=step.op.facts_for(_arguments(op, given)))
        return OpInstance(None if mistakes else op, given, scope, context.files, context.code, mistakes, sketch)

    def _describe_samples(self, op: TakesSamples, node: StepNode, kept: Sequence[tuple[int, ...]] | None) -> None:
        """Tell an op which points of the sweep its samples are, and which gauge fields they come from."""

        def uses_of(template: Any) -> list[Dependency]:
            self.sketch_resolver(uses := list[Dependency](), kept)(template, node.point)
            return uses

        over, samples = node.step.over, node.step.arguments[op.argument]
        for number, axis in enumerate(over):
            indices = range(len(axis)) if kept is None else [index[number] for index in kept]
            op._gathered_labels = {**op._gathered_labels, axis.name: [axis.label(k).partition("=")[2] for k in indices]}
        op._has_gaps = kept is not None and len(kept) < math.prod(map(len, over))
        if self._has_lineages:
            op._gauge_chains = self._gauge_chains
            entries = samples.items if isinstance(samples, Container) else None
            named = entries if isinstance(entries, dict) else {"": samples}
            op._lineages = {name: lineages_of_samples(each, uses_of) for name, each in named.items()}

    def _expand(self, first: StepNode) -> None:
        """Give a node its key and sketch, after any node that it uses and that has none yet, as happens in chains."""
        stack, waiting = [first], set[StepNode]()
        while stack:
            if not self._lacks_key(node := stack.pop()):
                continue
            try:
                recipe = self.recipe(node)
                if needed := [use.node for use in recipe.uses if self._lacks_key(use.node)]:
                    waiting.add(node)
                    if circle := next((other for other in needed if other in waiting), None):
                        raise InputError(
                            f"points use each other in a circle: {node} needs {circle}, which needs it in turn. "
                            "In a chain, a point may use only those before it, so not through `over` or `at`"
                        )
                    stack += [node, *reversed(needed)]
                else:
                    self._describe(node, recipe)
            except InputError as error:
                node.key = digest("")
                self._mistakes[node.step].add(node, [Mistake(str(error))])

    def _lacks_key(self, node: StepNode) -> bool:
        return not node.key and node.step.op is not None and not self._mistakes[node.step].are_enough

    def _describe(self, node: StepNode, recipe: Recipe) -> None:
        node.key, node.uses = self.reads.key(recipe.key), recipe.uses
        self.inputs.update(recipe.instance.files)
        if not _same(recipe.instance.sketch, self._last_sketch[node.step]):
            self._last_sketch[node.step] = recipe.instance.sketch
        node.sketch = self._last_sketch[node.step]
        node.lineage = lineage_of(node, self.workflow.steps)
        self._has_lineages |= node.lineage is not NO_LINEAGE
        self._mistakes[node.step].add(node, recipe.instance.mistakes)


def _arguments(op: Op | None, given: dict[str, Any]) -> dict[str, Any]:
    """An op's arguments, under the names that users write.

    They are validated and include the defaults. If `op` is None, they can only be returned as they were given.
    """
    return {f.alias or name: getattr(op, name) for name, f in type(op).model_fields.items()} if op else given


def _same(one: Sketch, other: Sketch) -> bool:
    try:
        return one == other
    except ValueError:  # Labels may be arrays.
        return False
