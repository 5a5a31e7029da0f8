"""The commands that take a workflow file: run, check and plan."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from hpcflow.errors import DeviceError, InputError
from hpcflow.store import writing
from hpcflow_cli.allocation import show_allocation
from hpcflow_cli.printing import AsJson, counted, duration, say, show_json, show_summary, show_table, size

File = Annotated[Path, typer.Argument(metavar="FILE", help="The workflow.")]
Values = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Replace a param or an axis. The value is YAML. May be repeated."),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="Where outputs go. By default results/<file's stem>.")]
StoreRoot = Annotated[Path | None, typer.Option(metavar="DIR", help="Where results are kept. By default <out>/.store.")]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default one for each usable core or GPU.")]
DeviceKind = Annotated[Literal["auto", "cpu", "gpu"], typer.Option(help="What the workers compute on.")]
Cluster = Annotated[str | None, typer.Option(metavar="NAME|PROFILE", help="A standing cluster or a profile.")]


def run(
    file: File,
    values: Values = None,
    out: Out = None,
    store: StoreRoot = None,
    workers: Workers = None,
    threads: Annotated[int | None, typer.Option(min=1, metavar="N", help="The cores of each worker.")] = None,
    device: DeviceKind = "auto",
    lowering: Annotated[Literal["auto", "graph", "gang"], typer.Option(help="How programs become tasks.")] = "auto",
    cluster: Cluster = None,
    checkpoint: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The time between checkpoints.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Compute what the store lacks, and write the outputs."""
    from hpcflow.workflow import Run, plan_workflow
    from hpcflow.workflow.execute.options import RunOptions
    from hpcflow.workflow.execute.stop_signals import Stopped
    from hpcflow_cli.progress import showing_progress

    with _mistakes_as_json(as_json):
        plan = plan_workflow(file, _values(values), out=out, store=store)
    if plan.unread_bytes > 2e9:
        say(f"hashing {size(plan.unread_bytes)} of input files, once", err=True)
    interrupted = 130
    with showing_progress() as watch:
        run = Run(plan, RunOptions(None, cluster, workers, threads, device, lowering, checkpoint), watch)
        try:
            run.execute()
        except KeyboardInterrupt:
            run.summary.state = "interrupted"
        except Stopped as stop:
            run.summary.state, interrupted = "interrupted", stop.status
        except DeviceError as error:
            raise InputError(str(error)) from None
        finally:
            watch(run.summary)
    show_json(asdict(run.summary)) if as_json else show_summary(run.summary, brief=True)
    raise typer.Exit({"done": 0, "interrupted": interrupted}.get(run.summary.state, 1))


def check(file: File, values: Values = None, as_json: AsJson = False) -> None:
    """Report every mistake in a workflow, and run nothing."""
    from hpcflow.workflow import check_workflow

    with _mistakes_as_json(as_json):
        points = check_workflow(file, _values(values))
    if as_json:
        show_json({"ok": True, "problems": [], "steps": points})
    else:
        say(f"{file}: no mistakes; {counted(len(points), 'step')} at {counted(sum(points.values()), 'point')} in all")


def plan(
    file: File,
    values: Values = None,
    out: Out = None,
    store: StoreRoot = None,
    workers: Workers = None,
    graph: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Draw the steps and what they use.")] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="PROFILE", help="Estimate workers, node-hours and disk on this cluster.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show what would run and why, with time and memory."""
    from hpcflow.machine import usable_cores, usable_memory
    from hpcflow.workflow import plan_workflow

    if graph and graph.suffix.lower() != ".svg":
        raise InputError(f"--graph draws SVG, so name a file such as dag.svg, and not '{graph}'")
    with _mistakes_as_json(as_json):
        planned = plan_workflow(file, _values(values), out=out, store=store)
    steps, current = planned.steps(workers), planned.current_outputs()
    outputs = {output.name: "current" if output.name in current else "to write" for output in planned.outputs}
    if allocation := None if cluster is None else planned.allocation(cluster, workers):
        too_large = allocation.too_large
    else:
        too_large = planned.too_large(usable_memory(), workers or usable_cores(), "this machine has")
    if graph:
        from hpcflow.workflow.plan.graph_picture import picture

        with writing(graph):
            graph.write_text(picture(steps), encoding="utf-8")
    if as_json:
        content = {"steps": [asdict(step) for step in steps], "outputs": outputs, "too_large": too_large}
        show_json(content | ({"allocation": asdict(allocation)} if allocation else {}))
        return
    if allocation:
        show_allocation(allocation)
        return
    rows = []
    for step in steps:
        why = [reason + f" ({count:,})" * (count != step.to_run) for reason, count in step.reasons.items()]
        why = why[:3] + ["..."] * (len(why) > 3) or ["stored" if step.stored else "not needed"]
        time = "" if not step.to_run else "?" if step.seconds is None else duration(step.seconds)
        rows.append(
            [
                step.name,
                step.op,
                f"{step.to_run:,} of {step.points:,}",
                time,
                size(step.memory) if step.memory else "",
                "; ".join(why),
            ]
        )
    show_table(["step", "op", "to run", "core time", "memory", "why"], rows)
    for step in steps:
        if step.note:
            say(f"\n{step.name}:\n{textwrap.indent(step.note, '    ')}")
    work = f"{counted(sum(step.to_run for step in steps), 'point')} to run"
    if total := sum(step.seconds or 0 for step in steps):
        partly = any(step.to_run and step.seconds is None for step in steps)
        work += f", {'at least' if partly else 'roughly'} {duration(total)} on one core"
    say(f"\n{work}; {len(outputs) - len(current)} of {counted(len(outputs), 'output')} to write")
    for complaint in too_large:
        say(f"cannot run here: {complaint}", fg="yellow")


def _values(assignments: list[str] | None) -> dict[str, Any]:
    from hpcflow.yaml_document import YamlDocument

    values = {}
    for assignment in assignments or ():
        name, equals, text = assignment.partition("=")
        if not equals or not text.strip():
            raise InputError(f"--set takes NAME=VALUE, such as kappa=0.12, but got '{assignment}'")
        source = YamlDocument.parse(text, f"--set {name}")
        source.check()
        values[name.strip()] = source.data
    return values


@contextmanager
def _mistakes_as_json(wanted: bool) -> Iterator[None]:
    from hpcflow.yaml_document import SourceError

    try:
        yield
    except SourceError as error:
        if not wanted:
            raise
        show_json({"ok": False, "problems": [asdict(problem) for problem in error.problems]})
        raise typer.Exit(2) from None
