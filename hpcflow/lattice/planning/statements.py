"""The statements of one kernel, from the nodes that it stores or reduces."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from hpcflow.lattice.graph import HERE, Kind, Node, Offset, Term, wrapped
from hpcflow.lattice.kernels import accesses, neighbours, prefetches, templates
from hpcflow.lattice.kernels.accesses import Packing
from hpcflow.lattice.kernels.templates import SCALAR, Shape, Template, View
from hpcflow.lattice.planning.ghosts import Box, Ghosts

Place: TypeAlias = tuple[Node, Offset]
"""A node at a neighbour of the kernel's site."""


class Layout(NamedTuple):
    """How an input or a stored node lies in memory, with `stride` doubles at each site."""

    stride: int
    packing: Packing
    ghosts: Ghosts


class Address(NamedTuple):
    """A parameter that is the address of a double in the first cell of an array, or of one of its ghost boxes."""

    array: Hashable
    start: int = 0
    box: Box = HERE


@dataclass(frozen=True, eq=False)
class Statement:
    """Its result, if it has one, is a matrix of this `shape`. None among the operands is a matrix of zeros.

    A node among the parameters stands for the two parts of a number that is known at the launch. A load at the
    kernel's own site says which array it `reads`.
    """

    template: Template
    shape: Shape | None
    operands: Sequence[Statement | None] = ()
    parameters: Sequence[float | Address | Node] = ()
    reads: Hashable = None


Steps: TypeAlias = Generator[Place, Statement, Statement]
"""Appends the statements for one value. It yields each operand that it needs, and gets the statement that makes it."""


def array_of(node: Node) -> Hashable:
    """What stands for the array that holds a node. The spin components of an input share one."""
    return node.detail[0] if node.kind is Kind.INPUT else node


def _view(term: Term) -> View:
    return View(term.node.shape or SCALAR, term.transposed, term.conjugated)


class KernelBody:
    """The work of the kernel that makes the `roots`. It loads the `stored` nodes, and computes the others.

    With a `parity` it visits only those sites. `offsets` says where it reads each array.
    `columns` has the first of each TOTAL's running sums.
    """

    def __init__(
        self, roots: Sequence[Node], stored: Collection[Node], dims: Sequence[int], parity: int | None
    ) -> None:
        self.roots, self.dims, self.own, self._stored = roots, dims, set(roots), stored
        self.offsets: dict[Hashable, set[Offset]] = defaultdict(set)
        self.columns: dict[Node, slice] = {}
        self.parity = parity
        self._in_plane: dict[Hashable, list[Offset]] = defaultdict(list)
        self._uses = Counter((root, HERE) for root in roots)
        pending = list(self._uses)
        while pending:
            node, offset = pending.pop()
            if self.is_loaded(node):
                self.offsets[array_of(node)].add(offset)
                self._in_plane[self._plane(node, offset)].append(offset[1::-1])
            elif node.kind is not Kind.UNIFORM:
                for term in node.operands[: 1 if node.kind is Kind.ON_PARITY else None]:
                    self._uses[place := self.place(term.shifted(offset))] += 1
                    pending += [place] * (self._uses[place] == 1)
        first = 0
        for total in sorted((root for root in roots if root.kind is Kind.TOTAL), key=lambda root: root.detail):
            self.columns[total] = slice(
                first, first := first + sum(int(np.prod(term.shape)) for term in total.operands)
            )

    def statements(self, layouts: Mapping[Hashable, Layout]) -> list[Statement]:
        """In the order of a depth-first walk, which keeps few results alive. It has no recursion, for deep formulas."""
        writer, made = _Writer(self, layouts), dict[Place, Statement]()
        for root in self.roots:
            stack, answer = [((root, HERE), writer.steps(root, HERE))] * ((root, HERE) not in made), None
            while stack:
                try:
                    place = stack[-1][1].send(answer)  # type: ignore[arg-type]
                except StopIteration as stop:
                    answer = made[stack.pop()[0]] = stop.value
                else:
                    if (answer := made.get(place)) is None:
                        stack.append((place, writer.steps(*place)))
        return _scheduled(writer.written, writer.prefetches)

    def is_loaded(self, node: Node) -> bool:
        return node not in self.own and (node.kind is Kind.INPUT or node in self._stored)

    def leads(self, node: Node, offset: Offset) -> bool:
        """Whether this load is the first to reach the sites of its plane in x and y, so that they are in no cache."""
        return offset[1::-1] == max(self._in_plane[self._plane(node, offset)])

    def _plane(self, node: Node, offset: Offset) -> Hashable:
        return node, offset[2:], self.parity is not None and sum(offset) % 2

    def place(self, term: Term) -> Place:
        return term.node, term.offset if term.offset == HERE else wrapped(term.offset, self.dims)

    def is_private(self, term: Term) -> bool:
        """Whether a term's node is computed for this one use, and so needs no slot of its own."""
        return self._uses[self.place(term)] == 1 and not self.is_loaded(term.node)


def _scheduled(statements: Sequence[Statement], prefetches: Sequence[Statement]) -> list[Statement]:
    """Find all neighbours first, and move each load above two computations, which a CPU does while it waits for it.

    The prefetches are spread evenly, since a CPU stalls when many are under way at once.
    """
    lead, turns, computed = {accesses.load_plain: 2.5, accesses.load_tiled: 2.5, neighbours.locate: np.inf}, {}, 0
    for statement in statements:
        turns[statement] = computed - lead.get(statement.template.function, 0)
        computed += statement.template.function not in lead
    turns |= {each: k * computed / len(prefetches) for k, each in enumerate(prefetches)}
    return sorted(turns, key=turns.__getitem__)


class _Writer:
    def __init__(self, body: KernelBody, layouts: Mapping[Hashable, Layout]) -> None:
        self.body, self.layouts = body, layouts
        self.written: list[Statement] = []
        self.prefetches: list[Statement] = []
        self._neighbours: dict[Hashable, Statement] = {}

    def write(self, *fields: object) -> Statement:
        self.written.append(statement := Statement(*fields))  # type: ignore[arg-type]
        return statement

    def steps(self, node: Node, offset: Offset) -> Steps:
        if self.body.is_loaded(node):
            return self._load(node, offset)
        if node.kind in (Kind.TOTAL, Kind.OUTPUT):
            return (yield from self._hand_out(node))
        value = yield from self._compute(node, offset)
        if node in self.body.own:
            self._store(node, node.shape or SCALAR, value)
        return value

    def _compute(self, node: Node, offset: Offset) -> Steps:
        terms = [term.shifted(offset) for term in node.operands]
        match node.kind:
            case Kind.CONSTANT:
                parts = np.array(node.detail, complex).view(float).tolist()
                return self.write(Template(templates.constant, (node.shape,)), node.shape, (), parts)
            case Kind.UNIFORM:
                return self.write(Template(templates.constant, (SCALAR,)), SCALAR, (), [terms[0].node])
            case Kind.PROFILE:
                mu, values = node.detail
                parts = np.roll(np.frombuffer(values, complex), -offset[mu]).view(float).tolist()
                return self.write(Template(templates.profile, (3 - mu,)), SCALAR, (), parts)
            case Kind.CALL if node.detail.bilinear:
                return (yield from self._add_product(None, Term(node, 1, offset)))
            case Kind.CALL:
                template = Template(templates.call, (node.detail,), tuple(map(_view, terms)))
                return self.write(template, node.shape, (yield from self._operands(terms)))
            case Kind.ON_PARITY:
                terms.pop()  # The old value stays in its array, on the other sites.
        return (yield from self._sum(terms))

    def _operands(self, terms: Sequence[Term]) -> Generator[Place, Statement, list[Statement]]:
        operands = []
        for term in terms:
            operands.append((yield self.body.place(term)))
        return operands

    def _sum(self, terms: Sequence[Term]) -> Steps:
        """Add the terms from left to right. Sums and products that serve nothing else are part of the chain."""
        total, pending = None, list(terms[::-1])
        while pending:
            node = (term := pending.pop()).node
            is_private, is_upright = self.body.is_private(term), not (term.transposed or term.conjugated)
            if is_private and node.kind is Kind.SUM:
                pending += [inner.seen_through(term) for inner in reversed(node.operands)]
            elif is_private and is_upright and node.kind is Kind.CALL and node.detail.bilinear:
                total = yield from self._add_product(total, term)
            elif total is None and is_upright and term.factor == 1:
                total = yield self.body.place(term)
            else:
                total = self._add(total, term, None, [term], [(yield self.body.place(term))])
        assert total is not None
        return total

    def _add_product(self, total: Statement | None, term: Term) -> Steps:
        factors = [inner.shifted(term.offset) for inner in term.node.operands]
        return self._add(total, term, term.node.detail, factors, (yield from self._operands(factors)))

    def _add(
        self,
        total: Statement | None,
        term: Term,
        operation: object,
        factors: Sequence[Term],
        values: Sequence[Statement],
    ) -> Statement:
        factor = complex(term.factor)
        factor_type = complex if factor.imag else None if factor == 1 and term.shape != SCALAR else float
        template = Template(templates.add_term, (operation, factor_type), (View(term.shape), *map(_view, factors)))
        return self.write(template, term.shape, [total, *values], [factor.real, factor.imag])

    def _load(self, node: Node, offset: Offset) -> Statement:
        layout, in_tiles = self.layouts[array := array_of(node)], node.kind is not Kind.INPUT
        route, boxes = layout.ghosts.route(offset)
        if (neighbour := self._neighbours.get((route, in_tiles))) is None:
            neighbour = self.write(Template(neighbours.locate, (in_tiles,)), (1, 3) if in_tiles else SCALAR, (), route)
            self._neighbours[route, in_tiles] = neighbour
        function = accesses.load_tiled if in_tiles else accesses.load_plain
        template = Template(function, (node.shape, layout.packing), (View(neighbour.shape or SCALAR),))
        addresses = [Address(array, 0 if in_tiles else node.detail[1], box) for box in boxes]
        if self.body.leads(node, offset):
            self._prefetch(addresses[0], offset, node.shape or SCALAR, in_tiles)
        parameters = [layout.stride, len(boxes), *addresses]
        return self.write(template, node.shape, [neighbour], parameters, array if offset == HERE else None)

    def _store(self, node: Node, shape: Shape, value: Statement, start: int = 0) -> None:
        layout, in_tiles = self.layouts[node], node.kind is not Kind.OUTPUT
        template = Template(
            accesses.store_tiled if in_tiles else accesses.store_plain, (layout.packing,), (View(shape),)
        )
        self._prefetch(address := Address(node, start), HERE, shape, in_tiles)
        self.write(template, None, [value], [layout.stride, address])

    def _prefetch(self, address: Address, offset: Offset, shape: Shape, in_tiles: bool) -> None:
        layout = self.layouts[address.array]
        function = prefetches.prefetch_tiled if in_tiles else prefetches.prefetch_plain
        template = Template(function, (layout.packing.doubles(shape),))
        self.prefetches.append(Statement(template, None, (), [address, layout.stride, *offset[::-1]]))

    def _hand_out(self, node: Node) -> Steps:
        """Store each of an OUTPUT's terms, or add it to its TOTAL."""
        first = 0
        for term in node.operands:
            value = yield from self._sum([term])
            if node.kind is Kind.OUTPUT:
                self._store(node, term.shape, value, first)
                first += self.layouts[node].packing.doubles(term.shape)
            else:
                template = Template(templates.accumulate, (node.detail,), (View(term.shape),))
                self.write(template, None, [value], [self.body.columns[node].start + first])
                first += term.shape[0] * term.shape[1]
        return self.written[-1]
