"""The machine that a plan is made for, and its rates, which are measured once on a cluster and then cached."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import numpy as np

from hpcflow.kernel import Array
from hpcflow.kernel.cache import keep, recall
from hpcflow.machine import MEMORY_SHARE
from hpcflow.program import (
    AllReduce,
    Block,
    Exchange,
    Job,
    Message,
    Part,
    Phase,
    Program,
    Resources,
    Run,
    Survey,
    job,
    read,
)
from hpcflow.program.timing_phase import clock

_PROCESS_BYTES = 96 * 2**20
"""What a worker holds before it has any data."""
_LIBRARY_BYTES = 128 * 2**20
"""What a worker may load for a contraction: LLVM, a second BLAS, and the readers of files."""
_REPEATS = 4


@dataclass(frozen=True)
class Rates:
    """The speeds of one worker while all are busy. The defaults are those of an ordinary core."""

    flops: float = 4e10
    """Operations a second in a matrix product in fp64."""
    copy: float = 8e9
    """Bytes a second copied within the worker."""
    fresh: float = 6e9
    """Bytes a second at which a large new array is first written, when the system must clear its pages."""
    mailbox: float = 1.5e9
    """The same as `fresh` for memory that is shared with another worker, which comes in small pages."""
    bandwidth: float = 3e9
    """Bytes a second received, while as many are sent."""
    latency: float = 5e-5
    """Seconds for each message."""
    read: float = 5e8
    """Bytes a second from Zarr or HDF5. It depends on the file, so it is not measured."""


_GPU_RATES = Rates(flops=3e13, copy=1e12, fresh=1e12, mailbox=1e11, bandwidth=2e10)


def typical_rates(resources: Resources) -> Rates:
    return _GPU_RATES if resources.device == "gpu" else Rates(flops=Rates.flops * resources.threads)


@dataclass(frozen=True)
class Machine:
    """What a plan is made for. It may use `memory` bytes on each worker, of which `libraries` go to code."""

    workers: int = 1
    memory: int = 2**62
    rates: Rates = Rates()
    device: str = "cpu"
    threads: int = 1
    one_host: bool = True
    libraries: int = 0

    @classmethod
    def of(cls, resources: Resources) -> Machine:
        """The machine that a cluster is, with its cached rates, or with typical ones if it was never measured."""
        known = recall("rates", _key(resources))
        memory = max(int(MEMORY_SHARE * resources.memory) - _PROCESS_BYTES, resources.memory // 8)
        rates = Rates(**json.loads(known)) if known else typical_rates(resources)
        libraries = min(_LIBRARY_BYTES, memory // 2) * (resources.device == "cpu")
        return cls(resources.workers, memory, rates, resources.device, resources.threads, resources.one_host, libraries)


def _key(resources: Resources) -> str:
    return repr((platform.node(), *asdict(Rates()), replace(resources, workers=min(resources.workers, 2))))


def _fastest(block: Block, action: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = clock(block)
        action()
        times.append(clock(block) - start)
    return min(times)


def _local_rates(block: Block, side: int, size: int) -> tuple[float, ...]:
    """The first four of the `Rates`, which need no other worker."""
    device = block.device
    a, c = (device.xp.ones((side, side)) for _ in range(2))
    source, target = (device.zeros(size, np.uint8) for _ in range(2))
    b, kept = a.copy(), []
    return (
        2 * side**3 / _fastest(block, lambda: device.xp.matmul(a, b, out=c)),
        size / _fastest(block, lambda: device.xp.copyto(target, source)),
        2 * size / _fastest(block, lambda: device.zeros(2 * size, np.uint8)),
        size / 8 / _fastest(block, lambda: kept.append(device.zeros(size // 8, np.uint8))),
    )


def _buffers(block: Block, size: int) -> tuple[Array, ...]:
    return tuple(block.device.zeros(length, np.uint8) for length in (size, size, 1))


def _timed_exchanges(name: str, workers: int, size: int) -> list[Phase]:
    """Phases that pass `size` bytes around a ring of the workers, and leave the seconds in the value `name`."""
    part = (slice(0, size),)
    semiring = tuple(Message(Part(w, "out", part), Part((w + 1) % workers, "in", part)) for w in range(workers))
    clocks = [Run(clock, makes=f"{name}{k}") for k in range(_REPEATS + 1)]
    phases: list[Phase] = [phase for tick in clocks for phase in (*Exchange(semiring).phases, tick)]
    return [*phases, Run(_median_interval, tuple(read(tick.makes[0]) for tick in clocks), makes=name)]


def _median_interval(block: Block, clocks: tuple[float, ...]) -> float:
    return float(np.median(np.diff(clocks)))


@job
def calibrate(again: bool = False) -> Job[Machine]:
    """The current cluster as a `Machine`. Its rates are measured if they are not in the cache, or with `again`."""
    return (yield from calibrated((yield Survey()), again))


def calibrated(resources: Resources, again: bool = False) -> Job[Machine]:
    """As `calibrate`, for a job that has just made its survey."""
    if again or recall("rates", _key(resources)) is None:
        gpu, workers = resources.device == "gpu", resources.workers
        side, size = (4096, 2**28) if gpu else (int(768 * resources.threads**0.33), 2**24)
        phases: list[Phase] = [Run(_buffers, size // 2, makes=("out", "in", "ready")), AllReduce("ready")]
        phases += [Run(_local_rates, side, size, makes="alone"), *_timed_exchanges("large", workers, size // 2)]
        phases += _timed_exchanges("small", workers, 8)
        outcome = yield Program("calibrate", workers, phases, scalars=["alone", "large", "small"])
        alone, large, small = (np.median(values, axis=0) for values in outcome.scalars.values())
        rates = Rates(*map(float, (*alone, size / 2 / large, small)))
        keep("rates", _key(resources), json.dumps(asdict(rates)).encode())
        return replace(Machine.of(resources), rates=rates)
    return Machine.of(resources)
