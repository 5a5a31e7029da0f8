"""A context as users see it: a snapshot in plain values."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from hpcflow.contexts.rules.counters import Counters
from hpcflow.contexts.rules.policies.scheduling import policy_name
from hpcflow.contexts.rules.state.records import ContextRecord, WorkerInfo
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.rules.state.settings import ContextSpec


@dataclass(frozen=True)
class Status:
    """`state` is open, paused, failing (its policy raised), finishing (it closes once drained) or closed."""

    id: int
    state: str
    settings: ContextSpec
    workers: tuple[WorkerInfo, ...]
    counters: Counters

    @property
    def name(self) -> str:
        return self.settings.name

    def as_json(self) -> dict[str, Any]:
        """Everything but the user's `data`, which may be anything."""
        settings = asdict(replace(self.settings, data=None))
        del settings["data"]
        settings["task_priorities"] = [None if math.isinf(end) else end for end in self.settings.task_priorities]
        workers = [worker.address for worker in self.workers]
        return {"id": self.id, "state": self.state, **settings, "holds": workers, "counters": asdict(self.counters)}


def status_of(state: SchedulerState, context: ContextRecord) -> Status:
    states = {
        "closed": context.successor is not None,
        "failing": context.fault is not None,
        "paused": context.paused,
        "finishing": context in state.finishing,
    }
    return Status(
        context.id,
        next((name for name, holds in states.items() if holds), "open"),
        replace(context.spec, policy=policy_name(context.policy)),
        tuple(worker.info for worker in sorted(context.workers, key=lambda worker: worker.number)),
        copy.copy(context.counters),
    )


def all_statuses(state: SchedulerState) -> list[Status]:
    """Every open context, each after its parent."""
    return [status_of(state, context) for context in state.family(state.default)]
