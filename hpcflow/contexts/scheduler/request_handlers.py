"""The scheduler's answers to the requests that clients send with `client.requests.request`."""

from __future__ import annotations

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from distributed.protocol import pickle

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.handshake_terms import Terms
from hpcflow.contexts.rules import feasibility, lifecycle, wait_reasons
from hpcflow.contexts.rules.dispatch import gangs
from hpcflow.contexts.rules.resizing import demand
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.state.records import DEVICES, WorkerInfo, WorkerRecord
from hpcflow.contexts.scheduler.plugin import ContextsPlugin
from hpcflow.contexts.status import Status, all_statuses, status_of
from hpcflow.contexts.work_status import ScalingStatus, Wait, WorkStatus


def _unpickled(arguments: bytes) -> Any:
    try:
        return pickle.loads(arguments)
    except (ImportError, AttributeError) as error:
        raise ContextError(
            f"The scheduler cannot load the context's policy or data: {error}. "
            "Install that code where the scheduler runs, or define it in your main script."
        ) from None


class RequestHandlers:
    """Each public coroutine answers the request of its name, and gets the id of the `client` that asks."""

    def __init__(self, plugin: ContextsPlugin) -> None:
        self.plugin, self.state = plugin, plugin.state
        self._flushes: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._news: dict[str, tuple[float, WorkStatus]] = {}

    async def answer(self, verb: str, arguments: bytes, client: str, flush: str | None = None) -> bytes:
        """Call the handler named `verb`, and return its result or its `ContextError`, pickled.

        A request can overtake the tasks that were submitted before it. With a `flush` token, it waits until that token
        has come through the same stream as the tasks.
        """
        if flush:
            await self._flushes[flush].wait()
            del self._flushes[flush]
        try:
            result = await getattr(self, verb)(client, **_unpickled(arguments))
        except ContextError as error:
            result = ContextError(str(error))  # The copy drops the error's causes, which may not pickle.
        self.plugin.act()
        return bytes(pickle.dumps(result))

    async def note_flush(self, token: str, client: str) -> None:
        await self.plugin.adapter.graphs_taken()
        self._flushes[token].set()

    async def define(self, client: str, settings: Mapping[str, Mapping[str, Any]], ceiling: float) -> None:
        self._note_ceiling(ceiling)
        lifecycle.define(self.state, settings, client)

    async def create(self, client: str, name: str, settings: Mapping[str, Any], ceiling: float) -> None:
        if name in self.state.contexts:
            raise ContextError(f"There is already a context {name!r}. Change it, or choose another name.")
        await self.define(client, {name: settings}, ceiling)

    async def update(self, client: str, name: str, settings: Mapping[str, Any], ceiling: float) -> None:
        self._note_ceiling(ceiling)
        lifecycle.define(self.state, {lifecycle.find(self.state, name).name: settings})

    async def move(self, client: str, name: str, add: Sequence[str], remove: Sequence[str]) -> None:
        context = lifecycle.find(self.state, name)
        held = [worker.address for worker in status_of(self.state, context).workers]
        for address in remove:
            if address not in held:
                raise ContextError(f"Context {name!r} does not hold {address!r}; it holds {len(held)} other workers.")
        lifecycle.define(self.state, {name: {"addresses": [a for a in (*held, *add) if a not in remove]}})

    async def leave(self, client: str, name: str) -> None:
        if name in self.state.contexts:
            lifecycle.leave(self.state, self.state.contexts[name], client)

    async def finish(self, client: str, name: str) -> None:
        lifecycle.finish(self.state, lifecycle.find(self.state, name, closed=True))

    async def delete(self, client: str, name: str) -> None:
        lifecycle.close(self.state, lifecycle.find(self.state, name), "deleted")

    async def rebalance(self, client: str) -> None:
        rebalance(self.state, "the application asked")

    async def advertise(self, client: str, name: str, iteration: tuple[int, int]) -> None:
        context = lifecycle.find(self.state, name)
        before, context.counters.iteration = context.counters.iteration, iteration
        if context.parent and context.parent.resize_policy.resizes_on_iteration and before[0] != iteration[0]:
            rebalance(self.state, f"{name} began iteration {iteration[0]}")

    async def account(self, client: str, name: str, remaining: float, finished: float = 0) -> None:
        context = lifecycle.find(self.state, name, closed=True)
        context.promised[client] = remaining
        context.counters.finished_flops += finished

    async def check_gang(self, client: str, name: str, size: int, device: str | None, ceiling: float) -> None:
        self._note_ceiling(ceiling)
        feasibility.check_gang(self.state, lifecycle.find(self.state, name).name, size, device)

    async def follow_gang(self, client: str, key: Hashable, interrupt: bool) -> bytes:
        if not ((task := self.plugin.tasks.get(key)) and task.gang):
            return b""
        if interrupt:
            gangs.interrupt(self.state, task.gang)
        return task.gang.shown

    async def status(self, client: str, name: str) -> Status:
        return status_of(self.state, lifecycle.find(self.state, name, closed=True))

    async def all_statuses(self, client: str) -> list[Status]:
        return all_statuses(self.state)

    async def wait(self, client: str, name: str, until: str, timeout: float | None = None) -> bool:
        context = lifecycle.find(self.state, name, closed=True)

        def reached() -> bool:
            if until == "closed":
                return context.successor is not None
            counters = [member.counters for member in self.state.family(context)]
            return not any(c.pending_tasks if until == "all" else c.ready_tasks + c.running_tasks for c in counters)

        with suppress(TimeoutError):
            await asyncio.wait_for(self._until(client, reached), timeout)
        return reached()

    async def may_go_on(self, client: str) -> None:
        """It answers at once, or after a fatal loss never: the client's wait monitor then ends the work."""
        await self._until(client, lambda: not self.plugin.watchdog.fatal_loss)

    async def workers(
        self, client: str, name: str | None, waiter: tuple[str, str] | None = None, memory: int = 0
    ) -> list[WorkerInfo]:
        """The context's workers, once it has any. `waiter` is the id of the wait monitor, and the step that asks.

        That step needs `memory` bytes on the cluster.
        """
        state, plugin = self.state, self.plugin
        await self.may_go_on(client)
        if (autoscaler := plugin.autoscaler) and autoscaler.wait_for(memory):
            with autoscaler.asked_for(memory), plugin.owners.waiting(waiter, partial(autoscaler.wait_for, memory)):
                await self._until(client, lambda: not autoscaler.wait_for(memory))
        await plugin.handshakes.settled(client)  # A worker that has just joined is about to say which hpcflow it runs.
        context = lifecycle.find(state, name, closed=True)
        while context.successor:
            context = context.successor
        if context.parent and not (state.busy(context) or demand.bursting(state, context)):
            # A step will plan for the workers in the answer, so its context first grows as far as it may.
            context.history.planned_at = state.now()
            rebalance(state)
        if not context.workers:
            context.history.waiters += 1
            try:
                state.unbalanced = True
                plugin.wake()
                with plugin.owners.waiting(waiter, partial(wait_reasons.of_context, state, context)):
                    await self._until(client, lambda: bool(context.workers or context.successor))
            finally:
                context.history.waiters -= 1
            return await self.workers(client, name, waiter, memory)
        return list(map(self._present_info, sorted(context.workers, key=lambda worker: worker.number)))

    def _present_info(self, worker: WorkerRecord) -> WorkerInfo:
        occupied, held_up = self.state.occupied_for(worker), self.plugin.watchdog.is_held_up(worker.address)
        return replace(worker.info, occupied=occupied, held_up=held_up) if occupied or held_up else worker.info

    async def capacity(self, client: str, ceiling: float) -> tuple[list[WorkerInfo], float, float]:
        """The workers that may be used now, the most that the cluster can have, and for how long that has held.

        The time is in seconds, and is infinite if the cluster's size was declared. Otherwise it counts from the last
        worker's arrival, as more may be on their way.
        """
        self._note_ceiling(ceiling)
        state = self.state
        workers, everyone = list(status_of(state, state.default).workers), state.workers.values()
        steady = math.inf if state.ceiling else min((state.now() - w.joined_at for w in everyone), default=0)
        return workers, max(len(everyone), sum(state.ceiling.values())), steady

    async def require_terms(self, client: str, key: str, terms: Terms) -> None:
        await self.plugin.handshakes.require_terms(client, key, terms)

    async def withdraw_terms(self, client: str, key: str) -> None:
        self.plugin.handshakes.withdraw_terms(key)

    async def hosts(self, client: str, trace: str) -> list[str]:
        return self.plugin.owners.hosts(client, trace)

    async def news(self, client: str, watch: str) -> WorkStatus:
        """The status of the work that the wait monitor `watch` follows.

        It takes a look at every worker and task, so a large cluster repeats its last answer for a while.
        """
        now, workers = self.state.now(), len(self.state.workers)
        self._news = {name: kept for name, kept in self._news.items() if now - kept[0] < (workers - 250) / 300}
        if watch not in self._news:
            self._news[watch] = now, self._work_status(watch)
        return self._news[watch][1]

    def _work_status(self, watch: str) -> WorkStatus:
        plugin = self.plugin
        scaling = ScalingStatus(True) if plugin.adapter.adaptive else None
        if plugin.autoscaler:
            scaling = plugin.autoscaler.status()
        if plugin.handshakes.is_asking():
            scaling = ScalingStatus(True)
        elif refusals := plugin.handshakes.refusals():  # Further workers from the same source would be refused too.
            scaling = ScalingStatus(False, refusals.removesuffix("."))
        waits = plugin.owners.waits(self.state, watch)
        if scaling and scaling.note:
            reasons = {step: wait.reason for step, wait in waits.items() if wait.stranded and not wait.for_good}
            waits |= {step: Wait(f"{reason}. {scaling.note}", stranded=True) for step, reason in reasons.items()}
        workers = Counter(worker.info.device for worker in self.state.default.workers)
        troubles = plugin.watchdog.troubles() + plugin.handshakes.troubles()
        new = plugin.adapter.never_had_a_worker()
        return WorkStatus(troubles, waits, workers, scaling, new, plugin.watchdog.fatal_loss)

    async def _until(self, client: str, condition: Callable[[], bool]) -> None:
        while not condition():
            if client not in self.plugin.scheduler.clients:
                raise ContextError("The client has gone.")
            await self.plugin.changed.wait()

    def _note_ceiling(self, ceiling: float) -> None:
        """Record how far the client's cluster object can scale. Under any other autoscaler, no limit is known."""
        state = self.state
        if not ceiling and self.plugin.adapter.adaptive and not state.ceiling:
            ceiling = math.inf
        if ceiling:
            kinds = [device for device in DEVICES if state.present[device]] or DEVICES
            state.ceiling = dict.fromkeys(kinds, ceiling)
