"""Submitting a gang, and being one of its members."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import dask
from distributed import Client, Future, get_worker

from hpcflow.contexts import protocol
from hpcflow.contexts.client.annotations import OWNER, annotate
from hpcflow.contexts.errors import ContextError, GangAborted
from hpcflow.contexts.worker.host import widened
from hpcflow.contexts.worker.plugin import ContextsWorkerPlugin, Member

_member: ContextVar[Member] = ContextVar("member")


def submit_gang(
    client: Client,
    function: Callable[..., Any],
    arguments: Sequence[tuple[Any, ...]],
    workers: Sequence[str],
    *,
    name: str,
    context: str | None,
    holds_state: bool = False,
    flops: float = 0,
) -> list[Future[Any]]:
    """Run `function(*arguments[k])` on `workers[k]`, all at once or not at all. `flops` is each member's share.

    If a member raises or is cancelled, the others' `aborted` is set, and those that have not ended two seconds later
    fail with `GangAborted`. If a worker is lost, all fail with `WorkerLost`, as does a member whose result is lost:
    none runs twice. With `holds_state`, the workers are not scaled away while the futures live.
    """
    if not workers or len(set(workers)) != len(workers) or len(workers) != len(arguments):
        raise ContextError(
            f"A gang needs one worker for each member, all different; found {len(arguments)} members "
            f"and {len(set(workers))} different workers."
        )
    fewest = owner.fewest if holds_state and (owner := OWNER.get(None)) else 0
    settings = {"addresses": tuple(workers), "holds_state": holds_state, "fewest": fewest}
    with annotate(context, flops=flops):
        return submit_members(client, function, arguments, name, **settings)


def submit_members(
    client: Client, function: Callable[..., Any], arguments: Sequence[tuple[Any, ...]], name: str, **settings: Any
) -> list[Future[Any]]:
    """Submit the members as one graph, so that the scheduler sees the gang whole."""
    epoch, size = uuid.uuid4().hex, len(arguments)
    keys = [(f"{name}-{epoch}", rank) for rank in range(size)]
    with dask.annotate(**{protocol.GANG: {"epoch": epoch, "size": size, **settings}}):
        columns = [function] * size, [epoch] * size, range(size), [list(values) for values in arguments]
        futures: list[Future[Any]] = client.map(_run_member, *columns, key=keys, pure=False)
    return futures


def current_member() -> Member:
    """The member that this task is."""
    if (member := _member.get(None)) is None:
        raise ContextError("current_member() was called outside a gang's member.")
    return member


def _run_member(function: Callable[..., Any], epoch: str, rank: int, arguments: list[Any]) -> Any:
    plugin = get_worker().plugins.get(protocol.PLUGIN)
    if not isinstance(plugin, ContextsWorkerPlugin):
        raise ContextError("This cluster cannot run gangs yet: open a context on it first.")
    member = plugin.members.get((epoch, rank))
    if member is None or member.aborted.is_set():
        raise GangAborted("The gang stopped before this member started.")
    member.hold("thread")
    token = _member.set(member)
    try:
        with widened(member.threads, member.cores) if member.parallel else nullcontext():
            return function(*arguments)
    finally:
        _member.reset(token)
        member.release_hold("thread")
