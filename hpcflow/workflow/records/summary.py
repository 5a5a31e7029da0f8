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
    """How many of a step's points `ran`, were `reused` from the store, and so on. The rest were `spared`."""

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
    """`state` is "running", "done", "failed", "interrupted" or "killed". `store` starts at `out`.

    A run is done, too, if its only failures are points that `allow_missing` let drop out.

    `running` has a step, a point and progress values for each job under way, and `failures` a step, a point and a
    message for each failure. `error` is what ended the whole run early, if anything did.

    `waits` says what each step that is not running waits for now, and `troubles` what is wrong with the cluster.
    `waited` has a step, a reason and the seconds for each wait that took one or more. `incidents` has the seconds into
    the run and a text for each lost worker, retry and trouble.
    """

    workflow: str
    out: str
    store: str
    state: str = "running"
    started: float = field(default_factory=time.time)
    seconds: float = 0.0
    cluster: str = ""
    dashboard: str | None = None
    steps: dict[str, StepState] = field(default_factory=dict)
    running: list[dict[str, Any]] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    outputs: dict[str, OutputState] = field(default_factory=dict)
    error: str = ""
    waits: dict[str, str] = field(default_factory=dict)
    troubles: list[str] = field(default_factory=list)
    waited: list[dict[str, Any]] = field(default_factory=list)
    incidents: list[dict[str, Any]] = field(default_factory=list)
    lost_workers: int = 0

    @property
    def store_root(self) -> Path:
        return Path(self.out) / self.store

    def save(self) -> None:
        """The dashboard's address is a secret, so it is not kept."""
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
    try:
        content = read_record(out, "run.json")
        steps = {name: StepState(**step) for name, step in content["steps"].items()}
        outputs = {name: OutputState(**output) for name, output in content["outputs"].items()}
        return Summary(**content | {"out": str(out), "steps": steps, "outputs": outputs})
    except (TypeError, KeyError, AttributeError):
        return None


def read_summary(out: str | os.PathLike[str]) -> Summary:
    """The state of the last run into a folder, which may still be going on."""
    if (summary := last_summary(Path(out))) is None:
        raise InputError(f"'{out}' holds no run; give the folder that --out named, such as results/pion")
    if summary.state == "running" and os.access(lock := Path(out) / RECORD / "lock", os.W_OK):
        with closing(FileLocks(lock)) as locks:
            if locks.take(shared=True) and locks.real:
                summary = last_summary(Path(out)) or summary
                summary.state = summary.state.replace("running", "killed")
                summary.running, summary.waits, summary.troubles = [], {}, []
    return summary
