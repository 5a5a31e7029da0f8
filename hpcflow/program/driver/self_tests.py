"""Small programs that try what every run needs of its workers, and whose right results are known."""

from __future__ import annotations

import numpy as np

from hpcflow.errors import HpcflowError
from hpcflow.kernel import Array
from hpcflow.program.exchanges import Exchange, Message, Part
from hpcflow.program.phases import AllReduce, Block, Program, Run
from hpcflow.program.requests import Fetch, Job, Survey

_LENGTH = 1 << 14


def _numbered(block: Block) -> tuple[Array, ...]:
    values = block.device.xp.arange(_LENGTH, dtype=np.float64) + block.index
    return values, block.device.zeros(_LENGTH, np.float64), values[:1].copy()


def pass_around(transport: str | None = None) -> Job[None]:
    """Each worker sends an array on its device to the next, and all sum a number. The arrays then come back here."""
    count = (yield Survey()).workers
    ring = Exchange(tuple(Message(Part(k, "sent"), Part((k + 1) % count, "received")) for k in range(count)))
    phases = [Run(_numbered, makes=("sent", "received", "sum")), *ring.phases, AllReduce("sum")]
    outcome = yield Program("trial", count, phases, outputs=["received"], scalars=["sum"], transport=transport)
    received = yield Fetch(outcome.outputs["received"])
    for k, (values, total) in enumerate(zip(received, outcome.scalars["sum"], strict=True)):
        if not np.array_equal(values, np.arange(_LENGTH) + (k - 1) % count) or total.item() != sum(range(count)):
            raise HpcflowError("an array arrived with wrong values")
