"""The kernels. A CPU thread works through its part of a table in one launch, and a GPU has a launch for each level.

They share these arguments: the `buffers` by slot; the `clock`, whose one number is the step at the start of the
pass; `failures`, with the first step in which each field was not finite; and `signals` and `traces`, by step.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce

import numpy as np

from hpcflow.kernel import (
    Buffer,
    Thread,
    Value,
    Var,
    flush_denormals,
    fma,
    functions,
    loop,
    loop_while,
    otherwise,
    pick,
    select,
    when,
)
from hpcflow.stencil.codegen.register_tiles import Geometry, Reader, Writer
from hpcflow.stencil.frontend.expression_graph import Offset, Tape
from hpcflow.stencil.frontend.scheme import Scheme, Stage
from hpcflow.stencil.schedule.work_table import AHEAD, BOX, DETAIL, SIGN, SLOT, STEP, TASK, Task

COMBINE: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, 0.0),
    "mean": (operator.add, 0.0),
    "max": (functions.maximum, -np.inf),
    "min": (functions.minimum, np.inf),
}
ROW_PIECE = 4096
ROW_ALIGNMENT = 16

Series = tuple[Buffer, Value, Value] | None
"""Values by step and column, the number of columns, and the first step."""


def sweep(
    thread: Thread,
    buffers: Sequence[Buffer],
    table: Buffer,
    starts: Buffer,
    frames: Buffer,
    origin: Sequence[Value],
    clock: Buffer,
    failures: Buffer,
    signals: Series,
    traces: Series,
    *,
    scheme: Scheme,
    geometry: Geometry,
    brick: Offset,
    lead: int,
) -> None:
    """`frames` says which buffer each slot has in each step. Each thread has its own row of `failures`."""
    flush_denormals()
    team, lane, lanes = thread.index(), thread.inner.rank, thread.inner.size
    rank = len(brick)
    for row in _rows(table, loop(starts[team], starts[team + 1]), len(brick)):
        step, box = clock[0] + row[STEP], row[BOX:]
        for number, stage in enumerate(scheme.stages):
            with when((row[TASK] == Task.UPDATE.value) & (row[DETAIL] == number)):
                frame = frames.at(row[STEP] * len(buffers))
                slots = [pick(buffers, frame[s]) if s in scheme.changing else b for s, b in enumerate(buffers)]
                writer = Writer(Reader(geometry, slots, origin, step), stage, brick, box[:rank], box[rank:])
                ahead = writer.fronts(lead) if lead else [pick(buffers, row[SLOT]).at(row[AHEAD])]
                _update_box(writer, thread.inner, ahead, failures.at(team * len(scheme.boundaries)))
        with when(row[TASK] == Task.COPY.value):
            *lower, first = box[: len(brick)]
            *upper, end = box[len(brick) :]
            copy = _copier(buffers, row, geometry)
            with when(end - first == 1):
                for leading in _nested(lower, upper):
                    copy([*leading, first])
            with otherwise():
                for leading in _nested(lower, upper):
                    for column in loop(first + lane, end, lanes):
                        copy([*leading, column])
        _touch_cell(buffers, row, step, signals, traces, geometry)


def update(
    thread: Thread,
    buffers: Sequence[Buffer],
    box: Sequence[Value],
    counts: Sequence[Value],
    step: Value,
    origin: Sequence[Value],
    clock: Buffer,
    failures: Buffer,
    *,
    stage: Stage,
    geometry: Geometry,
    brick: Offset,
) -> None:
    """A brick for each thread. The box takes `counts` blocks of threads along each axis."""
    flush_denormals()
    writer = Writer(
        Reader(geometry, buffers, origin, clock[0] + step), stage, brick, box[: len(brick)], box[len(brick) :]
    )
    places = _unravel(thread.index(0).astype(np.uint32), counts)
    for level in range(1, min(len(brick), 2) + 1):
        places[-level] = places[-level] * thread.width(3 - level) + thread.index(3 - level)
    firsts = [*writer.lower[:-1], writer.lower[-1] & -ROW_ALIGNMENT]
    corner = [first + place * size for first, place, size in zip(firsts, places, brick, strict=True)]
    *leading, start = corner

    def watch(results: Sequence[Sequence[Value]]) -> None:
        for write, (first, *others) in zip(stage.writes, results, strict=True):
            _report(reduce(operator.mul, others, first - first), failures.at(write.field), writer.reader.step)

    with when(
        writer.is_whole(leading)
        & _all(map(operator.lt, corner, writer.upper))
        & (start >= writer.lower[-1])
        & (start + brick[-1] <= writer.upper[-1])
    ):
        watch(writer.whole(corner))
    with otherwise(), when(_all(map(operator.lt, corner, writer.upper))):
        watch(writer.part(corner))


def copy_boxes(thread: Thread, buffers: Sequence[Buffer], table: Buffer, count: Value, *, geometry: Geometry) -> None:
    flush_denormals()
    rank = len(geometry.strides)
    for row in _rows(table, loop(count), rank):
        box, copy = row[BOX:], _copier(buffers, row, geometry)
        lengths = list(map(operator.sub, box[rank:], box))
        for cell in thread.partition(reduce(operator.mul, lengths)):
            copy(list(map(operator.add, box, _unravel(cell, lengths))))


def touch_cells(
    thread: Thread,
    buffers: Sequence[Buffer],
    table: Buffer,
    count: Value,
    clock: Buffer,
    signals: Series,
    traces: Series,
    *,
    geometry: Geometry,
) -> None:
    flush_denormals()
    for row in _rows(table, thread.partition(count), len(geometry.strides)):
        _touch_cell(buffers, row, clock[0] + row[STEP], signals, traces, geometry)


def reduce_box(
    thread: Thread,
    partials: Buffer,
    buffers: Sequence[Buffer],
    box: Sequence[Value],
    origin: Sequence[Value],
    clock: Buffer,
    *,
    tape: Tape,
    kinds: tuple[str, ...],
    geometry: Geometry,
) -> None:
    """A row of `partials` from each group of threads, in an order that the box and their number fix."""
    flush_denormals()
    rank, team = len(geometry.strides), thread.inner
    reader, totals = Reader(geometry, buffers, origin, clock[0]), [Var(COMBINE[kind][1]) for kind in kinds]
    *leading, length = map(operator.sub, box[rank:], box)
    counts = [*leading, (length + (ROW_PIECE - 1)) // ROW_PIECE]
    for piece in thread.tiles(reduce(operator.mul, counts)):
        *places, part = _unravel(piece, counts)
        row, start = list(map(operator.add, box, places)), box[rank - 1] + part * ROW_PIECE
        for column in loop(start + team.rank, functions.minimum(start + ROW_PIECE, box[-1]), team.size):
            values = reader.evaluate(tape, (1,) * rank, [*row, column])
            for total, kind, place in zip(totals, kinds, tape.results, strict=True):
                total.set(COMBINE[kind][0](total, values[place, (0,) * rank].astype(np.float64)))
    for number, (total, kind) in enumerate(zip(totals, kinds, strict=True)):
        partials[thread.index() * len(kinds) + number] = thread.reduce(total, COMBINE[kind][0])


def _update_box(writer: Writer, vector: Thread, ahead: Sequence[Buffer], failures: Buffer) -> None:
    """Meanwhile fetch the same box of each of `ahead`.

    A sum of products of the results costs half an operation for each, and is finite unless some are huge or worse.
    Only if it is not are they looked at one by one.
    """
    reader, lane, lanes = writer.reader, vector.rank, vector.size
    (*lower, first), (*upper, end) = writer.lower, writer.upper
    total = Var(0.0, reader.geometry.dtype)

    def watch(results: Sequence[Sequence[Value]]) -> None:
        values = [value for written in results for value in written]
        for a, b in zip(values[::2], values[1::2] + values[-1:], strict=False):
            total.set(fma(a, b, total))

    for leading in _nested(lower, upper, writer.brick):
        known, start = reader.evaluate(writer.stage.tape, writer.brick, leading), Var(first & -lanes)
        last_whole = select(writer.is_whole(leading), end - lanes, -1)
        for _ in loop_while(partial(operator.lt, start, end)):
            with when((start >= first) & (start <= last_whole)):
                for column in loop(start.get(), last_whole + 1, lanes):
                    for buffer in ahead:
                        buffer.prefetch(reader.geometry.position([*leading, column]))
                    watch(writer.whole([*leading, column + lane], known))
                start.set(end & -lanes)
            with otherwise():
                watch(writer.part([*leading, start.get()], vector, known))
                start += lanes
    with when(vector.reduce(total - total) != 0):
        for write in writer.stage.writes:
            zeros = Var(0.0, reader.geometry.dtype)
            for leading in _nested(lower, upper):
                for column in loop(first + lane, end, lanes):
                    zeros += 0 * reader.buffers[write.slot][reader.geometry.position([*leading, column])]
            _report(vector.reduce(zeros), failures.at(write.field), reader.step)


def _report(zero: Value, failure: Buffer, step: Value) -> None:
    """`zero` is 0 times some results, and so NaN unless they are all finite."""
    with when(zero != 0):
        failure[0] = functions.minimum(failure[0], step)


def _all(conditions: Iterable[Value]) -> Value:
    return reduce(operator.and_, conditions)


def _rows(table: Buffer, numbers: Iterator[Value], rank: int) -> Iterator[list[Value]]:
    for number in numbers:
        row = table.at(number * (BOX + 2 * rank))
        yield [row[column] for column in range(BOX + 2 * rank)]


def _nested(lower: Sequence[Value], upper: Sequence[Value], steps: Sequence[int] = ()) -> Iterator[list[Value]]:
    """A loop for each axis."""
    if not lower:
        yield []
        return
    for place in loop(lower[0], upper[0], steps[0] if steps else 1):
        for rest in _nested(lower[1:], upper[1:], steps[1:]):
            yield [place, *rest]


def _unravel(number: Value, counts: Sequence[Value]) -> list[Value]:
    places = []
    for count in counts[:0:-1]:
        whole = number // count.astype(number.dtype)
        places.append(number - whole * count.astype(number.dtype))
        number = whole
    return [place.astype(np.int64) for place in (number, *reversed(places))]


def _copier(buffers: Sequence[Buffer], row: Sequence[Value], geometry: Geometry) -> Callable[[Sequence[Value]], None]:
    buffer, sign = pick(buffers, row[SLOT]), row[SIGN].astype(geometry.dtype)

    def copy(cell: Sequence[Value]) -> None:
        place = geometry.position(cell)
        buffer[place + row[DETAIL]] = buffer[place] * sign

    return copy


def _touch_cell(
    buffers: Sequence[Buffer],
    row: Sequence[Value],
    step: Value,
    signals: Series,
    traces: Series,
    geometry: Geometry,
) -> None:
    for task, series in ((Task.INJECT, signals), (Task.RECORD, traces)):
        if series:
            with when(row[TASK] == task.value):
                values, columns, first = series
                buffer, place = pick(buffers, row[SLOT]), geometry.position(row[BOX:])
                entry = (step - first) * columns + row[DETAIL]
                if task == Task.INJECT:
                    buffer[place] += values[entry]
                else:
                    values[entry] = buffer[place]
