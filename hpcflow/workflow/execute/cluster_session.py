"""The part of a run that needs a cluster. It is imported only when there is something to compute."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from distributed import Client

from hpcflow.cluster import describe, open_cluster
from hpcflow.cluster.ranks.rank_process import join_ranks
from hpcflow.contexts import ClusterLost
from hpcflow.contexts.client.requests import request
from hpcflow.contexts.client.wait_monitor import listening, watching
from hpcflow.contexts.work_status import WorkStatus
from hpcflow.errors import InputError
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.store import FileLocks
from hpcflow.workflow.execute.execute_step import StepExecutor
from hpcflow.workflow.execute.incident_log import IncidentLog
from hpcflow.workflow.execute.options import RunOptions
from hpcflow.workflow.execute.step_scheduler import StepScheduler, is_job
from hpcflow.workflow.execute.stop_signals import StopSignals
from hpcflow.workflow.execute.worker_requirements import handshake_for
from hpcflow.workflow.plan.planner import Plan
from hpcflow.workflow.records.summary import Summary

_TICK_SECONDS = 0.1


class ClusterSession:
    """Connects a plan to a cluster. The cluster is opened on first use, and closed when `stack` is."""

    def __init__(self, plan: Plan, locks: FileLocks, options: RunOptions, summary: Summary, stack: ExitStack) -> None:
        self.plan, self.locks, self.options, self.summary, self._stack = plan, locks, options, summary, stack
        self.name, self.incident_log = uuid.uuid4().hex[:12], IncidentLog(summary)
        self._client: Client | None = None
        self._lost_before = 0  # The workers that were lost before a signal to stop.

    def compute(self, tick: Callable[[], None], signals: StopSignals) -> None:
        """Run every node in the queue on the client's event loop, while this thread calls `tick` to show progress."""
        self.incident_log.show = tick
        try:
            with listening(self.incident_log):
                self._client = self._client or self._open()
                with signals.deferred():
                    self._work(self._client, tick, signals)
        finally:
            self.summary.running = []
            self.incident_log.close()

    def _open(self) -> Client:
        options = self.options
        # `is_job` imports each op's code. Local workers are forked from this process, so they need not import it again.
        for step in {node.step for node in self.plan.queue.todo}:
            is_job(step)
        client = options.client or self._stack.enter_context(
            open_cluster(options.cluster, options.workers, options.threads, options.device)
        )
        self.incident_log.description = description = describe(client)
        description.require(options.device)
        self.incident_log.news(WorkStatus())
        self.summary.cluster, self.summary.dashboard = str(description), description.dashboard
        return client

    def _work(self, client: Client, tick: Callable[[], None], signals: StopSignals) -> None:
        plan, options = self.plan, self.options
        is_own = options.client is None and options.cluster is None
        private = is_own and not join_ranks()
        driver = Driver(client, options.lowering, options.device)
        executor = StepExecutor(plan.queue, driver, self.locks, self.name, options.checkpoint, private)
        if is_own and not private:
            self._stack.enter_context(executor.tasks.suspects.remembered(plan.out, plan.queue.todo))
        costs = {
            step: plan.costs(name, 1)
            for name, step in plan.workflow.steps.items()
            if plan.queue.counts[name]["waiting"] and is_job(step)
        }
        flops = {step: fmean(c.flops for c in each) for step, each in costs.items() if any(c.flops for c in each)}
        executor.planned_memory = {step: max((c.memory for c in each), default=0) for step, each in costs.items()}
        scheduler = StepScheduler(plan.queue, executor, flops, plan.require_memory)
        needs, ended = handshake_for(client, plan), threading.Event()

        async def work() -> None:
            try:
                async with watching(client, "the run"), needs:
                    await scheduler.run()
                    if self.summary.incidents or not private:  # The summary should end with the workers that are left.
                        self.incident_log.news(await request(client, "news", watch=""))
            finally:
                ended.set()

        future = asyncio.run_coroutine_threadsafe(work(), client.loop.asyncio_loop)  # type: ignore[union-attr]
        try:
            while not concurrent.futures.wait([future], _TICK_SECONDS).done:
                self.summary.running = [
                    {"step": node.step.name, "point": node.label, "values": values.copy()}
                    for node, values in executor.progress.copy().items()
                ]
                self.incident_log.write(scheduler.waits)
                tick()
                if signals.received:
                    self._stop_once_saved(executor, signals)
            future.result()
            self.incident_log.write({})
        except (ClusterLost, OSError) as error:
            self.summary.error = str(error) if isinstance(error, ClusterLost) else f"lost the cluster: {error}."
            raise ClusterLost(f"{self.summary.error} What was finished is kept, so run again.") from None
        except InputError as refusal:
            self.summary.error = str(refusal)
            raise
        finally:
            if future.cancel():
                ended.wait(0.7)

    def _stop_once_saved(self, executor: StepExecutor, signals: StopSignals) -> None:
        """Have the running jobs write checkpoints, and raise when they have. After a loss, they may never do so."""
        assert signals.received
        if not executor.stopping.is_set():
            executor.stopping.set()
            self._lost_before = self.summary.lost_workers
            self.incident_log.incident(f"The run got {signals.received.name}, so it writes its checkpoints and stops.")
        hopeless = time.monotonic() > signals.deadline or self.summary.lost_workers > self._lost_before
        if hopeless or not executor.has_unsaved_work():
            raise signals.stopped()


@contextmanager
def open_session(plan: Plan, locks: FileLocks, options: RunOptions, summary: Summary) -> Iterator[ClusterSession]:
    if options.client and options.client.asynchronous:
        raise InputError("a workflow runs on a blocking Client, and this one was made with asynchronous=True")
    with ExitStack() as stack:
        yield ClusterSession(plan, locks, options, summary, stack)
