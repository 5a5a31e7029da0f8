"""A distributed algorithm as data: phases over blocks, each saying what it reads and writes.

Every block has its own set of named values, usually arrays. A name means that block's value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import DeviceError, InputError
from hpcflow.field import Distribution
from hpcflow.formula import suggest
from hpcflow.kernel import Array, Device
from hpcflow.program.exchanges import Finish, Start, quietly


@dataclass(frozen=True)
class Block:
    """Where a phase is running: the first argument of its function."""

    index: int
    device: Device


@dataclass(frozen=True)
class Use:
    """An argument of `Run` that stands for a block's value."""

    name: str
    mutates: bool


def read(name: str) -> Use:
    return Use(name, mutates=False)


def update(name: str) -> Use:
    """A value that the phase writes into. It must have a `copy` method, which the graph lowering calls first."""
    return Use(name, mutates=True)


Shape: TypeAlias = tuple[int, ...] | Callable[[int], tuple[int, ...]]
"""The same on every block, or a function of the block's index."""


@dataclass(frozen=True)
class Create:
    """An argument of `Run` that stands for a new array: a declared buffer."""

    name: str
    shape: Shape
    dtype: np.dtype[Any]

    def shape_on(self, block: int) -> tuple[int, ...]:
        return self.shape(block) if callable(self.shape) else self.shape

    def nbytes(self, block: int) -> int:
        return math.prod(self.shape_on(block)) * self.dtype.itemsize


def create(name: str, shape: Shape, dtype: DTypeLike) -> Create:
    """A new array for the phase to fill, which then becomes the value `name`. It counts in the program's footprint."""
    return Create(name, shape, np.dtype(dtype))


class Values(dict[str, Any]):
    """One block's values, by name."""

    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"the program uses the value '{name}' before any input or phase has made it{suggest(name, self)}. "
            "A loop tests its `until` before its first pass too"
        )


class Run:
    """Call `function(block, *args, **kwargs)` on each block, or on those in `only`.

    An argument from `read`, `update` or `create`, alone or in a plain tuple, becomes the block's value. The function
    returns the new value that `makes` names, or a tuple of them if `makes` is a tuple. It must not return
    a view of a value that it updates if either is updated later. Time is counted under `label`.
    With `aside`, a replayed loop runs the phase on its own thread or stream until the end of the next `Finish`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        /,
        *args: Any,
        makes: str | tuple[str, ...] = (),
        label: str | None = None,
        only: Iterable[int] | None = None,
        aside: bool = False,
        **kwargs: Any,
    ) -> None:
        self.function, self.args, self.kwargs, self.aside = function, args, kwargs, aside
        self.makes_one = isinstance(makes, str)
        self.makes = (makes,) if isinstance(makes, str) else makes
        self.label = label or str(getattr(function, "__name__", "run")).lstrip("_")
        self.only = None if only is None else frozenset(only)
        given = [item for arg in (*args, *kwargs.values()) for item in (arg if type(arg) is tuple else (arg,))]
        uses = [item for item in given if isinstance(item, Use)]
        self.needs = tuple(dict.fromkeys(use.name for use in uses))
        self.updates = tuple(dict.fromkeys(use.name for use in uses if use.mutates))
        self.creates = tuple(item for item in given if isinstance(item, Create))

    @property
    def writes(self) -> set[str]:
        """The names that have another value after the phase."""
        return {*self.updates, *self.makes, *(buffer.name for buffer in self.creates)}

    def runs_on(self, block: int) -> bool:
        return self.only is None or block in self.only

    def renamed(self, new_name: Callable[[str], str]) -> Run:
        """The same phase on other values."""
        args, kwargs = self._arguments(lambda value: replace(value, name=new_name(value.name)))
        makes = new_name(self.makes[0]) if self.makes_one else tuple(map(new_name, self.makes))
        return Run(self.function, *args, makes=makes, label=self.label, only=self.only, aside=self.aside, **kwargs)

    def __call__(self, block: Block, values: dict[str, Any]) -> None:
        try:
            new = {each.name: block.device.empty(each.shape_on(block.index), each.dtype) for each in self.creates}
            args, kwargs = self._arguments(lambda value: (values if type(value) is Use else new)[value.name])
            made = self.function(block, *args, **kwargs)
        except MemoryError as error:
            raise DeviceError(
                f"the {block.device.kind.upper()} ran out of memory in '{self.label}' ({error}): "
                "spread the step over more workers"
            ) from None
        values.update(new)
        if self.makes:
            values.update(zip(self.makes, (made,) if self.makes_one else made, strict=True))

    def _arguments(self, substitute: Callable[[Use | Create], Any]) -> tuple[list[Any], dict[str, Any]]:
        def bind(arg: Any) -> Any:
            if type(arg) is tuple:
                return tuple([substitute(item) if type(item) in _VALUES else item for item in arg])
            return substitute(arg) if type(arg) in _VALUES else arg

        return [*map(bind, self.args)], {key: bind(arg) for key, arg in self.kwargs.items()}


_VALUES = (Use, Create)


def zeros(*buffers: Create) -> Run:
    """A phase that only makes buffers, and fills them with zeros."""
    return Run(_clear, buffers, label="prepare")


def _clear(block: Block, arrays: Iterable[Array]) -> None:
    for array in arrays:
        array.fill(0)


def uninitialised(*buffers: Create) -> Run:
    """A phase that only makes buffers, for later phases to fill."""
    return Run(_leave, buffers, label="prepare")


def _leave(block: Block, arrays: Iterable[Array]) -> None:
    """Calling it has made the arrays."""


@dataclass(frozen=True)
class AllReduce:
    """Replace a small array on every block by all blocks' arrays combined, as `over_tree` combines them.

    `combine` names a ufunc, such as "add", "maximum" or "minimum".
    """

    name: str
    combine: str = "add"

    def __call__(self, device: Device, arrays: Sequence[Any]) -> Any:
        return over_tree(self.on_pair(device), arrays)

    def on_pair(self, device: Device) -> Callable[[Array, Array], Array]:
        return partial(_apply_quietly, getattr(device.xp, self.combine))


@quietly
def _apply_quietly(function: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    return function(left, right)


def halves(blocks: range) -> tuple[range, range]:
    """The two children of a node of the reduction tree. The first is the larger."""
    middle = (len(blocks) + 1) // 2
    return blocks[:middle], blocks[middle:]


def over_tree(combine: Callable[[Array, Array], Array], arrays: Sequence[Array]) -> Array:
    """The first half of the arrays combined, with the second half combined. Only their number fixes the order."""
    if len(arrays) == 1:
        return arrays[0]
    return combine(*(over_tree(combine, arrays[half.start : half.stop]) for half in halves(range(len(arrays)))))


@dataclass(frozen=True)
class Rename:
    """Move values to new names, all at once and without copying: {"u": "old", "old": "u"} swaps two."""

    new_names: Mapping[str, str]

    def __call__(self, values: dict[str, Any]) -> None:
        values.update({new: values.pop(old) for old, new in self.new_names.items() if old in values})


@dataclass(frozen=True, eq=False)
class Repeat:
    """Run `body` until the value named `until` is true, at most `limit` times. Bursts end between two passes.

    `until` is tested before each pass, and it is an error unless it is the same on every block.
    `pausable` lets the driver leave the loop early, to take a checkpoint or to resize; the rest of the program
    runs as usual, and its outcome says `paused`. A loop inside another one never pauses.
    `replayable` promises that the body has no loop or `If`, and that its `Run`s only launch kernels, the same ones
    with the same arguments in every pass. A gang then skips their Python, and a GPU replays them as a CUDA graph.
    """

    body: Sequence[Phase]
    until: str | None = None
    limit: int | None = None
    pausable: bool = False
    replayable: bool = False


@dataclass(frozen=True, eq=False)
class If:
    """Run `then` if the value named `condition` is true, and else `otherwise`. Every block must have the same."""

    condition: str
    then: Sequence[Phase] = ()
    otherwise: Sequence[Phase] = ()


Step: TypeAlias = Run | Start | Finish | AllReduce | Rename
Phase: TypeAlias = Step | Repeat | If


@dataclass(frozen=True, eq=False)
class Program:
    """Phases that turn immutable blocks into immutable blocks. Nothing else outlives a program.

    `inputs` has a value for each block, or None where a block has none; arrays arrive on the block's device.
    `outputs` stay on the workers and `scalars` come back. `watch` names scalars to show as progress.
    A value is freed after the last top-level phase that mentions it. `transport` overrides a gang's default.
    A `brief` program takes less time than a trip to a worker, so a caller that holds its inputs may run it itself.
    If the blocks are those of a `distribution` and exchange their faces, a gang keeps the largest faces inside hosts.
    """

    name: str
    blocks: int
    phases: Sequence[Phase]
    inputs: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    outputs: Sequence[str] = ()
    scalars: Sequence[str] = ()
    watch: Sequence[str] = ()
    transport: str | None = None
    brief: bool = False
    distribution: Distribution | None = None

    @property
    def loops(self) -> bool:
        return any(isinstance(phase, Repeat) for phase in flatten(self.phases))


@dataclass(frozen=True)
class Outcome:
    """What a program gave: for each name, a value from each block. `seconds` is the time under each label."""

    outputs: Mapping[str, tuple[Any, ...]]
    scalars: Mapping[str, tuple[Any, ...]]
    paused: bool = False
    seconds: Mapping[str, float] = field(default_factory=dict)


def flatten(phases: Iterable[Phase]) -> Iterator[Phase]:
    """Every phase once, those inside loops and branches too."""
    for phase in phases:
        yield phase
        if isinstance(phase, Repeat):
            yield from flatten(phase.body)
        elif isinstance(phase, If):
            yield from flatten((*phase.then, *phase.otherwise))


def mentioned(phase: Phase) -> set[str]:
    """The names that a phase reads or writes."""
    match phase:
        case Run():
            return phase.writes.union(phase.needs)
        case Start(exchange) | Finish(exchange):
            return exchange.source_names | exchange.target_names
        case AllReduce(name):
            return {name}
        case Rename(new_names):
            return {*new_names, *new_names.values()}
        case Repeat(body, until):
            return set([until] if until else []).union(*map(mentioned, body))
        case If(condition, then, otherwise):
            return {condition}.union(*map(mentioned, (*then, *otherwise)))


def written_in_place(phases: Sequence[Phase], later: Iterable[str] = ()) -> set[str]:
    """The names whose values may be written into, under that name or another, here or under a `later` name."""
    names = set(later)
    renamed: list[tuple[str, str]] = []
    for phase in flatten(phases):
        match phase:
            case Run():
                names.update(phase.updates)
            case Finish(exchange):
                names.update(exchange.target_names)
            case AllReduce(name):
                names.add(name)
            case Rename(new_names):
                renamed += new_names.items()
    while earlier := {old for old, new in renamed if new in names} - names:
        names |= earlier
    return names
