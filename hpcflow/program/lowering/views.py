"""Keeping a program that runs in place from changing one value through a view of it in another.

The graph lowering copies a value before any phase writes into it, so a view that a phase returned keeps its contents.
A gang writes in place. To give the same result it copies such a view, but only if either side is written into later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hpcflow.kernel import Device
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program.phases import Phase, Run, flatten, written_in_place


def views_to_check(phases: Sequence[Phase]) -> dict[Run, set[tuple[str, str]]]:
    """For each `Run`, the pairs of a name that it makes and one that it only reads, which must share no memory."""
    pairs, written = defaultdict(set), set[str]()
    for phase in reversed(phases):
        if not isinstance(phase, Run):
            written = written_in_place([phase], later=written)
        for run in (each for each in flatten([phase]) if isinstance(each, Run)):
            for made in run.makes:
                for read in set(run.needs) - run.writes:
                    if made in written or read in written:
                        pairs[run].add((made, read))
        if isinstance(phase, Run):
            written.update(phase.updates)
    return dict(pairs)


def copy_views(pairs: Iterable[tuple[str, str]], values: dict[str, Any], device: Device) -> None:
    for made, read in pairs:
        new, old = values[made], values[read]
        xp = device.xp if on_gpu(new) else np
        if is_array(new) and is_array(old) and on_gpu(new) == on_gpu(old) and xp.may_share_memory(new, old):
            values[made] = device.copy(new)
