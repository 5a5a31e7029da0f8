"""`hpcflow cluster`: standing clusters, which several runs share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from hpcflow.errors import InputError
from hpcflow_cli.printing import AsJson, say, show_json, show_table

if TYPE_CHECKING:
    from hpcflow.cluster.standing import ClusterRecord

app = typer.Typer(help="A standing cluster that several runs share.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def start(
    name: Annotated[str, typer.Argument(help="What to give to --cluster later.")] = "default",
    profile: Annotated[Path | None, typer.Option(help="A profile, such as one for a batch queue.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one for each core or GPU.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Cores in each worker's team.")] = None,
    device: Annotated[Literal["auto", "cpu", "gpu"] | None, typer.Option(help="Default: auto.")] = None,
    as_json: AsJson = False,
) -> None:
    """Start a cluster that stays until it is stopped."""
    from hpcflow.cluster import standing_process
    from hpcflow.cluster.profile import Existing, Local, read_profile, resized

    chosen = read_profile(profile) if profile else Local(kind="local")
    if isinstance(chosen, Existing):
        raise InputError(f"{profile} names a cluster that is already running. Give it to --cluster directly.")
    record = standing_process.start(name, resized(chosen, workers=workers, threads=threads, device=device))
    facts = _facts(record)
    if as_json:
        show_json(facts)
        return
    say(f"started {name}: {facts['summary']}")
    if record.dashboard:
        say(f"dashboard: {record.dashboard}")
    say(f"use it with: hpcflow run FILE --cluster {name}")


@app.command()
def stop(name: Annotated[str | None, typer.Argument(help="Default: the only one.")] = None) -> None:
    """Stop a cluster and its workers. Runs that use it end, and keep what they have finished."""
    from hpcflow.cluster import standing

    record = standing.find(name)
    standing.stop(record.name)
    say(f"stopped {record.name}")


@app.command("list")
def list_clusters(as_json: AsJson = False) -> None:
    """Show your running clusters."""
    from hpcflow.cluster import standing

    clusters = [_facts(record) for record in standing.running()]
    if as_json:
        show_json(clusters)
    elif clusters:
        rows = ([each["name"], each["summary"], each["host"], each["dashboard"] or "-"] for each in clusters)
        show_table(["name", "workers", "host", "dashboard"], rows)
    else:
        say("no cluster is running; start one with: hpcflow cluster start")


def _facts(record: ClusterRecord) -> dict[str, Any]:
    """What the commands show of a cluster. Its key is left out."""
    from hpcflow.cluster import describe, standing

    facts = {name: getattr(record, name) for name in ("name", "address", "dashboard", "host", "pid", "started")}
    try:
        with standing.reach(record.name) as client:
            description = describe(client)
    except InputError:
        return facts | {"workers": None, "device": None, "summary": "out of reach from here"}
    return facts | {"workers": description.workers, "device": description.device, "summary": str(description)}
