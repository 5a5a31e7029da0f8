"""Installing the worker plugin on a scheduler's workers."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from distributed.protocol import pickle

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.decision_round import TICK
from hpcflow.contexts.scheduler.handshake import refusal
from hpcflow.contexts.scheduler.plugin import ContextsPlugin
from hpcflow.contexts.timeouts import timeout
from hpcflow.contexts.worker.heartbeat import LIVENESS
from hpcflow.contexts.worker.plugin import ContextsWorkerPlugin


async def install_worker_plugin(plugin: ContextsPlugin) -> None:
    """Install the plugin on the present workers, and raise if any cannot take it. Dask gives it to later ones.

    A worker that is held up, as by a function that holds the GIL, takes it when it can and is in no context until then.
    """
    scheduler, watchdog = plugin.scheduler, plugin.watchdog
    scheduler.stream_handlers[protocol.HELLO] = partial(_greet, plugin)
    scheduler.stream_handlers[protocol.AWAITS] = watchdog.awaits
    scheduler.handlers[LIVENESS] = watchdog.liveness_reported
    scheduler.worker_plugins[protocol.PLUGIN] = pickled = pickle.dumps(ContextsWorkerPlugin())
    plugin.adapter.without_plugin.update(scheduler.workers)
    sending = {address: asyncio.create_task(_install_on(plugin, address, pickled)) for address in scheduler.workers}
    while awaited := [task for address, task in sending.items() if not (task.done() or watchdog.is_held_up(address))]:
        await asyncio.wait(awaited, timeout=TICK)
        watchdog.check()
    faults = {address: [task.result()] for address, task in sending.items() if task.done() and task.result()}
    if faults:
        del scheduler.worker_plugins[protocol.PLUGIN]
        for task in sending.values():
            task.cancel()
        raise ContextError(refusal(faults))
    watchdog.forget_departed_workers()


async def _install_on(plugin: ContextsPlugin, address: str, pickled: bytes) -> str:
    """Send the plugin to one worker. Return its fault as the end of a sentence, or "" if there is none."""
    scheduler, loop = plugin.scheduler, asyncio.get_running_loop()
    deadline = loop.time() + timeout("handshake")
    while address in scheduler.workers:
        try:
            answer = await getattr(scheduler.rpc(address), "plugin-add")(plugin=pickled, name=protocol.PLUGIN)
        except OSError as error:
            if loop.time() > deadline and not plugin.watchdog.silence(address):
                return f"cannot be reached from the scheduler ({error})"
            await asyncio.sleep(TICK)
        except Exception as error:
            return f"cannot import hpcflow ({type(error).__name__}: {error}). Install dask-hpcflow there"
        else:
            if answer["status"] != "OK":
                return f"cannot start hpcflow's plugin ({answer['exception_text']})"
            break
    plugin.adapter.without_plugin.discard(address)
    plugin.reconsider(address)
    return ""


def _greet(plugin: ContextsPlugin, worker: str, **facts: Any) -> None:
    """Take the first message of a worker's plugin, which says what the worker is."""
    scheduler = plugin.scheduler
    if ws := scheduler.workers.get(worker):
        ws.extra.setdefault("hpcflow", {})
        plugin.watchdog.greeted(worker, facts)
        if protocol.PLUGIN in scheduler.plugins:
            plugin.add_worker(scheduler, worker)
