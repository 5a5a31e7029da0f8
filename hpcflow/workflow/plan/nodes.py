"""A node is one step at one point of the sweep. It is the unit that gets a key, runs and is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcflow.ops import Sketch
from hpcflow.ops.core.planner_hooks import Lineage
from hpcflow.workflow.parse.structure import Step
from hpcflow.workflow.parse.sweeps import label_at, point_at
from hpcflow.workflow.parse.template_values import Point

NO_LINEAGE = Lineage()


class Dependency(NamedTuple):
    """A part of a node's result that another node or an output uses."""

    node: StepNode
    parts: tuple[str, ...]
    local: bool = False
    """Whether it is needed in the command's own process, as for arithmetic, and not on the workers."""
    gather_index: tuple[int, ...] | None = None
    """The point of the user's `over` axes that it is gathered for, if it is gathered."""


@dataclass(slots=True, eq=False)
class StepNode:
    """A step at one point of its axes."""

    step: Step
    index: tuple[int, ...]
    key: str = ""
    sketch: Sketch = field(default=Sketch())
    uses: Sequence[Dependency] = ()
    lineage: Lineage = NO_LINEAGE

    @property
    def point(self) -> Point:
        return point_at(self.step.axes, self.index)

    @property
    def label(self) -> str:
        return label_at(self.step.axes, self.index)

    def __str__(self) -> str:
        return self.step.name + f"[{self.label}]" * bool(self.index)
