"""What a scheduler tells a client about its work: plain values, which both sides import."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Wait:
    """`reason` follows the words "waits for". Work is `stranded` if no worker of the cluster could ever take it.

    It is stranded `for_good` if neither could the workers that a queue or a scaler brings.
    """

    reason: str
    stranded: bool = False
    for_good: bool = False


@dataclass(frozen=True)
class ScalingStatus:
    """Whether more workers are `coming`, and a `note` of where from or why not."""

    coming: bool
    note: str = ""


@dataclass(frozen=True)
class WorkStatus:
    """`troubles` are sentences about the cluster, `waits` go by the name of the step, and `workers` by device.

    A cluster is `new` if it has never had a worker.
    """

    troubles: Sequence[str] = ()
    waits: Mapping[str, Wait] = field(default_factory=dict)
    workers: Mapping[str, int] | None = None
    scaling: ScalingStatus | None = None
    new: bool = False
