"""A context's counters, which its status and the dashboard show and the resize policies read."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    """What a context has been given and has done. Times are in worker-seconds."""

    submitted_tasks: int = 0
    pending_tasks: int = 0  # not yet ended: waiting for inputs, ready or running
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
    iteration: tuple[int, int] = (0, 0)
