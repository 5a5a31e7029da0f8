"""Installing the plugins, and answering clients' requests."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

import cloudpickle
from distributed.scheduler import Scheduler

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.plugin import ContextsPlugin
from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.rules.model import WorkerInfo
from hpcflow.contexts.worker import ContextsWorkerPlugin


async def install(dask_scheduler: Scheduler) -> None:
    """Give a scheduler and its workers the contexts, unless they have them."""
    scheduler = dask_scheduler
    async with scheduler.extensions.setdefault(protocol.PLUGIN, asyncio.Lock()):
        if protocol.PLUGIN in scheduler.plugins:
            return
        pickled = pickle.dumps(ContextsWorkerPlugin())
        await scheduler.register_worker_plugin(None, pickled, protocol.PLUGIN, idempotent=False)
        plugin = ContextsPlugin(scheduler)
        plugin.attach()
        scheduler.handlers[protocol.REQUEST] = Service(plugin).answer


class Service:
    def __init__(self, plugin: ContextsPlugin) -> None:
        self.plugin, self.board = plugin, plugin.board

    async def answer(self, request: bytes) -> bytes:
        verb, arguments = pickle.loads(request)
        try:
            result = await getattr(self, verb)(**arguments)
        except ContextError as error:
            result = error
        return bytes(cloudpickle.dumps(result))

    async def workers(self, name: str | None) -> list[WorkerInfo]:
        context = lifecycle.find(self.board, name)
        while not context.workers:
            await self.plugin.changed.wait()
        return [worker.info for worker in sorted(context.workers, key=lambda worker: worker.number)]
