"""Refuses a sweep that is too large to plan, before any of its points is made."""

from __future__ import annotations

import math
from typing import Any

from hpcflow.workflow.parse.structure import Workflow
from hpcflow.workflow.parse.sweeps import MAX_STEPS
from hpcflow.workflow.parse.templates import Gather, children

MAX_REFERENCES = 20_000_000


def limit_size(workflow: Workflow) -> None:
    def count(template: Any) -> int:
        axes = template.axes if isinstance(template, Gather) else ()
        return math.prod(len(workflow.axes[name]) for name in axes) * (sum(map(count, children(template))) or 1)

    steps = links = 0
    sizes = [(step.place, step.axes, step.arguments.values()) for step in workflow.steps.values()]
    for place, axes, templates in [
        *sizes,
        *((place, workflow.axes_of(name, value), [value]) for name, value, place in workflow.outputs),
    ]:
        points = math.prod(map(len, axes))
        steps, links = steps + points * (place[0] == "steps"), links + points * sum(map(count, templates))
        if steps > MAX_STEPS or links > MAX_REFERENCES:
            workflow.source.complain(
                place,
                f"here the sweep reaches {steps:,} steps with {links:,} values, "
                f"and the limits are {MAX_STEPS:,} and {MAX_REFERENCES:,}; run it in parts",
            )
            workflow.source.check()
