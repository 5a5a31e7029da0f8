"""The public functions `contract`, `contraction` and `plan`. They choose how to compute from where the operands are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.kernel import Array, get_device
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program import Job, gather, job, run
from hpcflow.program.driver.in_process import local_device
from hpcflow.tensor.einsum_spec import from_sublists
from hpcflow.tensor.execution.output_arrays import check_out, on_device_of, write_chunks, write_slabs
from hpcflow.tensor.execution.plans import Plan, computed_operand, machine_for, plan_and_run
from hpcflow.tensor.operands import SMALL_BYTES, is_lazy, is_on_disk, locate, operand_of
from hpcflow.tensor.planning.calibration import Machine, calibrate
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Constraints
from hpcflow.tensor.request import OPTIONS, Request, SemiringLike, check_keywords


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
    request = Request(spec, given, addend, semiring, alpha, beta, dtype, optimize)
    last, arrays = request.steps[-1].product, request.arrays
    if out is not None:
        check_out(out, last, [*operands, *[into] * is_lazy(into)])
    has_field = any(isinstance(x, Field) for x in arrays)
    if all(map(is_array, arrays)) and not is_on_disk(out):
        result = _contract_in_process(request)
        if out is None:
            return result if result.ndim or on_gpu(result) else result[()]
        out[...] = on_device_of(out, result)
    elif any(map(is_lazy, arrays)) or (has_field and out is not None):
        from hpcflow.tensor.execution.lazy import lazy_contraction, lazy_machine

        result = lazy_contraction(request.steps, arrays, machine := lazy_machine())
        if out is None:
            return result
        write_chunks(result, out, 2 * machine.workers)
    elif has_field:
        return run(partial(plan_and_run, request), name="contract")
    elif out is None:
        return np.array(run(partial(plan_and_run, request), name="contract"))[()]
    else:
        write_slabs(request, out)
    return out


def _contract_in_process(request: Request) -> Array:
    """Compute on this process's own device, which is a GPU if any operand is on one."""
    values, device = dict(enumerate(request.arrays)), local_device()
    if (kind := "gpu" if any(map(on_gpu, values.values())) else "cpu") != device.kind:
        device = get_device(kind)
    if kind == "gpu":
        values = {k: x if on_gpu(x) else device.asarray(x) for k, x in values.items()}
    for step in request.steps:
        if not step.accumulate:
            values[step.result] = device.xp.empty(step.product.shape, step.product.dtype)
        step.product.apply(device, values[step.result], [values.pop(k) for k in step.operands], not step.accumulate)
    return values[request.steps[-1].result]


@job
def contraction(spec: str, operands: Sequence[Any], into: Any = None, **options: Any) -> Job[Any]:
    """`contract` as a job, for workflows. It gives a `Field`, or a NumPy array if the result is small."""
    check_keywords(options, ("into", *OPTIONS))
    request = Request(spec, list(map(operand_of, operands)), None if into is None else operand_of(into), **options)
    result = yield from plan_and_run(request)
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

    `workers` and `memory`, the bytes of data on each, override the machine's. The planner chooses whatever of these
    is not given: `grid`, the number of cells along each index; `panels`, the width of each loop from the outermost;
    the `stationary` operand, "A", "B" or "C"; and its number of `layers`. The other options are those of `contract`.
    """
    check_keywords(options, OPTIONS + tuple(plan.__kwdefaults__ or ()))
    counts = {"workers": workers, "memory": memory, "layers": layers}
    for name, by_index in (("grid", grid), ("panels", panels)):
        if unknown := [index for index in by_index or () if index not in set(spec)]:
            raise InputError(f"{name} names the index {unknown[0]}, which '{spec}' lacks")
        counts |= {f"{name}[{index}]": count for index, count in (by_index or {}).items()}
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int | np.integer) and count > 0):
            raise InputError(f"{name} must be a positive integer, but it is {count!r}")
    if stationary not in (None, "A", "B", "C"):
        raise InputError(f"the stationary operand is 'A', 'B' or 'C', not {stationary!r}")
    given = [x if isinstance(x, tuple) else computed_operand(x) for x in (*operands, *[into] * (into is not None))]
    arrays = [np.broadcast_to(0.0, x) if isinstance(x, tuple) else x for x in given]
    steps = Request(spec, arrays[: len(operands)], None if into is None else arrays[-1], **options).steps
    cells, loops = (None if x is None else tuple(x.items()) for x in (grid, panels))
    constraints = Constraints(cells, loops, stationary, layers)

    def start() -> Job[Plan]:
        is_free = constraints == Constraints() and not workers
        found = machine or (yield from machine_for(steps, arrays) if is_free else calibrate.job())
        found = replace(found, workers=workers or found.workers)
        found = replace(found, memory=memory, libraries=0) if memory else found
        placed = iter((yield from locate([x for x in given if not isinstance(x, tuple)], found.workers)))
        ideal = (Placement.whole("unknown", x.shape, x.dtype) for x in arrays)
        placements = [
            placement if isinstance(x, tuple) else next(placed)[0] for x, placement in zip(given, ideal, strict=True)
        ]
        return Plan.of(steps, placements, found, constraints)

    return run(start, name="plan")
