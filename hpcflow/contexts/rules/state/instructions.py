"""What the rules decide. They only list these, and the scheduler plugin has Dask carry them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from hpcflow.contexts.rules.state.records import TaskRecord, WorkerRecord


@dataclass(frozen=True)
class StartTask:
    task: TaskRecord
    worker: WorkerRecord


@dataclass(frozen=True)
class RecallTasks:
    """Take back those of the tasks that have not started. `if_blocked` leaves them if the worker has a free slot."""

    worker: WorkerRecord
    tasks: tuple[TaskRecord, ...]
    if_blocked: bool = False


@dataclass(frozen=True)
class FailTask:
    task: TaskRecord
    error: Exception


@dataclass(frozen=True)
class NotifyMember:
    """News for a gang's member, on its worker."""

    event: Literal["register", "abort", "release"]
    task: TaskRecord


Instruction = StartTask | RecallTasks | FailTask | NotifyMember
