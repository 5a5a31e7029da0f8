"""A formula's stages in order, with those of its loops, and what each reads. No array has a name yet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from hpcflow.lattice.graph import Kind, Loop, Node, Offset
from hpcflow.lattice.planning.stages import order_stages
from hpcflow.lattice.planning.statements import KernelBody


class LoopStage:
    """A loop's `step`, and the segment that `measures` each state. `offsets` says where both read each array."""

    def __init__(self, node: Node, dims: Sequence[int]) -> None:
        loop: Loop = node.detail
        known = {*loop.states, *loop.captures}
        self.node, self.loop = node, loop
        self.step = Segment(loop.results, known, dims)
        self.measures = Segment(loop.measures, known, dims)
        self.offsets: dict[Hashable, set[Offset]] = defaultdict(set)
        for segment in (self.step, self.measures):
            for array, offsets in segment.offsets.items():
                if array in known or not isinstance(array, Node):
                    self.offsets[array] |= offsets


class Segment:
    """The stages that make some `roots` from the `known` nodes, with no loop around them. A node is a stage of its own
    if it is an array of numbers.

    `offsets` says where the stages read each array, and `last_use` has the last stage that reads or writes it.
    `has_parities` says that some kernel visits only one parity.
    """

    def __init__(self, roots: Sequence[Node], known: Collection[Node], dims: Sequence[int]) -> None:
        self.roots = set(roots)
        self.stages: list[KernelBody | LoopStage | Node] = []
        self.offsets: dict[Hashable, set[Offset]] = defaultdict(set)
        self.last_use: dict[Hashable, KernelBody | LoopStage] = {}
        self.has_parities, stored = False, set(known)
        for stage, nodes in order_stages(roots, known):
            if stage:
                kernel = KernelBody(nodes, stored, dims, stage.parity)
                updated = [node.operands[1].node for node in nodes if node.kind is Kind.ON_PARITY]
                self._add(kernel, kernel.offsets, [*nodes, *updated])
                self.has_parities |= bool(updated)
            for node in () if stage else nodes:
                if node.kind is Kind.LOOP:
                    loop = LoopStage(node, dims)
                    outside = {array: at for array, at in loop.offsets.items() if array not in loop.loop.states}
                    self._add(loop, outside, list(node.children))
                    self.has_parities |= loop.step.has_parities or loop.measures.has_parities
                elif node.kind is Kind.NUMBERS:
                    self.stages.append(node)
            stored.update(nodes)

    def _add(self, stage: KernelBody | LoopStage, offsets: dict[Hashable, set[Offset]], nodes: Sequence[Node]) -> None:
        self.stages.append(stage)
        self.last_use |= dict.fromkeys([*offsets, *nodes], stage)
        for array, reached in offsets.items():
            self.offsets[array] |= reached
