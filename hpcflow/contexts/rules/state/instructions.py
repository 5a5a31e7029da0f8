"""What the rules decide. They only list these, and the scheduler plugin has Dask carry them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hpcflow.contexts.rules.state.records import TaskRecord, WorkerRecord


@dataclass(frozen=True)
class StartTask:
    """Send a ready task to a worker."""

    task: TaskRecord
    worker: WorkerRecord


@dataclass(frozen=True)
class RecallTasks:
    """Take back those of the tasks that have not started. With `if_blocked`, a worker with a free thread keeps them."""

    worker: WorkerRecord
    tasks: tuple[TaskRecord, ...]
    if_blocked: bool = False


@dataclass(frozen=True)
class FailTask:
    """Make a task fail with this error."""

    task: TaskRecord
    error: Exception


@dataclass(frozen=True)
class NotifyMember:
    """Tell a worker that a gang's member is coming, should return soon, must stop, or may free its state."""

    event: Literal["register", "interrupt", "abort", "release"]
    task: TaskRecord


Instruction = StartTask | RecallTasks | FailTask | NotifyMember
