"""The scheduler's side of the handshake: it checks each worker against each client's terms, and excludes failures."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from distributed.protocol import pickle
from distributed.scheduler import Scheduler

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.handshake_terms import Terms, other_code
from hpcflow.contexts.scheduler.watchdog import Watchdog
from hpcflow.contexts.timeouts import timeout

_POLL_SECONDS = 0.1
_MOST_NAMED = 3


@dataclass
class _Handshake:
    """One client's terms, and the workers' answers by address. An empty list of `faults` is a pass.

    The terms become `binding` once the workers that were present have passed.
    """

    client: str
    terms: Terms
    binding: bool = False
    faults: dict[str, list[str]] = field(default_factory=dict)
    asking: dict[str, asyncio.Task[None]] = field(default_factory=dict)
    slow: set[str] = field(default_factory=set)


def refusal(faults: Mapping[str, Iterable[str]]) -> str:
    """The message for workers that failed: a line for each fault, with the workers that have it."""
    workers: dict[str, list[str]] = {}
    for worker, each in faults.items():
        for fault in each:
            workers.setdefault(fault, []).append(worker)
    lines = []
    for fault, (first, *others) in workers.items():
        more = f" and {len(others) - _MOST_NAMED} more" * (len(others) > _MOST_NAMED)
        also = f" The same goes for {', '.join(others[:_MOST_NAMED])}{more}." * bool(others)
        lines.append(f"The worker {first} {fault}.{also}")
    return "\n".join(lines)


class Handshakes:
    """All the clients' handshakes. `changed(address)` is called whenever `excludes(address)` may have changed."""

    def __init__(self, scheduler: Scheduler, watchdog: Watchdog, changed: Callable[[str], None]) -> None:
        self.scheduler, self.watchdog, self.changed = scheduler, watchdog, changed
        self._handshakes: dict[str, _Handshake] = {}

    def excludes(self, address: str) -> bool:
        """Whether the worker has failed some binding terms, or has yet to answer them."""
        return any(handshake.binding and handshake.faults.get(address) != [] for handshake in self._handshakes.values())

    def refusals(self) -> str:
        """The faults for which workers are excluded, as a message."""
        return "\n".join(filter(None, (self._refusal(each) for each in self._handshakes.values() if each.binding)))

    def is_asking(self) -> bool:
        return any(handshake.asking for handshake in self._handshakes.values())

    def troubles(self) -> list[str]:
        slow = {
            address for handshake in self._handshakes.values() for address in handshake.slow & handshake.asking.keys()
        }
        return [
            f"The worker {self.watchdog.name(address)} has yet to answer the handshake." for address in sorted(slow)
        ]

    async def require_terms(self, client: str, key: str, terms: Terms) -> None:
        """Check the present workers against the terms, and raise if any fails. They then bind later workers too.

        Calls with the same key have the same terms, and share the workers' answers if they overlap.
        """
        handshake = self._handshakes.setdefault(key, _Handshake(client, terms))
        for address in self.scheduler.workers:
            self._ask(handshake, address)
        await self.settled(key)
        if complaint := self._refusal(handshake):
            if self._handshakes.get(key) is handshake:
                self.withdraw_terms(key)
            raise ContextError(complaint)
        handshake.binding = True
        for address in handshake.asking:
            self.changed(address)

    async def settled(self, key: str) -> None:
        """Wait for the workers' answers to the terms under `key`, but not for those of workers that are held up."""
        while (handshake := self._handshakes.get(key)) and (
            awaited := [task for address, task in handshake.asking.items() if not self.watchdog.is_held_up(address)]
        ):
            await asyncio.wait(awaited, timeout=_POLL_SECONDS)

    def withdraw_terms(self, key: str) -> None:
        if handshake := self._handshakes.pop(key, None):
            for task in handshake.asking.values():
                task.cancel()
            for address in list(self.scheduler.workers):
                self.changed(address)

    def client_left(self, client: str) -> None:
        for key in [key for key, handshake in self._handshakes.items() if handshake.client == client]:
            self.withdraw_terms(key)

    def worker_joined(self, address: str) -> None:
        for handshake in self._handshakes.values():
            self._ask(handshake, address)

    def worker_left(self, address: str) -> None:
        """Forget the worker's answers, since another process may take its address."""
        for handshake in self._handshakes.values():
            handshake.faults.pop(address, None)
            if task := handshake.asking.pop(address, None):
                task.cancel()

    def _refusal(self, handshake: _Handshake) -> str:
        return refusal({self.watchdog.name(address): faults for address, faults in handshake.faults.items()})

    def _ask(self, handshake: _Handshake, address: str) -> None:
        if address not in handshake.faults and address not in handshake.asking:
            handshake.asking[address] = asyncio.create_task(self._await_answer(handshake, address))

    async def _await_answer(self, handshake: _Handshake, address: str) -> None:
        """Record a worker's answer, or its lateness. Silent time does not count, as the watchdog deals with that."""
        answer, limit, waited = asyncio.create_task(self._faults(handshake.terms, address)), timeout("handshake"), 0.0
        try:
            while not answer.done() and waited < limit:
                await asyncio.wait([answer], timeout=_POLL_SECONDS)
                waited += 0 if self.watchdog.silence(address) else _POLL_SECONDS
                if waited > self.watchdog.notice:
                    handshake.slow.add(address)
            late = f"did not answer the handshake in {limit:g} s. See that the scheduler and the store can be reached"
            faults = answer.result() if answer.done() else [late]
        finally:
            answer.cancel()
        del handshake.asking[address]
        handshake.faults[address] = faults
        if faults and handshake.binding:
            complaint = f"{refusal({self.watchdog.name(address): faults})} It gets no work."
            self.watchdog.announce(complaint, client=handshake.client)
        self.changed(address)

    async def _faults(self, terms: Terms, address: str) -> list[str]:
        """A worker's faults. It said which hpcflow it runs as it joined, so only further terms need a call to it."""
        code = (await self.watchdog.greeting(address)).get("code")
        if code != terms.code:
            return [other_code(code, terms.code)]
        while terms != Terms(terms.code):
            try:
                return list(await getattr(self.scheduler.rpc(address), protocol.EXAMINE)(terms=pickle.dumps(terms)))
            except OSError:  # A function that holds the GIL lets no connection be made.
                await asyncio.sleep(_POLL_SECONDS)
            except Exception as error:
                return [f"failed in the handshake with {error!r}"]
        return []
