"""The client's side of the handshake: every worker runs the same hpcflow, sees the store and has what a run imports.

A worker that fails it is refused, by name, before anything runs. One that joins later, or is too busy to answer, gets
no work until it has passed. scheduler/handshake.py is the scheduler's side, and handshake_terms.py the worker's.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from weakref import WeakKeyDictionary

from distributed import Client

from hpcflow.contexts.client.requests import connect, request
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.handshake_terms import Terms, other_code, own_code
from hpcflow.store import Store, writing

_checked: WeakKeyDictionary[Client, object] = WeakKeyDictionary()


async def shake_hands(client: Client) -> None:
    """Require the same hpcflow in the scheduler and in every worker, for as long as the client is connected."""
    if _checked.get(client, False) is client.scheduler_comm:
        return
    if (theirs := await connect(client)) != own_code():
        raise ContextError(f"The scheduler {other_code(theirs, own_code())}.")
    await request(client, "require_terms", key=client.id, terms=Terms(own_code()))
    _checked[client] = client.scheduler_comm


@asynccontextmanager
async def handshake(
    client: Client,
    store: Store | None = None,
    modules: Iterable[str] = (),
    libraries: Iterable[str] = (),
    sources: Mapping[str, Callable[[], str]] | None = None,
) -> AsyncIterator[None]:
    """Inside, workers must also write to the `store`, import the `modules` and have the `libraries` installed.

    Each function in `sources` hashes some of the user's code, and must give the same hash on the workers as here. A
    `ContextError` names each worker that fails.
    """
    await shake_hands(client)
    key, hashes = secrets.token_hex(8), {name: (digest, digest()) for name, digest in (sources or {}).items()}
    with _marked(store) as mark:
        root = str(store.root) if store else ""
        terms = Terms(own_code(), tuple(sorted(modules)), tuple(sorted(libraries)), hashes, root, mark)
        try:
            await request(client, "require_terms", key=key, terms=terms)
            yield
        finally:
            with suppress(OSError):  # The scheduler also forgets the terms when the client goes.
                await asyncio.wait_for(request(client, "withdraw_terms", key=key), 0.5)


@contextmanager
def _marked(store: Store | None) -> Iterator[str]:
    """The path of a new, empty folder for the workers to find.

    It lies among the store's data, so that `hpcflow clean` removes it if the run is killed.
    """
    if store is None:
        yield ""
        return
    name = store.new_folder("0" * 40)
    with writing(store.root):
        store.data(name).mkdir(parents=True)
    try:
        yield str(store.data(name))
    finally:
        store.discard(name)
