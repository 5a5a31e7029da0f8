"""Refusing settings, gangs and tasks that could never run, with the numbers that show why."""

from __future__ import annotations

import math
from collections.abc import Mapping

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.resizing.demand import limits
from hpcflow.contexts.rules.state.records import DEFAULT, DEVICES
from hpcflow.contexts.rules.state.scheduler_state import DEPTH, SchedulerState
from hpcflow.contexts.rules.state.settings import ContextSpec, Limits
from hpcflow.formula import suggest

MOST_CONTEXTS = 10_000


def check(state: SchedulerState, specs: Mapping[str, ContextSpec], changed: Mapping[str, ContextSpec]) -> None:
    """Refuse impossible settings. `specs` are all the contexts as they would be, and `changed` the new or altered."""
    if len(specs) > MOST_CONTEXTS:
        raise ContextError(f"That would make {len(specs)} contexts; a cluster may have {MOST_CONTEXTS}.")
    root = specs[DEFAULT]
    if root.workers != Limits() or root.gpus != Limits() or root.addresses is not None or root.parent or root.inheritor:
        raise ContextError("The default context holds every worker: it has no size, parent or inheritor to set.")
    for spec in changed.values():
        _chain(specs, spec, "inheritor")
        _chain(specs, spec, "parent")
        old = state.contexts.get(spec.name)
        for address in set(spec.addresses or ()).difference((old and old.spec.addresses) or ()):
            if address not in state.workers:
                raise ContextError(f"The cluster has no worker {address!r}{suggest(address, state.workers)}")
    for spec in specs.values():
        lineage = _chain(specs, spec, "parent")
        if len(lineage) - (lineage[-1].name == DEFAULT) > DEPTH:
            raise ContextError(f"Context {spec.name!r} is nested {len(lineage)} deep; the limit is {DEPTH}.")
        if any(_size(changed[s.name]) != _size_now(state, s.name) for s in lineage if s.name in changed):
            for device in DEVICES:
                least = limits(state, spec, device).min
                _require(state, lineage[1:], device, least, f"Context {spec.name!r} needs at least {least}")


def check_gang(state: SchedulerState, name: str, size: int, device: str | None) -> None:
    specs = {context.name: context.spec for context in state.contexts.values()}
    lineage = _chain(specs, specs[name], "parent")
    device = device or max(DEVICES, key=lambda kind: _most(state, lineage, kind)[0])
    _require(state, lineage, device, size, f"A gang in context {name!r} needs {size}")


def check_device(state: SchedulerState, device: str) -> None:
    if state.ceiling and not (state.present[device] or state.ceiling.get(device)):
        raise ContextError(f"The task needs a {device.upper()} worker, and this cluster has none. Leave out `device`.")


def _size(spec: ContextSpec) -> object:
    return spec.workers, spec.gpus, spec.addresses, spec.parent


def _size_now(state: SchedulerState, name: str) -> object:
    return _size(state.contexts[name].spec) if name in state.contexts else None


def _require(state: SchedulerState, lineage: list[ContextSpec], device: str, count: int, need: str) -> None:
    most, whose = _most(state, lineage, device)
    if count > most:
        raise ContextError(f"{need} {device.upper()} worker{'s' * (count != 1)}, but {whose} {most:g}. Ask for fewer.")


def _most(state: SchedulerState, lineage: list[ContextSpec], device: str) -> tuple[float, str]:
    """The most workers that a context could ever have, and words for what limits it. `lineage` runs from it upwards."""
    # No limit is known for a cluster whose first worker is still to come.
    unknown = 0 if state.workers or state.ceiling else math.inf
    bounds = [(max(state.present[device], state.ceiling.get(device, unknown)), "the cluster cannot grow beyond")]
    for spec in lineage:
        most = limits(state, spec, device).max if spec.addresses is None else len(spec.addresses)
        if most is not None:
            bounds.append((most, f"context {spec.name!r} may have at most"))
    return min(reversed(bounds), key=lambda bound: bound[0])


def _chain(specs: Mapping[str, ContextSpec], spec: ContextSpec, link: str) -> list[ContextSpec]:
    """The context and all that follow from it along `link`, which is "parent" or "inheritor"."""
    chain = {spec.name: spec}
    while (name := getattr(spec, link)) is not None:
        if name not in specs:
            raise ContextError(f"The {link} of {spec.name!r} is {name!r}, which is no context{suggest(name, specs)}")
        if name in chain:
            raise ContextError(f"The {link}s form a cycle: {' -> '.join([*chain, name])}. Remove one of the links.")
        chain[name] = spec = specs[name]
    return list(chain.values())
