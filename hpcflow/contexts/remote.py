"""A client's requests to the scheduler plugin. They run on the client's event loop."""

from __future__ import annotations

import pickle
from typing import Any

import cloudpickle
from distributed import Client

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.model import WorkerInfo
from hpcflow.contexts.service import install


async def connect(client: Client) -> None:
    """Install the scheduler and worker plugins, unless the cluster has them."""
    await client._run_on_scheduler(install)


async def request(client: Client, verb: str, **arguments: Any) -> Any:
    answer = pickle.loads(
        await getattr(client.scheduler, protocol.REQUEST)(request=cloudpickle.dumps((verb, arguments)))
    )
    if isinstance(answer, ContextError):
        raise answer
    return answer


async def workers_of(client: Client, context: str | None) -> list[WorkerInfo]:
    """The workers that the context may use now, oldest first. While it has none this waits, and counts as demand."""
    workers: list[WorkerInfo] = await request(client, "workers", name=context)
    return workers
