"""The graph of a formula, in which spin has been written out.

Each spin component of a field is a `Term`: a node, which is a colour matrix, vector or number at every site, seen
through a factor, a shift, a transposition and a conjugation. So gamma matrices, `adj` and `shift` make no nodes, and
cost nothing. Equal nodes are one object, so that common parts are computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from operator import add, attrgetter
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from hpcflow.lattice.kernels.templates import SCALAR, Shape

Offset: TypeAlias = tuple[int, ...]
"""Steps along x, y, z and t."""
HERE: Offset = (0, 0, 0, 0)


class Kind(Enum):
    """What a node is. The comments say what its `detail` holds."""

    CONSTANT = auto()  # the elements
    INPUT = auto()  # an `Input`, and the double in its cell at which the matrix starts
    PROFILE = auto()  # a direction, and the bytes of a complex number for each coordinate along it
    UNIFORM = auto()  # Its operand is one number, which it has at every site.
    SUM = auto()
    CALL = auto()  # an `Operation`
    STORED = auto()  # It is its operand, kept in an array of its own.
    ON_PARITY = auto()  # 0 or 1. It is its first operand on those sites, and its second on the others.
    OUTPUT = auto()  # the shape of a cell. It is a plain array of its operands.
    TOTAL = auto()  # "add" or "maximum". It has its operands' elements for each time slice, as [time, element].
    NUMBERS = auto()  # a function, whose arguments are the operands' values
    STATE = auto()  # It is what a loop carries from one pass to the next.
    LOOP = auto()  # a `Loop`
    FINAL = auto()  # the number of one of its loop's results


COMPUTED = (Kind.SUM, Kind.CALL)
"""The nodes that may be either stored or computed wherever they are used."""
FREE = (Kind.CONSTANT, Kind.INPUT, Kind.PROFILE, Kind.UNIFORM)
"""The nodes that a kernel gets in one statement, and so never stores for its own sake."""

_serials = count()


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A node with no `shape` is no field, but an array of numbers that every block has.

    `in_algebra` says that it is traceless and antihermitian. `loops` has the loops on whose state it depends.
    """

    kind: Kind
    operands: tuple[Term, ...] = ()
    detail: Any = None
    shape: Shape | None = None
    is_real: bool = False
    in_algebra: bool = False
    loops: frozenset[object] = frozenset()
    serial: int = field(default_factory=_serials.__next__)

    @property
    def children(self) -> Iterator[Node]:
        return (term.node for term in self.operands)


class Term(NamedTuple):
    """`factor` times the node at x + `offset`, which may be transposed and conjugated first."""

    node: Node
    factor: complex = 1
    offset: Offset = HERE
    transposed: bool = False
    conjugated: bool = False

    @property
    def shape(self) -> Shape:
        rows, columns = self.node.shape or SCALAR
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def is_real(self) -> bool:
        return not self.factor or (self.node.is_real and not self.factor.imag)

    @property
    def in_algebra(self) -> bool:
        return self.node.in_algebra and not self.factor.imag

    @property
    def is_plain(self) -> bool:
        """Whether it is its node and nothing else."""
        return self == Term(self.node)

    def unit(self) -> Term:
        return self if self.factor == 1 else Term(self.node, 1, *self[2:])

    def times(self, factor: complex) -> Term:
        return Term(self.node, self.factor * factor, *self[2:])

    def shifted(self, offset: Offset) -> Term:
        if offset == HERE or self.node.kind in (Kind.CONSTANT, Kind.UNIFORM):
            return self
        return self._replace(offset=tuple(map(add, self.offset, offset)))

    def transpose(self) -> Term:
        return self if self.node.shape == SCALAR else self._replace(transposed=not self.transposed)

    def conj(self) -> Term:
        return self._replace(factor=self.factor.conjugate(), conjugated=not (self.conjugated or self.node.is_real))

    def seen_through(self, outer: Term) -> Term:
        """This term of a sum, as a part of a term of that sum."""
        term = self.conj() if outer.conjugated else self
        return (term.transpose() if outer.transposed else term).shifted(outer.offset).times(outer.factor)


@dataclass(frozen=True, eq=False)
class Loop:
    """What a LOOP node does. Its operands are the first values of its `states`, and then the nodes that it `captures`.

    A pass turns the states into the `results`. At the start and after each pass, the `records` are noted and `until` is
    tested. The loop's FINAL nodes are the last states, and then the records of all passes. `watched` names the states
    that show its progress.
    """

    states: tuple[Node, ...]
    results: tuple[Node, ...]
    records: tuple[Node, ...]
    until: Node | None
    captures: tuple[Node, ...]
    times: int
    pausable: bool
    watched: dict[str, Node]

    @property
    def measures(self) -> list[Node]:
        return [*self.records, *filter(None, [self.until])]

    @property
    def roots(self) -> list[Node]:
        return [*self.results, *self.measures]


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def new_node(kind: Kind, operands: Iterable[Term] = (), detail: Any = None, *type: Any, loop: object = None) -> Node:
    """A node that equals no other. `type` is its shape, whether it is real and whether it is in the algebra."""
    operands = tuple(operands)
    loops = frozenset([loop] if loop else []).union(*(term.node.loops for term in operands))
    return Node(kind, operands, detail, *type, loops=loops)  # type: ignore[misc]


def node(kind: Kind, operands: Iterable[Term] = (), detail: Hashable = None, *type: Any) -> Node:
    """As `new_node`, unless an equal one exists."""
    key = kind, tuple(operands), detail, type
    if (found := _interned.get(key)) is None:
        found = _interned[key] = new_node(*key[:3], *type)
    return found


def final(loop: Node, number: int) -> Node:
    like = loop.detail.states[number] if number < len(loop.detail.states) else None
    return node(Kind.FINAL, [Term(loop)], number, like and like.shape, bool(like and like.is_real))


def reachable(roots: Iterable[Node], stops_at: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that the roots depend on, each after its operands. It does not recurse, as formulas can be deep."""
    seen = set(stack := list(roots))
    while stack:
        if not stops_at(each := stack.pop()):
            new = set(each.children) - seen
            seen |= new
            stack += new
    return sorted(seen, key=attrgetter("serial"))


def inputs_of(roots: Iterable[Node]) -> list[Any]:
    """The `Input`s that the roots read, inside loops too."""
    found = dict[Any, None]()
    for each in reachable(roots):
        if each.kind is Kind.INPUT:
            found[each.detail[0]] = None
        elif each.kind is Kind.LOOP:
            found |= dict.fromkeys(inputs_of(each.detail.roots))
    return list(found)


def wrapped(offset: Offset, dims: Sequence[int]) -> Offset:
    """The shortest offset that leads to the same site."""
    return tuple(
        (step + (length - 1) // 2) % length - (length - 1) // 2 for step, length in zip(offset, dims, strict=True)
    )
