"""What each rank finds on its host, and from that each one's cores, GPU, memory and network address."""

from __future__ import annotations

import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from ipaddress import IPv4Interface

import psutil

from hpcflow.cluster.workers.cpu_topology import allowed_cores
from hpcflow.cluster.workers.gpu_probe import Card
from hpcflow.cluster.workers.worker_specs import WorkerSpec, choose_cards, divide_machine
from hpcflow.errors import HpcflowError, InputError
from hpcflow.machine import usable_memory


@dataclass(frozen=True)
class Interface:
    """A network interface that is up, with its `speed` in megabits a second, or 0 if that is not known."""

    name: str
    address: IPv4Interface
    speed: int = 0


@dataclass(frozen=True)
class RankSurvey:
    """What the launcher lets one rank use. `threads` is how many cores were asked for it, and `memory` is its host's.

    `why_no_gpu` says why "auto" found none, and `error` why the rank cannot have the device that was asked for.
    """

    host: str
    cores: frozenset[int]
    memory: int
    threads: int = 1
    cards: tuple[Card, ...] = ()
    interfaces: tuple[Interface, ...] = ()
    why_no_gpu: str = ""
    error: HpcflowError | None = None


def survey_rank(device: str) -> RankSurvey:
    threads = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
    found = RankSurvey(socket.gethostname(), allowed_cores(), usable_memory(), threads, interfaces=_interfaces())
    try:
        cards, why_not = choose_cards(device)
    except HpcflowError as error:
        return replace(found, error=error)
    return replace(found, cards=tuple(cards), why_no_gpu=why_not)


def divide_hosts(ranks: Sequence[RankSurvey], threads: int | None, memory: int | None) -> list[WorkerSpec]:
    """A spec for each rank. A host's ranks divide its `memory`, and share the cores or cards that they all see."""
    hosts = defaultdict(list)
    for number, rank in enumerate(ranks):
        if rank.error:
            raise type(rank.error)(f"Rank {number} on {rank.host}: {rank.error}")
        hosts[rank.host].append(number)
    specs: dict[int, WorkerSpec] = {}
    for numbers in hosts.values():
        alike = defaultdict(list)
        for number in numbers:
            alike[ranks[number].cards or ranks[number].cores].append(number)
        for group in alike.values():
            rank = ranks[group[0]]
            share = (memory or rank.memory) * len(group) // len(numbers)
            divided = divide_machine(list(rank.cards), len(group), threads or rank.threads, 0, share, rank.cores)
            specs |= {number: replace(spec, name=f"rank{number}") for number, spec in zip(group, divided, strict=True)}
    return [specs[number] for number in range(len(ranks))]


def addresses_of(ranks: Sequence[RankSurvey], interface: str | None) -> Sequence[str | None]:
    """Where each rank listens: on the `interface` if one is named, or else on the fastest subnet that joins all hosts.

    Without such a subnet each is None, which stands for Dask's choice.
    """
    hosts = {rank.host: rank.interfaces for rank in ranks}
    if interface:
        named = {host: {each.name: str(each.address.ip) for each in found} for host, found in hosts.items()}
        for host, found in named.items():
            if interface not in found:
                raise InputError(f"{host} has no network interface {interface!r}; it has {', '.join(found) or 'none'}.")
        return [named[rank.host][interface] for rank in ranks]
    subnets = {host: {each.address.network: str(each.address.ip) for each in found} for host, found in hosts.items()}
    for candidate in sorted(ranks[0].interfaces, key=lambda each: -each.speed):
        on_it = {host: found.get(candidate.address.network) for host, found in subnets.items()}
        # A bridge for containers has the same address on every host, and joins none of them.
        if all(on_it.values()) and len(set(on_it.values())) == len(hosts):
            return [on_it[rank.host] for rank in ranks]
    return [None] * len(ranks)


def _interfaces() -> tuple[Interface, ...]:
    states = psutil.net_if_stats()
    found = (
        Interface(name, IPv4Interface(f"{each.address}/{each.netmask or 32}"), states[name].speed)
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and name in states and states[name].isup
    )
    return tuple(each for each in found if not (each.address.is_loopback or each.address.is_link_local))
