"""`hpcflow ctx`: the contexts of a running cluster."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hpcflow.errors import HpcflowError, InputError
from hpcflow_cli.printing import AsJson, show_json, show_table

if TYPE_CHECKING:
    from hpcflow.contexts import Context, Status

app = typer.Typer(help="The scheduling contexts of a running cluster.", no_args_is_help=True, rich_markup_mode=None)

SIZE = "N, MIN:MAX, MIN: or :MAX"

Name = Annotated[str, typer.Argument(help="The context's name.")]
Cluster = Annotated[
    str | None,
    typer.Option(
        "--cluster", help="A standing cluster's name, or a scheduler's address or profile. Default: the only one."
    ),
]
Priority = Annotated[float | None, typer.Option(help="Higher goes first.")]
Weight = Annotated[float | None, typer.Option(help="Its share of worker time among equal priorities.")]
Workers = Annotated[str | None, typer.Option(metavar="SIZE", help=f"CPU workers: {SIZE}.")]
Gpus = Annotated[str | None, typer.Option(metavar="SIZE", help=f"GPU workers: {SIZE}.")]
Multiprocessors = Annotated[int | None, typer.Option(help="How much of each of its GPUs it may use.")]
Parent = Annotated[str | None, typer.Option(help="The context whose workers it draws on.")]
Inheritor = Annotated[str | None, typer.Option(help="The context that gets its workers when it closes; '' for none.")]
Policy = Annotated[str | None, typer.Option(help="dask, fifo, earliest_finish or module:Class.")]
Hypervisor = Annotated[str | None, typer.Option(help="How its children are resized: idle, finish or application.")]


@app.command("list")
def list_contexts(cluster: Cluster = None, as_json: AsJson = False) -> None:
    """Show every context, with its workers and its queue."""
    from hpcflow.cluster.connecting import reach
    from hpcflow.contexts import contexts

    with reach(cluster) as client:
        _show(contexts(client), as_json)


def configure(
    command: typer.Context,
    name: Name,
    priority: Priority = None,
    weight: Weight = None,
    workers: Workers = None,
    gpus: Gpus = None,
    multiprocessors: Multiprocessors = None,
    parent: Parent = None,
    inheritor: Inheritor = None,
    policy: Policy = None,
    hypervisor: Hypervisor = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    from hpcflow.contexts.client.requests import request

    options = {key: value for key, value in command.params.items() if key not in ("name", "cluster", "as_json")}
    settings = _settings(options, needed=command.info_name == "set")
    with _context(name, cluster, as_json) as context:
        if command.info_name == "set":
            context.set(**settings)
        else:
            settings["standing"] = True
            context.client.sync(request, context.client, "create", name=name, settings=settings, ceiling=0)


app.command("create", help="Make a context that stays until it is deleted.")(configure)
app.command("set", help="Change a context's settings, for the tasks that it already has too.")(configure)


@app.command()
def resize(
    name: Name,
    size: Annotated[str | None, typer.Argument(help="The same as --workers.")] = None,
    workers: Workers = None,
    gpus: Gpus = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Change how many workers a context may hold."""
    if size and workers:
        raise InputError(f"The size is given twice, as {size} and as --workers {workers}. Give one.")
    settings = _settings({"workers": size or workers, "gpus": gpus}, needed=True)
    with _context(name, cluster, as_json) as context:
        context.set(**settings)


@app.command()
def pause(name: Name, cluster: Cluster = None, as_json: AsJson = False) -> None:
    """Start no more of a context's tasks. Those that are running finish."""
    with _context(name, cluster, as_json) as context:
        context.pause()


@app.command()
def resume(name: Name, cluster: Cluster = None, as_json: AsJson = False) -> None:
    """Let a paused context go on."""
    with _context(name, cluster, as_json) as context:
        context.resume()


@app.command()
def delete(name: Name, cluster: Cluster = None, as_json: AsJson = False) -> None:
    """Close a context. Its workers and its unfinished tasks go to its inheritor, or else to its parent."""
    with _context(name, cluster, as_json) as context:
        context.delete()


@app.command()
def wait(
    name: Name,
    ready: Annotated[bool, typer.Option("--ready", help="Only for the tasks that are ready or running.")] = False,
    timeout: Annotated[float | None, typer.Option(min=0, help="Seconds, after which the exit code is 1.")] = None,
    cluster: Cluster = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a context has no task left."""
    with _context(name, cluster, as_json) as context:
        try:
            context.wait(ready, timeout)
        except TimeoutError as error:
            raise HpcflowError(str(error)) from None


@contextmanager
def _context(name: str, cluster: str | None, as_json: bool) -> Iterator[Context]:
    """The context to act on, whose status is shown afterwards."""
    from hpcflow.cluster.connecting import reach
    from hpcflow.contexts import Context

    with reach(cluster) as client:
        yield (context := Context(name, client))
        status = context.status()
    if as_json:
        show_json(status.as_json())
    else:
        _show([status], as_json)


def _settings(options: dict[str, Any], needed: bool) -> dict[str, Any]:
    settings = {key: None if value == "" else value for key, value in options.items() if value is not None}
    if needed and not settings:
        raise InputError(f"Nothing to change. Give any of: {', '.join(f'--{key}' for key in options)}.")
    return settings | {key: _size(options[key]) for key in settings.keys() & {"workers", "gpus"}}


def _size(text: str) -> tuple[int, int | None]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})|([0-9]{0,9}) *(?::|\.\.) *([0-9]{0,9})", text.strip())):
        raise InputError(f"A size is {SIZE}, such as 2 or 1:4; found {text!r}.")
    exact, low, high = parts.groups()
    return (int(exact), int(exact)) if exact else (int(low or 0), int(high) if high else None)


def _show(statuses: list[Status], as_json: bool) -> None:
    if as_json:
        show_json([status.as_json() for status in statuses])
        return
    header = "name state parent priority weight workers limits ready running finished failed GFlop/s"
    show_table(header.split(), map(_row, statuses))


def _row(status: Status) -> list[object]:
    spec, counters = status.settings, status.counters
    sizes = [
        f"{limits}{unit}" for limits, unit in ((spec.workers, ""), (spec.gpus, " GPU")) if limits != type(limits)()
    ]
    return [
        *(spec.name, status.state, spec.parent or "-", f"{spec.priority:g}", f"{spec.weight:g}", len(status.workers)),
        "named" if spec.addresses is not None else ", ".join(sizes) or "any",
        *(counters.ready_tasks, counters.running_tasks, counters.finished_tasks, counters.failed_tasks),
        f"{counters.flop_rate / 1e9:.3g}",
    ]
