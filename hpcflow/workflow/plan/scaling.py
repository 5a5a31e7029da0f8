"""Carries the sizes of a step's earlier results over to a point that may be on another lattice.

This is for what no op can say beforehand: the result of a user's function, and the cost of a step that takes it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

from hpcflow.ops import Cost, Sketch
from hpcflow.workflow.parse.template_values import part_of
from hpcflow.workflow.plan.history import EarlierResult, History
from hpcflow.workflow.plan.nodes import StepNode

Dims: TypeAlias = tuple[int, ...]

_SMALL_BYTES = 10**6
"""Below this, the size of a step's inputs says nothing about its time."""

UNKNOWN_DISK = "no disk for results of unknown size"


def lattice_of(sketch: Sketch) -> Dims | None:
    """The extents x, y, z and t of a field on a lattice."""
    return sketch.shape[3::-1] if sketch.shape and sketch.axes[:4] == ("t", "z", "y", "x") else None


def part_sketch(node: StepNode, parts: tuple[str, ...]) -> Sketch:
    sketch: Sketch = part_of(node.sketch, parts, node.step.name)
    return sketch


@dataclass(frozen=True)
class Inputs:
    """What is known of a point's inputs: their lattice, their bytes, and whether any has an unknown size."""

    dims: Dims | None
    known_bytes: int
    has_unknown: bool

    def growth(self, earlier: EarlierResult) -> float:
        """How many times the sites of an earlier result this point has. It is 1 unless both are on a lattice."""
        return math.prod(self.dims) / earlier.sites if self.dims and earlier.sites else 1

    def distance(self, earlier: EarlierResult) -> float:
        return abs(math.log(self.growth(earlier)))

    def doubt(self, earlier: EarlierResult) -> str:
        """Why an earlier result's figures are a guess for this point, to end a sentence. Empty if they are none."""
        if (growth := self.growth(earlier)) != 1:
            return f", scaled for {growth:{',.0f' if growth > 100 else '.3g'}} times the sites"
        least, most = sorted([self.known_bytes, earlier.input_bytes])
        if not (self.dims and earlier.sites) and most > max(2 * least, _SMALL_BYTES):
            return ", whose inputs may have had another size"
        return ""


class Scaling:
    """The sizes of a workflow's points, as far as a store's history tells them."""

    def __init__(self, history: History) -> None:
        self.history = history
        self._lattices: dict[StepNode, Dims | None] = {}
        self._nearest: dict[tuple[str, Dims | None], EarlierResult | None] = {}

    def inputs(self, node: StepNode) -> Inputs:
        sizes = [part_sketch(*used).nbytes for used in {(use.node, use.parts) for use in node.uses}]
        return Inputs(self._lattice(node), sum(sizes), not all(sizes))

    def nearest(self, node: StepNode, inputs: Inputs) -> EarlierResult | None:
        """The step's earlier result whose lattice is nearest in size."""
        if (key := (node.step.name, inputs.dims)) not in self._nearest:
            own = (each for each in self.history.of(node.step.settings.op) if each.step == node.step.name)
            self._nearest[key] = min(own, key=inputs.distance, default=None)
        return self._nearest[key]

    def cost(self, node: StepNode, inputs: Inputs, stated: Cost) -> Cost | None:
        """The cost of a point whose op cannot see all of its fields, or None if the op's own is the best there is."""
        if stated.seconds and not (stated.is_least or inputs.has_unknown):
            return None
        if not (inputs.dims and (earlier := self.nearest(node, inputs)) and earlier.sites):
            return None
        growth = inputs.growth(earlier)
        memory = max(stated.memory, round(growth * earlier.input_bytes + earlier.bytes_of((), growth)))
        seconds = growth * earlier.work.expected if earlier.work else 0.0
        return replace(stated, seconds=max(stated.seconds, seconds), memory=memory, spread=None)

    def learned_bytes(self, node: StepNode, parts: tuple[str, ...]) -> tuple[float, str]:
        """The size of a part that has none in its sketch, and what is guessed of it, if anything."""
        if not (earlier := self.nearest(node, inputs := self.inputs(node))):
            return 0, UNKNOWN_DISK
        doubt = inputs.doubt(earlier)
        return earlier.bytes_of(parts, inputs.growth(earlier)), doubt and f"the disk of earlier points{doubt}"

    def _lattice(self, node: StepNode) -> Dims | None:
        """The lattice of the fields that a node takes. A result of unknown size is taken to lie on that of its own."""
        stack, seen, found = [node], {node}, None
        while stack and not found:
            if (user := stack.pop()) in self._lattices:
                found = self._lattices[user]
                continue
            sketches = [(use.node, part_sketch(use.node, use.parts)) for use in user.uses]
            found = max(filter(None, (lattice_of(sketch) for _, sketch in sketches)), key=math.prod, default=None)
            stack += (unknown := [used for used, sketch in sketches if not sketch.nbytes and used not in seen])
            seen.update(unknown)
        self._lattices[node] = found
        return found
