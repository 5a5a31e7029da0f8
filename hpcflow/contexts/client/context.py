"""`hpcflow.context`, and the handle through which a client controls a context."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, Self

from dask.utils import funcname
from distributed import Client, Future, get_client
from distributed.comm import CommClosedError

from hpcflow.contexts.client.annotations import annotate, as_flops
from hpcflow.contexts.client.gangs import submit_members
from hpcflow.contexts.client.requests import ceiling, request
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.state.settings import named

_entered: ContextVar[tuple[AbstractContextManager[None], ...]] = ContextVar("entered", default=())


def context(name: str, *, client: Client | None = None, **settings: Any) -> Context:
    """Make a context on the current Dask cluster, or join the one of that name and apply the settings to it.

        with hpcflow.context("urgent", priority=10, workers=2):
            array.sum().compute()

    Dask work that is submitted inside the block runs in the context. When the last block has ended and its tasks have
    finished, the context closes, unless it is `standing`. With an asynchronous client, use `async with` or `await`.
    docs/contexts.md lists the settings.
    """
    named(name).updated(settings)
    handle = Context(name, client)
    handle._settings = settings
    if not handle.client.asynchronous:
        handle.client.sync(handle._open)
    return handle


def contexts(client: Client | None = None) -> Any:
    """The `Status` of every open context."""
    client = _client(client)
    return client.sync(request, client, "all_statuses", ordered=True)


class Context:
    """`Context(name)` refers to an existing context. With an asynchronous client, await each method's result."""

    def __init__(self, name: str, client: Client | None = None) -> None:
        self.name, self.client = name, _client(client)
        self._settings: dict[str, Any] | None = None  # None refers to a context that must exist already.
        self._holding = False  # Whether this handle keeps the context open.
        self._depth = 0  # The number of its `with` blocks that have not ended.

    def __repr__(self) -> str:
        return f"<Context {self.name!r}>"

    def __enter__(self) -> Self:
        if self.client.asynchronous:
            raise ContextError("This client is asynchronous: write `async with hpcflow.context(...)`.")
        self.client.sync(self._open)
        return self._enter()

    def __exit__(self, *exception: object) -> None:
        if self._exit():
            self.client.sync(self._leave)

    def __await__(self) -> Any:
        return self._open().__await__()

    async def __aenter__(self) -> Self:
        return (await self._open())._enter()

    async def __aexit__(self, *exception: object) -> None:
        if self._exit():
            await self._leave()

    def status(self) -> Any:
        """Its id, state, settings, workers and counters, as a `Status`."""
        return self._ask("status", ordered=True)

    def set(self, **settings: Any) -> Any:
        """Change settings. They apply to the tasks already submitted too."""
        return self._ask("update", settings=settings, ceiling=ceiling(self.client))

    def resize(self, workers: Any = None, gpus: Any = None) -> Any:
        """Give a count or (min, max). Running tasks finish where they are."""
        return self.set(**{kind: size for kind, size in (("workers", workers), ("gpus", gpus)) if size is not None})

    def add_workers(self, *addresses: str) -> Any:
        """Hold these workers too. From now on the hypervisor leaves the context's workers alone."""
        return self._ask("move", add=addresses, remove=())

    def remove_workers(self, *addresses: str) -> Any:
        """Give up these workers. From now on the hypervisor leaves the context's workers alone."""
        return self._ask("move", add=(), remove=addresses)

    def pause(self) -> Any:
        """Start no more of its tasks, or of its children's."""
        return self.set(paused=True)

    def resume(self) -> Any:
        return self.set(paused=False)

    def wait(self, ready: bool = False, timeout: float | None = None) -> Any:
        """Wait until it and its children have no task left or, with `ready`, none that is ready or running."""
        if not isinstance(ready, bool) or not isinstance(timeout, Real | None):
            raise ContextError(f"Expected wait(ready=True or False, timeout=seconds); found {ready!r} and {timeout!r}.")

        async def wait() -> None:
            until = "ready" if ready else "all"
            if not await request(self.client, "wait", ordered=True, name=self.name, until=until, timeout=timeout):
                raise TimeoutError(f"Context {self.name!r} still has tasks after {timeout:g} s.")

        return self.client.sync(wait)

    def finished_submit(self) -> Any:
        """Say that no more tasks will come. Once it has drained it closes, and its inheritor gets its workers."""
        return self._ask("finish", ordered=True)

    def delete(self) -> Any:
        """Close it now. Tasks that have not finished go to its inheritor, or else to its parent."""
        return self._ask("delete", ordered=True)

    def on_close(self, callback: Callable[[Any], object]) -> None:
        """Have `callback(status)` called in a thread of this process when the context closes."""

        async def watch() -> None:
            with suppress(ContextError, CommClosedError, asyncio.CancelledError):
                await request(self.client, "wait", name=self.name, until="closed")
                await asyncio.to_thread(callback, await request(self.client, "status", name=self.name))

        assert self.client.loop is not None
        self.client.loop.add_callback(watch)

    def advertise(self, iteration: int, inner: int = 0) -> Any:
        """Publish how far the application is. Under `hypervisor="application"`, a new `iteration` resizes."""
        return self._ask("advertise", ordered=True, iteration=(int(iteration), int(inner)))

    def account(self, remaining: float, finished: float = 0) -> Any:
        """For work whose tasks declare no flops: how many this client has still to do here, and has just finished."""
        return self._ask("account", remaining=as_flops(remaining), finished=as_flops(finished))

    def rebalance(self) -> Any:
        """Have the hypervisor resize now, from the demand that there is."""
        return self.client.sync(request, self.client, "rebalance", ordered=True)

    def gang(self, function: Callable[..., Any], *arguments: Any, size: int, device: str | None = None) -> Any:
        """Run `function(*arguments)` on `size` workers at once, or not at all. Returns a future for each member.

        A member finds its rank, its peers and its `aborted` event through `current_member()`.
        """
        if not isinstance(size, Integral) or size < 1:
            raise ContextError(f"A gang's size is {size!r}; expected 1 or more.")
        return self.client.sync(self._submit, function, arguments, int(size), device, False)

    def parallel(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run `function(*arguments)` on all the context's cores on one host, while its other workers there sleep.

        BLAS and OpenMP get that many threads, as does `current_member().threads`. Returns one future.
        """

        async def submit() -> Future[Any]:
            return (await self._submit(function, arguments, 1, "cpu", True))[0]

        return self.client.sync(submit)

    async def _submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], size: int, device: str | None, parallel: bool
    ) -> Sequence[Future[Any]]:
        with annotate(self.name, device=device):
            await request(
                self.client, "check_gang", name=self.name, size=size, device=device, ceiling=ceiling(self.client)
            )
            return submit_members(self.client, function, [arguments] * size, funcname(function), parallel=parallel)

    def _ask(self, verb: str, **arguments: Any) -> Any:
        return self.client.sync(request, self.client, verb, name=self.name, **arguments)

    async def _open(self) -> Self:
        if not self._holding:
            if self._settings is None:
                await request(self.client, "status", name=self.name)
            settings = {self.name: self._settings or {}}
            await request(self.client, "define", settings=settings, ceiling=ceiling(self.client))
            self._holding = True
        return self

    async def _leave(self) -> None:
        self._holding = False
        if self.client.status == "running":
            await request(self.client, "leave", ordered=True, name=self.name)

    def _enter(self) -> Self:
        # Data frames warn that they drop annotations, but ours are read again at submission.
        warnings.filterwarnings("ignore", r"Dask annotations \{('hpcflow_\w+': [^:]*?(, )?)+\} detected")
        scope = annotate(self.name)
        scope.__enter__()
        _entered.set((*_entered.get(), scope))
        self._depth += 1
        return self

    def _exit(self) -> bool:
        """End the innermost `with` block, and say whether it was the handle's last."""
        *outer, scope = _entered.get()
        _entered.set(tuple(outer))
        scope.__exit__(None, None, None)
        self._depth -= 1
        return not self._depth


def _client(client: Client | None) -> Client:
    try:
        return client or get_client()
    except ValueError:
        raise ContextError(
            "A context needs a Dask cluster, and there is no client. Make a `distributed.Client` first, "
            "or work inside `with hpcflow.local_cluster():`."
        ) from None
