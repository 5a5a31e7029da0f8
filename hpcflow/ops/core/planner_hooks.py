"""What some ops tell the planner, or learn from it, beyond their declaration."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import PrivateAttr

from hpcflow.ops.core.declaration import Op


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
    """The gauge `configurations` that a value was measured on, and whether any quark in it had an open boundary."""

    configurations: frozenset[str] = frozenset()
    is_open: bool = False


class TakesSamples(Op):
    """An op that must know which of its samples share a gauge field. They are in its `argument`."""

    argument: ClassVar[str]
    _lineages: Sequence[Lineage] = PrivateAttr(default=())
    """The planner sets one for each point that `over` gathers or each item of a list, or else one for the whole."""
