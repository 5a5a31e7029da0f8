"""The jobs behind `array.load` and `array.random`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution, Field, Region
from hpcflow.ops.array_files.opening import ArrayFile
from hpcflow.program import Block, Job, Program, Run, Survey, job, read, redistribute

SMALLEST_BLOCK = 1 << 20
"""Blocks of fewer bytes than this cost more in overhead than they save."""
BATCH = 1 << 16


@job
def load(blocks: Sequence[int] | None = None, **where: Any) -> Job[Field]:
    file = ArrayFile(**where)
    header = file.header()
    if header.in_parts:
        assert header.shape is not None and header.dtype is not None
        return (yield from _make("load", header.shape, header.dtype, blocks, _read, file))
    phases = [Run(_read_whole, file, makes="array", label="load"), Run(_shape_and_dtype, read("array"), makes="empty")]
    outcome = yield Program("load", 1, phases, outputs=["array"], scalars=["empty"])
    [empty] = outcome.scalars["empty"]
    whole = Field(Distribution.even(empty.shape[1:]), outcome.outputs["array"], empty.dtype)
    return (yield from redistribute.job(whole, (yield from _cut(whole.shape, whole.dtype, blocks))))


@job
def random(
    shape: Sequence[int],
    seed: int,
    dtype: str = "float64",
    distribution: str = "uniform",
    blocks: Sequence[int] | None = None,
) -> Job[Field]:
    return (yield from _make("random", shape, np.dtype(dtype), blocks, _draw, tuple(shape), seed, distribution))


def _cut(shape: Sequence[int], dtype: np.dtype[Any], blocks: Sequence[int] | None) -> Job[Distribution]:
    count = min((yield Survey()).workers, 1 + math.prod(shape) * dtype.itemsize // SMALLEST_BLOCK)
    return Distribution.even(shape, blocks) if blocks is not None else Distribution.slabs(shape, count)


def _make(
    name: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    blocks: Sequence[int] | None,
    fill: Callable[..., None],
    *arguments: Any,
) -> Job[Field]:
    cut = yield from _cut(shape, dtype, blocks)
    phase = Run(_block, cut, dtype, fill, *arguments, makes="array", label=name)
    outcome = yield Program(name, len(cut), [phase], outputs=["array"])
    return Field(cut, outcome.outputs["array"], dtype)


def _block(block: Block, cut: Distribution, dtype: np.dtype[Any], fill: Callable[..., None], *arguments: Any) -> Any:
    values = np.empty(cut.block_shape(block.index), dtype)
    if values.size:
        fill(values, cut.region(block.index), *arguments)
    return values


def _read(values: NDArray[Any], region: Region, file: ArrayFile) -> None:
    with file.open() as array:
        values[...] = array[region]


def _read_whole(block: Block, file: ArrayFile) -> NDArray[Any]:
    return file.read_whole()


def _shape_and_dtype(block: Block, values: Any) -> NDArray[Any]:
    """An array that holds nothing, and carries the shape and the type of the values back to the job."""
    return np.empty((0, *values.shape), values.dtype)


def _draw(values: NDArray[Any], region: Region, shape: tuple[int, ...], seed: int, distribution: str) -> None:
    """Real number `k` of the whole array, in row-major order, comes from word `k` of the seed's Philox stream."""
    cut = max((axis for axis, length in enumerate(shape) if values.shape[axis] != length), default=0)
    reals = values.reshape(math.prod(values.shape[:cut]), -1).view(values.real.dtype)
    bits = np.finfo(reals.dtype).nmant + 1
    stream = np.random.Philox(seed)
    origin = stream.state
    for row, index in zip(reals, np.ndindex(values.shape[:cut]), strict=True):
        corner = [span.start + k for span, k in zip(region, (*index, *[0] * len(shape)), strict=False)]
        first = sum(k * math.prod(shape[axis + 1 :]) for axis, k in enumerate(corner)) * (reals.size // values.size)
        stream.state = origin
        stream.advance(first // 4).random_raw(first % 4)
        for start in range(0, len(row), BATCH):
            words = stream.random_raw(len(part := row[start : start + BATCH]))
            if distribution == "normal":
                from scipy.special import ndtri

                part[...] = ndtri(((words >> 12) + 0.5) * 2.0**-52)
            else:
                np.multiply((words >> 64 - bits).view(np.int64), 2.0**-bits, out=part)
