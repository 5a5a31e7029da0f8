"""The status that the scheduler reports of a client's work, in plain values that both sides import."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Wait:
    """What a step waits for. `reason` follows the words "waits for".

    The step is `stranded` if no present worker could ever take it, and stranded `for_good` if no worker from a batch
    queue or an autoscaler could either.
    """

    reason: str
    stranded: bool = False
    for_good: bool = False


@dataclass(frozen=True)
class ScalingStatus:
    """Whether more workers are `coming`, with a `note` that says from where or why not."""

    coming: bool
    note: str = ""


class WorkerSource(Protocol):
    """What the scheduler asks of an autoscaler that brings workers from a batch queue."""

    def status(self) -> ScalingStatus: ...

    def wait_for(self, memory: int) -> Wait | None:
        """The workers that a step of `memory` bytes should wait for before it plans, if any."""

    def asked_for(self, memory: int) -> AbstractContextManager[None]:
        """Inside this block, a step waits until the workers have `memory` bytes."""


@dataclass(frozen=True)
class WorkStatus:
    """How a client's work stands. `troubles` are sentences about the cluster.

    `waits` are keyed by the step's name, and `workers` counts them by device. A cluster is `new` if it has never had
    one. After a `fatal_loss`, which is a sentence, no work can go on.
    """

    troubles: Sequence[str] = ()
    waits: Mapping[str, Wait] = field(default_factory=dict)
    workers: Mapping[str, int] | None = None
    scaling: ScalingStatus | None = None
    new: bool = False
    fatal_loss: str = ""
