"""The scaling model beside the truth, on two test hosts of one core each, whose link a relay slows. It needs root.

The model takes the kernels' speed from a run without the relay, and is then told only the link's delay and bandwidth.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
import psutil

from benchmarks.harness import Row, main, seconds, timed
from benchmarks.hosts import leave_world
from benchmarks.scaling_model import Hardware, Link, iteration, iteration_phases, looping_program, product_plan
from hpcflow import qcd, tensor
from hpcflow.cluster import local_cluster
from hpcflow.field import Field
from hpcflow.program import Block, Repeat, Run, read, redistribute, run
from tests.hosts import network

DIMS, BLOCKS, ITERATIONS, SIDE, REPEATS = (16, 16, 16, 32), (1, 1, 1, 2), 5, 3072, 3
LINKS = [Link(2e-2, 5e8), Link(1e-3, 3e7), Link(1e-2, 1e8)]
"""One that is mostly late, one that is mostly narrow, and one that is both."""
NO_DELAY = Link(0.0, 1e15)


def received(block: Block | None = None, since: int = 0) -> int:
    """The bytes that have come to this host."""
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_recv - since


def repeat_iteration(gauge: qcd.Gauge, source: qcd.Source):
    """A job that gives a solve's program, and the seconds and the bytes of an iteration when that is repeated alone."""
    solve = qcd.propagator.job(gauge, source, qcd.Action(kappa=0.13), blocks=BLOCKS, policy="fused")
    program = yield from looping_program(solve)
    loop = Repeat(iteration_phases(program), limit=ITERATIONS, replayable=True)
    phases = [*takewhile(lambda phase: not isinstance(phase, Repeat), program.phases), loop]
    phases += [Run(received, makes="before"), *timed([loop]), Run(received, read("before"), makes="bytes")]
    found = (yield replace(program, phases=phases, outputs=(), scalars=["seconds", "bytes"], watch=())).scalars
    return program, (max(found["seconds"]) / ITERATIONS, statistics.fmean(found["bytes"]) / ITERATIONS)


def solve(link: Link, undelayed: float) -> dict[str, Sequence[float]]:
    gauge = qcd.generate(DIMS, seed=1, start="hot", blocks=BLOCKS)
    source = qcd.source(gauge)
    programs, found = zip(*(run(lambda: repeat_iteration(gauge, source)) for _ in range(REPEATS)), strict=True)
    measured = np.median(found, axis=0).tolist()
    passed = iteration(programs[0], (1, 1), Hardware(1, 0, NO_DELAY, NO_DELAY)).seconds
    model = iteration(programs[0], (1, 1), Hardware(passed / (undelayed or measured[0]), 0, link, link))
    return {"measured": measured, "predicted": (model.seconds, model.sent)}


def product(link: Link) -> dict[str, Sequence[float]]:
    plan, found = product_plan(SIDE, tensor.calibrate(), link), []
    a, b = (redistribute(Field.from_numpy(np.ones((SIDE, SIDE))), plan.placements[0].cut) for _ in range(2))
    for _ in range(REPEATS):
        before = received()
        found.append((seconds(lambda: plan.run(a, b)), received(since=before)))
    return {"measured": np.median(found, axis=0).tolist(), "predicted": (plan.seconds, plan.bytes_moved)}


def on_rank_zero(way: str, latency: float, bandwidth: float, undelayed: float) -> None:
    """`undelayed` is an iteration's time without the relay, or 0 in the run that measures it."""
    with local_cluster(threads=1, device="cpu", dashboard=False) as client:
        if way == "TLS":
            client.run(leave_world)
        link = Link(latency, bandwidth)
        print(json.dumps({"an iteration": solve(link, undelayed), "the product": product(link)}))


def check(way: str, device: str) -> Iterator[Row]:
    # The test hosts' rates are measured in the first run, and cached apart so that they serve nothing else.
    with network(2) as hosts, tempfile.TemporaryDirectory() as cache:

        def measure(*arguments: float) -> dict[str, dict[str, list[float]]]:
            call = f"from {__spec__.name} import on_rank_zero; on_rank_zero{way, *arguments}"
            command, environment = hosts.mpirun(sys.executable, "-c", call), os.environ | {"HPCFLOW_CACHE": cache}
            return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

        undelayed = measure(*NO_DELAY, 0)["an iteration"]["measured"][0]
        yield Row(f"an iteration over {way} without the relay", undelayed, "s")
        for link in LINKS:
            hosts.delay(*link)
            for name, found in measure(*link, undelayed).items():
                what = f"{name} over {way}, {1e3 * link.latency:g} ms and {link.bandwidth / 1e6:g} MB/s: the error in"
                for unit, measured, predicted in zip(("seconds", "bytes"), *found.values(), strict=True):
                    note = f"{predicted:.4g} predicted, {measured:.4g} measured"
                    yield Row(f"{what} {unit}", 100 * abs(predicted / measured - 1), "%", 30, at_most=True, note=note)


if __name__ == "__main__":
    main({way.lower(): partial(check, way) for way in ("TLS", "MPI")})
