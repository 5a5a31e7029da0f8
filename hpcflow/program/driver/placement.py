"""Which worker each member of a gang runs on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hpcflow.field import Distribution
from hpcflow.program.spreading import cells_between_hosts, hosts_of_blocks


class Candidate(NamedTuple):
    """A worker's host, and how `busy` it is: whether a long task occupies it, and how many gangs it serves."""

    host: str
    busy: tuple[bool, int] = (False, 0)


def choose_team(
    workers: Mapping[str, Candidate], holds: Sequence[Counter[str]], distribution: Distribution | None = None
) -> list[str]:
    """An address for each member. `holds[rank]` counts the member's inputs on each worker.

    The least busy workers are taken, on as few hosts as possible. Each member then goes to its inputs, unless another
    arrangement sends less of the `distribution`'s faces between hosts.
    """
    ranks, hosts = range(len(holds)), _fewest_hosts(workers, holds)
    team = _follow_inputs(workers, [address for host in hosts for address in host], holds, ranks)
    if len(hosts) == 1 or distribution is None or len(distribution) != len(holds):
        return [team[rank] for rank in ranks]
    sizes = [*map(len, hosts[:-1]), len(holds) - sum(map(len, hosts[:-1]))]
    compact, present = hosts_of_blocks(distribution, sizes), [workers[team[rank]].host for rank in ranks]
    if cells_between_hosts(distribution, compact) < cells_between_hosts(distribution, present):
        groups: list[list[int]] = [[] for _ in sizes]
        for rank, number in enumerate(compact):
            groups[number].append(rank)
        for group in groups:  # The largest come first, so each finds a host that is large enough.
            held = _total(holds[rank] for rank in group)
            host = max(
                (host for host in hosts if len(host) >= len(group)),
                key=lambda host: sum(held.get(address, 0) for address in host),
            )
            hosts.remove(host)
            team |= _follow_inputs(workers, host, holds, group)
    return [team[rank] for rank in ranks]


def _total(counters: Iterable[Counter[str]]) -> Counter[str]:
    total = Counter[str]()
    for counter in counters:
        total.update(counter)
    return total


def _fewest_hosts(workers: Mapping[str, Candidate], holds: Sequence[Counter[str]]) -> list[list[str]]:
    """The least busy workers of each of the fewest hosts that have enough of them, with the largest hosts first.

    The last is the host that holds most inputs, or else the smallest that will do, which leaves room for other gangs.
    """
    busiest, held = sorted(worker.busy for worker in workers.values())[len(holds) - 1], _total(holds)
    by_host = defaultdict(list)
    for address, worker in workers.items():
        if worker.busy <= busiest:
            by_host[worker.host].append(address)

    def merit(host: list[str]) -> tuple[int, int]:
        """First the workers that are less busy than the rest, and then the inputs."""
        return sum(workers[address].busy < busiest for address in host), sum(held[address] for address in host)

    hosts, lacking = sorted(by_host.values(), key=lambda host: (len(host), merit(host)), reverse=True), len(holds)
    chosen = []
    while len(hosts[0]) < lacking:
        chosen.append(hosts.pop(0))
        lacking -= len(chosen[-1])
    return [*chosen, max((host for host in hosts if len(host) >= lacking), key=lambda host: (merit(host), -len(host)))]


def _follow_inputs(
    workers: Mapping[str, Candidate], addresses: Sequence[str], holds: Sequence[Counter[str]], ranks: Iterable[int]
) -> dict[int, str]:
    """For each rank, of the least busy `addresses` that are left, the one that holds most of its inputs.

    A tie goes to the worker with the earliest input.
    """
    free, team = dict.fromkeys(sorted(addresses, key=lambda address: workers[address].busy)), {}
    for rank in ranks:
        candidates = [*(address for address in holds[rank] if address in free), next(iter(free))]
        team[rank] = min(candidates, key=lambda address: (workers[address].busy, -holds[rank][address]))
        del free[team[rank]]
    return team
