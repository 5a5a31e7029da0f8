"""Each context's counters, as `hpcflow_context_*` beside Dask's own metrics."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distributed import Scheduler
from distributed.http.scheduler.prometheus.core import COLLECTORS, PrometheusHandler
from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hpcflow.contexts.scheduler.install import state_of

COUNTERS = {
    "submitted_tasks": "Tasks given to the context",
    "finished_tasks": "Tasks that gave a result",
    "failed_tasks": "Tasks that failed",
    "finished_flops": "Declared flops of the finished tasks",
    "busy_seconds": "Worker time spent on its tasks",
    "idle_seconds": "Time for which its workers had nothing to run",
}
GAUGES = {
    "pending_tasks": "Tasks that have not ended",
    "ready_tasks": "Tasks that wait only for a worker",
    "running_tasks": "Tasks that have been sent to a worker",
    "ready_flops": "Declared flops of the ready tasks",
    "flop_rate": "Finished flops a second, lately",
}


class ContextCollector(Collector):
    """Dask keeps one set of collectors in a process, and points their `server` at the scheduler that is asked."""

    def __init__(self, server: Scheduler) -> None:
        self.server = server

    def collect(self) -> Iterator[Metric]:
        state = state_of(self.server)
        contexts = list(state.contexts.values()) if state else []
        for kind, meanings in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, meaning in meanings.items():
                family = kind(f"hpcflow_context_{name}", meaning, labels=["context"])
                for context in contexts:
                    family.add_metric([context.name], getattr(context.counters, name))
                yield family
        workers = GaugeMetricFamily("hpcflow_context_workers", "Workers that it holds", labels=["context", "device"])
        iteration = GaugeMetricFamily("hpcflow_context_iteration", "As advertised", labels=["context", "level"])
        for context in contexts:
            for device in ("cpu", "gpu"):
                workers.add_metric([context.name, device], len(context.on(device)))
            for level, number in enumerate(context.counters.iteration):
                iteration.add_metric([context.name, str(level)], number)
        yield from (workers, iteration)


def export(scheduler: Scheduler) -> None:
    """Add the contexts' collector to those of Dask's Prometheus endpoint, once."""
    kinds: list[Any] = COLLECTORS
    if ContextCollector in kinds:
        return
    kinds.append(ContextCollector)
    handler: Any = PrometheusHandler
    if handler._collectors:  # Dask has already made its collectors, for an earlier request.
        handler._collectors += (collector := ContextCollector(scheduler),)
        REGISTRY.register(collector)
