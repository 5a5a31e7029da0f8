"""A stored array that is read a region at a time, so that an output can be larger than memory."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

WINDOW_BYTES = 8 << 20
"""How much of a file is mapped at once. It is bounded, because mappings count against limits on memory too."""


class StoredArray:
    """A .npy file that the store wrote. Between two reads it holds neither memory nor an open file."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            short = np.lib.format.read_magic(file) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
            self.shape, self._column_major, self.dtype = read_header(file)
            self.path, self._offset = path, file.tell()

    def mapped(self) -> NDArray[Any]:
        """The whole array, read-only, in pages that the system may drop again."""
        return np.asarray(np.load(self.path, mmap_mode="r", allow_pickle=False))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(np.load(self.path, allow_pickle=False), dtype)

    def __getitem__(self, region: tuple[slice, ...]) -> NDArray[Any]:
        """`region` has a slice without a step for each of the leading axes."""
        spans = [range(length)[span] for length, span in zip(self.shape, region, strict=False)]
        spans += map(range, self.shape[len(region) :])
        out = np.empty(list(map(len, spans)), self.dtype)
        if out.size and self._column_major:
            self._copy(out.T, self._offset, self.shape[::-1], spans[::-1])
        elif out.size:
            self._copy(out, self._offset, self.shape, spans)
        return out

    def _copy(self, out: NDArray[Any], offset: int, shape: tuple[int, ...], spans: list[range]) -> None:
        """Fill `out` from the row-major array of this shape that starts at `offset`."""
        rows, row_bytes = spans[0], math.prod(shape[1:]) * self.dtype.itemsize
        if row_bytes > WINDOW_BYTES and len(shape) > 1:
            for k, row in enumerate(rows):
                self._copy(out[k], offset + row * row_bytes, shape[1:], spans[1:])
            return
        step, inner = max(1, WINDOW_BYTES // row_bytes), [slice(span.start, span.stop) for span in spans[1:]]
        for k in range(0, len(rows), step):
            batch = (len(rows[k : k + step]), *shape[1:])
            out[k : k + step] = np.memmap(self.path, self.dtype, "r", offset + rows[k] * row_bytes, batch)[:, *inner]
