"""A run's progress on standard error: bars on a terminal, and an occasional line in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from hpcflow.workflow.records.summary import name_of
from hpcflow_cli.printing import duration, incident, progress_values, say

if TYPE_CHECKING:
    from hpcflow.workflow import Summary

_FIRST_LINE_SECONDS, _LINE_SECONDS = 2, 60
_ROWS = 16
_NAMED = 3  # jobs, and waits, in one line of a log
_WARNINGS = 20


@contextmanager
def showing_progress() -> Iterator[Callable[[Summary], None]]:
    """Yield a function that shows a summary.

    The display starts only once the cluster is up, because workers can be forked only while no other thread runs.
    """
    live: Any = None
    next_line, warned, told = None, 0, 0

    def show(summary: Summary) -> None:
        nonlocal live, next_line, warned, told
        if next_line is None and summary.state == "running" and summary.cluster:
            next_line = time.monotonic() + _FIRST_LINE_SECONDS
            say(
                f"running on {summary.cluster}"
                + f", with the dashboard at {summary.dashboard}" * bool(summary.dashboard),
                err=True,
            )
            if sys.stderr.isatty():
                from rich.console import Console
                from rich.live import Live

                live = stack.enter_context(
                    Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False)
                )
        for warning in summary.warnings[warned:_WARNINGS]:
            say(f"warning: {warning}", err=True, fg="yellow")
            warned += 1
        for item in summary.incidents[told:]:
            say(incident(item), err=True, fg="yellow")
            told += 1
        if live:
            live.update(_bars(summary), refresh=True)
        elif next_line and summary.state == "running" and time.monotonic() > next_line:
            next_line = time.monotonic() + min(summary.seconds, _LINE_SECONDS)
            say(_line(summary), err=True)

    with ExitStack() as stack:
        yield show


def _line(summary: Summary) -> str:
    steps = summary.steps.values()
    ran, waiting, failed = (sum(getattr(step, state) for step in steps) for state in ("ran", "waiting", "failed"))
    running = [item for item in summary.running if item["step"] not in summary.waits]
    jobs = [f"{name_of(item)} {progress_values(item['values'])}".strip() for item in running[:_NAMED]]
    waits = [f"{step} waits for {reason}" for step, reason in list(summary.waits.items())[:_NAMED]]
    counts = f"{duration(summary.seconds)}: {ran:,} done, {waiting:,} to go" + f", {failed:,} failed" * bool(failed)
    return "; ".join([counts, *jobs, *waits])


def _bars(summary: Summary) -> Any:
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    active = [(name, step) for name, step in summary.steps.items() if step.waiting or step.ran or step.failed]
    for name, step in active if len(active) <= _ROWS else [pair for pair in active if pair[1].waiting][:_ROWS]:
        ended = step.ran + step.failed + step.blocked
        jobs = [item for item in summary.running if item["step"] == name]
        note = next(
            (f"{item['point']} {progress_values(item['values'])}".strip() for item in jobs if item["values"]), ""
        )
        if name in summary.waits:
            jobs, note = [], f"waits for {summary.waits[name]}"
        table.add_row(
            Text(name),
            ProgressBar(ended + step.waiting, ended, width=24, pulse=bool(jobs) and not ended),
            f"{ended:,}/{ended + step.waiting:,}",
            Text(f"{step.failed} failed" * bool(step.failed), "red"),
            Text(note, no_wrap=True),
        )
    table.add_row(Text(duration(summary.seconds), "dim"))
    return table
