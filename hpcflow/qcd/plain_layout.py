"""For kernels by hand that visit a plain array's sites or links one by one, as in a solver's preparation."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from hpcflow.kernel import Buffer, Device, Thread, Value, con, par, select
from hpcflow.kernel.language.tracer import Kernel
from hpcflow.lattice.kernels import su3


def launch_on_sites(device: Device, kernel: Kernel, count: int, *args: Any, **static: Hashable) -> None:
    """Run `kernel(thread, count, *args)`, which shares out its `count` sites with `each_site`."""
    if count:
        lanes = device.lanes(np.float64) if device.kind == "cpu" else 128
        device.launch(kernel, par(0, con(lanes)), count, *args, **static)


def each_site(thread: Thread, count: Value) -> Iterator[tuple[Value, Value]]:
    """Yield each index below `count`, with whether this thread owns it.

    Lanes that are left over at the end repeat the last index, so that no masked copy of the kernel has to be compiled.
    A kernel that updates in place must therefore store only at the indices that it owns.
    """
    lanes = thread.innermost
    for tile in thread.tiles((count + (lanes.size - 1)) // lanes.size):
        index = tile * lanes.size + lanes.rank
        yield select(own := index < count, index, count - 1), own


def link_at(links: Buffer, position: Value, mu: Value | int) -> Buffer:
    """Where the link U_mu of the site at `position` is stored."""
    return links.at(position * (4 * su3.ELEMENTS) + mu * su3.ELEMENTS)


def link(links: Buffer, position: Value, mu: Value | int) -> su3.Matrix:
    return su3.load(link_at(links, position, mu))
