"""Installing the contexts in a scheduler: its plugin, the workers' plugin, the request handlers and the page."""

from __future__ import annotations

import asyncio
import pkgutil

from distributed.scheduler import Scheduler
from tornado.routing import PathMatches

from hpcflow.contexts import protocol
from hpcflow.contexts.handshake_terms import own_code
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.scheduler.dask_internals import check_internals
from hpcflow.contexts.scheduler.plugin import ContextsPlugin
from hpcflow.contexts.scheduler.request_handlers import RequestHandlers
from hpcflow.contexts.scheduler.worker_setup import install_worker_plugin

# The dashboard is a higher layer, which this one must not import, so its entry point is given by name.
PAGE = "hpcflow.dashboard:mount"


async def install(dask_scheduler: Scheduler) -> str:
    """Install the contexts in a scheduler and its workers, if need be. Return the scheduler's `own_code()`."""
    scheduler = dask_scheduler
    async with scheduler.extensions.setdefault(protocol.PLUGIN, asyncio.Lock()):
        if protocol.PLUGIN not in scheduler.plugins:
            check_internals(scheduler)
            plugin = ContextsPlugin(scheduler)
            await install_worker_plugin(plugin)
            plugin.attach()
            handlers = RequestHandlers(plugin)
            scheduler.handlers[protocol.REQUEST] = handlers.answer
            scheduler.stream_handlers[protocol.FLUSH] = handlers.note_flush
            mount_page(scheduler)
    return own_code()


async def dask_setup(scheduler: Scheduler) -> None:
    """What `dask scheduler --preload hpcflow.contexts` calls."""
    await install(scheduler)


def mount_page(scheduler: Scheduler) -> None:
    """Add the Contexts page and the counters to the scheduler's dashboard, if it serves one yet."""
    for rule in scheduler.http_application.wildcard_router.rules:
        if isinstance(rule.matcher, PathMatches) and (path := rule.matcher.regex.pattern).endswith("/health$"):
            pkgutil.resolve_name(PAGE)(scheduler, path.removesuffix("health$"))
            return


def state_of(scheduler: Scheduler) -> SchedulerState | None:
    """The state of the scheduler's contexts, or None if they are not installed."""
    plugin = scheduler.plugins.get(protocol.PLUGIN)
    return plugin.state if isinstance(plugin, ContextsPlugin) else None
