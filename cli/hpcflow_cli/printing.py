"""Text for people. It is plain, so that users' own text is never read as markup and logs stay readable."""

from __future__ import annotations

import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from hpcflow.workflow import Summary

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_SHOWN = 8
_LONG_WAIT = 5  # seconds
_COLOURS = {"done": "green", "running": "cyan"}


def say(text: str = "", err: bool = False, **style: Any) -> None:
    """Print a line. Control characters, as a file's name or a program's output may hold, are shown as escapes."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
    typer.secho(text, err=err, **style)


def show_json(content: Any) -> None:
    from hpcflow.workflow.records.strict_json import strict_json

    print(strict_json(content, indent=1, default=str))


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        if any(line):
            say("  ".join(map(str.ljust, line, widths)).rstrip(), bold=number == 0 or None)


def show_error(error: Exception) -> None:
    problems = getattr(error, "problems", None)
    if problems is None:
        say(f"error: {error}", err=True, fg="red")
        return
    for problem in problems:
        say(str(problem), err=True, fg="red")
        if problem.text:
            start = max(0, problem.column - 80)
            say(f"    {problem.text[start : start + 116]}\n    {'^':>{problem.column - start}}", err=True)
    say(f"{counted(len(problems), 'mistake')}; nothing has run", err=True)
    sys.stderr.flush()


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def size(count: float) -> str:
    unit = min((len(f"{count:.0f}") - 1) // 3, 5)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][unit]}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds >= 0.05 else "<0.1 s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def progress_values(values: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.0f}" if value % 1 == 0 and value < 1e9 else f"{name} {value:.2e}"
        for name, value in values.items()
    )


def show_summary(summary: Summary, brief: bool = False) -> None:
    """Failures go to standard error. `brief` leaves out the warnings, which were shown as they came."""
    from hpcflow.workflow.records.summary import name_of

    states = [
        s
        for s in ("ran", "reused", "spared", "waiting", "failed", "blocked")
        if any(getattr(step, s) for step in summary.steps.values())
    ]
    rows = [
        [name, step.op, step.points, *(getattr(step, s) or "" for s in states)] for name, step in summary.steps.items()
    ]
    show_table(["step", "op", "points", *states], rows)
    for item in summary.running:
        if item["step"] not in summary.waits:
            say(f"running: {name_of(item)} {progress_values(item['values'])}")
    _show_waits(summary)
    for warning in () if brief else summary.warnings[:_SHOWN]:
        say(f"warning: {warning}", fg="yellow")
    _show_outputs(summary)
    alike: dict[tuple[str, str], list[str]] = {}
    for failure in summary.failures:
        alike.setdefault((failure["step"], failure["message"]), []).append(name_of(failure))
    for (_, message), names in list(alike.items())[:_SHOWN]:
        more = f" and {len(names) - 3} more" * (len(names) > 3)
        say(f"\n{', '.join(names[:3])}{more} failed:", err=True, fg="red")
        say(textwrap.indent(message, "    "), err=True)
    if len(alike) > _SHOWN:
        say(f"\nfor the other failures: hpcflow status --json {summary.out}", err=True)
    if summary.error:
        say(f"\n{summary.error}", err=True, fg="red")
    where = f" on {summary.cluster}" if summary.cluster else ", with nothing to compute" * (summary.state == "done")
    where += f", having lost {counted(summary.lost_workers, 'worker')}" * bool(summary.lost_workers)
    again = "; the same command goes on from here" * (summary.state in ("interrupted", "killed"))
    if summary.state == "done" and (failed := sum(step.failed for step in summary.steps.values())):
        again = f", without {counted(failed, 'failed point')}; the same command tries those again"
    joint = {"done": "in", "running": "for"}.get(summary.state, "after")
    say(f"\n{summary.state} {joint} {duration(summary.seconds)}{where}{again}", fg=_COLOURS.get(summary.state, "red"))


def incident(item: dict[str, Any]) -> str:
    return f"at {duration(item['seconds'])}: {item['text']}"


def _show_waits(summary: Summary) -> None:
    """Show what the run is waiting for now or, once it has ended, its long waits. Then show its incidents."""
    for step, reason in list(summary.waits.items())[: 3 * _SHOWN]:
        say(f"{step} waits for {reason}")
    if summary.state != "running":
        for wait in [wait for wait in summary.waited if wait["seconds"] >= _LONG_WAIT][:_SHOWN]:
            say(f"{wait['step']} waited {duration(wait['seconds'])} for {wait['reason']}")
    if (earlier := len(summary.incidents) - 3 * _SHOWN) > 0:
        say(f"for {counted(earlier, 'earlier incident')}: hpcflow status --json {summary.out}", fg="yellow")
    for item in summary.incidents[-3 * _SHOWN :]:
        say(incident(item), fg="yellow")
    for trouble in summary.troubles[:_SHOWN]:
        say(f"now: {trouble}", fg="yellow")


def _show_outputs(summary: Summary) -> None:
    words = {"written": "wrote", "current": "current", "waiting": "not yet written"}
    shown = set()
    if summary.outputs:
        say()
    for name, output in list(summary.outputs.items())[: 3 * _SHOWN]:
        preview = f": {output.preview}" if output.preview and output.preview not in shown else ""
        shown.add(output.preview)
        say(f"{words.get(output.state, 'not written')} {summary.out}/{name}{preview}")
        if output.missing:
            say(
                f"    without {counted(len(output.missing), 'failed point')}: {'; '.join(output.missing[:_SHOWN])}",
                fg="yellow",
            )
    if len(summary.outputs) > 3 * _SHOWN:
        say(f"and {len(summary.outputs) - 3 * _SHOWN} more outputs")
