"""Settings that could never work, refused with the numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.resizing.demand import limits
from hpcflow.contexts.rules.state.bookkeeping import DEPTH, Board
from hpcflow.contexts.rules.state.model import DEFAULT, DEVICES
from hpcflow.contexts.rules.state.settings import Limits, Spec
from hpcflow.formula import suggest

MOST_CONTEXTS = 10_000


def check(board: Board, specs: Mapping[str, Spec], changed: Mapping[str, Spec]) -> None:
    """`specs` are all the contexts as they would be, of which `changed` are new or differ."""
    if len(specs) > MOST_CONTEXTS:
        raise ContextError(f"That would make {len(specs)} contexts; a cluster may have {MOST_CONTEXTS}.")
    root = specs[DEFAULT]
    if root.workers != Limits() or root.gpus != Limits() or root.addresses is not None or root.parent or root.inheritor:
        raise ContextError("The default context holds every worker: it has no size, parent or inheritor to set.")
    for spec in changed.values():
        _chain(specs, spec, "inheritor")
        _chain(specs, spec, "parent")
        old = board.contexts.get(spec.name)
        for address in set(spec.addresses or ()).difference((old and old.spec.addresses) or ()):
            if address not in board.workers:
                raise ContextError(f"The cluster has no worker {address!r}{suggest(address, board.workers)}")
    for spec in specs.values():
        line = _chain(specs, spec, "parent")
        if len(line) - (line[-1].name == DEFAULT) > DEPTH:
            raise ContextError(f"Context {spec.name!r} is nested {len(line)} deep; the limit is {DEPTH}.")
        if any(_size(changed[s.name]) != _size_now(board, s.name) for s in line if s.name in changed):
            for device in DEVICES:
                least = limits(board, spec, device).min
                _require(board, line[1:], device, least, f"Context {spec.name!r} needs at least {least}")


def check_gang(board: Board, name: str, size: int, device: str | None) -> None:
    specs = {context.name: context.spec for context in board.contexts.values()}
    line = _chain(specs, specs[name], "parent")
    device = device or max(DEVICES, key=lambda kind: _most(board, line, kind)[0])
    _require(board, line, device, size, f"A gang in context {name!r} needs {size}")


def check_device(board: Board, device: str) -> None:
    if board.ceiling and not (board.present[device] or board.ceiling.get(device)):
        raise ContextError(f"The task needs a {device.upper()} worker, and this cluster has none. Leave out `device`.")


def _size(spec: Spec) -> object:
    return spec.workers, spec.gpus, spec.addresses, spec.parent


def _size_now(board: Board, name: str) -> object:
    return _size(board.contexts[name].spec) if name in board.contexts else None


def _require(board: Board, line: list[Spec], device: str, count: int, need: str) -> None:
    most, whose = _most(board, line, device)
    if count > most:
        raise ContextError(f"{need} {device.upper()} worker{'s' * (count != 1)}, but {whose} {most:g}. Ask for fewer.")


def _most(board: Board, line: list[Spec], device: str) -> tuple[float, str]:
    """The most workers that the first of a line of contexts could ever have, and what limits it."""
    # Nothing can be said of a cluster whose first worker is still to come.
    unknown = 0 if board.workers or board.ceiling else math.inf
    bounds = [(max(board.present[device], board.ceiling.get(device, unknown)), "the cluster cannot grow beyond")]
    for spec in line:
        most = limits(board, spec, device).max if spec.addresses is None else len(spec.addresses)
        if most is not None:
            bounds.append((most, f"context {spec.name!r} may have at most"))
    return min(reversed(bounds), key=lambda bound: bound[0])


def _chain(specs: Mapping[str, Spec], spec: Spec, link: str) -> list[Spec]:
    """The context, its parent or inheritor, that one's, and so on."""
    chain = {spec.name: spec}
    while (name := getattr(spec, link)) is not None:
        if name not in specs:
            raise ContextError(f"The {link} of {spec.name!r} is {name!r}, which is no context{suggest(name, specs)}")
        if name in chain:
            raise ContextError(f"The {link}s form a cycle: {' -> '.join([*chain, name])}. Remove one of the links.")
        chain[name] = spec = specs[name]
    return list(chain.values())
