"""The commands that take a run's --out folder: status, report and clean."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hpcflow.errors import InputError
from hpcflow_cli.printing import AsJson, say, show_json, show_summary, show_table, size

Folder = Annotated[
    Path | None,
    typer.Argument(metavar="[DIR]", help="The run's --out folder, or its workflow. By default the one under results/."),
]
Out = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="The same as DIR.")]


def status(folder: Folder = None, out: Out = None, as_json: AsJson = False) -> None:
    """Show where the last run stands, even while it goes on."""
    from hpcflow.workflow import read_summary

    summary = read_summary(_chosen(out or folder))
    show_json(asdict(summary)) if as_json else show_summary(summary)


def report(
    folder: Folder = None,
    out: Out = None,
    to: Annotated[Path | None, typer.Option(metavar="FILE.html", help="By default report.html in the folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page of results, plots, times and provenance."""
    from hpcflow.workflow import write_report

    path = write_report(_chosen(out or folder), to)
    show_json({"report": path}) if as_json else say(f"wrote {path}")


def clean(
    folder: Folder = None,
    out: Out = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove it without asking.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="Also what only this folder's last run uses.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what the store holds that no run uses, and offer to free it."""
    from hpcflow.store import Store, find_garbage, locked
    from hpcflow.workflow.records.summary import read_summary

    chosen = _chosen(out or folder)
    store = Store(read_summary(chosen).store_root)
    with locked(store.base / "lock", f"a run is using the store '{store.root}'; clean it when that has ended"):
        garbage = list(find_garbage(store, chosen, everything))
        counts, sizes = Counter(item.what for item in garbage), Counter[str]()
        for item in garbage:
            sizes[item.what] += item.size
        if garbage and not as_json:
            show_table(["what", "count", "size"], ([what, count, size(sizes[what])] for what, count in counts.items()))
            yes = yes or (sys.stdin.isatty() and typer.confirm(f"Free {size(sizes.total())}?"))
        for item in garbage if yes else ():
            item.remove()
    if as_json:
        show_json({"removed": yes, "bytes": sizes.total(), "items": counts})
    elif not garbage:
        say("nothing to free")
    else:
        say(f"freed {size(sizes.total())}" if yes else f"would free {size(sizes.total())}; add --yes to do so")


def _chosen(given: Path | None) -> Path:
    """The --out folder that the user means: the one given, the default one of a workflow file, or the only one here."""
    if given is not None:
        return Path("results", given.stem) if given.is_file() else given
    runs = sorted(path.parent for pattern in (".hpcflow", "results/*/.hpcflow") for path in Path().glob(pattern))
    if len(runs) != 1:
        raise InputError(f"name the run's --out folder: {', '.join(map(str, runs)) or 'there is none under results/'}")
    return runs[0]
