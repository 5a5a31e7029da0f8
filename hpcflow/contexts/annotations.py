"""Putting tasks in a context."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from numbers import Real
from typing import Any

import dask

from hpcflow.contexts import protocol
from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.model import DEFAULT, DEVICES
from hpcflow.contexts.rules.spec import named


def annotate(context: str | None, *, device: str | None = None, flops: float = 0) -> AbstractContextManager[None]:
    """Put the tasks that are submitted inside in a context (None is the default one), each counting as `flops`."""
    annotations: dict[str, Any] = {protocol.CONTEXT: DEFAULT if context is None else named(context).name}
    if device is not None:
        if device not in DEVICES:
            raise ContextError(f"The device is {device!r}; expected 'cpu' or 'gpu'.")
        annotations[protocol.DEVICE] = device
    if flops:
        annotations[protocol.FLOPS] = as_flops(flops)
    return dask.annotate(**annotations)


def as_flops(count: object) -> float:
    if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise ContextError(f"Flops are a finite number, 0 or more; found {count!r}.")
    return float(count)


def current_context() -> str | None:
    """The name that the innermost `with hpcflow.context(...)` set."""
    name: str | None = dask.get_annotations().get(protocol.CONTEXT)
    return name
