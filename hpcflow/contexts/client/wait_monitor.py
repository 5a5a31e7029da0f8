"""The client's monitor of its own work: it reports what the work waits for, and ends a wait that cannot succeed."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client

from hpcflow.contexts import protocol
from hpcflow.contexts.client.annotations import OWNER, Owner
from hpcflow.contexts.client.requests import request
from hpcflow.contexts.errors import ClusterLost
from hpcflow.contexts.timeouts import timeout
from hpcflow.contexts.work_status import WorkStatus

log = logging.getLogger("hpcflow")

POLL_SECONDS = 0.5


class Listener:
    """Receives reports about running work. This one logs them as warnings, which is what a Python caller sees."""

    def __init__(self) -> None:
        self._present: set[str] = set()
        self._waited: dict[tuple[str, str], float] = {}

    def incident(self, text: str, lost: bool = False) -> None:
        """Report an event, such as a retry. `lost` says that a worker was lost."""
        log.warning("%s", text)

    def news(self, news: WorkStatus) -> None:
        """Take the work's status, every `POLL_SECONDS`. Each trouble or long wait is reported once, as an incident."""
        waits = [(step, wait.reason) for step, wait in news.waits.items()]
        self._waited = {wait: self._waited.get(wait, 0) + POLL_SECONDS for wait in waits}
        present = list(news.troubles)
        for (step, reason), seconds in self._waited.items():
            if news.waits[step].stranded or self.is_long(seconds):
                present.append(f"{step} waits for {reason}.")
        for text in present:
            if text not in self._present:
                self.incident(text)
        self._present = set(present)

    def is_long(self, seconds: float) -> bool:
        return seconds >= timeout("notice")


_listener: ContextVar[Listener] = ContextVar("listener")
_watches: WeakKeyDictionary[Client, tuple[object, list[Listener]]] = WeakKeyDictionary()


def listener() -> Listener:
    """The listener that `listening` has set, or else one that logs warnings."""
    return _listener.get(None) or Listener()


@contextmanager
def listening(who: Listener) -> Iterator[None]:
    token = _listener.set(who)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def owned(**details: Any) -> Iterator[None]:
    """Inside `watching`, give further fields of `Owner` for the tasks that are submitted in this block."""
    token = OWNER.set(replace(OWNER.get(), **details))
    try:
        yield
    finally:
        OWNER.reset(token)


@asynccontextmanager
async def watching(client: Client, name: str) -> AsyncIterator[None]:
    """Monitor the work that is done inside, and raise `ClusterLost` there if it can never end.

    Inside another such block it does nothing. Work that takes less than `POLL_SECONDS` asks the scheduler nothing.
    """
    if OWNER.get(None):
        yield
        return
    owner, who, listeners = Owner(secrets.token_hex(8), name), listener(), _listeners(client)
    token = OWNER.set(owner)
    listeners.append(who)
    try:
        with listening(who):
            async with asyncio.timeout(None) as alarm:
                watch = asyncio.create_task(_watch(client, owner.watch, who, alarm))
                try:
                    yield
                finally:
                    watch.cancel()
    except TimeoutError:
        if alarm.expired():
            raise ClusterLost(watch.result()) from None
        raise
    finally:
        listeners.remove(who)
        OWNER.reset(token)


def _listeners(client: Client) -> list[Listener]:
    """The listeners that get the scheduler's announcements to this client. The first call subscribes to those."""
    if client not in _watches or _watches[client][0] is not client.scheduler_comm:
        listeners, identity = list[Listener](), client.id

        def hear(event: tuple[float, dict[str, Any]]) -> None:
            if (addressee := event[1]["client"]) in (None, identity):
                for who in dict.fromkeys(listeners) or [Listener()] * bool(addressee):
                    who.incident(event[1]["text"], event[1]["lost"])

        client.subscribe_topic(protocol.INCIDENTS, hear)
        _watches[client] = client.scheduler_comm, listeners
    return _watches[client][1]


async def _watch(client: Client, watch: str, who: Listener, alarm: asyncio.Timeout) -> str:
    """Poll the scheduler until the work must be given up. Then set off the `alarm`, and return the reason."""
    connection, stranded = client.scheduler_comm, Counter[str]()
    try:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if client.scheduler_comm is not connection or client.status != "running":
                raise ClusterLost("The connection to the scheduler was lost.")
            who.news(news := await _ask(client, watch, who))
            if news.fatal_loss:
                raise ClusterLost(news.fatal_loss)
            coming = news.scaling.coming if news.scaling else _is_starting_workers(client)
            hopeless = [step for step, wait in news.waits.items() if wait.for_good or (wait.stranded and not coming)]
            stranded = Counter({step: stranded[step] + 1 for step in hopeless})
            setting = "first-worker" if news.new and not news.scaling else "no-workers"
            for step, polls in stranded.most_common(1):
                if polls * POLL_SECONDS > timeout(setting):
                    raise ClusterLost(
                        f"{step} waited for {news.waits[step].reason}. No worker came in {timeout(setting):g} s, "
                        f"which is the Dask setting hpcflow.timeouts.{setting}."
                    )
    except Exception as error:
        alarm.reschedule(0)
        return str(error) if isinstance(error, ClusterLost) else f"The scheduler cannot be asked: {error!r}."


async def _ask(client: Client, watch: str, who: Listener) -> WorkStatus:
    """Get the work's status. Time is counted in polls, so that a suspended client does not blame the scheduler."""
    answer, waited = asyncio.create_task(request(client, "news", watch=watch)), 0.0
    try:
        while not (await asyncio.wait([answer], timeout=POLL_SECONDS))[0]:
            waited += POLL_SECONDS
            if waited > timeout("silence"):
                raise ClusterLost(f"The scheduler did not answer for {timeout('silence'):g} s.")
            if waited > timeout("notice"):
                who.news(
                    WorkStatus([f"The scheduler does not answer, and is given up after {timeout('silence'):g} s."])
                )
        news: WorkStatus = answer.result()
        return news
    finally:
        answer.cancel()


def _is_starting_workers(client: Client) -> bool:
    """Whether the client's own cluster object has asked for workers that have not arrived."""
    return bool(getattr(client.cluster, "requested", set()) - getattr(client.cluster, "observed", set()))
