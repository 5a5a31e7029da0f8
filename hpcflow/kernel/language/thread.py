"""A thread's view of its hierarchy: the first argument of every kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel.functions import minimum
from hpcflow.kernel.ir.form import BOOL, I32, I64, Instruction
from hpcflow.kernel.ir.hardware_mapping import HardwareMapping, MappedLevel
from hpcflow.kernel.ir.recorder import TraceError, current_form, emit
from hpcflow.kernel.ir.values import Operand, Value, as_index, as_value, constant
from hpcflow.kernel.language.buffers import Buffer
from hpcflow.kernel.language.statements import loop, loop_while, when

BARRIER_BYTES = 64


@dataclass(frozen=True, eq=False)
class Thread:
    """One thread of a kernel. Ranks, sizes and levels count from its outermost level, which `inner` drops."""

    _mapping: HardwareMapping
    _ranks: tuple[Value, ...]
    _widths: tuple[Value | int, ...]
    _storage: tuple[tuple[Instruction, Value | int], ...]
    _lockstep: bool
    _first: int = 0

    @classmethod
    def begin(cls, mapping: HardwareMapping, outer: Value, scratch: Instruction, lockstep: bool) -> Thread:
        """The thread at the start of a kernel. `scratch` holds the barrier's counter, then the outer levels' memory."""
        group, slot, lane = (
            Value(emit(name, I64)) if width != 1 else constant(0, I64)
            for name, width in (("group", 0), ("slot", mapping.slots), ("lane", mapping.lanes))
        )
        if (innermost := mapping.levels[-1].width) not in (0, mapping.lanes):
            slot, lane = lane // innermost, lane % innermost
        rank = {"device": constant(0, I64), "groups": group, "slots": slot, "lanes": lane}
        rank["flat"] = group * mapping.lanes + lane
        form, offset, rows = current_form(), BARRIER_BYTES, 1
        storage: list[tuple[Instruction, Value | int]] = []
        for level, size in zip(mapping.levels, mapping.global_memory(), strict=True):
            if level.role in ("slots", "lanes"):
                size = -(-level.memory // 16) * 16
                storage.append((Instruction("scratch", BOOL, attr=form.scratch_bytes), slot * size if rows > 1 else 0))
                form.scratch_bytes += size * rows
                rows = level.width
            else:
                storage.append((scratch, offset))
                offset += size
        ranks = tuple(rank[level.role] for level in mapping.levels)
        return cls(mapping, ranks, tuple(level.width or outer for level in mapping.levels), tuple(storage), lockstep)

    @property
    def depth(self) -> int:
        return len(self._ranks) - self._first

    @property
    def inner(self) -> Thread:
        self._level(1)
        return replace(self, _first=self._first + 1)

    @property
    def innermost(self) -> Thread:
        return replace(self, _first=len(self._ranks) - 1)

    @property
    def rank(self) -> Value:
        """This thread's number among `size`."""
        return self._rank(self.depth)

    @property
    def size(self) -> Value | int:
        """The number of threads: a Python integer, unless it includes the outer width."""
        return self._size(self.depth)

    def index(self, level: int = 0) -> Value:
        """The number of this thread's member of a level, among `width(level)`."""
        self._level(level)
        return self._ranks[self._first + level]

    def width(self, level: int = 0) -> Value | int:
        self._level(level)
        return self._widths[self._first + level]

    def partition(self, start: Operand, stop: Operand | None = None) -> Iterator[Value]:
        """`for i in thread.partition(n)` gives each index of the range to one thread, in the device's best pattern."""
        low, high = (as_index(0), as_index(start)) if stop is None else (as_index(start), as_index(stop))
        if not self._lockstep or self.depth == 1:
            return loop(low + self.rank, high, self.size)
        lanes, rows = self._widths[-1], self._size(self.depth - 1)
        share = (high - low + rows * lanes - 1) // (rows * lanes) * lanes
        first = low + self._rank(self.depth - 1) * share
        return loop(first + self._ranks[-1], minimum(first + share, high), lanes)

    def tiles(self, count: Operand) -> Iterator[Value]:
        """Gives each index below `count` to all the threads of one innermost level, to work on together."""
        row, rows = self._rank(self.depth - 1), self._size(self.depth - 1)
        if not self._lockstep:
            return loop(row, count, rows)
        return loop(row * count // rows, (row + 1) * count // rows)

    def sync(self, level: int = 0) -> None:
        """Wait for all the threads of a `con` level, and see what they stored. All of them must get here."""
        found = self._level(level)
        if not found.synchronizable:
            raise TraceError(f"level {self._first + level} is a par level, whose threads cannot sync: make it con")
        if found.role in ("slots", "lanes"):
            emit("sync", attr="lanes" if found.role == "lanes" else "group")
        elif not self._mapping.cooperative:
            emit("sync", attr="group")
        else:
            self._sync_groups()

    def storage(self, level: int = 0, dtype: DTypeLike = np.float64) -> Buffer:
        """The `mem` that the threads of a level share, not initialised."""
        if not self._level(level).memory:
            raise TraceError(f"level {self._first + level} has no scratch memory: give it mem(bytes)")
        owner, offset = self._storage[self._first + level]
        return _typed(owner, np.dtype(dtype)).at(offset // np.dtype(dtype).itemsize)

    def permute(self, value: Operand, source: Operand) -> Value:
        """`value` as thread `source` of the innermost level has it. All that level's threads must get here."""
        width, moved = self._lanes(), as_value(value)
        lane = as_index(source) + (self._ranks[-2] * width if width != self._mapping.lanes else 0)
        return Value(emit("permute", moved.dtype, moved.op, lane.astype(I32).op)) if width > 1 else moved

    def broadcast(self, value: Operand, source: int) -> Value:
        """As `permute` from one fixed thread. A CPU then knows that all lanes agree, and holds the value only once."""
        moved = self.permute(value, source)
        return Value(emit("uniform", moved.dtype, moved.op)) if self._lanes() == self._mapping.lanes else moved

    def reduce(self, value: Operand, combine: Callable[[Value, Value], Value] = operator.add, width: int = 0) -> Value:
        """Combine a value over the innermost level, in a fixed order, and give all its threads the result.

        With a `width`, each run of that many threads has a result of its own.
        """
        width, total = width or self._lanes(), as_value(value)
        if self._lanes() % width:
            raise TraceError(f"{self._lanes()} threads do not divide into runs of {width}")
        if width.bit_count() > 1:
            first = self._ranks[-1] // width * width
            total = reduce(combine, (self.permute(total, first + lane) for lane in range(width)))
        else:
            for bit in reversed(range(width.bit_length() - 1)):
                total = combine(total, self.permute(total, self._ranks[-1] ^ (1 << bit)))
        return Value(emit("uniform", total.dtype, total.op)) if width == self._mapping.lanes else total

    def _lanes(self) -> int:
        level = self._mapping.levels[-1]
        if level.role != "lanes" or not level.synchronizable:
            raise TraceError("threads can exchange values only in an innermost con level")
        return level.width

    def _level(self, level: int) -> MappedLevel:
        if not 0 <= level < self.depth:
            raise TraceError(f"this thread has levels 0 to {self.depth - 1}, and no level {level}")
        return self._mapping.levels[self._first + level]

    def _size(self, levels: int) -> Value | int:
        return reduce(operator.mul, self._widths[self._first : self._first + levels], 1)

    def _rank(self, levels: int) -> Value:
        rank = constant(0, I64)
        for level in range(levels):
            rank = rank * self.width(level) + self.index(level) if level else self.index(0)
        return rank

    def _sync_groups(self) -> None:
        """A barrier over all groups. Each adds one to a counter, and waits for the next multiple of their number."""
        if self._mapping.per_group > 1 or (self._lockstep and self._mapping.slots > 1):
            raise TraceError(
                "to sync across blocks, give the hierarchy a level for blocks and make any middle level con"
            )
        outer = [level.role for level in self._mapping.levels].index("groups")
        counter, groups = _typed(self._storage[outer][0], I64), self._widths[outer]
        emit("sync", attr="group")
        with when(reduce(operator.add, self._ranks[outer + 1 :], constant(0, I64)) == 0):
            goal = (counter.atomic_add(0, 1) // groups + 1) * groups
            for _ in loop_while(lambda: counter.atomic_add(0, 0) < goal):
                emit("pause")
        emit("sync", attr="group")


def _typed(owner: Instruction, dtype: np.dtype[np.generic]) -> Buffer:
    return Buffer(Instruction(owner.name, np.zeros((), dtype).real.dtype, attr=owner.attr), dtype.kind == "c")
