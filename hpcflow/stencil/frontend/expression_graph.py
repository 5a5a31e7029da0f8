"""The graph of what a stencil computes in one cell, and the same as a flat list of instructions.

A node's `op` is an operator's symbol, a formula function's name, "fma", or one of these:

    op              meaning                                   attr
    number          a constant                                the number
    load            a field's value in some cell              (the field's version or, later, its slot; the offset)
    index           the cell's index on an axis               (the axis, an offset)
    step            the number of steps already taken
    widen, narrow   to float64, and to the fields' type
    laplace         its argument, marked as a Laplacian
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from hpcflow.errors import InputError

MAX_OPERATIONS = 10_000

Offset: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Node:
    """Make nodes with `node`, which gives one object for equal formulas, so that they are computed once."""

    op: str
    args: tuple[Node, ...]
    attr: Any


_nodes: WeakValueDictionary[object, Node] = WeakValueDictionary()


def node(op: str, *args: Node, attr: Any = None) -> Node:
    key = op, tuple(map(id, args)), attr.hex() if op == "number" else attr
    return _nodes.setdefault(key, Node(op, args, attr))


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Each node under the roots once, in an order in which it comes after its arguments."""
    done: dict[Node, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if waiting := [arg for arg in stack[-1].args if arg not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    if len(done) > MAX_OPERATIONS:
        raise InputError(
            f"a cell's update has over {MAX_OPERATIONS:,} operations: make fields of the temporaries that are read "
            "at offsets"
        )
    return list(done)


def rewrite(roots: Sequence[Node], leaf: Callable[[Node], Node]) -> list[Node]:
    """The same formulas, with each leaf replaced by what `leaf` gives for it."""
    new: dict[Node, Node] = {}
    for old in ordered(roots):
        new[old] = node(old.op, *(new[arg] for arg in old.args)) if old.args else leaf(old)
    return [new[root] for root in roots]


def shifted(root: Node, by: Offset) -> Node:
    """The formula as it is computed in the cell at the offset `by`."""

    def move(leaf: Node) -> Node:
        if leaf.op == "load":
            return node("load", attr=(leaf.attr[0], tuple(a + b for a, b in zip(leaf.attr[1], by, strict=True))))
        return node("index", attr=(leaf.attr[0], leaf.attr[1] + by[leaf.attr[0]])) if leaf.op == "index" else leaf

    return rewrite([root], move)[0]


def loads(roots: Iterable[Node]) -> Iterator[tuple[Any, Offset]]:
    return (each.attr for each in ordered(roots) if each.op == "load")


def extent(offsets: Iterable[Offset], rank: int) -> tuple[tuple[int, int], ...]:
    """For each axis, how far some offsets go below and above the cell."""
    return tuple((-min(along), max(along)) for along in zip((0,) * rank, *offsets, strict=True))


def reach(roots: Iterable[Node], rank: int) -> tuple[tuple[int, int], ...]:
    """For each axis, how far some formulas read below and above the cell."""
    return extent((offset for root in roots for _, offset in loads([root])), rank)


class TapeInstruction(NamedTuple):
    op: str
    args: tuple[int, ...]
    attr: Any


class Tape(NamedTuple):
    """Formulas as a list of instructions, whose arguments are the positions of earlier instructions.

    Unlike a graph, it can be hashed and pickled without recursion.
    """

    instructions: tuple[TapeInstruction, ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, roots: Sequence[Node]) -> Tape:
        places = {each: place for place, each in enumerate(ordered(roots))}
        # Numbers are kept as text, since 0.0 == -0.0 would make two different tapes equal.
        instructions = (
            TapeInstruction(n.op, tuple(places[arg] for arg in n.args), repr(n.attr) if n.op == "number" else n.attr)
            for n in places
        )
        return cls(tuple(instructions), tuple(places[root] for root in roots))

    @property
    def loads(self) -> list[tuple[int, Offset]]:
        return [each.attr for each in self.instructions if each.op == "load"]
