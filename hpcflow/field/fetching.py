"""Bringing blocks from the workers to this process, which may have neither a GPU nor CuPy."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from hpcflow.errors import InputError
from hpcflow.kernel.arrays import on_gpu, to_host

_RETRY_SECONDS = 0.1


def is_future(block: Any) -> bool:
    return hasattr(block, "result")


def may_be_on_gpu(block: Any) -> bool:
    """A future's type is unknown until it has finished, and where this process cannot import that type."""
    if is_future(block):
        return block.type is None or hasattr(block.type, "__cuda_array_interface__")
    return on_gpu(block)


def values_of(blocks: Sequence[Any]) -> list[Any]:
    """The blocks' arrays, waiting for those that are futures."""
    if (client := next((block.client for block in blocks if is_future(block)), None)) is None:
        return list(blocks)
    from distributed.utils import in_async_call, sync

    if client.status == "closed":
        raise InputError("this field lived on a cluster that has closed: gather or save it while the cluster is open")
    if in_async_call(client.loop):
        raise InputError(
            "a field on workers cannot be waited for on the client's own event loop: with an asynchronous client write "
            "`await client.compute(field.to_dask())`, and in a job `yield from hpcflow.program.gather.job(field)`"
        )
    return list(sync(client.loop, fetch, client, blocks))


def value_of(block: Any) -> Any:
    return values_of([block])[0]


async def fetch(client: Any, blocks: Sequence[Any]) -> list[Any]:
    """As `values_of`, on the client's event loop. A block on a GPU arrives as the NumPy array that its worker made."""
    values: dict[Any, Any] = {}
    while futures := [block for block in blocks if is_future(block) and block.key not in values]:
        for future in futures:
            if error := await future.exception():
                raise error
        plain = [future for future in futures if not may_be_on_gpu(future)]
        gathered = await client.gather(plain, asynchronous=True, direct=False) if plain else []
        values |= zip((future.key for future in plain), gathered, strict=True)
        if others := [future for future in futures if future.key not in values]:
            values |= await _from_their_workers(client, others)
    return [values[block.key] if is_future(block) else block for block in blocks]


async def _from_their_workers(client: Any, futures: Sequence[Any]) -> dict[Any, Any]:
    """This is no task, so it waits for no free worker. It leaves out a block that has just moved or been lost."""
    keys = defaultdict(list)
    for key, holders in (await client.who_has(futures)).items():
        for address in holders[:1]:
            keys[address].append(key)
    requests = (client.run(_host_copies, held, workers=[at]) for at, held in keys.items())
    values = dict[Any, Any]()
    for answer in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(answer, dict):
            values.update(*answer.values())
        elif not isinstance(answer, OSError):
            raise answer
    if len(values) < len(futures):
        await asyncio.sleep(_RETRY_SECONDS)  # for the scheduler to learn of it
    return values


def _host_copies(keys: Sequence[Any], dask_worker: Any) -> list[tuple[Any, Any]]:
    held = [(key, dask_worker.data[key]) for key in keys if key in dask_worker.data]
    return [(key, to_host(value) if on_gpu(value) else value) for key, value in held]
