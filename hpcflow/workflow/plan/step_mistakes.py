"""The mistakes at a step's points. One that recurs at many points is reported once, for the first of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hpcflow.errors import Mistake
from hpcflow.workflow.plan.nodes import StepNode

_ENOUGH = 200
"""The checking of a step stops once this many of its points have mistakes."""


class StepMistakes:
    def __init__(self) -> None:
        self._first: dict[tuple[Any, ...], tuple[Mistake, StepNode, int]] = {}
        self._failures = 0

    @property
    def are_enough(self) -> bool:
        return self._failures == _ENOUGH

    def add(self, node: StepNode, mistakes: Sequence[Mistake]) -> None:
        for mistake in mistakes:
            kind = (mistake.at, mistake.offset, re.sub(r"\d+", "", mistake.message)[:20])
            found, example, count = self._first.get(kind, (mistake, node, 0))
            self._first[kind] = (found, example, count + 1)
        self._failures += bool(mistakes)

    def summary(self, points: int) -> Iterator[Mistake]:
        """Each kind of mistake once. It says where it occurs, unless that is at all the step's `points`."""
        for mistake, node, count in self._first.values():
            others = f", and at {count - 1}{' or more' * self.are_enough} other points" * (count > 1)
            where = f" (at {node.label}{others})" if count < min(points, _ENOUGH) else ""
            if mistake.message:
                yield replace(mistake, message=mistake.message + where)
