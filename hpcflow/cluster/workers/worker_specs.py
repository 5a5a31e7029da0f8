"""Dividing a machine's cores, GPUs and memory into worker specs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Integral
from typing import Any

from distributed.system import MEMORY_LIMIT

from hpcflow.cluster.workers.cpu_topology import domains, teams
from hpcflow.cluster.workers.gpu_probe import Card, find_cards
from hpcflow.errors import DeviceError, InputError
from hpcflow.machine import usable_cores

IDLE_WORKER = 64 << 20  # Even an idle worker needs this many bytes.


class NoGpu(DeviceError, InputError):
    """A GPU was asked for, and there is none."""


@dataclass(frozen=True)
class WorkerSpec:
    """One worker's part of a machine: a team of `threads` cores, or a GPU.

    A GPU worker computes on the first of its `cards`, and sees the others so that it can reach their memory.
    """

    name: str
    memory: int
    threads: int = 1
    cores: tuple[int, ...] = ()
    cards: tuple[Card, ...] = ()
    device_memory: int = 0

    def startup_information(self, worker: object) -> dict[str, Any]:
        """What the worker tells the scheduler as it joins."""
        shared = domains(self.cores[0]) if self.cores else ()
        return {"threads": self.threads, "cores": self.cores, "domains": shared, "device_memory": self.device_memory}


def require_device(device: str) -> None:
    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f"The device is {device!r}; expected auto, cpu or gpu.")


def choose_cards(device: str) -> tuple[list[Card], str]:
    """The GPUs to use and, if "auto" found none that works, why not."""
    require_device(device)
    try:
        return [] if device == "cpu" else find_cards(), ""
    except DeviceError as error:
        if device == "gpu":
            raise NoGpu(f"No GPU can be used: {error}. Correct that, or choose the device cpu.") from None
        return [], f"no GPU: {error}"


def note_on_gpus(cards: Iterable[Card], why_not: str) -> str:
    """What a cluster's description adds: its cards' names, or why it has none although CuPy is installed."""
    return ", ".join(dict.fromkeys(card.name for card in cards)) or (why_not if find_spec("cupy") else "")


def count_by_device(specs: Iterable[WorkerSpec]) -> dict[str, float]:
    return dict(Counter("gpu" if spec.cards else "cpu" for spec in specs))


def divide_machine(
    cards: list[Card],
    workers: int | None,
    threads: int | None,
    cpu_workers: int = 0,
    memory: int | None = None,
    cores: frozenset[int] = frozenset(),
) -> list[WorkerSpec]:
    """`workers` on the cards in turn, with `cpu_workers` beside them. Without cards, `workers` teams of `cores`."""
    workers, cpu_workers = _count("workers", workers, 1), _count("cpu_workers", cpu_workers, 0)
    threads, memory = _count("threads", threads, 1) or 1, _count("memory, in bytes,", memory, 1) or MEMORY_LIMIT
    on_gpus = (workers or len(cards)) if cards else 0
    on_cpus = cpu_workers if cards else workers or max(1, usable_cores() // threads)
    total = on_gpus + on_cpus
    if total * IDLE_WORKER > memory:
        raise InputError(f"{total} workers need more than the {memory / 2**30:.1f} GiB that there are. Ask for fewer.")
    if threads > (most := max(64, 4 * usable_cores())):
        raise InputError(f"threads is {threads}, on {usable_cores()} cores; expected at most {most}.")
    pinned = [()] * on_cpus if cards else teams(on_cpus, threads, allowed=cores)
    specs = [WorkerSpec(f"cpu{k}", memory // total, threads, team) for k, team in enumerate(pinned)]
    for k in range(on_gpus):
        first = k % len(cards)
        share = cards[first].memory // len(range(first, on_gpus, len(cards)))
        specs.append(WorkerSpec(f"gpu{k}", memory // total, threads, (), (*cards[first:], *cards[:first]), share))
    return specs


def _count(name: str, given: object, least: int) -> int:
    """A checked count, or 0 if none is given."""
    if given is None:
        return 0
    if not (isinstance(given, Integral) and int(given) >= least):
        raise InputError(f"{name} is {given!r}; expected a whole number, {least} or more.")
    return int(given)
