"""Each lattice op of `benchmarks.ops` beside the limit that B and G set, on a lattice where that is at least 50 ms.

The inputs are made on the workers, and are too large for the peers, so the answers are checked in `benchmarks.ops`.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np

from benchmarks.harness import Row, cluster, interleaved, main, seconds, yardsticks
from benchmarks.ops.case import Case, parts_of
from benchmarks.ops.cases import GAUGE, LATTICE
from benchmarks.ops.inputs import Input
from hpcflow import lattice, qcd

LEAST_SECONDS, MOST_TIMES = 0.05, 4
MOST_BYTES = 3 * 2**30
"""No gauge field is larger, even if the limit is then shorter."""


def rough_link(dims: tuple[int, ...], mu: int):
    real, imaginary = (lattice.random(dims, "uniform", mu, (3, 3), draw) for draw in (0, 1))
    return lattice.reunitarise(1 + real + 1j * imaginary - np.full((3, 3), 0.5 + 0.5j))


def made(name: str, dims: tuple[int, ...]) -> object:
    """The input of this name, like the one in `benchmarks.ops.inputs`."""
    if name in ("gauge", "U"):
        return qcd.Gauge([rough_link(dims, mu) for mu in range(4)], configuration=0.0)
    if name == "source":
        return qcd.source(qcd.generate(dims))
    values = lattice.random(dims, "z4", len(name), (4, 4)) @ lattice.random(dims, "z4", 0, (3, 3))
    return qcd.Propagator(values, (0, 0, 0, 0), source="sequential" if name == "backward" else None)


def arguments(case: Case, dims: tuple[int, ...]) -> dict:
    given = case.given(case.sizes[0])
    inputs = {name: made(name, dims) for name, value in given.items() if isinstance(value, Input)}
    return given | inputs | ({"dims": dims} if "dims" in given else {})


def beside_limit(op: str, device: str) -> Iterator[Row]:
    case = LATTICE[op]
    with cluster(device):
        unit = case.limit.seconds(*yardsticks())
        iterations = parts_of(case.call(**arguments(case, case.sizes[0]))).get("iterations") or 1
        for n in count(8, 2):
            dims = (n, n + 2, n + 4, n + 8 if case.work is math.prod else 4)
            if case.work(dims) * iterations * unit >= LEAST_SECONDS or math.prod(dims) * GAUGE * 1.3 > MOST_BYTES:
                break
        given, last = arguments(case, dims), []

        def call() -> float:
            last.clear()
            return seconds(lambda: last.append(case.call(**given)))

        taken = interleaved({op: call}, 3)[op]
        limit = case.work(dims) * (parts_of(last[0]).get("iterations") or 1) * unit
    note = f"{1e3 * taken:.0f} ms against {1e3 * limit:.0f} on {' x '.join(map(str, dims))}"
    yield Row(op, taken / limit, "x limit", MOST_TIMES, at_most=True, note=note)


if __name__ == "__main__":
    main({op: partial(beside_limit, op) for op, case in LATTICE.items() if case.limit})
