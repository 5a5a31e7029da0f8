"""Submitting a gang: tasks that start together, one on each of its workers."""

from __future__ import annotations

import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import dask
from distributed import Client, Future

from hpcflow.contexts import protocol
from hpcflow.contexts.client.annotations import OWNER, annotate
from hpcflow.contexts.client.requests import request
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.worker.gang_member import run_member


def submit_gang(
    client: Client,
    function: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
    workers: Sequence[str],
    *,
    name: str,
    context: str | None,
    holds_state: bool = False,
    interruptible: bool = False,
    flops: float = 0,
) -> list[Future[Any]]:
    """Run `function(*arguments[k])` on `workers[k]`, all at once or not at all. `flops` is each member's share.

    If a member raises or is cancelled, the others' `aborted` is set, and those that have not ended two seconds later
    fail with `GangAborted`. If a worker is lost, all fail with `WorkerLost`, as does a member whose result is lost:
    none runs twice. With `holds_state`, the workers are not scaled away while the futures live. The first
    member of an `interruptible` gang has its `interrupted` set when other work is due to have the workers.
    """
    if not workers or len(set(workers)) != len(workers) or len(workers) != len(arguments):
        raise ContextError(
            f"A gang needs one worker for each member, all different; found {len(arguments)} members "
            f"and {len(set(workers))} different workers."
        )
    fewest = owner.fewest if holds_state and (owner := OWNER.get(None)) else 0
    with annotate(context, flops=flops):
        settings = {"holds_state": holds_state, "fewest": fewest, "interruptible": interruptible}
        return submit_members(client, function, arguments, name, workers, **settings)


async def follow_gang(client: Client, futures: Sequence[Future[Any]], interrupt: bool) -> Any:
    """What a running gang's first member last gave to `Member.show`, or None. It may also `interrupt` the gang."""
    shown = await request(client, "follow_gang", key=futures[0].key, interrupt=interrupt)
    return pickle.loads(shown) if shown else None


def submit_members(
    client: Client,
    function: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
    name: str,
    addresses: Sequence[str] = (),
    **settings: Any,
) -> list[Future[Any]]:
    """Submit the members as one graph, so that the scheduler sees the gang whole.

    Without `addresses`, the scheduler chooses the workers. `settings` are fields of `Gang`.
    """
    epoch, size = uuid.uuid4().hex, len(arguments)
    keys = [(f"{name}-{epoch}", rank) for rank in range(size)]
    annotations: dict[str, Any] = {protocol.GANG: {"epoch": epoch, "size": size, **settings}}
    if addresses:
        # Dask calls a function with each task's key, so a task carries its own address and not the whole list.
        annotations[protocol.MEMBER_ADDRESS] = dict(zip(keys, addresses, strict=True)).get
    with dask.annotate(**annotations):
        columns = [function] * size, [epoch] * size, range(size), [list(values) for values in arguments]
        futures: list[Future[Any]] = client.map(run_member, *columns, key=keys, pure=False)
    return futures
