"""The stencil's kernels. On a CPU one launch works through a whole table of boxes; a GPU has a launch for each level.

They share these arguments:

- `buffers` has the buffer of each slot, and `origin` is the global index of a buffer's first cell;
- `clock` holds one number, the step at the start of the pass;
- `failures` receives, for each field, the first step in which it was not finite;
- `signals` has the sources' values by step, and `traces` receives the receivers';
- `tile` is the shape of the register tile.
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
from hpcflow.stencil.codegen.arithmetic import OPERATIONS
from hpcflow.stencil.codegen.register_tiles import BufferGeometry, TileReader, TileWriter
from hpcflow.stencil.frontend.expression_graph import Offset, Tape
from hpcflow.stencil.frontend.scheme import Scheme, Stage
from hpcflow.stencil.frontend.statements import REDUCTIONS
from hpcflow.stencil.schedule.work_table import AHEAD, BOX, DETAIL, KIND, SIGN, SLOT, STEP, BoxKind

ROW_PIECE = 4096
ROW_ALIGNMENT = 16

Series = tuple[Buffer, Value, Value] | None
"""Signals or traces: their values by step and column, the number of columns, and the step of the first row."""


def sweep(
    thread: Thread,
    buffers: Sequence[Buffer],
    table: Buffer,
    starts: Buffer,
    buffer_orders: Buffer,
    origin: Sequence[Value],
    clock: Buffer,
    failures: Buffer,
    signals: Series,
    traces: Series,
    *,
    scheme: Scheme,
    geometry: BufferGeometry,
    tile: Offset,
    prefetch_distance: int,
) -> None:
    """The CPU kernel: each thread works through its rows of the `table`, and has its own row of `failures`.

    `buffer_orders` says which buffer each slot holds in each step of the pass.
    """
    flush_denormals()
    team, lane, lanes = thread.index(), thread.inner.rank, thread.inner.size
    rank = len(tile)
    for row in _rows(table, loop(starts[team], starts[team + 1]), len(tile)):
        step, box = clock[0] + row[STEP], row[BOX:]
        for number, stage in enumerate(scheme.stages):
            with when((row[KIND] == BoxKind.UPDATE.value) & (row[DETAIL] == number)):
                order = buffer_orders.at(row[STEP] * len(buffers))
                slots = [pick(buffers, order[s]) if s in scheme.changing else b for s, b in enumerate(buffers)]
                writer = TileWriter(TileReader(geometry, slots, origin, step), stage, tile, box[:rank], box[rank:])
                ahead = (
                    writer.prefetch_layers(prefetch_distance)
                    if prefetch_distance
                    else [pick(buffers, row[SLOT]).at(row[AHEAD])]
                )
                _update_box(writer, thread.inner, ahead, failures.at(team * len(scheme.boundaries)))
        with when(row[KIND] == BoxKind.COPY.value):
            *lower, first = box[: len(tile)]
            *upper, end = box[len(tile) :]
            copy = _copier(buffers, row, geometry)
            with when(end - first == 1):
                for leading in _nested(lower, upper):
                    copy([*leading, first])
            with otherwise():
                for leading in _nested(lower, upper):
                    for column in loop(first + lane, end, lanes):
                        copy([*leading, column])
        _inject_or_record(buffers, row, step, signals, traces, geometry)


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
    geometry: BufferGeometry,
    tile: Offset,
) -> None:
    """The GPU kernel of a stage, with a register tile for each thread. The box takes `counts` thread blocks by axis."""
    flush_denormals()
    writer = TileWriter(
        TileReader(geometry, buffers, origin, clock[0] + step),
        stage,
        tile,
        box[: len(tile)],
        box[len(tile) :],
    )
    places = _unravel(thread.index(0).astype(np.uint32), counts)
    for level in range(1, min(len(tile), 2) + 1):
        places[-level] = places[-level] * thread.width(3 - level) + thread.index(3 - level)
    firsts = [*writer.lower[:-1], writer.lower[-1] & -ROW_ALIGNMENT]
    corner = [first + place * size for first, place, size in zip(firsts, places, tile, strict=True)]
    *leading, start = corner

    def check_finite(results: Sequence[Sequence[Value]]) -> None:
        for write, (first, *others) in zip(stage.writes, results, strict=True):
            _report(reduce(operator.mul, others, first - first), failures.at(write.field), writer.reader.step)

    with when(
        writer.is_whole(leading)
        & _all(map(operator.lt, corner, writer.upper))
        & (start >= writer.lower[-1])
        & (start + tile[-1] <= writer.upper[-1])
    ):
        check_finite(writer.update_whole(corner))
    with otherwise(), when(_all(map(operator.lt, corner, writer.upper))):
        check_finite(writer.update_part(corner))


def copy_boxes(
    thread: Thread, buffers: Sequence[Buffer], table: Buffer, count: Value, *, geometry: BufferGeometry
) -> None:
    """The GPU kernel that copies cells to their images beyond a mirrored or periodic edge."""
    flush_denormals()
    rank = len(geometry.strides)
    for row in _rows(table, loop(count), rank):
        box, copy = row[BOX:], _copier(buffers, row, geometry)
        lengths = list(map(operator.sub, box[rank:], box))
        for cell in thread.partition(reduce(operator.mul, lengths)):
            copy(list(map(operator.add, box, _unravel(cell, lengths))))


def inject_and_record(
    thread: Thread,
    buffers: Sequence[Buffer],
    table: Buffer,
    count: Value,
    clock: Buffer,
    signals: Series,
    traces: Series,
    *,
    geometry: BufferGeometry,
) -> None:
    """The GPU kernel that adds the sources' signals to their cells, and records the receivers' cells."""
    flush_denormals()
    for row in _rows(table, thread.partition(count), len(geometry.strides)):
        _inject_or_record(buffers, row, clock[0] + row[STEP], signals, traces, geometry)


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
    geometry: BufferGeometry,
) -> None:
    """Each group of threads writes a row of `partials`. The box and the number of groups fix the order of the sums."""
    flush_denormals()
    rank, team = len(geometry.strides), thread.inner
    reader, totals = TileReader(geometry, buffers, origin, clock[0]), [Var(REDUCTIONS[kind][1]) for kind in kinds]
    combiners = [OPERATIONS[REDUCTIONS[kind][0]] for kind in kinds]
    *leading, length = map(operator.sub, box[rank:], box)
    counts = [*leading, (length + (ROW_PIECE - 1)) // ROW_PIECE]
    for piece in thread.tiles(reduce(operator.mul, counts)):
        *places, part = _unravel(piece, counts)
        row, start = list(map(operator.add, box, places)), box[rank - 1] + part * ROW_PIECE
        for column in loop(start + team.rank, functions.minimum(start + ROW_PIECE, box[-1]), team.size):
            values = reader.evaluate(tape, (1,) * rank, [*row, column])
            for total, combine, place in zip(totals, combiners, tape.results, strict=True):
                total.set(combine(total, values[place, (0,) * rank].astype(np.float64)))
    for number, (total, combine) in enumerate(zip(totals, combiners, strict=True)):
        partials[thread.index() * len(kinds) + number] = thread.reduce(total, combine)


def _update_box(writer: TileWriter, vector: Thread, ahead: Sequence[Buffer], failures: Buffer) -> None:
    """Update the writer's box on a CPU, and meanwhile prefetch the same box of each buffer in `ahead`.

    To notice NaN and infinity cheaply, the results are multiplied in pairs and summed, at half an operation each. That
    sum is finite unless some result is huge or not finite, and only then are the results checked one by one.
    """
    reader, lane, lanes = writer.reader, vector.rank, vector.size
    (*lower, first), (*upper, end) = writer.lower, writer.upper
    total = Var(0.0, reader.geometry.dtype)

    def check_finite(results: Sequence[Sequence[Value]]) -> None:
        values = [value for written in results for value in written]
        for a, b in zip(values[::2], values[1::2] + values[-1:], strict=False):
            total.set(fma(a, b, total))

    for leading in _nested(lower, upper, writer.tile):
        known, start = reader.evaluate(writer.stage.tape, writer.tile, leading), Var(first & -lanes)
        last_whole = select(writer.is_whole(leading), end - lanes, -1)
        for _ in loop_while(partial(operator.lt, start, end)):
            with when((start >= first) & (start <= last_whole)):
                for column in loop(start.get(), last_whole + 1, lanes):
                    for buffer in ahead:
                        buffer.prefetch(reader.geometry.position([*leading, column]))
                    check_finite(writer.update_whole([*leading, column + lane], known))
                start.set(end & -lanes)
            with otherwise():
                check_finite(writer.update_part([*leading, start.get()], vector, known))
                start += lanes
    with when(vector.reduce(total - total) != 0):
        for write in writer.stage.writes:
            zeros = Var(0.0, reader.geometry.dtype)
            for leading in _nested(lower, upper):
                for column in loop(first + lane, end, lanes):
                    zeros += 0 * reader.buffers[write.slot][reader.geometry.position([*leading, column])]
            _report(vector.reduce(zeros), failures.at(write.field), reader.step)


def _report(zero: Value, failure: Buffer, step: Value) -> None:
    """Note the step in `failure` if `zero`, which is 0 times some results, is NaN: one of them was not finite."""
    with when(zero != 0):
        failure[0] = functions.minimum(failure[0], step)


def _all(conditions: Iterable[Value]) -> Value:
    return reduce(operator.and_, conditions)


def _rows(table: Buffer, numbers: Iterator[Value], rank: int) -> Iterator[list[Value]]:
    for number in numbers:
        row = table.at(number * (BOX + 2 * rank))
        yield [row[column] for column in range(BOX + 2 * rank)]


def _nested(lower: Sequence[Value], upper: Sequence[Value], steps: Sequence[int] = ()) -> Iterator[list[Value]]:
    """Nested loops, one for each axis, which yield the indices."""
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


def _copier(
    buffers: Sequence[Buffer], row: Sequence[Value], geometry: BufferGeometry
) -> Callable[[Sequence[Value]], None]:
    buffer, sign = pick(buffers, row[SLOT]), row[SIGN].astype(geometry.dtype)

    def copy(cell: Sequence[Value]) -> None:
        place = geometry.position(cell)
        buffer[place + row[DETAIL]] = buffer[place] * sign

    return copy


def _inject_or_record(
    buffers: Sequence[Buffer],
    row: Sequence[Value],
    step: Value,
    signals: Series,
    traces: Series,
    geometry: BufferGeometry,
) -> None:
    for kind, series in ((BoxKind.INJECT, signals), (BoxKind.RECORD, traces)):
        if series:
            with when(row[KIND] == kind.value):
                values, columns, first = series
                buffer, place = pick(buffers, row[SLOT]), geometry.position(row[BOX:])
                entry = (step - first) * columns + row[DETAIL]
                if kind == BoxKind.INJECT:
                    buffer[place] += values[entry]
                else:
                    values[entry] = buffer[place]
