"""The hop and the whole solve, as multiples of the copy bandwidth B. A hop counts 1,320 flop a site."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Row, cluster, copy_bandwidth, interleaved, main, peak_memory, seconds, timed
from hpcflow import qcd
from hpcflow.cluster import local_cluster
from hpcflow.program import Program, Repeat, Run, Survey, run, update, zeros
from hpcflow.program.driver.on_cluster import Driver
from hpcflow.program.observer import Observer
from hpcflow.qcd.fermions.dslash import schur
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, ODD, SimdLayout
from hpcflow.qcd.fermions.dslash_policy import with_policy
from hpcflow.qcd.fermions.operator import DiracOperator, decompose, sloppy_precision
from hpcflow.qcd.fermions.preparation import prepare

HOP_FLOPS = 1320
SIZES = {"cpu": [(24, 24, 24, 32), (20, 20, 20, 48)], "gpu": [(32, 32, 32, 32), (24, 24, 24, 64)]}
TARGETS = {
    "cpu": {12: [2.5, 3.3], 1: [1.4, 2.2], "solve": [1.5, 2.2]},
    "gpu": {12: [3.5], 1: [1.9], "solve": [2.0]},
}
WILSON, CLOVER = qcd.Action(kappa=0.2), qcd.Action(kappa=0.2, csw=1.0)
"""On a hot field CG takes about 120 iterations."""


def _name(dims) -> str:
    return "x".join(map(str, dims))


def _rows(what: str, measured: dict[str, float], key: str, targets: list[float]) -> Iterator[Row]:
    note = f"{measured[key]:.0f} GFlop/s, B = {measured['B']:.1f} GB/s"
    return (Row(what, measured[key] / measured["B"], "B", target, note=note) for target in targets)


def _randomise(block, field) -> None:
    field[...] = block.device.xp.random.random(field.shape[1:])


def hop_rate(gauge: qcd.Gauge, rhs_count: int):
    """A job that gives the GFlop/s of the solver's own Dslash, with its exchange, alternating between two fields."""
    resources = yield Survey()
    distribution = decompose(gauge.dims, None, resources, rhs_count)
    sloppy = sloppy_precision(distribution, rhs_count, resources)
    operator = DiracOperator(distribution, SimdLayout.choose(distribution, rhs_count, resources), WILSON, sloppy)
    operator, transport = yield from with_policy(operator, "auto", resources)
    factor = operator.half_inverse(sloppy)
    pair = [
        *operator.dslash(schur.eliminate_odd, ODD, "x", sloppy, update("t"), factor, None),
        *operator.dslash(schur.eliminate_odd, EVEN, "t", sloppy, update("x"), factor, None),
    ]
    pairs = (4 if rhs_count == 12 else 20) * (10 if resources.device == "gpu" else 1)
    loop = Repeat(pair, limit=pairs, replayable=True)
    fields = zeros(operator.spinor("x", sloppy, EVEN), operator.spinor("t", sloppy, ODD))
    phases = [*operator.halo(sloppy).make(), fields, Run(_randomise, update("x")), *pair, *timed([loop])]
    prepared = yield from prepare(operator, gauge, sloppy)
    outcome = yield prepared.once_before(
        Program("hop", len(distribution), phases, scalars=["seconds"], transport=transport)
    )
    return 1e-9 * HOP_FLOPS * math.prod(gauge.dims) * rhs_count * pairs / max(outcome.scalars["seconds"])


def hop(device: str) -> Iterator[Row]:
    with cluster(device):
        for dims in SIZES[device]:
            gauge = qcd.generate(dims, seed=1, start="hot")
            rates = {str(rhs_count): partial(run, partial(hop_rate, gauge, rhs_count)) for rhs_count in (12, 1)}
            measured = interleaved({"B": copy_bandwidth, **rates})
            for rhs_count in (12, 1):
                yield from _rows(
                    f"Dslash, {rhs_count} rhs, {_name(dims)}", measured, str(rhs_count), TARGETS[device][rhs_count]
                )


def _problem(dims):
    gauge = qcd.generate(dims, seed=1, start="hot")
    return gauge, qcd.source(gauge, (0, 0, 0, 0))


def solve_rate(gauge, source) -> float:
    """GFlop/s of the iterations' hops, over the time of the whole call, layouts and true residuals included."""
    found = []
    taken = seconds(lambda: found.append(qcd.propagator(gauge, source, WILSON, solver="cg").iterations))
    return 1e-9 * HOP_FLOPS * math.prod(gauge.dims) * 12 * 2 * found[0] / taken


def _warm_up(gauge, source, action=WILSON) -> None:
    qcd.propagator(gauge, source, action, solver="cg", tolerance=0.3)


def solve(device: str) -> Iterator[Row]:
    for dims in SIZES[device]:
        with cluster(device):
            gauge, source = _problem(dims)
            _warm_up(gauge, source)
            measured = interleaved({"B": copy_bandwidth, "solve": partial(solve_rate, gauge, source)}, 3, warm_up=False)
            yield from _rows(f"whole CG solve, {_name(dims)}", measured, "solve", TARGETS[device]["solve"])


def memory(device: str) -> Iterator[Row]:
    dims = SIZES[device][0]
    with cluster(device), peak_memory() as peak:
        qcd.propagator(*_problem(dims), WILSON, solver="cg")
        yield Row("peak memory, gauge field included", peak() / (math.prod(dims) * 144 * 16), "propagators", 3.5, True)


class _Profile(Observer):
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()

    def ran(self, program, workers, start, stop, seconds) -> None:
        self.seconds.update(seconds)
        self.seconds["all"] += stop - start


def _profile(client, gauge, source, action, **options) -> tuple[Counter[str], int]:
    start, observer = partial(qcd.propagator.job, gauge, source, action, solver="cg", **options), _Profile()
    iterations = client.sync(Driver(client).run, start, observer=observer).iterations
    return observer.seconds, iterations


def clover(device: str) -> Iterator[Row]:
    """An iteration's time is the slope between a short solve and a longer one."""
    with cluster(device) as client:
        gauge, source = _problem(SIZES[device][0])

        def iteration(action) -> float:
            (short, few), (long, many) = (_profile(client, gauge, source, action, tolerance=t) for t in (0.3, 2e-3))
            return (long["all"] - short["all"]) / (many - few)

        measured = interleaved({"Wilson": partial(iteration, WILSON), "clover": partial(iteration, CLOVER)}, 3)
        yield Row("clover iteration / Wilson iteration", measured["clover"] / measured["Wilson"], "x", 1.4, True)


def teams(device: str) -> Iterator[Row]:
    def solving(workers: int, threads: int) -> float:
        with local_cluster(workers, threads, device, dashboard=False):
            gauge, source = _problem(SIZES[device][0])
            _warm_up(gauge, source)
            return seconds(partial(qcd.propagator, gauge, source, WILSON, solver="cg", tolerance=1e-5))

    measured = interleaved({"workers": partial(solving, 2, 1), "threads": partial(solving, 1, 2)}, 3, warm_up=False)
    yield Row(
        "solve time, two workers / one with two threads", measured["workers"] / measured["threads"], "x", 1.1, True
    )


def profile(device: str) -> Iterator[Row]:
    with cluster(device) as client:
        gauge, source = _problem(SIZES[device][0])
        _warm_up(gauge, source)
        taken, iterations = _profile(client, gauge, source, WILSON)
        yield from (
            Row(f"solve of {iterations} iterations: {label}", value, "s") for label, value in taken.most_common()
        )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (hop, solve, memory, clover, teams, profile)}
    main(sections, on_gpu={name: sections[name] for name in ("hop", "solve", "clover")})
