"""Stencils and halos beside their peers, in billions of cell updates a second.

hpcflow's time is that of the whole call, with its set-up. The peers' is that of their steps alone.
"""

import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks import stencil_peers as peers
from benchmarks.harness import Row, cluster, copy_bandwidth, interleaved, main, peak_memory, seconds, timed
from benchmarks.stencil_peers import Case
from hpcflow.field import Distribution, Field
from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import get_device
from hpcflow.program import Program, Repeat, Run, read, run
from hpcflow.stencil import evolve

PEERS = {"Devito": peers.devito, "pystencils": peers.pystencils, "Numba": peers.numba}
START = "0.5 + 0.25 * sin(0.3 * i) * cos(0.2 * j)"


def ours(case: Case, steps: int) -> None:
    if case.equation == "heat":
        fields, update = {"u": START}, f"u = u + {peers.DIFFUSION} * laplace(u)"
    else:
        fields = {"u": START, "old": START, "c": peers.COURANT_SQUARED}
        update = "u, old = 2 * u - old + c * laplace(u, order=8), u"
    evolve(shape=case.shape, dtype=case.dtype, fields=fields, update=update, steps=steps)


def rate(case: Case, take, updates: float) -> float:
    steps = max(1, round(updates / math.prod(case.shape)))
    time.sleep(0.03)  # The last peer's threads spin for a while before they sleep.
    return 1e-9 * steps * math.prod(case.shape) / seconds(lambda: take(steps))


def compare(case: Case, target: float, updates: float, with_dask: bool = False) -> Iterator[Row]:
    """hpcflow makes `updates` updates, and the peers, whose rate does not depend on that, make fewer."""
    measures = {"hpcflow": partial(rate, case, partial(ours, case), updates)}
    measures |= {name: partial(rate, case, make(case), updates / 24) for name, make in PEERS.items()}
    rates = interleaved(measures, 3)
    if with_dask:
        rates["map_overlap"] = rate(case, peers.map_overlap(case), updates / 200)
    note = ", ".join(f"{name} {value:.3g}" for name, value in rates.items())
    yield Row(str(case), rates.pop("hpcflow") / max(rates.values()), "x the best peer", target, note=note)


def large(equation: str, target: float, steps: int, device: str) -> Iterator[Row]:
    case = Case(equation, (384,) * 3, "float32")
    with cluster(device):
        ours(case, 2 * steps)  # Long enough to tune, as Devito does too.
        yield from compare(case, target, steps * 384**3, with_dask=True)


def untuned(equation: str, updates: float, device: str) -> Iterator[Row]:
    shapes = {(4096, 4096): "float32", (256, 256, 256): "float64", (211, 301, 173): "float32", (64, 64, 64): "float32"}
    with cluster(device):
        for shape, dtype in shapes.items():
            yield from compare(Case(equation, shape, dtype), 1, updates * 4 / np.dtype(dtype).itemsize)


def exchange(device: str, repeats: int = 5000) -> Iterator[Row]:
    field = Field.from_numpy(np.zeros((16, 16, 16), np.float32), Distribution.even([16] * 3, [2, 1, 1]))
    shadow = Shadow(field.distribution, [1, 0, 0])
    phases = Schedule(shadow, boundary="periodic").phases("padded")

    def exchanging():
        begin = [Run(shadow.pad, read("plain"), makes="padded"), *phases]
        loop = timed([Repeat(phases, limit=repeats)])
        outcome = yield Program("exchange", 2, begin + loop, {"plain": field.blocks}, scalars=["seconds"])
        return 1e6 * max(outcome.scalars["seconds"]) / repeats

    with cluster(device):
        taken = interleaved({"gang": partial(run, exchanging, "gang")}, 3)["gang"]
    yield Row("periodic exchange of 16x16 faces in a gang", taken, "us", 50, at_most=True)


def memory(device: str) -> Iterator[Row]:
    for equation, buffers in (("heat", 2), ("wave", 3)):
        case = Case(equation, (384,) * 3, "float32")
        with cluster(device):
            evolve(shape=[8], fields={"u": 0}, update="u = u[1]", steps=1, blocks=[2])
            with peak_memory() as risen:
                ours(case, 24)
        needed = buffers * math.prod(case.shape) * 4
        yield Row(f"peak memory, {case}", risen() / needed, f"x its {buffers} buffers", 1.3, at_most=True)


def small(device: str) -> Iterator[Row]:
    case = Case("heat", (64, 64), "float64")
    measures = {"hpcflow": partial(ours, case, 1000), "NumPy": partial(peers.slicing(case), 1000)}
    taken = interleaved({name: partial(seconds, measure) for name, measure in measures.items()})
    yield Row(
        f"{case}, 1,000 steps, no cluster", 1e3 * taken["hpcflow"], "ms", note=f"NumPy {1e3 * taken['NumPy']:.3g}"
    )
    with cluster(device):
        taken = interleaved({"hpcflow": partial(seconds, measures["hpcflow"])})
    yield Row(f"{case}, 1,000 steps, on the cluster", 1e3 * taken["hpcflow"], "ms")


def on_gpu(device: str) -> Iterator[Row]:
    gpu, case = get_device(device), Case("heat", (512,) * 3, "float32")
    take = peers.slicing(case, gpu.xp)

    def cupy(steps: int) -> None:
        take(steps)
        gpu.synchronize()

    with cluster(device):
        ours(case, 8000)  # Long enough to tune.
        measures = {"ours": partial(rate, case, partial(ours, case), 4e11), "cupy": partial(rate, case, cupy, 4e9)}
        rates = interleaved(measures | {"B": copy_bandwidth}, 3)
    note = f"hpcflow {rates['ours']:.3g}, CuPy {rates['cupy']:.3g}; B = {rates['B']:.0f} GB/s"
    yield Row(f"{case}, at 8 bytes a cell", 800 * rates["ours"] / rates["B"], "% of B", 85, note=note)
    yield Row(str(case), rates["ours"] / rates["cupy"], "x CuPy's slicing", 3)


if __name__ == "__main__":
    main(
        {
            "heat": partial(large, "heat", 2, 400),
            "wave": partial(large, "wave", 1.5, 120),
            "untuned-heat": partial(untuned, "heat", 5e9),
            "untuned-wave": partial(untuned, "wave", 2e9),
            "exchange": exchange,
            "memory": memory,
            "small": small,
        },
        on_gpu={"stencil": on_gpu},
    )
