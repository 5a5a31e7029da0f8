"""Records in a run's summary its incidents, such as lost workers and retries, and what its steps wait for."""

from __future__ import annotations

import heapq
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from hpcflow.cluster import Description
from hpcflow.contexts.client.wait_monitor import Listener
from hpcflow.contexts.work_status import WorkStatus
from hpcflow.workflow.records.summary import Summary

_MAX_INCIDENTS = 1000
_MAX_WAITS = 200


class IncidentLog(Listener):
    """Receives the scheduler's status on the client's event loop. The run's own thread calls `write` to record it.

    While the cluster is still opening, the run's thread is blocked there and reports the status itself. So each report
    is then written at once, and `show` is called to display it.
    """

    def __init__(self, summary: Summary) -> None:
        super().__init__()
        self.summary = summary
        self.description: Description | None = None
        self.show: Callable[[], None] = lambda: None
        self._news = WorkStatus()
        self._seconds: dict[tuple[str, str], float] = defaultdict(float)
        self._written = time.monotonic()

    def incident(self, text: str, lost: bool = False) -> None:
        self.summary.lost_workers += lost
        if len(self.summary.incidents) < _MAX_INCIDENTS:
            self.summary.incidents.append({"seconds": time.time() - self.summary.started, "text": text})

    def news(self, news: WorkStatus) -> None:
        self._news = news
        if not news.fatal_loss:  # The run is about to end, so nothing waits for a worker.
            super().news(news)
        if self.description is None:
            self.write({})
            self.show()

    def is_long(self, seconds: float) -> bool:
        """No wait counts as an incident, however long it is, since the summary lists waits separately."""
        return False

    def write(self, own: Mapping[str, str]) -> None:
        """Update the summary. `own` has the reasons for waiting that the run knows, by step; the scheduler's win."""
        summary, news, now = self.summary, self._news, time.monotonic()
        waits = {step: wait.reason for step, wait in news.waits.items()}
        summary.waits = waits | {step: reason for step, reason in own.items() if step not in waits}
        summary.troubles = list(news.troubles)
        for wait in summary.waits.items():
            self._seconds[wait] += now - self._written
        self._written = now
        longest = heapq.nlargest(_MAX_WAITS, self._seconds.items(), key=lambda item: item[1])
        summary.waited = [{"step": step, "reason": why, "seconds": s} for (step, why), s in longest if s >= 1]
        if self.description and news.workers is not None:
            present = replace(self.description, cpus=news.workers.get("cpu", 0), gpus=news.workers.get("gpu", 0))
            summary.cluster = str(present)

    def close(self) -> None:
        self.summary.waits, self.summary.troubles = {}, []
