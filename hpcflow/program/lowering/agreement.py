"""Making sure that all blocks leave a loop after the same pass. A member that stayed behind would wait for ever."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hpcflow.errors import InputError

if TYPE_CHECKING:
    from hpcflow.program.transports.connections import Connections

_TOPIC = "until"

_Exits = list[tuple[int, str]]
"""The number and the name of each test whose answer was true."""


def agreed(name: str, values: Iterable[Any]) -> bool:
    """The answer to a test, from the value that each of some blocks has under its name."""
    answer, *others = {bool(value) for value in values}
    if others:
        raise _disagreement(name)
    return answer


def _disagreement(name: str) -> InputError:
    return InputError(
        f"the blocks disagree on '{name}', which a loop's `until` or an `If` tests: it is true only on some. "
        "Compute it from values that an AllReduce has made the same everywhere"
    )


class AgreementCheck:
    """Compares a member's answers with those of the member before it, in a ring.

    A test costs no message. A member sends what it has answered when its burst ends, and when it is kept waiting.
    """

    def __init__(self, connections: Connections, rank: int, members: int) -> None:
        self._connections, self._before, self._after = connections, (rank - 1) % members, (rank + 1) % members
        self._tests = self._sent = self._heard = 0
        self._exits: _Exits = []
        connections.while_waiting.append(self._exchange)

    def record(self, name: str, answer: bool) -> None:
        if answer:
            self._exits.append((self._tests, name))
        self._tests += 1

    def conclude(self) -> None:
        """At the end of a burst, wait until the other member has confirmed every answer, and posts have arrived."""
        self._exchange()
        while self._heard < self._tests:
            self._compare(*self._connections.collect(self._before, _TOPIC))
        self._connections.settle()
        self._exits = []

    def _exchange(self) -> None:
        if self._sent < self._tests:
            self._sent = self._tests
            self._connections.post(self._after, _TOPIC, (self._tests, list(self._exits)))
        while self._connections.has_arrived(self._before, _TOPIC):
            self._compare(*self._connections.collect(self._before, _TOPIC))

    def _compare(self, tests: int, exits: _Exits) -> None:
        self._heard, common = max(self._heard, tests), min(tests, self._tests)
        mine, theirs = ({(number, name) for number, name in each if number < common} for each in (self._exits, exits))
        if mine != theirs:
            raise _disagreement(min(mine ^ theirs)[1])
