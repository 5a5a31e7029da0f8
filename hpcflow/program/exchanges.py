"""Messages between blocks, described by a rule from which each block works out its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from hpcflow.field import Region

quietly = np.errstate(over="ignore", invalid="ignore")
"""Decorates arithmetic that overflows in silence, as kernels and GPUs do. A loop's own test reports divergence."""


@dataclass(frozen=True)
class Part:
    """A region of one block's array; by default all of it."""

    block: int
    name: str
    region: Region = ()

    def of(self, array: Any) -> Any:
        return array[(*self.region, ...)]


@dataclass(frozen=True)
class Message:
    """A copy between parts of equal shape and type, or with `combine(target, source, out=target)` a reduction."""

    source: Part
    target: Part
    combine: Callable[..., Any] | None = None

    def land(self, source: Any, array: Any) -> None:
        target = self.target.of(array)
        if self.combine is None:
            target[...] = source
        else:
            _combine(self.combine, target, source)


@quietly
def _combine(combine: Callable[..., Any], target: Any, source: Any) -> None:
    combine(target, source, out=target)


class Pattern(Protocol):
    """A rule that gives any block's messages, so that a program need not list those of all its blocks.

    The messages from one block to another must be the same, and in the same order, in `leaving` and in `arriving`.
    """

    @property
    def source_names(self) -> Collection[str]: ...

    @property
    def target_names(self) -> Collection[str]: ...

    def leaving(self, block: int) -> Iterable[Message]: ...

    def arriving(self, block: int) -> Iterable[Message]:
        """In the order in which they land."""


@dataclass(frozen=True, eq=False)
class _Listed:
    """The pattern of some messages that are given one by one."""

    messages: Sequence[Message]

    @property
    def source_names(self) -> set[str]:
        return {message.source.name for message in self.messages}

    @property
    def target_names(self) -> set[str]:
        return {message.target.name for message in self.messages}

    def leaving(self, block: int) -> list[Message]:
        return [self.messages[number] for number in self._numbers[0].get(block, ())]

    def arriving(self, block: int) -> list[Message]:
        return [self.messages[number] for number in self._numbers[1].get(block, ())]

    def for_blocks(self, blocks: Sequence[int]) -> _Listed:
        numbers = {number for by_block in self._numbers for block in blocks for number in by_block.get(block, ())}
        return _Listed([self.messages[number] for number in sorted(numbers)])

    @cached_property
    def _numbers(self) -> tuple[dict[int, list[int]], ...]:
        """For each block, the places of the messages that leave it, and of those that arrive at it."""
        leaving, arriving = defaultdict(list), defaultdict(list)
        for number, message in enumerate(self.messages):
            leaving[message.source.block].append(number)
            arriving[message.target.block].append(number)
        return leaving, arriving


class Exchange:
    """Messages that travel together: a halo exchange, a broadcast or a reduction. They land in the order given.

    Each argument is a pattern or a list of messages. An exchange with nothing in it is false.
    Between `Start` and `Finish` nothing may write to a source region or touch a target region, and no source
    region may overlap a target region.
    """

    def __init__(self, *patterns: Pattern | Sequence[Message]) -> None:
        self.patterns = tuple(_Listed(each) if isinstance(each, Sequence) else each for each in patterns if each)

    def __bool__(self) -> bool:
        return bool(self.patterns)

    @property
    def source_names(self) -> set[str]:
        return {name for pattern in self.patterns for name in pattern.source_names}

    @property
    def target_names(self) -> set[str]:
        return {name for pattern in self.patterns for name in pattern.target_names}

    def leaving(self, block: int) -> Iterator[Message]:
        return (message for pattern in self.patterns for message in pattern.leaving(block))

    def arriving(self, block: int) -> Iterator[Message]:
        return (message for pattern in self.patterns for message in pattern.arriving(block))

    def with_parts(self, change: PartChange) -> Exchange:
        """The same messages, with both ends of each one changed."""
        return Exchange(*(_changed(pattern, change) for pattern in self.patterns))

    @property
    def is_listed(self) -> bool:
        """Whether some of its messages are given one by one."""
        return any(isinstance(pattern, _Listed) for pattern in self.patterns)

    def for_blocks(self, blocks: Sequence[int]) -> Exchange:
        """Without the listed messages that neither leave these blocks nor arrive at them. It is true if this one is."""
        return Exchange(*(each.for_blocks(blocks) if isinstance(each, _Listed) else each for each in self.patterns))

    @property
    def phases(self) -> tuple[Start | Finish, ...]:
        """The whole exchange, with nothing to overlap it."""
        return (Start(self), Finish(self)) if self else ()


PartChange = Callable[[Part], Part]
"""Gives a part another region or name. It must leave the block as it is, and choose a name by the name alone."""


def _changed(pattern: Pattern, change: PartChange) -> Pattern:
    changed = _Changed(pattern, change)
    return _Listed([*map(changed.message, pattern.messages)]) if isinstance(pattern, _Listed) else changed


@dataclass(frozen=True, eq=False)
class _Changed:
    pattern: Pattern
    change: PartChange

    @property
    def source_names(self) -> set[str]:
        return {self.change(Part(0, name)).name for name in self.pattern.source_names}

    @property
    def target_names(self) -> set[str]:
        return {self.change(Part(0, name)).name for name in self.pattern.target_names}

    def leaving(self, block: int) -> Iterator[Message]:
        return map(self.message, self.pattern.leaving(block))

    def arriving(self, block: int) -> Iterator[Message]:
        return map(self.message, self.pattern.arriving(block))

    def message(self, message: Message) -> Message:
        return Message(self.change(message.source), self.change(message.target), message.combine)


@dataclass(frozen=True)
class Start:
    exchange: Exchange


@dataclass(frozen=True)
class Finish:
    exchange: Exchange
