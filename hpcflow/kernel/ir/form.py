"""The typed SSA form that tracing records and the back ends translate.

A form is what one thread does. Threads come in `groups` (a GPU's blocks) of `slots` rows of `lanes`. On a CPU
the lanes of a row are one vector, in lockstep.

    op                              arguments                attr
    const                                                    the number
    param, scratch                                           position; byte offset (both are buffers, or a scalar param)
    group, slot, lane
    add sub mul div rem             a, b                     integer div and rem truncate, as in C
    and or xor shl shr              a, b
    lt le eq ne                     a, b
    neg abs sqrt floor ceil rint    a
    fma, select                     a, b, c
    cast, bitcast                   a
    call                            one or two reals         a function of the C library
    load                            buffer, index            Access; with a count above 1, `item` picks one value
    store                           buffer, index, values    Access
    prefetch                        buffer, index            Access
    atomic                          buffer, index, value     adds, and gives the old value
    pick                            index, buffers           one of the buffers
    permute                         value, source lane
    uniform                         a value that all lanes share
    opaque                          an index that all lanes share, hidden from a CPU's optimiser
    var, get, set                   initial; var; var, value
    if                              condition                with `body` and `other`
    for                             start, stop, step > 0    with `body`; the op is the counter
    while                           condition                computed by `other`, before each `body`
    sync                                                     "lanes" or "group"
    pause
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Type = np.dtype[Any]

BOOL, I32, I64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
F16, F32, F64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)


@dataclass(slots=True, eq=False)
class Instruction:
    name: str
    type: Type
    args: tuple[Instruction, ...] = ()
    attr: Any = None
    body: Sequence[Instruction] = ()
    other: Sequence[Instruction] = ()


class Access(NamedTuple):
    """`length` adjacent elements at index + `offset`, aligned as a whole. `stream` bypasses the cache."""

    offset: int
    length: int = 1
    stream: bool = False


class Parameter(NamedTuple):
    type: Type
    is_buffer: bool


@dataclass(eq=False)
class Form:
    name: str
    slots: int
    lanes: int
    parameters: list[Parameter] = field(default_factory=list)
    body: list[Instruction] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    streamed: set[int] = field(default_factory=set)
    scratch_bytes: int = 0
    flush_denormals: bool = False
    registers: int = 0


def walk(ops: Sequence[Instruction]) -> Iterator[Instruction]:
    for op in ops:
        yield op
        yield from walk(op.other)
        yield from walk(op.body)
