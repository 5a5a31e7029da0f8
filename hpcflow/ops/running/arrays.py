"""The jobs behind `array.load` and `array.random`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.field import Distribution, Field, Region
from hpcflow.ops.running.array_files import ArrayFile
from hpcflow.program import Block, Job, Program, Run, Survey, job

SMALLEST_BLOCK = 1 << 20
"""In bytes. Below it, another block costs more than it saves."""
BATCH = 1 << 16


@job
def load(blocks: Sequence[int] | None = None, **where: Any) -> Job[Field]:
    file = ArrayFile(**where)
    with file.open() as array:
        shape, dtype = array.shape, np.dtype(array.dtype.name)
    return (yield from _make("load", shape, dtype, blocks, _read, file))


@job
def random(
    shape: Sequence[int],
    seed: int,
    dtype: str = "float64",
    distribution: str = "uniform",
    blocks: Sequence[int] | None = None,
) -> Job[Field]:
    return (yield from _make("random", shape, np.dtype(dtype), blocks, _draw, tuple(shape), seed, distribution))


def _make(
    name: str,
    shape: Sequence[int],
    dtype: np.dtype[Any],
    blocks: Sequence[int] | None,
    fill: Callable[..., None],
    *arguments: Any,
) -> Job[Field]:
    count = min((yield Survey()).workers, 1 + math.prod(shape) * dtype.itemsize // SMALLEST_BLOCK)
    cut = Distribution.even(shape, blocks) if blocks is not None else Distribution.slabs(shape, count)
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
