"""What some ops tell the planner, or learn from it, beyond their declaration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import PrivateAttr

from hpcflow.ops.core.declaration import Op

ENSEMBLE = "ensemble "


class HasPlannerHooks(Op):
    """An op that tells the planner some things even if it cannot be built yet, because an argument waits for a step.

    The hooks' `arguments` are then as the workflow gave them: without defaults, and with a `Sketch` for each value that
    is still to come.
    """

    @classmethod
    def facts_for(cls, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """The `facts` of the result's sketch."""
        return {}

    @classmethod
    def version_for(cls, arguments: Mapping[str, Any]) -> int:
        """The version to put in the key: the last one that changed the result of these arguments."""
        return cls.declared.version

    def as_earlier_version(self) -> tuple[int, Mapping[str, Any]] | None:
        """An earlier version that gave this same result, and the arguments that its key had in place of today's.

        The planner then keeps that key. Unlike `version_for`, this is asked only of an op whose arguments are all
        validated, so it may use them and the params.
        """
        return None


@dataclass(frozen=True, slots=True)
class Lineage:
    """The gauge `configurations` that a value was measured on, and whether any quark in it had an open boundary.

    A value from a whole ensemble has one entry for all of it, which starts with `ENSEMBLE`.
    """

    configurations: frozenset[str] = frozenset()
    is_open: bool = False


class TakesSamples(Op):
    """An op that must know where its samples come from. They are its `argument`, or each entry of that mapping."""

    argument: ClassVar[str]
    _lineages: Mapping[str, Sequence[Lineage]] = PrivateAttr(default_factory=dict)
    """The planner sets one for each point that `over` gathers or each item of a list, or else one for the whole.

    They are listed by the name of the mapping's entry, which is empty if the argument is no mapping.
    """
    _gathered_labels: Mapping[str, Sequence[str]] = PrivateAttr(default_factory=dict)
    """For each axis of `over`, its value at each point that is gathered, as text."""
    _gauge_chains: Sequence[tuple[str, ...]] = PrivateAttr(default=())
    """For each of the workflow's chains of gauge fields, the axes of its streams and then the one it runs along."""
    _has_gaps: bool = PrivateAttr(default=False)
    """Whether `allow_missing` let points drop out."""
