"""Resize policies: when the hypervisor resizes a context's children, and by which weights it divides the workers.

A parent chooses one by name with its setting `hypervisor`. To add one, subclass `ResizePolicy` and enter it in
`RESIZE_POLICIES`. Limits, priorities and the choice of particular workers are the same under all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from hpcflow.contexts.rules.counters import Counters


class ContextView(Protocol):
    """What a resize policy may read of a context. `ContextRecord` describes each attribute."""

    counters: Counters
    promised: dict[str, float]


class ResizePolicy:
    """Give idle workers to the children that have ready tasks, by the weights that their settings give."""

    #: Whether the children are resized whenever their demand changes, or only when somebody asks.
    automatic = True
    #: Whether a child's new outer iteration counts as asking.
    resizes_on_iteration = False
    #: The reason that the dashboard shows when a child grows, in place of the count of its ready tasks.
    reason_to_grow = ""

    def weight(self, child: ContextView, siblings: Sequence[ContextView]) -> float | None:
        """The child's weight among `siblings`, which include it, or None for its setting `weight`.

        A weight that is given here also divides the time of the workers that the children share.
        """
        return None


class FinishTogether(ResizePolicy):
    """Weight each child by the worker time that it still needs, so that all finish together."""

    reason_to_grow = "to finish with the others"

    def weight(self, child: ContextView, siblings: Sequence[ContextView]) -> float:
        return max(_remaining_seconds(child, siblings), 1e-9)


class ApplicationDriven(ResizePolicy):
    """Resize only on `rebalance()`, or when a child advertises a new outer iteration."""

    automatic = False
    resizes_on_iteration = True


RESIZE_POLICIES = {"idle": ResizePolicy(), "finish": FinishTogether(), "application": ApplicationDriven()}


def _remaining_seconds(context: ContextView, siblings: Sequence[ContextView]) -> float:
    """The worker time that the context still needs, at its measured rate or, until it has one, at its siblings'.

    The work is counted in flops if any are declared, and otherwise in tasks.
    """
    counters = context.counters
    flops = counters.pending_flops + sum(context.promised.values())
    by_flops = flops > 0

    def done(other: ContextView) -> float:
        return other.counters.finished_flops if by_flops else other.counters.finished_tasks

    measured = [context] if done(context) else [other for other in siblings if done(other)]
    pace = sum(other.counters.busy_seconds for other in measured) / sum(map(done, measured)) if measured else 1.0
    return pace * (flops if by_flops else counters.pending_tasks)
