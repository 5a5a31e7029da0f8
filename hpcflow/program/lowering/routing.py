"""Exchanges and gathers between blocks, as transfers between the members that hold them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from hpcflow.kernel import Array
from hpcflow.program.exchanges import Exchange, Message

if TYPE_CHECKING:
    from hpcflow.program.transports.interface import Transport

_GATHER = -1


@dataclass
class _Route:
    """The messages of one exchange that concern this member, by the member at their other end.

    `landing` has that member and the place in its list for each message that arrives, in the order of landing.
    """

    sends: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))
    receives: dict[int, list[Message]] = field(default_factory=lambda: defaultdict(list))
    landing: list[tuple[int, int]] = field(default_factory=list)


def owners_of(blocks: int, members: int) -> tuple[int, ...]:
    """The member that holds each block."""
    return tuple(block * members // blocks for block in range(blocks))


class Router:
    """Block `b` is held by member `owners[b]`, and owners ascend. `transports` has an entry for each other member."""

    def __init__(self, owners: Sequence[int], rank: int = 0, transports: Mapping[int, Transport] | None = None) -> None:
        self.owners, self.rank, self.transports = owners, rank, transports or {}
        self.mine = [block for block, owner in enumerate(owners) if owner == rank]
        self._held = Counter(owners)
        self._distinct = set(self.transports.values())
        self._routes: dict[Exchange, _Route] = {}
        self._travelling: dict[Exchange, tuple[int, dict[int, list[Array]]]] = {}

    def start(self, exchange: Exchange, values: Mapping[int, Mapping[str, Any]]) -> None:
        route = self._routes.get(exchange) or self._plan(exchange)
        busy = {channel for channel, _ in self._travelling.values()}
        channel = next(k for k in count() if k not in busy)
        sources = {
            peer: [m.source.of(values[m.source.block][m.source.name]) for m in messages]
            for peer, messages in route.sends.items()
        }
        for peer, arrays in sources.items():
            if peer != self.rank:
                self.transports[peer].send(peer, channel, arrays)
        self._travelling[exchange] = channel, sources

    def finish(self, exchange: Exchange, values: Mapping[int, Mapping[str, Any]]) -> None:
        route, (channel, sources) = self._routes[exchange], self._travelling.pop(exchange)
        self._flush()
        arrived: dict[int, Sequence[Array]] = {self.rank: sources.get(self.rank, ())}
        peers = [peer for peer in route.receives if peer != self.rank]
        for peer in peers:
            like = [m.target.of(values[m.target.block][m.target.name]) for m in route.receives[peer]]
            arrived[peer] = self.transports[peer].receive(peer, channel, like)
        for peer, place in route.landing:
            message = route.receives[peer][place]
            message.land(arrived[peer][place], values[message.target.block][message.target.name])
        for peer in peers:
            self.transports[peer].release(peer, channel)

    def all_gather(self, arrays: Sequence[Array]) -> list[Array]:
        """Every block's array, in block order, from this member's. Each round doubles how many members' are here."""
        members, here, distance = len(self._held), list(arrays), 1

        def blocks(first: int) -> int:
            return sum(self._held[(first + k) % members] for k in range(min(distance, members - distance)))

        while distance < members:
            before, after = (self.rank - distance) % members, (self.rank + distance) % members
            self.transports[before].send(before, _GATHER, here[: blocks(self.rank)])
            self._flush()
            here += [array.copy() for array in self.transports[after].receive(after, _GATHER, here[:1] * blocks(after))]
            self.transports[after].release(after, _GATHER)
            distance *= 2
        first = len(here) - self.mine[0]
        return here[first:] + here[:first]

    def settle(self) -> None:
        for transport in self._distinct:
            transport.settle()

    def _flush(self) -> None:
        for transport in self._distinct:
            transport.flush()

    def _plan(self, exchange: Exchange) -> _Route:
        """Both ends of a channel list its messages by their source block, and then by their target block."""
        route = self._routes[exchange] = _Route()
        for block in self.mine:
            for message in sorted(exchange.leaving(block), key=lambda message: message.target.block):
                route.sends[self.owners[message.target.block]].append(message)
        arriving = [message for block in self.mine for message in exchange.arriving(block)]
        places = {}
        for number, message in sorted(enumerate(arriving), key=lambda pair: pair[1].source.block):
            messages = route.receives[peer := self.owners[message.source.block]]
            places[number] = peer, len(messages)
            messages.append(message)
        route.landing = [places[number] for number in range(len(arriving))]
        return route
