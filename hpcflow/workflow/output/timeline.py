"""When and in which context the stored results were computed, laid out for drawing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

MAX_BARS = 3000
_MAX_ROWS = 24
_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee8833", "#009988", "#775599")
_OTHER, _OTHER_COLOUR = "other", "#bbbbbb"


@dataclass(frozen=True)
class Bar:
    """One computed point.

    `left` and `width` are percentages of the whole timeline. `phases` has each phase's colour and its percentage of the
    bar.
    """

    title: str
    name: str
    row: int
    left: float
    width: float
    phases: list[tuple[str, float]]


@dataclass(frozen=True)
class Timeline:
    """The bars in a lane for each context, and the legend of `phases`.

    Several runs are drawn end to end, without the time between them. `breaks` has the percentage at which each ends.
    """

    seconds: float
    lanes: dict[str, list[Bar]]
    breaks: list[float]
    phases: list[tuple[str, str, float]]
    left_out: int


def timeline(records: Sequence[Mapping[str, Any]]) -> Timeline:
    """Lay out the provenance records of stored entries."""
    totals = Counter[str]()
    spans: dict[str, tuple[float, float]] = {}
    for record in sorted(records, key=lambda record: record["start"]):
        totals.update(_phases(record))
        start, stop = spans.get(record["run"], (record["start"], 0))
        spans[record["run"]] = (start, max(stop, record["stop"]))
    named = [name for name, _ in totals.most_common() if name != _OTHER]
    colours = dict(zip(named, _COLOURS, strict=False))
    origins, seconds, ends = {}, 0.0, []
    for run, (start, stop) in spans.items():
        origins[run] = start - seconds
        ends.append(seconds := seconds + stop - start)
    scale = 100 / max(seconds, 1e-6)
    lanes: dict[str, list[Bar]] = {}
    free: dict[str, list[float]] = {}
    longest = sorted(records, key=lambda record: record["start"] - record["stop"])[:MAX_BARS]
    for record in sorted(longest, key=lambda record: record["start"] - origins[record["run"]]):
        start, length = record["start"] - origins[record["run"]], record["stop"] - record["start"]
        rows = free.setdefault(record["context"], [0.0] * _MAX_ROWS)
        row = next((k for k, end in enumerate(rows) if end <= start + 1e-6), rows.index(min(rows)))
        rows[row] = start + length
        phases = _phases(record)
        shares = Counter[str]()
        for name, spent in phases.items():
            shares.update({colours.get(name, _OTHER_COLOUR): spent})
        lines = [f"{record['step']} {record['point']}: {length:.3g} s", *(f"{n}: {s:.3g} s" for n, s in phases.items())]
        parts = [(colour, 100 * spent / (shares.total() or 1)) for colour, spent in shares.most_common()]
        bar = Bar("\n".join(lines), record["step"], row, start * scale, length * scale, parts)
        lanes.setdefault(record["context"], []).append(bar)
    legend = [(name, colour, float(totals[name])) for name, colour in colours.items()]
    if rest := sum(spent for name, spent in totals.items() if name not in colours):
        legend.append((_OTHER, _OTHER_COLOUR, rest))
    return Timeline(seconds, lanes, [end * scale for end in ends[:-1]], legend, len(records) - len(longest))


def _phases(record: Mapping[str, Any]) -> dict[str, Any]:
    """The seconds in each phase. A job's other time goes to compiling, to waiting for workers and to the client."""
    length = record["stop"] - record["start"]
    if not record["phases"]:
        return {record["step"]: length}
    return {**record["phases"], _OTHER: max(length - sum(record["phases"].values()), 0)}
