"""A context as users see it: a snapshot in plain values."""

from __future__ import annotations

import copy
import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from hpcflow.contexts.rules.state.bookkeeping import Board
from hpcflow.contexts.rules.state.model import Context, Counters, WorkerInfo
from hpcflow.contexts.rules.state.policies import policy_name
from hpcflow.contexts.rules.state.settings import Spec


@dataclass(frozen=True)
class Status:
    """`state` is open, paused, failing (its policy raised), finishing (it closes once drained) or closed."""

    id: int
    state: str
    settings: Spec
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


def status_of(board: Board, context: Context) -> Status:
    states = {
        "closed": context.successor is not None,
        "failing": context.fault is not None,
        "paused": context.paused,
        "finishing": context in board.finishing,
    }
    return Status(
        context.id,
        next((state for state, holds in states.items() if holds), "open"),
        replace(context.spec, policy=policy_name(context.policy)),
        tuple(worker.info for worker in sorted(context.workers, key=lambda worker: worker.number)),
        copy.copy(context.counters),
    )


def survey(board: Board) -> list[Status]:
    """Every open context, each after its parent."""
    return [status_of(board, context) for context in board.family(board.default)]
