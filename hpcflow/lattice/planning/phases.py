"""The phases of a formula's program: which array holds each stored node, and when ghosts and sums are exchanged.

An array whose node is no longer needed is used again, in place where that is safe. So a loop allocates only ghosts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import count, groupby
from typing import Any

import numpy as np

from hpcflow.errors import ConvergenceError
from hpcflow.field import Distribution
from hpcflow.kernel import Array, to_host
from hpcflow.lattice.graph import HERE, Kind, Node, Offset, final
from hpcflow.lattice.inputs import Input
from hpcflow.lattice.kernels.accesses import Packing
from hpcflow.lattice.kernels.site_kernel import Totals
from hpcflow.lattice.kernels.tiles import Tiling, lanes_of
from hpcflow.lattice.planning.assembly import assemble
from hpcflow.lattice.planning.ghosts import Ghosts
from hpcflow.lattice.planning.segments import LoopStage, Segment
from hpcflow.lattice.planning.statements import Address, KernelBody, Layout, Statement
from hpcflow.program import (
    AllReduce,
    Block,
    Create,
    Phase,
    Rename,
    Repeat,
    Run,
    create,
    create_field,
    read,
    uninitialised,
    update,
)

_Calculation = tuple[str, Callable[..., Any], Sequence[str]]
"""The name of an array of numbers, the function that gives it, and the names of its arguments."""


class FormulaPhases:
    """The `phases` that make the `roots`. `names` has the value that stands for each root, and for each `Input`.

    `watch` names the values that show progress.
    """

    def __init__(self, roots: Sequence[Node], distribution: Distribution) -> None:
        self.distribution, self.watch = distribution, list[str]()
        self._serials, self._spare = count(), defaultdict[int, list[str]](list)
        self._unmade: list[Create] = []
        segment, phases = Segment(roots, (), distribution.shape[::-1]), list[Phase]()
        self.tiling, self.lanes = Tiling(distribution, 1 + segment.has_parities), ""
        # Equal ghosts, exchanges and uses are one object, which keeps what each worker is sent small.
        self.ghosts = cache(partial(Ghosts.for_offsets, distribution))
        self.exchange, self.read = cache(Ghosts.phases_from_tiles), cache(read)
        top = _Scope(self, segment, {}, {}, is_top=True)
        for array, offsets in segment.offsets.items():
            if isinstance(array, Input):
                packing = Packing.REAL if array.is_real else Packing.COMPLEX
                top.names[array] = self.new_name("input")
                top.layouts[array] = Layout(array.stride, packing, Ghosts.for_offsets(distribution, offsets))
                phases += top.layouts[array].ghosts.phases(top.names[array], array.cell, array.dtype)
        phases += top.phases()
        self.phases, self.names = [*[Run(lanes_of, makes=self.lanes)] * bool(self.lanes), *phases], top.names

    def new_name(self, kind: str) -> str:
        return f"lattice/{kind} {next(self._serials)}"

    def take(self, doubles: int) -> str:
        """An array with so many doubles at each site, whose contents nothing needs."""
        if self._spare[doubles]:
            return self._spare[doubles].pop()
        self._unmade.append(create(name := self.new_name("array"), partial(self.tiling.shape, doubles), float))
        self.lanes = self.lanes or self.new_name("lanes")
        return name

    def give_back(self, name: str, doubles: int) -> None:
        self._spare[doubles].append(name)

    def swap(self, taken: str, given_back: str, doubles: int) -> None:
        self._spare[doubles][self._spare[doubles].index(taken)] = given_back

    def allocations(self) -> list[Phase]:
        """A phase that makes the arrays which were taken since the last call."""
        buffers, self._unmade = tuple(self._unmade), []
        return [uninitialised(*buffers)] if buffers else []


class _Scope:
    """Writes the phases of one segment. It frees the arrays of the nodes that it `owns`, after their last use."""

    def __init__(
        self,
        formula: FormulaPhases,
        segment: Segment,
        names: Mapping[Hashable, str],
        layouts: Mapping[Hashable, Layout],
        owns: Iterable[Node] = (),
        is_top: bool = False,
    ) -> None:
        self.formula, self.segment, self.is_top = formula, segment, is_top
        self.names, self.layouts, self.owns = dict(names), dict(layouts), dict.fromkeys(owns)
        self._calculations: list[_Calculation] = []

    def phases(self) -> list[Phase]:
        phases = list[Phase]()
        self._free(None)
        for stage in self.segment.stages:
            if isinstance(stage, Node):
                self._calculate(stage, stage.detail, [self.names[child] for child in stage.children])
                continue
            phases += self._calculated()
            own = self._kernel(stage) if isinstance(stage, KernelBody) else self._loop(stage)
            phases += [*(self.formula.allocations() if self.is_top else []), *own]
            self._free(stage)
        return phases + self._calculated()

    def _free(self, stage: KernelBody | LoopStage | None) -> None:
        for node in [node for node in self.owns if self._ends(node, stage) or self._ends(node, None)]:
            del self.owns[node]
            self.formula.give_back(self.names[node], self.layouts[node].stride)

    def _ends(self, node: Node, stage: KernelBody | LoopStage | None) -> bool:
        return node not in self.segment.roots and self.segment.last_use.get(node) is stage

    def _calculate(self, node: Node, function: Callable[..., Any], arguments: Sequence[str]) -> None:
        self.names[node] = self.formula.new_name("numbers")
        self._calculations.append((self.names[node], function, arguments))

    def _calculated(self) -> list[Phase]:
        """One phase for all the arithmetic on numbers that is due."""
        calculations, self._calculations = self._calculations, []
        makes = tuple(name for name, _, _ in calculations)
        given = tuple({name: None for _, _, arguments in calculations for name in arguments if name not in makes})
        return [Run(_calculate, calculations, given, tuple(map(read, given)), makes=makes)] if makes else []

    def _layout(self, node: Node, offsets: Iterable[Offset]) -> Layout:
        if node.kind is Kind.OUTPUT:
            packing = Packing.REAL if node.is_real else Packing.COMPLEX
            stride = sum(packing.doubles(term.shape) for term in node.operands)
        else:
            # Arrays that a loop carries, or that are updated in place, all have the plain form.
            may_shrink = node.kind in (Kind.SUM, Kind.CALL) and node not in self.segment.roots
            shrunk = Packing.ALGEBRA if node.in_algebra else Packing.REAL if node.is_real else Packing.COMPLEX
            packing = shrunk if may_shrink else Packing.COMPLEX
            stride = packing.doubles(node.shape or (1, 1))
        return Layout(stride, packing, self.formula.ghosts(frozenset(offsets)))

    def _exchange(self, node: Node) -> list[Phase]:
        formula, layout = self.formula, self.layouts[node]
        return formula.exchange(layout.ghosts, self.names[node], layout.stride, formula.tiling, formula.lanes)

    def _kernel(self, body: KernelBody) -> list[Phase]:
        formula, phases = self.formula, list[Phase]()
        fields = [root for root in body.roots if root.kind is not Kind.TOTAL]
        self.layouts |= {node: self._layout(node, self.segment.offsets.get(node, ())) for node in fields}
        statements, outputs = body.statements(self.layouts), {}
        for node, awaited in _stores(statements):
            if node.kind is Kind.OUTPUT:
                name = self.names.setdefault(node, formula.new_name("output"))
                outputs[name] = create_field(
                    name, formula.distribution, float if node.is_real else complex, node.detail
                )
            else:
                phases += self._find_array(node, awaited, body)
        totals, sums = list[Totals](), list[str]()
        for combine, group in groupby(body.columns.items(), lambda entry: entry[0].detail):
            columns = dict(group)
            first, last = min(span.start for span in columns.values()), max(span.stop for span in columns.values())
            totals.append(Totals(combine, slice(first, last)))
            sums.append(formula.new_name("sums"))
            for node, span in columns.items():
                self._calculate(node, partial(_columns, span.start - first, span.stop - first), sums[-1:])
        kernel, arrays, numbers = assemble(statements, self.names, formula.tiling, tuple(totals), body.parity)
        lanes = read(formula.lanes) if formula.lanes else None
        written = {self.names[node] for node in fields}
        uses = tuple(outputs.get(name) or (update if name in written else formula.read)(name) for name in arrays)
        phases.append(Run(kernel, uses, tuple(map(read, numbers)), lanes, makes=tuple(sums), label="formula"))
        phases += [AllReduce(name, each.combine) for name, each in zip(sums, totals, strict=True)]
        return phases + [phase for node in fields for phase in self._exchange(node)]

    def _find_array(self, node: Node, awaited: Collection[Hashable], stage: KernelBody) -> list[Phase]:
        """Give a node the array of one that only this kernel still reads, or else a spare one.

        The `awaited` arrays are read at the kernel's own site after this node is stored.
        """
        stride, old = self.layouts[node].stride, node.operands[1].node if node.kind is Kind.ON_PARITY else None

        def may_overwrite(other: Node) -> bool:
            if other not in self.owns or other in awaited or other in stage.own or not self._ends(other, stage):
                return False
            # Sites of the other parity are not written.
            reads = stage.offsets.get(other, ())
            return self.layouts[other].stride == stride and all(at == HERE or (old and sum(at) % 2) for at in reads)

        donor = next(filter(may_overwrite, [old] if old else self.owns), None)
        self.names[node] = self.formula.take(stride) if donor is None else self.names[donor]
        self.owns = {each: None for each in (*self.owns, node) if each is not donor}
        return [Run(_copy, update(self.names[node]), read(self.names[old]))] if old and donor is None else []

    def _loop(self, stage: LoopStage) -> list[Phase]:
        formula, loop = self.formula, stage.loop
        starts, inner = (
            list(stage.node.children)[: len(loop.states)],
            _Scope(formula, stage.measures, self.names, self.layouts),
        )
        fields = [state for state in loop.states if state.shape]
        numbers = {state: formula.new_name("state") for state in loop.states if not state.shape}
        for state, start in zip(loop.states, starts, strict=True):
            inner.names[state] = numbers.get(state) or self.names[start]
            if state.shape:
                inner.layouts[state] = inner._layout(state, stage.offsets.get(state, ()))
                del self.owns[start]
        step = _Scope(formula, stage.step, inner.names, inner.layouts, owns=fields)

        def carry(scope: _Scope, values: Sequence[Node]) -> Run:
            given = (scope.names[value] for state, value in zip(loop.states, values, strict=True) if state in numbers)
            return Run(_same, tuple(map(read, given)), makes=tuple(numbers.values()), label="calculate")

        histories = tuple(formula.new_name("history") for _ in loop.records)
        settle = [*(phase for state in fields for phase in inner._exchange(state)), *inner.phases()]
        if histories:
            settle.append(Run(_note, tuple(map(update, histories)), tuple(read(inner.names[x]) for x in loop.records)))
        if self.is_top and loop.watched:
            formula.watch += loop.watched
            shown = tuple(read(numbers[state]) for state in loop.watched.values())
            settle.append(Run(_same, shown, makes=tuple(loop.watched), label="calculate"))
        body = [*step.phases(), *[carry(step, loop.results)] * bool(numbers), self._hand_back(stage, inner, step)]
        until = inner.names[loop.until] if loop.until else None
        phases = [
            *[carry(self, starts)] * bool(numbers),
            *[Run(_new_histories, len(histories), makes=histories, label="calculate")] * bool(histories),
            *settle,
            Repeat([*body, *settle], until, loop.times, loop.pausable),
            *[Run(_require_end, read(until or ""), loop.times)] * bool(until and not loop.pausable),
        ]
        for number, state in enumerate(loop.states):
            self.names[last := final(stage.node, number)] = inner.names[state]
            if state.shape:
                self.owns[last], self.layouts[last] = None, self._layout(last, self.segment.offsets.get(last, ()))
                phases += self._exchange(last)
        for number, history in enumerate(histories, len(loop.states)):
            self._calculate(final(stage.node, number), np.array, [history])
        return phases

    def _hand_back(self, stage: LoopStage, before: _Scope, after: _Scope) -> Rename:
        """At the end of a pass, the results' arrays take the states' names, and the states' arrays are spare."""
        pairs = [pair for pair in zip(stage.loop.results, stage.loop.states, strict=True) if pair[1].shape]
        names = {after.names[result]: before.names[state] for result, state in pairs}
        doubles = {
            name: before.layouts[state].stride
            for result, state in pairs
            for name in (after.names[result], before.names[state])
        }
        vacated = sorted(set(names) - set(names.values()), key=lambda name: (doubles[name], name))
        displaced = sorted(set(names.values()) - set(names), key=lambda name: (doubles[name], name))
        for old, new in zip(displaced, vacated, strict=True):
            self.formula.swap(old, new, doubles[old])
        return Rename(names | dict(zip(displaced, vacated, strict=True)))


def _stores(statements: Sequence[Statement]) -> list[tuple[Node, set[Hashable]]]:
    """The node of each store, with the arrays that later statements read at the kernel's own site."""
    stores, awaited = [], set[Hashable]()
    for statement in reversed(statements):
        if (
            isinstance(address := statement.parameters[-1] if statement.parameters else None, Address)
            and not statement.shape
        ):
            stores.append((address.array, set(awaited)))
        # A CPU reads a complex tile where it lies, so its users count as well as its load.
        in_place = (each for each in statement.operands if each and Packing.COMPLEX in each.template.static)
        awaited.update(each.reads for each in (statement, *in_place))
    return stores[::-1]  # type: ignore[return-value]


def _copy(block: Block, target: Array, source: Array) -> None:
    target[...] = source


def _same(block: Block, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return values


def _columns(start: int, stop: int, sums: Any) -> Any:
    return np.array(sums[:, start:stop]).view(complex)[..., 0]


@np.errstate(all="ignore")
def _calculate(
    block: Block, calculations: Sequence[_Calculation], names: Sequence[str], given: Sequence[Any]
) -> tuple[Any, ...]:
    values = {
        name: value if isinstance(value, list | tuple) else to_host(value)
        for name, value in zip(names, given, strict=True)
    }
    for name, function, arguments in calculations:
        values[name] = function(*(values[argument] for argument in arguments))
    return tuple(values[name] for name, _, _ in calculations)


def _new_histories(block: Block, count: int) -> tuple[list[Any], ...]:
    return tuple([] for _ in range(count))


def _note(block: Block, histories: Sequence[list[Any]], values: Sequence[Any]) -> None:
    for history, value in zip(histories, values, strict=True):
        history.append(to_host(value))


def _require_end(block: Block, ended: Any, times: int) -> None:
    if not ended:
        raise ConvergenceError(f"the loop's `until` is still false after {times} passes: allow more `times`")
