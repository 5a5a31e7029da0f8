"""`python -m benchmarks.ops [OP...]` prints a row for each op, and then all the ratios, worst first.

A ratio is hpcflow's time over its peer's, so below 1 hpcflow is faster. A row has one for the small input, and one
for the large, in each way:

    file    `hpcflow run`, beside a Python script; both start, read their inputs and write the answer
    Python  a call on a standing cluster of two workers, beside a call in this process, or the op's limit by B and G
    Dask    from Dask arrays to a Dask array, beside dask.array on the same cluster

"first" is the small command with an empty kernel cache. Growth is the Python call's time for a unit of work at about
ten times the large input, over that at the large input. The answers are checked, but for that of the tenfold input.
"""

import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from operator import attrgetter

from benchmarks.harness import Row, cluster, main, show, yardsticks
from benchmarks.ops.case import Case
from benchmarks.ops.cases import CASES
from benchmarks.ops.inputs import new_path
from benchmarks.ops.ways import Trial

MOST_GROWTH = 1.5
"""Above 1, as an input that outgrows the caches costs somewhat more."""


@dataclass(frozen=True)
class Ratio:
    op: str
    way: str
    size: str
    against: str
    ours: float
    peer: float

    @property
    def value(self) -> float:
        return self.ours / self.peer

    @property
    def row(self) -> Row:
        note = f"{1e3 * self.ours:,.1f} ms against {1e3 * self.peer:,.2f}"
        return Row(f"{self.op}, {self.way}, {self.size}", self.value, f"x {self.against}", note=note)


@dataclass(frozen=True)
class OpRow(Row):
    """An op's growth, with the figures that its note abridges."""

    first_seconds: float = 0.0
    ratios: tuple[Ratio, ...] = ()


def measure(op: str, case: Case) -> OpRow:
    small, large, tenfold = (Trial(op, case, size) for size in case.sizes)
    trials, kernels, ratios = {"small": small, "large": large}, new_path(), []
    first = small.as_command(kernels)
    for size, trial in trials.items():
        ratios.append(Ratio(op, "file", size, case.peer_name, trial.as_warm_command(kernels), trial.script[0]))

    ratios.append(Ratio(op, "Python", "small", case.peer_name, **small.as_call(beside_peer=True)))
    against, times = case.peer_name, large.as_call(beside_peer=not case.limit)
    if case.limit:
        against, times["peer"] = "limit", large.work * case.limit.seconds(*yardsticks())
    ratios.append(Ratio(op, "Python", "large", against, **times))
    growth = tenfold.as_call(beside_peer=False, checked=False)["ours"] / times["ours"] * large.work / tenfold.work

    if case.lazily:
        ratios += [Ratio(op, "Dask", size, "dask.array", **trial.on_dask_arrays()) for size, trial in trials.items()]
    cells = [
        f"{way} {', '.join(f'{ratio.value:.3g}' for ratio in pair)}" for way, pair in groupby(ratios, attrgetter("way"))
    ]
    beside = case.peer_name + " and limit" * bool(case.limit)
    note = " | ".join([beside, f"first {first:.1f} s", *cells])
    return OpRow(op, growth, "growth", MOST_GROWTH, True, note, first, tuple(ratios))


if __name__ == "__main__":
    ratios, broken = [], []
    with ExitStack() as stack:
        standing = cache(lambda device: stack.enter_context(cluster(device)))

        def section(op: str, device: str) -> Iterator[Row]:
            standing(device)
            print(f"{time.strftime('%X')} {op}", file=sys.stderr)
            try:
                row = measure(op, CASES[op])
            except Exception:
                traceback.print_exc()
                broken.append(op)
            else:
                ratios.extend(row.ratios)
                yield row

        main({op: partial(section, op) for op in CASES})
    show(ratio.row for ratio in sorted(ratios, key=attrgetter("value"), reverse=True))
    sys.exit(f"these ops failed or gave a wrong answer: {', '.join(broken)}" if broken else 0)
