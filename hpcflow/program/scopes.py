"""Scopes: a piece of a program with names of its own, so that it can be used twice, or inside itself."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from hpcflow.errors import InputError
from hpcflow.program.exchanges import Exchange, Finish, Part, Start
from hpcflow.program.phases import AllReduce, If, Phase, Rename, Repeat, Run, flatten


def scope(name: str, phases: Iterable[Phase], shared: Mapping[str, str] | Iterable[str] = ()) -> list[Phase]:
    """The phases, with their value "x" called "name/x", unless it is `shared` with the phases around them.

    `shared` maps a name inside to the name outside, or lists names that are the same in both places. Scopes of one
    name have the same values, so one of them can make a workspace before a loop, and another can use it in the loop.
    """
    names = _Names(name, dict(shared) if isinstance(shared, Mapping) else {each: each for each in shared})
    if len(set(names.shared.values())) < len(names.shared):
        raise InputError(f"the scope '{name}' gives two of its names to one value outside it: {dict(names.shared)}")

    phases = list(phases)
    starts, finishes = ({each.exchange for each in flatten(phases) if isinstance(each, end)} for end in (Start, Finish))
    if starts != finishes:
        raise InputError(f"the scope '{name}' holds only one end of an exchange: put its Start and its Finish in it")

    # A `Start` must keep the same exchange as its `Finish`, and a loop that stands twice is recorded only once.
    @cache
    def renamed_exchange(exchange: Exchange) -> Exchange:
        return exchange.with_parts(names.of_part)

    @cache
    def renamed_loop(loop: Repeat) -> Repeat:
        return replace(loop, body=[*map(renamed, loop.body)], until=loop.until and names.outside(loop.until))

    def renamed(phase: Phase) -> Phase:
        match phase:
            case Run():
                return phase.renamed(names.outside)
            case Start(exchange) | Finish(exchange):
                return type(phase)(renamed_exchange(exchange))
            case AllReduce(value):
                return replace(phase, name=names.outside(value))
            case Rename(new_names):
                return Rename({names.outside(old): names.outside(new) for old, new in new_names.items()})
            case If(condition, then, otherwise):
                return If(names.outside(condition), [*map(renamed, then)], [*map(renamed, otherwise)])
            case Repeat():
                return renamed_loop(phase)

    return [*map(renamed, phases)]


@dataclass(frozen=True, eq=False)
class _Names:
    scope: str
    shared: Mapping[str, str]

    def outside(self, name: str) -> str:
        return self.shared.get(name, f"{self.scope}/{name}")

    def of_part(self, part: Part) -> Part:
        return Part(part.block, self.outside(part.name), part.region)
