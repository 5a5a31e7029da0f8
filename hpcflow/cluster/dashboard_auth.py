"""Access to a private cluster's dashboard: it is served only under an unguessable prefix."""

from __future__ import annotations

import secrets
from typing import Any

from distributed import Scheduler
from distributed.http.utils import get_handlers
from tornado import httputil, routing, web

from hpcflow.contexts.scheduler.install import mount_page

ROUTES = [
    f"distributed.http.{module}"
    for module in ("scheduler.prometheus", "scheduler.info", "scheduler.json", "health", "statics")
]


class DashboardAuth(routing.Router):
    """A router in front of all Dask's routes, of which `/` and `/sitemap.json` would give the prefix away.

    Bokeh is slow to import, so the dashboard is loaded on the first visit.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.prefix = f"/{secrets.token_hex(16)}/"
        self.link = f"http://127.0.0.1:{scheduler.service_ports['dashboard']}{self.prefix}status"
        self._nothing = web.Application(log_function=lambda handler: None)
        self._loaded = False
        scheduler.http_server.request_callback = self

    def find_handler(self, request: httputil.HTTPServerRequest, **options: Any) -> httputil.HTTPMessageDelegate | None:
        if not secrets.compare_digest(f"{request.path}/"[: len(self.prefix)].encode(), self.prefix.encode()):
            return self._nothing.find_handler(request, **options)
        if not self._loaded:
            self._load()
        handler: httputil.HTTPMessageDelegate | None = self.scheduler.http_application.find_handler(request, **options)
        return handler

    def _load(self) -> None:
        from distributed.dashboard.scheduler import connect

        self._loaded = True
        scheduler, application = self.scheduler, self.scheduler.http_application
        home = (f"{self.prefix}?", web.RedirectHandler, {"url": f"{self.prefix}status"})
        application.wildcard_router.add_rules([home, *get_handlers(scheduler, ROUTES, self.prefix)])
        connect(application, scheduler.http_server, scheduler, prefix=self.prefix)
        mount_page(scheduler)
