"""A scheduler in this process that only its owner can use, and clients of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
from distributed import Client, Scheduler, SchedulerPlugin, Security
from distributed.utils import LoopRunner, sync
from tornado.ioloop import IOLoop

from hpcflow.cluster.dashboard_auth import DashboardAuth
from hpcflow.cluster.dask_settings import DASK_SETTINGS, RESTART, quiet_dask, shorten_batching
from hpcflow.contexts import connect
from hpcflow.contexts.scheduler.install import install, state_of

NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


class ClusterPlugin(SchedulerPlugin):
    """The scheduler plugin of a cluster that hpcflow starts: it shortens batching and restarts supervised workers.

    It also holds the dashboard's `link`, and a `note` about the workers for `describe`.
    """

    name = "hpcflow-cluster"

    def __init__(self, link: str | None, note: str) -> None:
        self.link, self.note = link, note

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        shorten_batching(scheduler.stream_comms[worker])

    def restart(self, scheduler: Scheduler) -> None:
        """Have our supervised workers replaced. Dask would just shut them down, since they have no nanny."""
        for ws in scheduler.workers.values():
            if not ws.nanny and "threads" in ws.extra.get("hpcflow", {}):
                scheduler.worker_send(ws.address, {"op": RESTART})

    def update_graph(self, scheduler: Scheduler, *, client: str, **_: Any) -> None:
        if stream := scheduler.client_comms.get(client):  # The stream does not exist yet in `add_client`.
            shorten_batching(stream)


class PrivateClient(Client):
    """A client whose `dashboard_link` has the secret prefix. Closing it also closes what is on the stack `owned`."""

    link: str | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.owned = ExitStack()
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]

    def close(self, *args: Any, **kwargs: Any) -> Any:
        if self.asynchronous:  # This is the client's own event loop, which cannot wait for the cluster to stop.
            return super().close(*args, **kwargs)  # type: ignore[no-untyped-call]
        with self.owned:
            return super().close(*args, **kwargs)  # type: ignore[no-untyped-call]

    @property
    def dashboard_link(self) -> str | None:
        return self.link


@contextmanager
def event_loop() -> Iterator[IOLoop]:
    runner = LoopRunner()
    runner.start()
    try:
        with quiet_dask():
            yield runner.loop
    finally:
        runner.stop()


@contextmanager
def private_scheduler(
    loop: IOLoop, security: Security, protocol: str = "tls", **where: str | None
) -> Iterator[Scheduler]:
    async def start() -> Scheduler:
        return await Scheduler(protocol=protocol, security=security, **where, **NO_DASHBOARD)  # type: ignore[arg-type,no-any-return]

    with dask.config.set(DASK_SETTINGS):
        scheduler = sync(loop, start)
    try:
        yield scheduler
    finally:
        sync(loop, scheduler.close)


async def set_up_scheduler(scheduler: Scheduler, dashboard: bool, note: str, ceiling: dict[str, float]) -> None:
    """Give a new scheduler its contexts and its dashboard. `ceiling` is the most workers that it will have."""
    if not dashboard:
        scheduler.http_server.stop()
    scheduler.add_plugin(ClusterPlugin(DashboardAuth(scheduler).link if dashboard else None, note))
    await install(scheduler)
    state = state_of(scheduler)
    assert state is not None
    state.ceiling = ceiling


def private_client(address: str, security: Security, loop: IOLoop | None = None, **options: Any) -> PrivateClient:
    client = PrivateClient(address, security=security, loop=loop, **options)
    with ExitStack() as on_failure:
        on_failure.callback(client.close)
        client.owned.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}))
        shorten_batching(client.scheduler_comm)
        client.sync(connect, client)  # type: ignore[no-untyped-call]
        client.link = client.run_on_scheduler(link_and_note)[0]  # type: ignore[no-untyped-call]
        on_failure.pop_all()
    return client


def link_and_note(dask_scheduler: Scheduler) -> tuple[str | None, str] | None:
    """Runs on the scheduler: the dashboard's link and the note about the workers, if hpcflow started the cluster."""
    plugin = dask_scheduler.plugins.get(ClusterPlugin.name)
    return (plugin.link, plugin.note) if isinstance(plugin, ClusterPlugin) else None
