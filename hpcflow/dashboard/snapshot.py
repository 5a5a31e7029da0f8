"""What the page shows, as JSON. Times are seconds before now."""

from __future__ import annotations

from typing import Any

from hpcflow.contexts.rules.state.records import WorkerRecord
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.status import all_statuses

MOST_WORKERS = 256  # rows in the timeline
MOST_RESIZES = 100


def snapshot(state: SchedulerState, seconds: float) -> dict[str, Any]:
    now = state.now()
    workers = sorted(state.workers.values(), key=lambda worker: worker.number)
    return {
        "contexts": [status.as_json() for status in all_statuses(state)],
        "worker_count": len(workers),
        "workers": [
            {
                "address": worker.address,
                "device": worker.info.device,
                "status": worker.status,
                "served": _served(worker, now, seconds),
            }
            for worker in workers[:MOST_WORKERS]
        ],
        "resizes": [{**vars(resize), "time": now - resize.time} for resize in list(state.resizes)[-MOST_RESIZES:]],
    }


def _served(worker: WorkerRecord, now: float, seconds: float) -> list[tuple[str, float, float]]:
    """The bars of a worker's row in the timeline: a context's name, a start and a stop."""
    ended = [(each.context, now - each.start, now - each.stop) for each in worker.served if now - each.stop < seconds]
    running = worker.gang.members[0] if worker.gang else next(iter(worker.sent), None)
    if running is None:
        return ended
    began = max(running.sent_at, worker.served[-1].stop) if worker.served else running.sent_at
    return [*ended, (running.context.name, now - began, 0.0)]
