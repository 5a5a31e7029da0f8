"""Which nodes are stored and which are computed wherever they are used, and which kernel makes each stored one.

A kernel can read a stored node at a neighbour only if an earlier kernel made it. So stages have levels, with halo
exchanges and reductions between them. Results come as early as they can, and other stored nodes as late as they can,
which keeps few arrays alive at once.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import add
from typing import NamedTuple

from hpcflow.lattice.graph import COMPUTED, FREE, HERE, Kind, Node, Offset, reachable

_OUTSIDE_KERNELS = (Kind.NUMBERS, Kind.LOOP, Kind.FINAL)


class Stage(NamedTuple):
    """A kernel, which visits all sites or those of a `parity`."""

    level: float
    parity: int | None = None


def own_work(node: Node) -> float:
    """What a node adds to its operands' work, in products of colour matrices. Loading a matrix costs about as much."""
    size = math.prod(node.shape or (1,)) / 9
    if node.kind is Kind.CALL:
        return float(node.detail.cost)
    return 0.3 * size * len(node.operands) if node.kind is Kind.SUM else size


def _worth_storing(node: Node, work: float, uses: int) -> bool:
    """A stored node takes a trip to memory and a halo exchange, and memory that recomputing does not."""
    return node.kind in COMPUTED and (uses - 1) * work > 4 + math.prod(node.shape or (1,))


def order_stages(roots: Sequence[Node], known: Collection[Node]) -> list[tuple[Stage | None, list[Node]]]:
    """Each kernel with the nodes that it stores or reduces, and between them, with None, the other nodes in order.

    The `known` nodes exist already. Roots that are fields are stored.
    """
    nodes = [each for each in reachable(roots, known.__contains__) if each not in known]
    work, earliest, stored = _look_upwards(nodes)
    uses: dict[Node, set[tuple[Stage, Offset]]] = defaultdict(set)
    deadlines = dict.fromkeys(roots, math.inf)
    kernels: dict[Stage, list[Node]] = defaultdict(list)
    between: dict[float, list[Node]] = defaultdict(list)
    for each in reversed(nodes):
        wanted = uses.pop(each, set())
        kept = each in stored or each in deadlines or _worth_storing(each, work[each], len(wanted))
        if kept or each.kind not in (*COMPUTED, *FREE):
            joins_its_user = each.kind in (*COMPUTED, Kind.STORED)
            levels = (use.level - (not joins_its_user or use.parity is not None or at != HERE) for use, at in wanted)
            level = min([deadlines.get(each, math.inf), *levels])
            if level == math.inf or each.shape is None or each.kind is Kind.FINAL:
                level = min(level, earliest[each])
            if each.kind in _OUTSIDE_KERNELS:
                between[level].append(each)
                deadlines |= {child: min(level, deadlines.get(child, math.inf)) for child in each.children}
                continue
            kernels[stage := Stage(level, each.detail if each.kind is Kind.ON_PARITY else None)].append(each)
            wanted = {(stage, HERE)}
        for term in each.operands:
            uses[term.node] |= {(stage, tuple(map(add, offset, term.offset))) for stage, offset in wanted}
    ordered = [((stage.level, stage.parity is not None), stage, made) for stage, made in kernels.items()]
    everything = [*ordered, *(((level, 2), None, made) for level, made in between.items())]
    return [(stage, made[::-1]) for _, stage, made in sorted(everything, key=lambda entry: entry[0])]


def _look_upwards(nodes: Sequence[Node]) -> tuple[dict[Node, float], dict[Node, float], set[Node]]:
    """Each node's work and earliest level, and the nodes whose direct shifts already make them worth storing."""
    offsets: dict[Node, set[Offset]] = defaultdict(set)
    for each in nodes:
        for term in each.operands:
            offsets[term.node].add(term.offset)
    work, earliest, stored = dict[Node, float](), dict[Node, float](), set[Node]()
    # For the users of a node: its work, and the first levels that can read it at their own site and at a neighbour.
    seen_as: dict[Node, tuple[float, float, float]] = defaultdict(lambda: (1.0, 0, 0))
    for each in nodes:
        operands = {(term.node, term.offset): seen_as[term.node] for term in each.operands}
        work[each] = min(1e9, own_work(each) + sum(cost for cost, _, _ in operands.values()))
        shifted = max((level for _, _, level in operands.values()), default=0)
        here = max((levels[1 + (offset != HERE)] for (_, offset), levels in operands.items()), default=0)
        if each.kind in _OUTSIDE_KERNELS:
            earliest[each] = max((earliest.get(child, -1) for child in each.children), default=-1)
        else:
            earliest[each] = shifted if each.kind is Kind.ON_PARITY else here
        level = earliest[each]
        if _worth_storing(each, work[each], len(offsets[each])):
            stored.add(each)
        if each in stored or each.kind is Kind.STORED:
            seen_as[each] = 1.0, level, level + 1
        elif each.kind in (*COMPUTED, *FREE):
            seen_as[each] = own_work(each) if each.kind in FREE else work[each], here, shifted
        else:
            seen_as[each] = 1.0, level + 1, level + 1
    return work, earliest, stored
