"""Results that go into a given array, which may be on disk and larger than memory.

Only the calling process writes, as HDF5 allows one writer, and Zarr one for each chunk.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field.fetching import value_of
from hpcflow.field.file_conventions import decoded
from hpcflow.kernel import Array, get_device, to_host
from hpcflow.kernel.arrays import is_array, on_gpu
from hpcflow.program import Job, Survey, run
from hpcflow.tensor.einsum_spec import parse
from hpcflow.tensor.execution.plans import plan_and_run
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Box, Sizes, Term, tiles
from hpcflow.tensor.operands import DiskArray, is_lazy, is_on_disk
from hpcflow.tensor.planning.calibration import Machine
from hpcflow.tensor.request import Request

_LARGEST_SLAB = 2**29
"""The most bytes of the result that each worker holds at a time."""


def _identity(array: Any) -> object:
    """A value that is equal for any two handles on the same Zarr or HDF5 array."""
    if not hasattr(array, "store_path"):
        return array.id
    folder = getattr(array.store, "root", None) or getattr(array.store, "path", None)
    return Path(folder, array.path).resolve() if folder else str(array.store_path)


def _files_under(operand: Any) -> list[Any]:
    """The Zarr and HDF5 arrays that an operand is, or that it reads lazily."""
    layers = operand.dask.layers.items() if is_lazy(operand) else ()
    sources = (source for name, layer in layers if name.startswith("original-") for source in layer.values())
    return list(filter(is_on_disk, (operand, *sources)))


def check_out(out: Any, last: Product, operands: Sequence[Any]) -> None:
    """Refuse an `out` that cannot take the result of the product `last`, or that the operands are read from."""
    if not (is_array(out) or (is_on_disk(out) and hasattr(out, "dtype"))):
        raise InputError(f"`out` must be a NumPy, CuPy, Zarr or HDF5 array, but it is a {type(out).__name__}")
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        raise InputError("`out` is read-only: pass an array that can be written")
    if out.shape != last.shape or not np.can_cast(last.dtype, out.dtype, "same_kind"):
        raise InputError(
            f"`out` is {list(out.shape)} of {out.dtype}, but the result {list(last.shape)} of {last.dtype}"
        )
    if decoded(out) is not out:
        raise InputError("`out` has attributes, such as scale_factor, that change its numbers: write to a plain array")
    if is_on_disk(out) and any(_identity(file) == _identity(out) for x in operands for file in _files_under(x)):
        raise InputError("`out` is also an operand, which would be overwritten while it is read: write to a new array")


def on_device_of(out: Any, array: Array) -> Array:
    """The array on the GPU if `out` is there, and otherwise on the host."""
    return get_device("gpu").asarray(array) if on_gpu(out) else to_host(array)


def write_chunks(lazy: Any, out: Any, at_once: int) -> None:
    """Compute a Dask array `at_once` chunks at a time, and write those into `out`."""
    import dask.array as da

    parts = list(zip(da.core.slices_from_chunks(lazy.chunks), lazy.to_delayed().ravel(), strict=True))
    for start in range(0, len(parts), at_once):
        regions, chunks = zip(*parts[start : start + at_once], strict=True)
        for region, chunk in zip(regions, da.compute(*chunks), strict=True):
            out[region] = on_device_of(out, chunk)


def _unaliased(operand: Any, out: Any) -> Any:
    """The operand, or a copy if it shares memory with `out`, since one slab would change what the next reads."""
    in_memory = isinstance(operand, np.ndarray) and isinstance(out, np.ndarray)
    return operand.copy() if in_memory and np.may_share_memory(operand, out) else operand


def write_slabs(request: Request, out: Any) -> None:
    """Cut the result into slabs that the workers can hold, and compute each as a contraction of its own."""
    into = request.into if request.into is out else _unaliased(request.into, out)
    request = replace(request, operands=[_unaliased(x, out) for x in request.operands], into=into)
    inputs, output = parse(request.spec, [len(x.shape) for x in request.operands])
    sizes = dict(zip(output, out.shape, strict=True))
    units = dict(zip(output, getattr(out, "chunks", None) or [1] * len(output), strict=True))
    limit = run(_slab_bytes, name="contract") // request.steps[-1].product.dtype.itemsize

    def window(x: Any, term: Term, box: Box) -> Any:
        region = tuple(box[i] if sizes.get(i) == n else slice(None) for i, n in zip(term, x.shape, strict=True))
        return x.within(region) if isinstance(x, DiskArray) else x[(*region, ...)]

    def write(box: Box) -> None:
        operands = [window(x, term, box) for x, term in zip(request.operands, inputs, strict=True)]
        into = None if request.into is None else window(request.into, output, box)
        slab = run(partial(plan_and_run, replace(request, operands=operands, into=into)), name="contract")
        for number, block in enumerate(slab.blocks):
            spans = zip(box.values(), slab.distribution.region(number), strict=True)
            region = tuple(slice(outer.start + inner.start, outer.start + inner.stop) for outer, inner in spans)
            out[region] = on_device_of(out, value_of(block))

    for box in tiles(sizes, _slab_widths(sizes, units, limit)):
        write(box)


def _slab_bytes() -> Job[int]:
    machine = Machine.of((yield Survey()))
    return min((machine.memory - machine.libraries) // 3, _LARGEST_SLAB) * machine.workers


def _slab_widths(sizes: Sizes, units: Sizes, limit: int) -> dict[str, int]:
    """The widths of a slab of at most `limit` elements.

    The longest side is halved until the slab fits. For as long as possible, each side stays a multiple of the file's
    chunks, whose lengths are `units`.
    """
    widths = {index: max(length, 1) for index, length in sizes.items()}
    while math.prod(widths.values()) > limit:
        index = max(widths, key=lambda i: (widths[i] > units[i], widths[i]))
        unit = units[index] if widths[index] > units[index] else 1
        widths[index] = -(-widths[index] // (2 * unit)) * unit
    return widths
