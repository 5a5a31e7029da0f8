"""Where a run stands: what the progress display and the closing summary show, and what `status` reads back."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hpcflow.errors import InputError
from hpcflow.store import FileLocks, replacing

RECORD = ".hpcflow"
"""The folder under --out that holds the record of the last run."""


@dataclass
class StepState:
    """How many of a step's points are in each state. A point is `spared` if nothing needed its result."""

    op: str
    points: int
    ran: int = 0
    reused: int = 0
    waiting: int = 0
    failed: int = 0
    blocked: int = 0

    @property
    def spared(self) -> int:
        return self.points - self.ran - self.reused - self.waiting - self.failed - self.blocked


@dataclass
class OutputState:
    """`state` is "written", "current" (it was already there), "waiting", "blocked" or "failed"."""

    state: str
    key: str = ""
    signature: str = ""
    preview: str = ""
    missing: list[str] = field(default_factory=list)


@dataclass
class Summary:
    """The state of one run."""

    workflow: str
    out: str
    store: str
    """The store's folder, relative to `out` if it lies inside."""
    state: str = "running"
    """One of "running", "done", "failed", "interrupted" and "killed".

    A run is also "done" if its only failures are points that `allow_missing` let drop out.
    """
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    cluster: str = ""
    dashboard: str | None = None
    steps: dict[str, StepState] = field(default_factory=dict)
    running: list[dict[str, Any]] = field(default_factory=list)
    """The step, the point and the progress values of each job that is under way."""
    failures: list[dict[str, str]] = field(default_factory=list)
    """The step, the point and the message of each failure."""
    warnings: list[str] = field(default_factory=list)
    outputs: dict[str, OutputState] = field(default_factory=dict)
    error: str = ""
    """What ended the whole run early, if anything did."""
    waits: dict[str, str] = field(default_factory=dict)
    """For each step that is not running, what it is waiting for now."""
    troubles: list[str] = field(default_factory=list)
    """What is wrong with the cluster now."""
    waited: list[dict[str, Any]] = field(default_factory=list)
    """The step, the reason and the seconds of each wait that has lasted a second or more."""
    incidents: list[dict[str, Any]] = field(default_factory=list)
    """Each lost worker, retry and trouble, as a text with the seconds since the start of the run."""
    lost_workers: int = 0

    @property
    def store_root(self) -> Path:
        return Path(self.out) / self.store

    def save(self) -> None:
        """Write the summary under --out. The dashboard's address is a secret, so it is left out."""
        write_record(Path(self.out), "run.json", asdict(self) | {"dashboard": None})


def name_of(item: Mapping[str, Any]) -> str:
    """The step and the point of a failure, or of a job under way."""
    return f"{item['step']}[{item['point']}]" if item["point"] else str(item["step"])


def write_record(out: Path, name: str, content: Any) -> None:
    with replacing(out / RECORD / name) as partial:
        partial.write_text(json.dumps(content, default=str))


def read_record(out: Path, name: str) -> Any:
    try:
        return json.loads((out / RECORD / name).read_bytes())
    except (OSError, ValueError):
        return None


def last_summary(out: Path) -> Summary | None:
    """The summary as it was last saved, or None if it is missing or damaged."""
    try:
        content = read_record(out, "run.json")
        steps = {name: StepState(**step) for name, step in content["steps"].items()}
        outputs = {name: OutputState(**output) for name, output in content["outputs"].items()}
        return Summary(**content | {"out": str(out), "steps": steps, "outputs": outputs})
    except (TypeError, KeyError, AttributeError):
        return None


def read_summary(out: str | os.PathLike[str]) -> Summary:
    """The state of the last run into a folder, which may still be going on.

    A run that says it is running, but no longer holds its lock, was killed.
    """
    if (summary := last_summary(Path(out))) is None:
        raise InputError(f"'{out}' holds no run; give the folder that --out named, such as results/pion")
    if summary.state == "running" and os.access(lock := Path(out) / RECORD / "lock", os.W_OK):
        with closing(FileLocks(lock)) as locks:
            if locks.take(shared=True) and locks.real:
                summary = last_summary(Path(out)) or summary
                summary.state = summary.state.replace("running", "killed")
                summary.running, summary.waits, summary.troubles = [], {}, []
    return summary
