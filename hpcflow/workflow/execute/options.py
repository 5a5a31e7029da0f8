"""Where and how a workflow runs. None of it counts in a key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class RunOptions:
    """The run uses `client` if given, or else the `cluster` of that name or profile, or else `workers` local ones.

    `checkpoint` is the number of seconds between two checkpoints of a long step.
    """

    client: Client | None = None
    cluster: str | None = None
    workers: int | None = None
    threads: int | None = None
    device: str = "auto"
    lowering: str = "auto"
    checkpoint: float = 120.0
