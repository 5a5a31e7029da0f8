"""Serving the Contexts page, which is Dask's frame and menu around a script that draws snapshots."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import jinja2
from distributed import Scheduler
from tornado import web

from hpcflow.contexts.scheduler.install import state_of
from hpcflow.dashboard.metrics import export
from hpcflow.dashboard.snapshot import snapshot

FILES = Path(__file__).parent / "static"


def mount(scheduler: Scheduler, prefix: str) -> None:
    """Add the page under `prefix`, which ends in a slash, and link it from Dask's menu."""
    menu: dict[str, Any] = {"pages": [], "plots": []}
    if dashboard := sys.modules.get("distributed.dashboard.scheduler"):
        menu = dashboard.template_variables(scheduler)  # Dask's pages share it, so they get the link too.
    menu["pages"].append("contexts")
    loader = jinja2.ChoiceLoader(
        [jinja2.FileSystemLoader(FILES), jinja2.PackageLoader("distributed", "http/templates")]
    )
    template = jinja2.Environment(loader=loader, autoescape=True).get_template("contexts.html")

    class Page(web.RequestHandler):
        def get(self) -> None:
            self.write(template.render(menu))

    class Snapshot(web.RequestHandler):
        def get(self) -> None:
            state, seconds = state_of(scheduler), self.get_argument("seconds", "60")
            if state is None or not (seconds.isascii() and seconds.isdecimal()):
                raise web.HTTPError(400)
            self.write(snapshot(state, float(seconds)))

    scheduler.http_application.wildcard_router.add_rules(
        [
            (f"{prefix}contexts", Page),
            (rf"{prefix}contexts\.json", Snapshot),
            (rf"{prefix}(contexts\.(?:js|css))", web.StaticFileHandler, {"path": str(FILES)}),
        ]
    )
    export(scheduler)
