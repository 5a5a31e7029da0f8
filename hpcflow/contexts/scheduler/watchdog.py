"""The scheduler's watchdog: it reports workers that are silent or cannot reach each other, and in the end removes them.

Being slow is no fault. A worker whose process is known to be alive may be silent for any length of time.
"""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed.scheduler import Scheduler, WorkerState

from hpcflow.contexts import protocol
from hpcflow.contexts.scheduler.dask_internals import heartbeat_seconds
from hpcflow.contexts.timeouts import timeout
from hpcflow.contexts.worker.heartbeat import is_stopped
from hpcflow.contexts.worker.host import process_space

QUIET = 1.5  # A heartbeat may be this many seconds late before its worker counts as silent.
LONGEST_INTERVAL = 0.5  # At most this many seconds count between two checks, as a stalled scheduler hears nobody.


@dataclass
class _Liveness:
    """What is known of whether one worker is alive. `greeting` is what its plugin reported as it started."""

    ws: WorkerState
    greeting: asyncio.Future[Mapping[str, Any]]
    last_seen: float = 0.0
    unheard: float = 0.0  # The seconds since its last heartbeat.
    patience: float = QUIET  # It counts as silent when it has not been heard for longer than this.
    unaccounted: float = 0.0  # The seconds since it was last known to be alive, by a heartbeat or from its host.
    stopped: bool | None = None  # While it is silent, its host reports whether its process is stopped.
    given_up: str = ""  # The reason for which it is being removed.

    @property
    def facts(self) -> Mapping[str, Any]:
        return self.greeting.result() if self.greeting.done() else {}


@dataclass
class _Link:
    """A test of the connection from one worker to another that it waits for.

    `unanswered` counts only the seconds in which the scheduler hears both of them.
    """

    call: asyncio.Task[None]
    unanswered: float = 0.0


@dataclass
class Watchdog:
    scheduler: Scheduler
    notice: float = field(default_factory=lambda: timeout("notice"))
    limit: float = field(default_factory=lambda: timeout("silence"))
    needs_all: bool = False  # The workers are the ranks of an MPI world, which cannot go on without one of them.
    fatal_loss: str = ""  # The sentence that reports the first loss, if the cluster needs all of its workers.
    _liveness: dict[str, _Liveness] = field(default_factory=dict)
    _silent: list[str] = field(default_factory=list)  # The workers that were silent at the last check.
    _links: dict[tuple[str, str], _Link] = field(default_factory=dict)
    _removals: set[asyncio.Task[Any]] = field(default_factory=set)
    _checked_at: float = field(default_factory=time.monotonic)

    # Events.

    def joined(self, worker: str) -> None:
        self._of(worker)

    def greeted(self, worker: str, facts: Mapping[str, Any]) -> None:
        if worker in self.scheduler.workers and not (greeting := self._of(worker).greeting).done():
            greeting.set_result(facts)

    def liveness_reported(self, worker: str, stopped: bool) -> bool:
        """Take a report from a silent worker's host, and answer whether the worker is still in the cluster."""
        if liveness := self._liveness.get(worker):
            liveness.stopped = stopped
            if not stopped:
                liveness.unaccounted = 0.0
        return liveness is not None

    def awaits(self, worker: str, peers: Iterable[str]) -> None:
        """Test the worker's connections to `peers`, for which it has been waiting."""
        for peer in peers:
            if (worker, peer) not in self._links and {worker, peer} <= self._liveness.keys():
                self._links[worker, peer] = _Link(asyncio.create_task(self._call(worker, peer)))

    def left(self, worker: str, expected: bool, steps: Iterable[str]) -> None:
        """Forget a worker, and announce its loss unless that was `expected`. It had tasks of these `steps`."""
        name, liveness = self.name(worker), self._liveness.pop(worker, None)
        for pair in [pair for pair in self._links if worker in pair]:
            self._links.pop(pair).call.cancel()
        if liveness is None or expected:
            return
        if liveness.given_up:
            why = liveness.given_up
        elif not liveness.greeting.done():
            why = "ended as it joined, as a worker does that cannot import hpcflow"
        else:
            why = "stopped answering" if liveness.unaccounted > self.notice else "ended"
        loss, work = f"Lost the worker {name}, which {why}.", ", ".join(sorted(set(steps)))
        if not self.needs_all:
            self.announce(loss + f" Its work on {work} starts again." * bool(work), True)
        elif not self.fatal_loss:
            self.fatal_loss = f"{loss} A lost rank ends the run." + f" It was working on {work}." * bool(work)

    def forget_departed_workers(self) -> None:
        """Forget the workers that left before the scheduler plugin was there to report it."""
        self._liveness = {
            worker: v for worker, v in self._liveness.items() if self.scheduler.workers.get(worker) is v.ws
        }

    # Queries.

    async def greeting(self, worker: str) -> Mapping[str, Any]:
        return await asyncio.shield(self._of(worker).greeting)

    def host(self, worker: str) -> str:
        """The name that the worker's host gives itself."""
        liveness = self._liveness.get(worker)
        return str(liveness.facts.get("host", liveness.ws.host)) if liveness else ""

    def name(self, worker: str) -> str:
        return f"{worker} on {host}" if (host := self.host(worker)) else worker

    def silence(self, worker: str) -> float:
        """For how long the worker has not been heard, or 0 if that is no longer than usual."""
        liveness = self._liveness.get(worker)
        return liveness.unheard if liveness and liveness.unheard > liveness.patience else 0.0

    def is_held_up(self, worker: str) -> bool:
        """Whether to go on without the worker for now. A short silence of an idle one is most likely just an import."""
        silence = self.silence(worker)
        return silence > self.notice or bool(silence and self._liveness[worker].ws.processing)

    def obstacles(self) -> dict[str, str]:
        """By address, what the tasks of silent or cut-off workers wait for. A worker known to be alive is left out."""
        silent = (worker for worker in self._silent if self.silence(worker) and not self._is_known_alive(worker))
        links = {worker: f"a connection from the worker {worker} to {peer}" for worker, peer in self._cut(self.notice)}
        return links | {worker: f"an answer from the worker {worker}" for worker in silent}

    def troubles(self) -> list[str]:
        """A sentence for each worker and each link that has been silent for longer than `notice`."""
        found, end = [], f"is given up after {self.limit:g} s"
        for worker in self._silent:
            if self.silence(worker) > self.notice:
                if not (liveness := self._liveness[worker]).facts:
                    found.append(f"The worker {self.name(worker)} does not answer, and gets no work until it does.")
                elif self._is_known_alive(worker):
                    found.append(f"The worker {self.name(worker)} is too busy to answer.")
                else:
                    state = "is stopped" if liveness.stopped else "does not answer"
                    found.append(f"The worker {self.name(worker)} {state}, and {end}.")
        for first, second in sorted({tuple(sorted(pair)) for pair in self._cut(self.notice)}):
            found.append(f"The workers {self.name(first)} and {self.name(second)} cannot reach each other; one {end}.")
        return found

    # Actions.

    def announce(self, text: str, lost: bool = False, client: str | None = None) -> None:
        """Send a message to one client, or to all that have work under way."""
        self.scheduler.log_event(protocol.INCIDENTS, {"text": text, "lost": lost, "client": client})

    def check(self) -> None:
        """Advance the timers of all workers and links, and remove the workers that have reached the limit."""
        now = time.monotonic()
        step, self._checked_at = min(now - self._checked_at, LONGEST_INTERVAL), now
        self._silent = []
        for worker in self.scheduler.workers:
            self._check_worker(worker, self._liveness.get(worker) or self._of(worker), step)
        for pair, link in list(self._links.items()):
            if link.call.done():
                del self._links[pair]
            else:
                link.unanswered = 0.0 if any(map(self.silence, pair)) else link.unanswered + step
        if (cut := self._cut(self.limit)) and not self._removals:
            # The worker with most broken links goes, so that one bad host does not cost all that talk to it.
            cuts = Counter(worker for pair in {frozenset(pair) for pair in self._cut(self.notice)} for worker in pair)
            worker, other = sorted(cut[0], key=lambda each: (cuts[each], each), reverse=True)
            self._give_up(self._liveness[worker], f"was cut off from {self.name(other)} for {self.limit:g} s")

    def _check_worker(self, worker: str, liveness: _Liveness, step: float) -> None:
        if liveness.ws.last_seen != liveness.last_seen:
            liveness.patience = QUIET + heartbeat_seconds(len(self._liveness))
            liveness.last_seen, liveness.unheard, liveness.unaccounted, liveness.stopped = (
                liveness.ws.last_seen,
                0.0,
                0.0,
                None,
            )
            return
        liveness.unheard += step
        liveness.unaccounted += step
        if liveness.unheard <= liveness.patience:
            return
        self._silent.append(worker)
        # Without our plugin, nothing can tell whether a worker is alive, so it is left to Dask's `worker-ttl`.
        if not liveness.facts or liveness.given_up:
            return
        near = liveness.facts["space"] == process_space()
        if near:
            self.liveness_reported(worker, is_stopped(liveness.ws.pid))
        if liveness.unaccounted > self.limit:
            self._give_up(liveness, f"{'was stopped' if liveness.stopped else 'did not answer'} for {self.limit:g} s")
            if near:
                with suppress(ProcessLookupError):  # Whatever started it can then replace it.
                    os.kill(liveness.ws.pid, signal.SIGKILL)

    def _give_up(self, liveness: _Liveness, why: str) -> None:
        liveness.given_up = why
        removal = asyncio.create_task(self.scheduler.remove_worker(liveness.ws.address, stimulus_id=protocol.PLUGIN))
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    def _is_known_alive(self, worker: str) -> bool:
        return self._liveness[worker].stopped is False and self._liveness[worker].unaccounted < self.notice

    def _cut(self, seconds: float) -> list[tuple[str, str]]:
        """The pairs of workers whose link has not answered for more than `seconds`."""
        return [pair for pair, link in self._links.items() if link.unanswered > seconds]

    async def _call(self, worker: str, peer: str) -> None:
        while True:
            with suppress(OSError):
                if await getattr(self.scheduler.rpc(worker), protocol.CALL)(peer=peer):
                    return
            await asyncio.sleep(QUIET)

    def _of(self, worker: str) -> _Liveness:
        if worker not in self._liveness:
            self._liveness[worker] = _Liveness(
                self.scheduler.workers[worker], asyncio.get_running_loop().create_future()
            )
        return self._liveness[worker]
