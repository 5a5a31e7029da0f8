"""One self-contained HTML page about a run, from its record and the store. It needs no workflow file."""

from __future__ import annotations

import base64
import io
import json
import math
import os
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2

from hpcflow.errors import HpcflowError, InputError
from hpcflow.store import Entry, Store, replacing, writing
from hpcflow.workflow.output.figures import draw
from hpcflow.workflow.output.result_reader import ResultReader
from hpcflow.workflow.output.rows import rows_of
from hpcflow.workflow.output.table import Table, brief
from hpcflow.workflow.output.timeline import timeline
from hpcflow.workflow.parse.sweeps import Axis
from hpcflow.workflow.records.codec import leaves_of
from hpcflow.workflow.records.summary import Summary, name_of, read_record, read_summary

MAX_ROWS = 200
MAX_PROVENANCE = 20
MAX_FIGURES = 40
_MAX_BYTES = 64 << 20
"""A step whose stored arrays are larger than this gets no table and no figure."""
_MAX_POINTS = 5000
_MAX_IMAGE = 4 << 20


@dataclass
class _StepSection:
    name: str
    op: str
    entries: list[Entry]
    words: str = ""
    note: str = ""
    figure: str = ""
    rows: list[list[str]] = field(default_factory=list)


def write_report(out: str | os.PathLike[str], to: str | os.PathLike[str] | None = None) -> Path:
    summary, out = read_summary(out), Path(out)
    if to is not None and Path(to).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is HTML, so name a file such as report.html, and not '{to}'")
    store, described = Store(summary.store_root), read_record(out, "workflow.json") or {}
    sections: list[_StepSection] = []
    for name, keys in store.recall_run(out).items():
        entries = list(map(store.read, keys.values()))
        found = [entry for entry in entries if entry]
        section = _StepSection(name, summary.steps[name].op if name in summary.steps else "", found)
        if found and name in described.get("steps", ()):
            axes = [_axis(axis, described["axes"][axis]) for axis in described["steps"][name]]
            _show(section, store, entries, axes, sum(bool(other.figure) for other in sections) < MAX_FIGURES)
        sections.append(section)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(
        when=_when, name_of=name_of, text=lambda value: json.dumps(value, ensure_ascii=False)[:600]
    )
    page = environment.get_template("report.html").render(
        summary=summary,
        name=Path(summary.workflow).stem,
        described=described,
        images=_images(summary),
        sections=sections,
        timeline=timeline(list({e.key: e.provenance for section in sections for e in section.entries}.values())),
        max_rows=MAX_ROWS,
        max_provenance=MAX_PROVENANCE,
    )
    path = Path(to) if to else out / "report.html"
    with writing(path), replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def _axis(name: str, columns: dict[str, list[Any]]) -> Axis:
    """Rebuild an axis from the columns that the run's record has of it."""
    if list(columns) == [name]:
        return Axis(name, columns[name])
    parts = [key.removeprefix(f"{name}.") for key in columns if key != name]
    rows = zip(*(cells for key, cells in columns.items() if key != name), strict=True)
    return Axis(name, [dict(zip(parts, row, strict=True)) for row in rows])


def _show(section: _StepSection, store: Store, entries: list[Entry | None], axes: list[Axis], drawn: bool) -> None:
    """Fill in a step's section with its value in words, its table and, if `drawn`, its figure."""
    leaves = [(entry, leaf["leaf"]) for entry in section.entries for leaf in leaves_of(entry.tree)]
    stored = sum(
        checksum.size for entry in section.entries for checksums in entry.files.values() for checksum in checksums
    )
    if stored > _MAX_BYTES or len(entries) > _MAX_POINTS or len(entries) != math.prod(map(len, axes)):
        section.note = "Too large to show here; name it in an output."
        return
    freed = any(number not in entry.files for entry, number in leaves)
    section.note = "Its fields were freed after their last use." * freed
    reader = ResultReader(store)
    try:
        values = [
            {} if entry is None else _small_parts(reader, entry) if freed else reader.read(entry, op=section.op)
            for entry in entries
        ]
        table = Table(section.name, axes, values, reader.facts, list(reader.missing))
        sizes = [(column.array.size, column.array.ndim) for value in values for column in table.columns(value).values()]
        if not axes:
            section.words = words if len(words := brief(values[0])) < 300 else ""
        if any(ndim > 3 for _, ndim in sizes) or not sizes:
            return
        if (axes or any(ndim for _, ndim in sizes)) and all(size <= 4 * MAX_ROWS for size, _ in sizes):
            section.rows = [list(map(_cell, row)) for row in islice(rows_of(table), MAX_ROWS + 2)]
        if drawn:
            draw(table, image := io.BytesIO(), "png")
            section.figure = _embedded(image.getvalue(), ".png")
    except InputError:
        pass  # Not everything has a table or a figure.
    except HpcflowError as error:
        section.note = f"It cannot be shown: {error}."


def _small_parts(reader: ResultReader, entry: Entry) -> dict[str, Any]:
    """The numbers and arrays of a result whose field was freed. Texts and tuples only describe the field."""
    parts = entry.tree.get("parts", {}) if isinstance(entry.tree, dict) else {}
    kept = (
        name
        for name, tree in parts.items()
        if isinstance(tree, int | float)
        or (
            isinstance(tree, dict)
            and tree["is"] != "tuple"
            and all(leaf["leaf"] in entry.files for leaf in leaves_of(tree))
        )
    )
    return {name: reader.read(entry, (name,)) for name in kept}


def _cell(value: Any) -> str:
    return "" if value is None else value[:200] if isinstance(value, str) else brief(value)


def _images(summary: Summary) -> dict[str, str]:
    paths = {name: Path(summary.out, name) for name, output in summary.outputs.items() if output.key}
    images = [name for name, path in paths.items() if path.suffix in (".png", ".svg") and path.is_file()]
    small = [name for name in images if paths[name].stat().st_size < _MAX_IMAGE][:MAX_FIGURES]
    return {name: _embedded(paths[name].read_bytes(), paths[name].suffix) for name in small}


def _embedded(content: bytes, suffix: str) -> str:
    return f"data:image/{'png' if suffix == '.png' else 'svg+xml'};base64,{base64.b64encode(content).decode()}"


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
