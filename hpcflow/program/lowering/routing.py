"""Exchanges and reductions between blocks, as transfers between the members that hold them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.kernel import Array
from hpcflow.program.exchanges import Exchange, Message, Part
from hpcflow.program.lowering.parts_check import PartsCheck
from hpcflow.program.lowering.reduction_tree import Join, ReductionTree, reduction_tree
from hpcflow.program.phases import Values, over_tree

if TYPE_CHECKING:
    from hpcflow.program.transports.interface import Transport

_REDUCTIONS = -1
"""Their channel. An exchange takes the lowest one from 0 on that no other exchange is using."""

_Values = Mapping[int, Mapping[str, Any]]
_Place = tuple[int, str, tuple[Any, ...]]


def _place(part: Part) -> _Place:
    return part.block, part.name, (*part.region, ...)


def _views(places: Sequence[_Place], values: _Values) -> list[Array]:
    return [values[block][name][index] for block, name, index in places]


class _Route:
    """The messages of one exchange that concern this member, by the member at their other end.

    Both ends of a channel list its messages by their source block, and then by their target block. `landing` has the
    member that each arriving message comes from, and its place in that list, in the order of landing. All members
    give an exchange the same `number`.
    """

    def __init__(self, exchange: Exchange, number: int, router: Router) -> None:
        owners, transports = router.owners, router.transports
        self.number, self.has_finished = number, False
        sends: dict[int, list[_Place]] = defaultdict(list)
        for block in router.mine:
            for message in sorted(exchange.leaving(block), key=lambda message: message.target.block):
                sends[owners[message.target.block]].append(_place(message.source))
        arriving = [message for block in router.mine for message in exchange.arriving(block)]
        self.arriving: dict[int, list[Message]] = defaultdict(list)
        landing = {}
        for turn, message in sorted(enumerate(arriving), key=lambda pair: pair[1].source.block):
            messages = self.arriving[peer := owners[message.source.block]]
            landing[turn] = peer, len(messages), message, *_place(message.target)
            messages.append(message)
        self.landing = [landing[turn] for turn in range(len(arriving))]
        self.local = sends.pop(router.rank, [])
        self.sends = [(transports[peer], peer, places) for peer, places in sends.items()]
        self.receives = [
            (transports[peer], peer, [_place(m.target) for m in messages], partial(self._lands_alone, router, peer))
            for peer, messages in self.arriving.items()
            if peer != router.rank
        ]
        self.opened: set[int] = set()
        self._alone: dict[tuple[object, ...], bool] = {}

    def _lands_alone(self, router: Router, peer: int, place: int) -> bool:
        """Whether a message is a plain copy to a region that no other one lands in, so that their order is free."""
        message = self.arriving[peer][place]
        if message.combine is not None:
            return False
        target = message.target
        array = router.values[target.block][target.name]
        if (key := (peer, place, array.shape, array.strides)) not in self._alone:
            others = [
                array[index] for *_, block, name, index in self.landing if (block, name) == (target.block, target.name)
            ]
            view = target.of(array)
            self._alone[key] = sum(bool(np.may_share_memory(view, other)) for other in others) == 1
        return self._alone[key]


def owners_of(blocks: int, members: int) -> tuple[int, ...]:
    """The member that holds each block."""
    return tuple(block * members // blocks for block in range(blocks))


class Router:
    """Block `b` is held by member `owners[b]`, and owners ascend. `transports` has an entry for each other member.

    `values` has the named values of each of this member's blocks.
    """

    def __init__(
        self,
        owners: Sequence[int],
        rank: int = 0,
        transports: Mapping[int, Transport] | None = None,
        check: PartsCheck | None = None,
    ) -> None:
        self.owners, self.rank, self.transports, self._check = owners, rank, transports or {}, check
        self.mine = [block for block, owner in enumerate(owners) if owner == rank]
        self.values: dict[int, dict[str, Any]] = {block: Values() for block in self.mine}
        self._distinct = set(self.transports.values())
        self._routes: dict[Exchange, _Route] = {}
        self._travelling: dict[Exchange, tuple[_Route, int, list[Array], dict[int, list[Array]]]] = {}

    def start(self, exchange: Exchange) -> None:
        route = self._routes.get(exchange) or self._new_route(exchange)
        values, channel, targets = self.values, 0, {}
        if self._travelling:
            busy = {each[1] for each in self._travelling.values()}
            channel = min(set(range(len(busy) + 1)) - busy)
        if channel not in route.opened:
            route.opened.add(channel)
            for transport, peer, _, _ in route.receives:
                transport.open(peer, channel)
        for transport, peer, places, writable in route.receives:
            try:
                targets[peer] = _views(places, values)
            except InputError:
                continue  # A phase before the `Finish` may still make the target.
            transport.expect(peer, channel, targets[peer], writable)
        for transport, peer, places in route.sends:
            transport.send(peer, channel, _views(places, values))
        self._travelling[exchange] = route, channel, route.local and _views(route.local, values), targets

    def _new_route(self, exchange: Exchange) -> _Route:
        route = self._routes[exchange] = _Route(exchange, len(self._routes), self)
        if self._check:
            for _, peer, places in route.sends:
                self._check.sent(peer, route.number, _views(places, self.values))
        return route

    def finish(self, exchange: Exchange) -> None:
        route, channel, local, targets = self._travelling.pop(exchange)
        values = self.values
        if self._check and not route.has_finished:
            route.has_finished = True
            for _, peer, places, _ in route.receives:
                self._check.expect(peer, route.number, route.arriving[peer], _views(places, values))
        self.flush()
        arrived: dict[int, Sequence[Array]] = {self.rank: local}
        for transport, peer, places, _ in route.receives:
            arrived[peer] = transport.receive(peer, channel, targets.get(peer) or _views(places, values))
        for peer, place, message, block, name, index in route.landing:
            source, array = arrived[peer][place], values[block][name]
            if message.combine is not None:
                message.land(source, array)
            elif not (peer in targets and source is targets[peer][place] and np.may_share_memory(source, array)):
                array[index] = source
        for transport, peer, _, _ in route.receives:
            transport.release(peer, channel)
        for transport, peer, _ in route.sends:
            transport.complete(peer, channel)

    def reduce(self, combine: Callable[[Array, Array], Array], arrays: Sequence[Array]) -> Array:
        """All blocks' arrays combined over the reduction tree, from the arrays of this member's blocks."""
        first, transports, like = self.mine[0], self.transports, arrays[:1]
        known = {node: over_tree(combine, arrays[node.start - first : node.stop - first]) for node in self._tree.local}
        for joins in self._tree.rounds:
            for join in joins:
                if join.source is not None:
                    transports[join.source].open(join.source, _REDUCTIONS)
            for join in joins:
                for peer in join.targets:
                    transports[peer].send(peer, _REDUCTIONS, [known[join.own].astype(like[0].dtype, copy=False)])
            self.flush()
            for join in joins:
                known[join.node] = self._join(join, combine, known, like)
            for join in joins:
                for peer in join.targets:
                    transports[peer].complete(peer, _REDUCTIONS)
        return known[range(len(self.owners))]

    def _join(
        self, join: Join, combine: Callable[[Array, Array], Array], known: Mapping[range, Array], like: Sequence[Array]
    ) -> Array:
        own, peer = known[join.own], join.source
        other = known[join.other] if peer is None else self.transports[peer].receive(peer, _REDUCTIONS, like)[0]
        total = combine(own, other) if join.own.start < join.other.start else combine(other, own)
        if peer is not None:
            self.transports[peer].release(peer, _REDUCTIONS)
        return total

    @cached_property
    def _tree(self) -> ReductionTree:
        return reduction_tree(self.owners, self.rank)

    def flush(self) -> None:
        for transport in self._distinct:
            transport.flush()

    def settle(self) -> None:
        """End a burst: leave no peer waiting, and raise if a message that has landed did not fit its target."""
        self.flush()
        if self._check:
            self._check.conclude()

    def retire(self) -> None:
        """The program has ended. If it left an exchange unfinished, the links are not fit for another gang."""
        if not self._travelling:
            for transport in self._distinct:
                transport.retire()

    def close(self) -> None:
        """Free the program's memory and the transports'."""
        for held in (self.values, self._travelling, self._routes):
            held.clear()
        for transport in self._distinct:
            transport.close()
