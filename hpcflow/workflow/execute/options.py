"""Where and how a workflow runs. None of it counts in a key."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class RunOptions:
    """A `client`, or else the `cluster` that a name or a profile gives, or else `workers` on this machine.

    `checkpoint` is the seconds between two checkpoints of a long step.
    """

    client: Client | None = None
    cluster: str | None = None
    workers: int | None = None
    threads: int | None = None
    device: str = "auto"
    lowering: str = "auto"
    checkpoint: float = 120.0
