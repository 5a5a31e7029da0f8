"""Which points may have crashed a worker. Under a launcher a crash ends the run, so the next run has to be told."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from hpcflow.contexts import ClusterLost
from hpcflow.workflow.plan.nodes import StepNode
from hpcflow.workflow.records.summary import read_record, write_record

_RECORD = "crashes.json"


class CrashSuspects:
    """While a step has a suspect, each of its points runs in a process of its own.

    A point is a suspect if it has crashed such a process, or was under way when the last run lost a rank. It is cleared
    once it has ended without a crash.
    """

    def __init__(self) -> None:
        self._labels: dict[str, set[str]] = defaultdict(set)
        self._under_way: set[StepNode] = set()

    def isolates(self, node: StepNode) -> bool:
        return bool(self._labels[node.step.name])

    def started(self, node: StepNode) -> None:
        self._under_way.add(node)

    def ended(self, node: StepNode, crashed: bool) -> None:
        self._under_way.discard(node)
        (set.add if crashed else set.discard)(self._labels[node.step.name], node.label)

    @contextmanager
    def remembered(self, out: Path, todo: Iterable[StepNode]) -> Iterator[None]:
        """Start with the suspects of the last run into `out` that are still to do, and leave this run's there."""
        before = read_record(out, _RECORD) or {}
        known = {step: set(labels) for step, labels in before.items()}
        for node in todo:
            if node.label in known.get(node.step.name, ()):
                self._labels[node.step.name].add(node.label)
        try:
            yield
        except ClusterLost:
            for node in self._under_way.copy():
                self._labels[node.step.name].add(node.label)
            raise
        finally:
            if (now := {step: sorted(labels) for step, labels in self._labels.copy().items() if labels}) != before:
                with suppress(OSError):
                    write_record(out, _RECORD, now)
