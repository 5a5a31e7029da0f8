"""One member's part in a reduction. The tree halves the blocks again and again, whatever members hold them.

Every member that holds a block of a node learns the node's value: it has that of one half, and gets the other's from a
member there. So P members need about log2(P) rounds, and each message is a single array.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hpcflow.program.phases import halves


@dataclass(frozen=True)
class Join:
    """A node whose blocks lie on several members. This one sends the value of its `own` half to the `targets`.

    It gets the `other` half's from `source`. That is None if it holds blocks of both halves.
    """

    node: range
    own: range
    other: range
    targets: Sequence[int]
    source: int | None


@dataclass(frozen=True)
class ReductionTree:
    """`local` has the largest nodes that lie wholly on this member, and `rounds` the others, the deepest first."""

    local: Sequence[range]
    rounds: Sequence[Sequence[Join]]


def reduction_tree(owners: Sequence[int], rank: int) -> ReductionTree:
    local, by_depth = [], defaultdict(list)

    def members(node: range) -> range:
        return range(owners[node[0]], owners[node[-1]] + 1)

    def visit(node: range, depth: int) -> None:
        if len(members(node)) == 1:
            local.append(node)
            return
        left, right = halves(node)
        own, other = (left, right) if rank in members(left) else (right, left)
        ours = [member for member in members(own) if member not in members(other)]
        theirs = [member for member in members(other) if member not in members(own)]
        # A member with blocks in both halves sends only for a half that no other member has.
        if rank in ours:
            place = ours.index(rank)
            source = (theirs or members(other))[place % max(len(theirs), 1)]
            by_depth[depth].append(Join(node, own, other, theirs[place :: len(ours)], source))
        elif theirs:
            by_depth[depth].append(Join(node, own, other, [] if ours else theirs, None))
        else:
            by_depth[depth].append(Join(node, other, own, ours, None))
        for half in (left, right):
            if rank in members(half):
                visit(half, depth + 1)

    visit(range(len(owners)), 0)
    return ReductionTree(local, [by_depth[depth] for depth in sorted(by_depth, reverse=True)])
