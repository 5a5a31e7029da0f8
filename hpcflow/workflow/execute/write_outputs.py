"""Writes the files under --out, and renames outdated ones, so that a file under an output's name is always current."""

from __future__ import annotations

import json
import logging
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hpcflow.store import remove_path, replacing
from hpcflow.workflow.output.result_reader import ResultReader
from hpcflow.workflow.plan.output_files import OutputFile, exporter
from hpcflow.workflow.plan.planner import Plan, signature
from hpcflow.workflow.records.summary import RECORD, OutputState, last_summary

if TYPE_CHECKING:
    from hpcflow.workflow.output.table import Table

_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")
_PREVIEW = 400


def set_aside_stale_outputs(plan: Plan) -> dict[str, OutputState]:
    """Rename each outdated output to NAME.stale, remove partly written files, and return the outputs' states."""
    current, last = plan.current_outputs(), last_summary(plan.out)
    paths = {output.name: plan.out / output.name for output in plan.outputs}
    ours = {*paths.values(), *map(_missing_list, paths.values())}
    for folder in {plan.out / RECORD, *(path.parent for path in paths.values())}:
        for path in folder.glob(".*.partial"):
            if (named := _PARTIAL.fullmatch(path.name)) and (folder / named[1] in ours or folder.name == RECORD):
                remove_path(path)
    before, states = last.outputs if last else {}, {}
    for name in {**before, **paths}:
        path, old = plan.out / name, before.get(name, OutputState(""))
        if name in current:
            states[name] = replace(old, state="current")
        elif name in paths or (old.key and signature(path) == old.signature):
            _set_aside(plan.out, path, old)
            if name in paths:
                states[name] = OutputState("waiting", signature=old.signature)
    return states


def _set_aside(out: Path, path: Path, old: OutputState) -> None:
    """Rename one output to NAME.stale. A file that the last run did not leave as it is now is moved, never deleted."""
    if old.missing:
        remove_path(_missing_list(path))
    for other in (_missing_list(path), _stale(path), path):
        if other.exists() and signature(other) != old.signature:
            (out / RECORD / "replaced").mkdir(exist_ok=True)
            kept = shutil.move(other, tempfile.mkdtemp(dir=out / RECORD / "replaced"))
            logging.getLogger("hpcflow").warning("%s is not as a run left it, so it was moved to %s", other, kept)
    if path.exists():
        remove_path(_stale(path))
        path.rename(_stale(path))


def write_output(plan: Plan, output: OutputFile, key: str) -> OutputState:
    from hpcflow.workflow.output.table import Table
    from hpcflow.workflow.output.writers import write

    path, op = plan.out / output.name, exporter(output, plan.graph)
    export = op.export if op and output.suffix in op.declared.exports else None
    # An op's own `export` and `plot` expect NumPy arrays.
    reader = ResultReader(
        plan.store, "mapped" if export else "on disk", not export and output.suffix not in (".png", ".svg")
    )
    values = reader.values(output, plan.graph, plan.queue.results)
    table = Table(output.title, output.axes, values, reader.facts, list(reader.missing))
    path.parent.mkdir(parents=True, exist_ok=True)
    if table.missing:
        with replacing(_missing_list(path)) as partial:
            partial.write_text(json.dumps(table.missing, indent=1) + "\n")
    with replacing(path) as partial:
        if export:
            export(values[0], partial, output.suffix)
        else:
            write(table, partial, path.suffix)
        if path.is_dir():
            remove_path(path)
    remove_path(_stale(path))
    return OutputState("written", key, signature(path), _preview(table), list(table.missing))


def _preview(table: Table) -> str:
    """A small value in words, for the closing summary. It is empty for a large one."""
    from hpcflow.workflow.output.table import brief

    if len(table.values) > 12 or isinstance(table.values[0], Path):
        return ""
    texts = [brief(value) for value in table.values]
    text = f"[{', '.join(texts)}]" if table.axes else texts[0]
    return text if len(text) <= _PREVIEW and len(table.axes) < 2 and "an array of" not in text[:13] else ""


def _stale(path: Path) -> Path:
    return path.with_name(path.name + ".stale")


def _missing_list(path: Path) -> Path:
    return path.with_name(path.name + ".missing.json")
