"""Traces a step's statements, by running them once on terms. Each assignment to a field makes a new version of it."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from hpcflow import formula
from hpcflow.errors import InputError
from hpcflow.formula import FormulaError
from hpcflow.stencil.frontend.expression_graph import Node, Offset, loads, node, rewrite
from hpcflow.stencil.frontend.terms import FUNCTIONS, Term, as_node, value_of

INDICES = "ijkl"
STEP = "n"
REDUCTIONS = {"sum": ("+", 0.0), "mean": ("+", 0.0), "max": ("max", -math.inf), "min": ("min", math.inf)}
"""For each reduction over the cells, the formula function that combines two values, and its identity."""

Update = str | Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Version:
    """A field's values at one moment of a step.

    Without a `definition` they are those at the start of the step. With `has_sources`, the sources have been added to
    them.
    """

    field: int
    definition: Node | None = None
    has_sources: bool = False


class TracedStep:
    """What the statements of one time step compute.

    `versions` are in the order in which they were made, and `latest` has the last one of each field. `assigned` has the
    formula of each assignment, and `reduced` the kind and the formula of each reduction. `shifts` has the formulas that
    are read in other cells, with their offsets. `temporaries` gives the names of formulas, and `unread` the statement
    and the text offset of each temporary that nothing has read yet.
    """

    def __init__(self, fields: Sequence[str], rank: int, scope: Mapping[str, Any]) -> None:
        self.fields, self.rank, self.scope = list(fields), rank, scope
        self.versions = [Version(field) for field in range(len(fields))]
        self.latest = self.versions.copy()
        self.reduced: list[tuple[str, Node]] = []
        self.unread: dict[str, tuple[int, int]] = {}
        self.names: dict[str, Any] = {
            **scope,
            **{INDICES[axis]: Term(node("index", attr=(axis, 0)), rank) for axis in range(rank)},
            STEP: Term(node("step"), rank),
            **{name: self._term(version) for name, version in zip(fields, self.latest, strict=True)},
        }
        self.assigned: list[Node] = []
        self.shifts: dict[tuple[Node, Offset], None] = {}
        self.temporaries: dict[Node, str] = {}

    def run(self, update: Update, number: int) -> None:
        if callable(update):
            for name, value in self._call(update).items():
                self._assign(name, value, number)
            return
        if not isinstance(update, str):
            raise InputError(f"expected a statement such as 'u = u + 1', or a function, but found {update!r:.60}")
        statement = formula.parse_statement(update)
        expressions = statement.values
        if statement.operator:
            expressions = (formula.Operation(statement.operator, (*statement.targets, *expressions)),)
        try:
            values = [self._value(expression) for expression in expressions]
        except InputError:
            # The targets get a value all the same, so that later statements are not blamed for reading them.
            self.names = {target.name: self._term(self.latest[0]) for target in statement.targets} | self.names
            raise
        for target, value in zip(statement.targets, values, strict=True):
            if isinstance(target, formula.Index) or statement.targets.count(target) > 1:
                raise FormulaError(f"assign to '{target.name}' once, and without an offset", target.offset)
            self._assign(target.name, value, number, target.offset)

    def add_sources(self, field: int) -> None:
        self._advance(Version(field, self._term(self.latest[field]).node, has_sources=True))

    def main_field(self) -> int | None:
        """The field that the statements evolve, or None if that is in doubt.

        It is the first field whose new value depends on the step before. That leaves out coefficients, stages that each
        step computes afresh, and copies such as `old`. There is doubt if that field stays in its cells, as a running
        sum does, while another field propagates.
        """
        computed = [v for v in self.versions if v.definition and not v.has_sources and not _is_earlier_value(v)]
        assigned = list(dict.fromkeys(version.field for version in computed))
        carried = self.carried()
        evolving = [field for field in assigned if field in carried] or assigned or self._assigned_fields()
        if not evolving or (0 not in evolving and (evolving[0] != min(evolving) or 0 in assigned)):
            return None
        propagating = self._propagating()
        return min(evolving) if min(evolving) in propagating or not propagating else None

    def _propagating(self) -> set[int]:
        """The carried fields whose later values depend on their own values in other cells."""
        carried = self.carried()
        reads: dict[Version, set[tuple[int, bool]]] = {}
        inputs: dict[int, set[tuple[int, bool]]] = {field: set() for field in carried}
        for version in self.versions:
            reads[version] = set()
            for read, offset in loads([version.definition] if version.definition else []):
                behind = {(read.field, False)} if read.field in carried else reads[read]
                reads[version] |= {(field, moved or any(offset)) for field, moved in behind}
            if version.field in carried:
                inputs[version.field] |= reads[version]
        for between, field in product(carried, repeat=2):
            if any(read == between for read, _ in inputs[field]):
                inputs[field] |= inputs[between]
        return {field for field in carried if (field, True) in inputs[field]}

    def carried(self) -> set[int]:
        """The fields whose values from the step before are read."""
        return {read.field for root in self.assigned for read, _ in loads([root]) if not read.definition}

    def _assigned_fields(self) -> list[int]:
        return [version.field for version in self.versions if version.definition and not version.has_sources]

    def reduction(self, text: str) -> formula.Expression:
        """Parse a formula of `reduce` or `until`. Each reduction in it goes to `reduced`, and becomes a name."""

        def replace(found: formula.Expression) -> formula.Expression:
            match found:
                case formula.Call(kind, (argument,), ()) if kind in REDUCTIONS:
                    [wide] = rewrite([as_node(self._value(argument))], _widened)
                    self.reduced.append((kind, wide))
                    return formula.Name(str(len(self.reduced) - 1))
                case formula.Call(function, ()) if (method := function.rpartition(".")[2]) in REDUCTIONS:
                    owner = function.rpartition(".")[0] or "u"
                    raise FormulaError(f"write {method}({owner}), and not {function}()", found.offset)
                case formula.Call(function, arguments, keywords):
                    return formula.Call(function, tuple(map(replace, arguments)), keywords, offset=found.offset)
                case formula.Operation(operator, operands):
                    return formula.Operation(operator, tuple(map(replace, operands)), offset=found.offset)
                case formula.Name(name) | formula.Index(name) if name != STEP and isinstance(
                    self.names.get(name), Term
                ):
                    raise FormulaError(
                        f"'{name}' differs by cell: put it in sum(), mean(), max() or min()", found.offset
                    )
            return found

        return replace(formula.parse(text))

    def _term(self, version: Version) -> Term:
        return Term(node("load", attr=(version, (0,) * self.rank)), self.rank)

    def _value(self, expression: formula.Expression) -> Any:
        for name in formula.names_in(expression):
            self.unread.pop(name, None)
        for call in formula.walk(expression):
            if isinstance(call, formula.Call) and "." in call.function:
                owner, _, method = call.function.rpartition(".")
                if method in REDUCTIONS and isinstance(self.names.get(owner), Term):
                    advice = f"the {method} over all cells belongs in 'reduce', as {method}({owner})"
                    raise FormulaError(f"a statement sees one cell at a time: {advice}", call.offset)
        return value_of(expression, self.names, {**FUNCTIONS, **{k: partial(_misplaced, k) for k in ("sum", "mean")}})

    def _call(self, function: Callable[..., Any]) -> Mapping[str, Any]:
        """Each parameter gets the field, index or param of its name. A lone result goes to the first of them."""
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            self.unread.pop(name, None)
            if name not in self.names and parameter.default is parameter.empty:
                raise InputError(
                    f"the function takes '{name}', which is no field or param{formula.suggest(name, self.names)}"
                )
        result = function(**{name: self.names[name] for name in parameters if name in self.names})
        if isinstance(result, Mapping) and all(isinstance(name, str) for name in result):
            return result
        if result is None or isinstance(result, tuple | list | Mapping) or not parameters:
            raise InputError(
                "the function must return its first parameter's new value, or a dict of new values by name"
            )
        return {next(iter(parameters)): result}

    def _assign(self, name: str, value: object, number: int, offset: int = 0) -> None:
        if name in (*INDICES[: self.rank], STEP, *self.scope) or "." in name:
            what = "a param" if name in self.scope else "no plain name" if "." in name else "an index"
            raise FormulaError(f"cannot assign to '{name}', which is {what}: choose another name", offset)
        self.assigned.append(root := as_node(value))
        shifts = value.shifts if isinstance(value, Term) else ()
        if name in self.fields:
            self.shifts |= dict.fromkeys(shifts)
            self._advance(Version(self.fields.index(name), root))
            return
        overwritten = name in self.unread
        self.names[name], self.unread[name] = Term(root, self.rank, shifts), (number, offset)
        self.temporaries[root] = name
        if overwritten:
            raise FormulaError(f"the temporary '{name}' is assigned again before anything has read it", offset)

    def _advance(self, version: Version) -> None:
        self.versions.append(version)
        self.latest[version.field] = version
        self.names[self.fields[version.field]] = self._term(version)


def _is_earlier_value(version: Version) -> bool:
    """Whether a version is only a copy of another field as it was at the start of the step."""
    root = version.definition
    return bool(root and root.op == "load" and not root.attr[0].definition and not any(root.attr[1]))


def _widened(leaf: Node) -> Node:
    return node("widen", leaf) if leaf.op == "load" else leaf


def _misplaced(kind: str, *_: object) -> None:
    raise InputError(
        f"a formula sees one cell at a time: the {kind} over all cells belongs in 'reduce', and not in another"
    )
