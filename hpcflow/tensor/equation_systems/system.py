"""A system of equations: statements before, in and after a loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import BeforeValidator, Field

from hpcflow.errors import InputError, located
from hpcflow.formula import Statement, names_in, parse, parse_statement, suggest
from hpcflow.tensor.einsum_spec import Shape
from hpcflow.tensor.equation_systems.dataflow import Dataflow, LoopStage, TensorNode
from hpcflow.tensor.equation_systems.statements import StatementCompiler
from hpcflow.validation import Arguments, Count, FormulaText, whole_number

ITERATIONS = "iterations"
MAX_STATEMENTS = 2000
MAX_HISTORY = 64

History: TypeAlias = Annotated[int, Field(ge=2, le=MAX_HISTORY), BeforeValidator(whole_number)]
"""How many passes DIIS keeps."""
_Texts: TypeAlias = Annotated[tuple[str, ...], Field(max_length=MAX_STATEMENTS)]

_parse_statement = lru_cache(4096)(parse_statement)

TensorType = tuple[Shape, np.dtype[Any]]


@dataclass(frozen=True)
class LoopVariable:
    """A tensor that the loop assigns: its values before the loop, at the start and the end of a pass, and after it."""

    initial: int | None
    start: int
    end: int
    final: int


@dataclass(frozen=True, eq=False)
class CompiledSystem:
    """A system as a dataflow graph, whose values are given by their numbers in `nodes`.

    `live` has the values that are needed. `test` is the loop's condition, and `monitored` has the scalars that it
    reads, which are shown while the loop runs.
    """

    nodes: Sequence[TensorNode]
    live: Sequence[int]
    variables: Mapping[str, LoopVariable]
    test: int | None
    monitored: Mapping[str, int]
    results: Mapping[str, int]


class System(Arguments):
    """`statements` run once. `repeat` then runs until the condition `until` holds after a pass, or else `times` times.

    After each pass, the tensors in `diis` are extrapolated from the last `history` passes. `finish` runs last.
    """

    statements: _Texts = ()
    repeat: _Texts = ()
    until: FormulaText | None = None
    times: Count | None = None
    max_iterations: Count = 100
    diis: _Texts = ()
    history: History = 8
    finish: _Texts = ()
    results: _Texts | None = None

    def parsed(self) -> dict[str, list[Statement]]:
        """The statements of each section. This also makes the checks that need no shapes."""
        sections: dict[str, list[Statement]] = {}
        for section in ("statements", "repeat", "finish"):
            sections[section] = []
            for number, text in enumerate(getattr(self, section)):
                with located(section, number):
                    sections[section].append(_parse_statement(text))
        with located("repeat"):
            if bool(self.repeat) != (self.until is not None) + (self.times is not None):
                raise InputError("a loop needs statements in `repeat`, and either `until` or `times`")
        with located("until"):
            parse(self.until or "1")
        return sections

    def result_names(self) -> list[str]:
        """The names of the results, which are by default everything that is assigned."""
        assigned = _assigned([each for section in self.parsed().values() for each in section])
        for number, name in enumerate(self.results or ()):
            with located("results", number):
                if name not in assigned:
                    raise InputError(f"no statement assigns '{name}'{suggest(name, assigned)}")
        with located("statements"):
            if not (names := list(assigned if self.results is None else self.results)):
                raise InputError("there are no results: give at least one statement")
            if self.repeat and ITERATIONS in names:
                raise InputError(f"'{ITERATIONS}' is the number of passes, and cannot be another result: rename it")
        return names

    def compile(self, tensors: Mapping[str, TensorType], numbers: Mapping[str, Any]) -> CompiledSystem:
        """The graph for tensors of these shapes and types.

        A variable that a pass makes complex must be complex from the start, so finding one starts the compilation
        again.
        """
        widened: dict[str, np.dtype[Any]] = {}
        while (compiled := self._compile(tensors, numbers, widened)) is None:
            pass
        return compiled

    def _compile(
        self, tensors: Mapping[str, TensorType], numbers: Mapping[str, Any], widened: dict[str, np.dtype[Any]]
    ) -> CompiledSystem | None:
        """One attempt. It gives None after adding to `widened` a variable that needs a wider type."""
        sections, dataflow = self.parsed(), Dataflow(real_type(tensors))
        nodes = dataflow.nodes
        values = {
            name: dataflow.add(TensorNode(*tensor_type, LoopStage.BEFORE, name))
            for name, tensor_type in tensors.items()
        }
        # A number is copied, which puts it on every worker.
        values |= {
            name: dataflow.copy(k, nodes[k].dtype, LoopStage.BEFORE) for name, k in values.items() if not nodes[k].shape
        }
        compiler = StatementCompiler(dataflow, values, numbers)

        def read(section: str) -> None:
            for number, statement in enumerate(sections[section]):
                with located(section, number):
                    compiler.assign(statement)

        read("statements")
        assigned = _assigned(sections["repeat"])
        initial = {name: values[name] for name in assigned if name in values}
        for name, value in initial.items():
            dtype = np.result_type(nodes[value].dtype, widened.get(name, dataflow.real))
            values[name] = dataflow.add(TensorNode(nodes[value].shape, dtype, LoopStage.LOOP, f"state:{name}"))
        starts = dict(values)
        read("repeat")
        with located("until"):
            test = None if self.until is None else compiler.condition(condition := parse(self.until))
        read_by_test = () if test is None else names_in(condition)
        monitored = {name: values[name] for name in read_by_test if name in values and not nodes[values[name]].shape}
        variables: dict[str, LoopVariable] = {}
        for name in (name for name in assigned if name in initial or nodes[values[name]].stage == LoopStage.LOOP):
            end = nodes[values[name]]
            start = nodes[starts[name]] if name in initial else end
            with located("repeat"):
                if start.shape != end.shape:
                    raise InputError(f"a pass changes the shape of {name} from {start.shape} to {end.shape}")
            if not np.can_cast(end.dtype, start.dtype):
                widened[name] = end.dtype
                return None
            last = _exclusive_value(dataflow, values[name], start.dtype, {each.end for each in variables.values()})
            final = values[name] = dataflow.add(TensorNode(start.shape, start.dtype, LoopStage.AFTER, f"state:{name}"))
            variables[name] = LoopVariable(initial.get(name), starts[name] if name in initial else final, last, final)
        for number, name in enumerate(self.diis):
            with located("diis", number):
                if name not in initial or name in self.diis[:number]:
                    raise InputError(
                        f"'{name}' must have a value before the loop, be assigned in it, and be listed once"
                    )
        read("finish")
        results = {name: values[name] for name in self.result_names()}
        for name, value in results.items():
            if nodes[value].name and nodes[value].stage == LoopStage.BEFORE:
                results[name] = dataflow.copy(
                    value, np.result_type(nodes[value].dtype, dataflow.real), LoopStage.BEFORE
                )
        roots = [*results.values(), *monitored.values(), *(variables[name].start for name in self.diis)]
        live = _needed(nodes, variables, roots if test is None else [*roots, test])
        kept = {name: each for name, each in variables.items() if each.start in live or each.final in live}
        return CompiledSystem(nodes, sorted(live), kept, test, monitored, results)


def real_type(tensors: Mapping[str, TensorType]) -> np.dtype[Any]:
    """The precision to compute in, which is single only if every tensor with axes is single or half."""
    types = {dtype.char for shape, dtype in tensors.values() if shape}
    return np.dtype(np.float32 if types and types <= set("efF") else np.float64)


def _exclusive_value(dataflow: Dataflow, value: int, dtype: np.dtype[Any], taken: set[int]) -> int:
    """The value, or a copy of it, that can become a variable's in the next pass.

    A pass hands that value's memory on to the next. So it must have been made in the pass, with the variable's type,
    and must not be `taken` by another variable.
    """
    node = dataflow.nodes[value]
    is_own = node.product and node.stage == LoopStage.LOOP and node.dtype == dtype and value not in taken
    return value if is_own else dataflow.copy(value, dtype, LoopStage.LOOP)


def _assigned(statements: Sequence[Statement]) -> list[str]:
    return list(dict.fromkeys(target.name for statement in statements for target in statement.targets))


def _needed(nodes: Sequence[TensorNode], variables: Mapping[str, LoopVariable], roots: list[int]) -> set[int]:
    """The values that the `roots` depend on, also through earlier passes of the loop."""
    through = {each.final: [each.end] for each in variables.values()}
    through |= {each.start: [each.end, each.initial] for each in variables.values() if each.initial is not None}
    live: set[int] = set()
    while roots:
        if (value := roots.pop()) not in live:
            live.add(value)
            roots += [*nodes[value].needs, *through.get(value, ())]
    return live
