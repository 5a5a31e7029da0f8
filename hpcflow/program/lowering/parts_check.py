"""Making sure that both parts of each message between members have the same shape and type.

Transports carry bytes, so a receiver would otherwise misread them, or wait for ever for more.
"""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hpcflow.errors import InputError
from hpcflow.kernel import Array
from hpcflow.program.exchanges import Message

if TYPE_CHECKING:
    from hpcflow.program.transports.connections import Connections

_TOPIC = "parts"


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def fits(self, other: _Form) -> bool:
        """Whether the same bytes mean the same in both. Axes of length 1 make no difference."""
        if 0 in self.shape and 0 in other.shape:
            return True
        return self.dtype == other.dtype and [n for n in self.shape if n != 1] == [n for n in other.shape if n != 1]


def _forms(arrays: Sequence[Array]) -> list[_Form]:
    return [_Form(array.shape, str(array.dtype)) for array in arrays]


class PartsCheck:
    """Compares the first use of each exchange, which all members number alike.

    An exchange costs no message. A member says what it has sent when its burst ends, and when it is kept waiting.
    """

    def __init__(self, connections: Connections) -> None:
        self._connections = connections
        self._unsaid: dict[int, dict[int, list[_Form]]] = defaultdict(dict)
        self._heard: dict[int, dict[int, list[_Form]]] = defaultdict(dict)
        self._expected: dict[int, dict[int, tuple[Sequence[Message], list[_Form]]]] = defaultdict(dict)
        connections.while_waiting.append(self._exchange)

    def sent(self, peer: int, exchange: int, sources: Sequence[Array]) -> None:
        self._unsaid[peer][exchange] = _forms(sources)

    def expect(self, peer: int, exchange: int, messages: Sequence[Message], targets: Sequence[Array]) -> None:
        self._expected[peer][exchange] = messages, _forms(targets)

    def conclude(self) -> None:
        """At the end of a burst, wait until the senders have confirmed all that this member has received."""
        self._exchange()
        for peer, expected in self._expected.items():
            while expected:
                self._connections.await_arrival(peer, _TOPIC)
                self._compare(peer)

    def _exchange(self) -> None:
        while self._unsaid:
            peer, forms = self._unsaid.popitem()
            self._connections.post(peer, _TOPIC, pickle.dumps(forms))
        for peer in self._expected:
            self._compare(peer)

    def _compare(self, peer: int) -> None:
        expected, heard = self._expected[peer], self._heard[peer]
        while expected and self._connections.has_arrived(peer, _TOPIC):
            heard |= pickle.loads(self._connections.collect(peer, _TOPIC))
        for exchange in expected.keys() & heard.keys():
            for message, target, source in zip(*expected.pop(exchange), heard.pop(exchange), strict=False):
                if not source.fits(target):
                    raise InputError(
                        f"a message goes from {source.shape} {source.dtype} in '{message.source.name}' of block "
                        f"{message.source.block} to {target.shape} {target.dtype} in '{message.target.name}' of block "
                        f"{message.target.block}: give both its parts the same shape and type"
                    )
