"""The part of a run that needs a cluster. It is imported only when there is something to compute."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean

from distributed import Client

from hpcflow import contexts
from hpcflow.cluster import describe, open_cluster
from hpcflow.errors import HpcflowError, InputError
from hpcflow.program.driver import Driver
from hpcflow.store import Locks
from hpcflow.workflow.options import Options
from hpcflow.workflow.performing import Performer
from hpcflow.workflow.plan import Plan
from hpcflow.workflow.runner import Runner, is_job
from hpcflow.workflow.summary import Summary

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Session:
    plan: Plan
    client: Client
    locks: Locks
    options: Options
    summary: Summary
    name: str

    def compute(self, tick: Callable[[], None]) -> None:
        """Work through the agenda on the client's event loop, calling `tick` from this thread meanwhile."""
        driver = Driver(self.client, self.options.lowering)
        performer = Performer(self.plan.agenda, driver, self.locks, self.name, self.options.checkpoint)
        costs = {
            step: self.plan.costs(name, 1)
            for name, step in self.plan.workflow.steps.items()
            if self.plan.agenda.counts[name]["waiting"] and is_job(step)
        }
        flops = {step: fmean(c.flops for c in each) for step, each in costs.items() if any(c.flops for c in each)}
        ended = threading.Event()

        async def work() -> None:
            try:
                await Runner(self.plan.agenda, performer, flops).run()
            finally:
                ended.set()

        future = asyncio.run_coroutine_threadsafe(work(), self.client.loop.asyncio_loop)  # type: ignore[union-attr]
        try:
            while not concurrent.futures.wait([future], _TICK_SECONDS).done:
                self.summary.running = [
                    {"step": node.step.name, "point": node.label, "values": values.copy()}
                    for node, values in performer.watched.copy().items()
                ]
                tick()
            future.result()
        except OSError as error:
            raise HpcflowError(f"lost the cluster: {error}; what was finished is kept, so run again") from None
        finally:
            self.summary.running = []
            if future.cancel():
                ended.wait(0.7)


@contextmanager
def open_session(plan: Plan, locks: Locks, options: Options, summary: Summary) -> Iterator[Session]:
    if options.client and options.client.asynchronous:
        raise InputError("a workflow runs on a blocking Client, and this one was made with asynchronous=True")
    # Local workers are forks of this process, and inherit what it has imported.
    for step in {node.step for node in plan.agenda.todo}:
        is_job(step)
    with ExitStack() as stack:
        client = options.client or stack.enter_context(
            open_cluster(options.cluster, options.workers, options.threads, options.device)
        )
        if options.client is None and options.cluster is None:
            workers = client.sync(contexts.workers_of, client, None)
            plan.require_memory(sum(worker.memory for worker in workers), len(workers))
        description = describe(client)
        summary.cluster, summary.dashboard = str(description), description.dashboard
        yield Session(plan, client, locks, options, summary, uuid.uuid4().hex[:12])
