"""A client's requests to the scheduler plugin. They run on the client's event loop."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client
from distributed.protocol import pickle

from hpcflow.contexts import protocol
from hpcflow.contexts.client.annotations import OWNER
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.gpu_transfers import serialise_device_arrays
from hpcflow.contexts.rules.state.records import WorkerInfo
from hpcflow.contexts.scheduler.install import install

_connected: WeakKeyDictionary[Client, tuple[object, str | None]] = WeakKeyDictionary()


async def connect(client: Client) -> str | None:
    """Install the scheduler and worker plugins, unless the cluster has them. Return the scheduler's `own_code()`."""
    # A client that has reconnected may be talking to a new scheduler.
    if client not in _connected or _connected[client][0] is not client.scheduler_comm:
        serialise_device_arrays()
        try:
            code = await client._run_on_scheduler(install)
        except ImportError as error:
            raise ContextError(
                f"The scheduler cannot import this hpcflow ({error}). Install the same dask-hpcflow there, "
                "and restart the scheduler if it was running before that."
            ) from None
        _connected[client] = client.scheduler_comm, code
    return _connected[client][1]


async def request(client: Client, verb: str, *, ordered: bool = False, **arguments: Any) -> Any:
    """Call a method of `RequestHandlers`. An `ordered` request comes after every task that this client submitted."""
    await connect(client)
    flush = uuid.uuid4().hex if ordered else None
    if flush:
        client._send_to_scheduler({"op": protocol.FLUSH, "token": flush})
    ask = getattr(client.scheduler, protocol.REQUEST)
    answer = pickle.loads(await ask(verb=verb, arguments=pickle.dumps(arguments), client=client.id, flush=flush))
    if isinstance(answer, ContextError):
        raise answer
    return answer


def ceiling(client: Client) -> float:
    """The most workers that the client's own cluster object may come to have, or 0 if the client has no such object."""
    if adaptive := getattr(client.cluster, "_adaptive", None):
        return float(adaptive.maximum)
    return len(getattr(client.cluster, "plan", ()))


async def define(client: Client, contexts: Mapping[str, Mapping[str, Any]]) -> None:
    """Make or join several contexts at once, which may name each other. They stay until the client closes."""
    await request(client, "define", settings=contexts, ceiling=ceiling(client))


async def workers_of(client: Client, context: str | None) -> list[WorkerInfo]:
    """The workers that the context may use now, oldest first. While it has none this waits, and counts as demand.

    It also waits for the jobs that a batch queue must start before the cluster has the memory of the `OWNER`'s step.
    """
    waiter = (owner.watch, owner.step) if (owner := OWNER.get(None)) else None
    workers: list[WorkerInfo] = await request(
        client, "workers", name=context, waiter=waiter, memory=owner.memory if owner else 0
    )
    return workers
