"""Two test hosts of one core each, over MPI and over TLS, beside two workers on one host.

Each of the three clusters belongs to a process of its own, which measures a case whenever it reads its name, so that
they can take turns. With HPCFLOW_BENCH_SMALL=1 the sizes are tiny, which only shows that the benchmark runs.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import dask.array as da
import numpy as np
import pytest
from distributed import wait

import hpcflow
from benchmarks.harness import Row, interleaved, main, seconds, timed
from benchmarks.lattice import WILSON
from hpcflow import qcd
from hpcflow.cluster import local_cluster, mpi_world
from hpcflow.field import Field
from hpcflow.program import Exchange, Message, Part, Program, Repeat, Run, create, run, zeros
from hpcflow.program.lowering import gang_client
from hpcflow.stencil import evolve
from tests.hosts import network

SMALL = bool(os.environ.get("HPCFLOW_BENCH_SMALL"))
EXCHANGES = 500 if SMALL else 5000
FACE = 256
"""The single-precision numbers in a small exchange, as in a face of 16 x 16 cells."""
ANSWER = "measured "


@cache
def _problem(dims):
    gauge = qcd.generate(dims, seed=1, start="hot")
    return gauge, qcd.source(gauge, (0, 0, 0, 0))


def solving(dims) -> float:
    gauge, source = _problem((8, 8, 8, 16) if SMALL else dims)
    return seconds(partial(qcd.propagator, gauge, source, WILSON, solver="cg", tolerance=1e-2 if SMALL else 1e-8))


def waving() -> float:
    start = "0.5 + 0.25 * sin(0.3 * i) * cos(0.2 * j)"
    fields, update = {"u": start, "old": start, "c": 0.01}, "u, old = 2 * u - old + c * laplace(u, order=8), u"
    length, steps = (96, 10) if SMALL else (384, 200)
    return seconds(partial(evolve, shape=[length] * 3, dtype="float32", fields=fields, update=update, steps=steps))


def multiplying() -> float:
    length, rng = 1536 if SMALL else 4096, da.random.default_rng()
    wait(arrays := [rng.random((length, length), chunks=(length // 2, length)).persist() for _ in range(2)])
    return seconds(partial(hpcflow.contract, "ik,kj->ij", *map(Field.from_dask, arrays)))


def _exchanging(phases) -> float:
    def job():
        buffers = zeros(*(create(name, (FACE,), np.float32) for name in ("face", "ghost")))
        outcome = yield Program("exchange", 2, [buffers, *phases, *timed(phases)], scalars=["seconds"])
        return max(outcome.scalars["seconds"]) / EXCHANGES

    return run(job, "gang")


def exchanging() -> float:
    swap = Exchange([Message(Part(block, "face"), Part(1 - block, "ghost")) for block in range(2)])
    return _exchanging([Repeat(swap.phases, limit=EXCHANGES)])


def _bare_exchanges(block) -> None:
    world, face, ghost = mpi_world.current(), np.zeros(FACE, np.float32), np.zeros(FACE, np.float32)
    peer, tag = 1 - world.rank, 2**15 - 1
    for _ in range(EXCHANGES):
        world.comm.Sendrecv(face, peer, tag, ghost, peer, tag)


CASES: dict[str, Callable[[], float]] = {
    "large solve": partial(solving, (24, 24, 24, 32)),
    "small solve": partial(solving, (12, 12, 12, 24)),
    "wave": waving,
    "product": multiplying,
    "exchange": exchanging,
    "bare exchange": partial(_exchanging, [Run(_bare_exchanges)]),
}


def serve() -> None:
    """Answer each case's name with its seconds, and with the number of workers in its widest gang."""
    widths, first_burst = [], gang_client.GangTasks.first_burst

    def counted(gang):
        widths.append(len(gang.workers))
        return first_burst(gang)

    gang_client.GangTasks.first_burst = counted
    with local_cluster(workers=2, threads=1, device="cpu", dashboard=False) as client:
        if sys.argv[1:] == ["TLS"]:
            client.run(leave_world)
        for line in sys.stdin:
            widths.clear()
            print(ANSWER + json.dumps([CASES[line.strip()](), max(widths, default=0)]), flush=True)


def leave_world() -> None:
    """The launcher has only started the worker, which from now on is like one of a cluster without MPI."""
    mpi_world._current = None


def _measure(process: subprocess.Popen, case: str) -> float:
    print(case, file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(ANSWER):
            taken, workers = json.loads(line.removeprefix(ANSWER))
            if workers != 2 and not SMALL:
                raise RuntimeError(f"the {case} did not run as a gang of both workers")
            return taken
    raise RuntimeError(f"a cluster ended during the {case}")


@contextmanager
def clusters() -> Iterator[dict[str, Callable[[str], float]]]:
    """For each way to join two workers, a function that gives a case's seconds. All use the same two cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    script = [sys.executable, "-c", "from benchmarks.hosts import serve; serve()"]
    pinned = ["sh", "-c", f'exec taskset -c $((OMPI_COMM_WORLD_RANK ? {cores[-1]} : {cores[0]})) "$@"', "sh", *script]
    with network(2) as hosts, ExitStack() as stack:
        commands = {"one host": ["taskset", "-c", ",".join(map(str, cores)), *script]}
        commands |= {way: hosts.mpirun(*pinned, way) for way in ("MPI", "TLS")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        yield {
            way: partial(_measure, stack.enter_context(subprocess.Popen(command, **pipes)))
            for way, command in commands.items()
        }


def rates(what: str, case: str, targets: dict[str, float], device: str) -> Iterator[Row]:
    with clusters() as ways:
        taken = interleaved({way: partial(measure, case) for way, measure in ways.items()}, 3)
    for way, target in targets.items():
        note = f"{taken[way]:.3g} s, and {taken['one host']:.3g} s on one host" + ", at a tiny size" * SMALL
        yield Row(f"{what} over {way}", 100 * taken["one host"] / taken[way], "% of the rate", target, note=note)


def exchange(device: str) -> Iterator[Row]:
    with clusters() as ways:
        measures = {way: partial(measure, "exchange") for way, measure in ways.items()}
        taken = interleaved(measures | {"bare": partial(ways["MPI"], "bare exchange")})
    note = ", ".join(f"{way} {1e6 * value:.3g} us" for way, value in taken.items())
    yield Row("a small exchange over MPI", taken["MPI"] / taken["bare"], "x mpi4py's Sendrecv", 1.5, True, note)
    yield Row("a small exchange over TLS", 1e6 * taken["TLS"], "us", 250, at_most=True)


if __name__ == "__main__":
    usual = {"MPI": 90, "TLS": 80}
    sections = {
        "solve": partial(rates, "a 24^3 x 32 solve", "large solve", usual),
        "wave": partial(rates, "the 384^3 wave", "wave", usual),
        "product": partial(rates, "a 4096^3 product", "product", usual),
        "small-solve": partial(rates, "a 12^3 x 24 solve", "small solve", {"MPI": 80, "TLS": 70}),
        "exchange": exchange,
    }
    try:
        main(sections)
    except pytest.skip.Exception as reason:
        print(f"The benchmark between hosts is skipped: {reason}.")
