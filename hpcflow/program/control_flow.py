"""A program's control flow, unrolled into the events that both lowerings act on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.program.phases import If, Phase, Program, Repeat, Step, mentioned


@dataclass
class Question:
    """Asks whether a value is true, for a `Repeat` or an `If`.

    The lowering fills in the answer before it takes the next event.
    """

    name: str
    answer: bool = False


@dataclass(frozen=True)
class Replay:
    """One pass of a replayable loop."""

    loop: Repeat


@dataclass(frozen=True)
class PassEnd:
    """The end of a pass, where a burst may end."""


@dataclass(frozen=True)
class Free:
    """No later phase needs these values."""

    names: frozenset[str]


Event = Step | Question | Replay | PassEnd | Free


def with_frees(program: Program) -> Iterator[Phase | Free]:
    """The top-level phases, each followed by the freeing of the values that nothing later needs."""
    wanted = {*program.outputs, *program.scalars, *program.watch}
    last_uses = []
    for phase in reversed(program.phases):
        last_uses.append(frozenset(mentioned(phase) - wanted))
        wanted |= last_uses[-1]
    for phase, names in zip(program.phases, reversed(last_uses), strict=True):
        yield phase
        if names:
            yield Free(names)


def check_results(program: Program) -> None:
    known = set(program.inputs).union(*map(mentioned, program.phases))
    for name in {*program.outputs, *program.scalars} - known:
        raise InputError(f"no phase of the program '{program.name}' makes '{name}'{suggest(name, known)}")


class ControlFlow:
    """Iterates over a program's events. Setting `pause` leaves pausable loops at the end of their pass."""

    def __init__(self, program: Program) -> None:
        check_results(program)
        self.pause = self.paused = False
        self._events = self._phases(with_frees(program), in_loop=False)

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def _phases(self, phases: Iterable[Phase | Free], in_loop: bool) -> Iterator[Event]:
        for phase in phases:
            if isinstance(phase, Repeat):
                yield from self._loop(phase, may_pause=phase.pausable and not in_loop)
            elif isinstance(phase, If):
                yield (question := Question(phase.condition))
                yield from self._phases(phase.then if question.answer else phase.otherwise, in_loop)
            else:
                yield phase

    def _loop(self, loop: Repeat, may_pause: bool) -> Iterator[Event]:
        for done in count() if loop.limit is None else range(loop.limit):
            if loop.until is not None:
                yield (question := Question(loop.until))
                if question.answer:
                    return
            if done and may_pause and self.pause:
                self.paused = True
                return
            yield from [Replay(loop)] if loop.replayable else self._phases(loop.body, in_loop=True)
            yield PassEnd()
