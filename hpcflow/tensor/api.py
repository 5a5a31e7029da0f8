"""Contraction, wherever the operands are."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.kernel import Array, get_device, to_host
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program import Job, Survey, gather, job, run
from hpcflow.program.inline import local_device
from hpcflow.tensor.layout import Layout
from hpcflow.tensor.machine import Machine
from hpcflow.tensor.operands import SMALL_BYTES, Stored, is_lazy, is_on_disk, locate, operand_of
from hpcflow.tensor.planner import Wishes
from hpcflow.tensor.plans import Plan, core_seconds, machine_for, resident
from hpcflow.tensor.semiring import Semiring, semiring_of
from hpcflow.tensor.spec import Step, from_sublists, parse, steps_of
from hpcflow.tensor.views import tiles

_LARGEST_SLAB = 2**29

SemiringLike = str | Semiring | Mapping[str, Any]


def _steps(
    spec: str,
    operands: Sequence[Any],
    into: Any,
    semiring: SemiringLike = "plus-times",
    alpha: Any = None,
    beta: Any = None,
    dtype: DTypeLike | None = None,
    optimize: Any = "auto",
) -> tuple[Step, ...]:
    def number(name: str, value: Any) -> Any:
        if value is not None and (np.ndim(value) or np.asarray(value).dtype.kind not in "biufc"):
            raise InputError(f"{name} must be a number, but it is {value!r:.60}")
        return value[()] if isinstance(value, np.ndarray) else value

    if isinstance(optimize, list):
        optimize = tuple(tuple(step) for step in optimize if step != "einsum_path")
    return steps_of(
        spec,
        tuple((tuple(map(int, x.shape)), x.dtype) for x in operands),
        semiring_of(semiring),
        number("alpha", alpha),
        number("beta", beta),
        None if into is None else (tuple(into.shape), into.dtype),
        None if dtype is None else np.dtype(dtype),
        "auto" if isinstance(optimize, bool) else optimize,
    )


def contract(
    spec: Any,
    /,
    *operands: Any,
    semiring: SemiringLike = "plus-times",
    alpha: Any = None,
    beta: Any = None,
    into: Any = None,
    dtype: DTypeLike | None = None,
    optimize: Any = "auto",
    out: Any = None,
) -> Any:
    """alpha * einsum(spec, *operands) + beta * into, in a semiring. No operand changes, nor does `into`.

    The work is done where the operands are. NumPy or CuPy arrays give such an array, computed in this process. Any
    Dask array gives a lazy one. Any `Field` gives a `Field`, computed on the current cluster. Zarr and HDF5 arrays
    are read a panel at a time by the cluster's workers, and give a NumPy array. `out`, which may be a Zarr or HDF5
    array larger than memory, receives the result and is returned.
    """
    if not isinstance(spec, str):
        spec, operands = from_sublists((spec, *operands))
    given, addend = list(map(operand_of, operands)), None if into is None else operand_of(into)
    options = {"semiring": semiring, "alpha": alpha, "beta": beta, "dtype": dtype, "optimize": optimize}
    steps, everything = _steps(spec, given, addend, **options), [*given, *[addend] * (into is not None)]
    if out is not None:
        _check_out(out, steps[-1], operands)
    if all(map(is_array, everything)) and not is_on_disk(out):
        result = _here(steps, everything)
    elif any(map(is_lazy, everything)) or (out is not None and any(isinstance(x, Field) for x in everything)):
        result = _lazily(steps, everything)
    elif out is not None:
        return _by_slabs(spec, given, addend, options, out)
    else:
        result = run(lambda: _on_cluster(steps, everything), name="contract")
        result = result if any(isinstance(x, Field) for x in everything) else np.array(result)
    if out is not None:
        return _write(result, out)
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def _check_out(out: Any, last: Step, operands: Sequence[Any]) -> None:
    shape, dtype = last.product.shape, last.product.dtype
    if not (is_array(out) or is_on_disk(out)) or out.shape != shape or not np.can_cast(dtype, out.dtype, "same_kind"):
        raise InputError(f"`out` must be a NumPy, CuPy, Zarr or HDF5 array of shape {list(shape)} that holds {dtype}")
    if is_on_disk(out) and any(type(x) is type(out) and x == out for x in operands):
        raise InputError("`out` is also an operand, which would be overwritten while it is read: write to a new array")


def _here(steps: Sequence[Step], operands: Sequence[Array]) -> Array:
    device, values = get_device("gpu") if any(map(on_gpu, operands)) else None, dict(enumerate(operands))
    if device:
        values = {k: x if on_gpu(x) else device.asarray(x) for k, x in values.items()}
    elif (device := local_device()).kind == "gpu":
        device = get_device("cpu")
    for step in steps:
        if not step.accumulate:
            values[step.result] = device.xp.empty(step.product.shape, step.product.dtype)
        step.product.apply(device, values[step.result], [values.pop(k) for k in step.operands], not step.accumulate)
    return values[steps[-1].result]


def _lazily(steps: Sequence[Step], operands: Sequence[Any]) -> Any:
    import dask.array as da

    from hpcflow.tensor.lazy import lazy_product, lazy_sum

    def chunked(x: Any) -> Any:
        if isinstance(x, Stored):
            return da.from_array(
                x,
                da.core.normalize_chunks("auto", x.shape, dtype=x.dtype, previous_chunks=x.chunk),
                name=False,
                fancy=False,
                meta=np.empty(0, x.dtype),
            )
        return x.to_dask() if isinstance(x, Field) else x if is_lazy(x) else da.from_array(x, asarray=False)

    values, machine = dict(enumerate(map(chunked, operands))), _lazy_machine()
    for step in steps:
        made = lazy_product(step.product, [values.pop(k) for k in step.operands], machine)
        values[step.result] = lazy_sum(step.product, values[step.result], made) if step.accumulate else made
    return values[steps[-1].result]


def _lazy_machine() -> Machine:
    """Building a graph must not wait for workers, so this only counts the threads that are there."""
    from dask.system import CPU_COUNT

    if "distributed" in sys.modules:
        from hpcflow.program.driver import current_client

        if (client := current_client()) and not client.asynchronous:
            threads = client.nthreads()
            return Machine(max(sum(threads.values()), 2 - len(threads)), _LARGEST_SLAB * 4, one_host=len(threads) == 1)
    return Machine(CPU_COUNT, _LARGEST_SLAB * 4)


def _write(result: Any, out: Any) -> Any:
    """From this process, as HDF5 allows one writer and Zarr one for each chunk."""
    if is_lazy(result):
        import dask.array as da

        parts = list(zip(da.core.slices_from_chunks(result.chunks), result.to_delayed().ravel(), strict=True))
        for start in range(0, len(parts), count := 2 * _lazy_machine().workers):
            regions, blocks = zip(*parts[start : start + count], strict=True)
            for region, block in zip(regions, da.compute(*blocks), strict=True):
                out[region] = _for(out, block)
    else:
        out[...] = _for(out, result)
    return out


def _for(out: Any, array: Array) -> Array:
    return get_device("gpu").asarray(array) if on_gpu(out) else to_host(array)


def _by_slabs(spec: str, operands: Sequence[Any], into: Any, options: dict[str, Any], out: Any) -> Any:
    """The result is cut into slabs that the workers can hold, and each slab is a contraction of its own."""
    inputs, output = parse(spec, [len(x.shape) for x in operands])
    machine, sizes = run(_surveyed, name="contract"), dict(zip(output, out.shape, strict=True))
    limit = (
        min(machine.memory // 3, _LARGEST_SLAB)
        * machine.workers
        // _steps(spec, operands, into, **options)[-1].product.dtype.itemsize
    )
    widths, units = (
        {i: max(n, 1) for i, n in sizes.items()},
        dict(zip(output, getattr(out, "chunks", None) or [1] * len(output), strict=True)),
    )
    while math.prod(widths.values()) > limit:
        index = max(widths, key=lambda i: (widths[i] > units[i], widths[i]))
        unit = units[index] if widths[index] > units[index] else 1
        widths[index] = -(-widths[index] // (2 * unit)) * unit

    for box in tiles(sizes, widths):

        def window(x: Any, term: Sequence[str], box: Any = box) -> Any:
            region = tuple(box[i] if sizes.get(i) == n else slice(None) for i, n in zip(term, x.shape, strict=True))
            return x.within(region) if isinstance(x, Stored) else x[(*region, ...)]

        parts, addend = list(map(window, operands, inputs)), None if into is None else window(into, output)
        steps = _steps(spec, parts, addend, **options)
        slab = run(lambda: _on_cluster(steps, [*parts, *[addend] * (into is not None)]), name="contract")  # noqa: B023
        for number, block in enumerate(slab.blocks):
            spans = zip(box.values(), slab.distribution.region(number), strict=True)
            region = tuple(slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in spans)
            out[region] = _for(out, block.result() if hasattr(block, "result") else block)
        del slab, block
    return out


def _surveyed() -> Job[Machine]:
    return Machine.of((yield Survey()))


def _on_cluster(steps: Sequence[Step], operands: Sequence[Any]) -> Job[Field]:
    machine = yield from machine_for(core_seconds(steps, operands))
    placed = yield from locate(operands, machine.workers)
    return (yield from Plan.of(steps, [layout for layout, _ in placed], machine, Wishes()).job(placed))


@job
def contraction(spec: str, operands: Sequence[Any], into: Any = None, **options: Any) -> Job[Any]:
    """`contract` as a job, with the fastest lowering. It gives a `Field`, or a NumPy array if the result is small."""
    given, addend = list(map(operand_of, operands)), None if into is None else operand_of(into)
    result = yield from _on_cluster(_steps(spec, given, addend, **options), [*given, *[addend] * (into is not None)])
    return result if result.nbytes > SMALL_BYTES else (yield from gather.job(result))


def plan(
    spec: str,
    /,
    *operands: Any,
    into: Any = None,
    workers: int | None = None,
    memory: int | None = None,
    machine: Machine | None = None,
    grid: Mapping[str, int] | None = None,
    panels: Mapping[str, int] | None = None,
    stationary: str | None = None,
    layers: int | None = None,
    **options: Any,
) -> Plan:
    """Plan a contraction for the current cluster, or for `machine`. A tuple stands for an fp64 array of that shape.

    `workers` and `memory`, the bytes that each may use, override the machine's. The planner chooses whatever of these
    is not given: `grid`, the number of cells along each index; `panels`, the width of each loop from the outermost;
    the `stationary` operand, "A", "B" or "C"; and its number of `layers`. The other options are those of `contract`.
    """
    counts = [
        count
        for count in (workers, memory, layers, *(grid or {}).values(), *(panels or {}).values())
        if count is not None
    ]
    if not all(isinstance(count, int | np.integer) and count > 0 for count in counts) or stationary not in (
        None,
        *"ABC",
    ):
        raise InputError(
            "workers, memory, layers, grid and panels take positive integers, and stationary 'A', 'B' or 'C'"
        )
    if unknown := [index for index in (*(grid or ()), *(panels or ())) if index not in spec]:
        raise InputError(f"'{spec}' has no index {unknown[0]}, which the grid or the panels name")
    given = [x if isinstance(x, tuple) else resident(x) for x in (*operands, *[into] * (into is not None))]
    outlines = [np.broadcast_to(0.0, x) if isinstance(x, tuple) else x for x in given]
    steps = _steps(spec, outlines[: len(operands)], None if into is None else outlines[-1], **options)
    wishes = Wishes(*(None if x is None else tuple(x.items()) for x in (grid, panels)), stationary, layers)

    def start() -> Job[Plan]:
        found = machine or (yield from machine_for(math.inf if wishes != Wishes() else core_seconds(steps, outlines)))
        found = replace(found, workers=workers or found.workers, memory=memory or found.memory)
        placed = iter((yield from locate([x for x in given if not isinstance(x, tuple)], found.workers)))
        layouts = [
            Layout.whole("ideal", x, np.dtype(float)) if isinstance(x, tuple) else next(placed)[0] for x in given
        ]
        return Plan.of(steps, layouts, found, wishes)

    return run(start, name="plan")
