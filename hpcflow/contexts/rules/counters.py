"""A context's counters, which its status and the dashboard show and the resize policies read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """A context's totals and present counts. Times are summed over its workers."""

    submitted_tasks: int = 0
    pending_tasks: int = 0  # These have not ended: they wait for inputs, are ready or are running.
    ready_tasks: int = 0
    running_tasks: int = 0
    finished_tasks: int = 0
    failed_tasks: int = 0
    pending_flops: float = 0.0
    ready_flops: float = 0.0
    finished_flops: float = 0.0
    busy_seconds: float = 0.0
    idle_seconds: float = 0.0
    flop_rate: float = 0.0
    iteration: tuple[int, int] = (0, 0)  # The outer and inner iteration that the application advertised.
