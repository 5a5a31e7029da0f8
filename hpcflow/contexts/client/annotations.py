"""The Dask annotations that tell the scheduler a task's context, device, flops and step."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any

import dask

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.state.records import DEFAULT, DEVICES
from hpcflow.contexts.rules.state.settings import named


@dataclass(frozen=True)
class Owner:
    """The step whose tasks are being submitted. `watch` is the id of the wait monitor that follows it.

    If `trace` is given, the scheduler records under that name the hosts on which the tasks run. `inputs` are paths with
    their hashes, which each worker checks with the help of the `store`. A gang that is to hold new state does not wait
    behind long tasks if `fewest` other workers are free: it fails with `WorkersOccupied`, to be placed again. A
    batch queue is asked for jobs until the workers have the step's `memory`, in bytes.
    """

    watch: str
    step: str
    trace: str = ""
    memory: int = 0
    fewest: int = 1
    store: bytes = b""
    inputs: tuple[tuple[bytes, str], ...] = ()


OWNER: ContextVar[Owner] = ContextVar("owner")


def annotate(context: str | None, *, device: str | None = None, flops: float = 0) -> AbstractContextManager[None]:
    """Put the tasks that are submitted inside in a context (None is the default one), each counting as `flops`."""
    annotations: dict[str, Any] = {protocol.CONTEXT: DEFAULT if context is None else named(context).name}
    if device is not None:
        if device not in DEVICES:
            raise ContextError(f"The device is {device!r}; expected 'cpu' or 'gpu'.")
        annotations[protocol.DEVICE] = device
    if flops:
        annotations[protocol.FLOPS] = as_flops(flops)
    if owner := OWNER.get(None):
        annotations[protocol.OWNER] = owner.watch, owner.step, owner.trace
        if owner.inputs:
            annotations[protocol.INPUTS] = owner.watch, owner.store, owner.inputs
    return dask.annotate(**annotations)


def as_flops(count: object) -> float:
    if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ContextError(f"Flops are a finite number, 0 or more; found {count!r}.")
    return float(count)


def current_context() -> str | None:
    """The name that the innermost `with hpcflow.context(...)` set."""
    name: str | None = dask.get_annotations().get(protocol.CONTEXT)
    return name
