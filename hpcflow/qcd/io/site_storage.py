"""Where a file keeps its sites, and the checksums that guard them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.field import Region

Checksum = tuple[int, ...]
_RUN_BYTES = 2**22


@dataclass(frozen=True)
class SiteStorage:
    """From `offset` on, each site has a `cell` of `dtype`. Sites run x fastest, except in openQCD's files.

    A gauge field's cell is four links of two or three rows.

    `checksum`, `plaquette` and `link_trace` are what the file claims, if it does.
    """

    format: str
    dims: tuple[int, ...]
    dtype: np.dtype[Any]
    cell: tuple[int, ...]
    offset: int
    checksum: Checksum | None = None
    plaquette: float | None = None
    link_trace: float | None = None

    @property
    def site_bytes(self) -> int:
        return math.prod(self.cell) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.site_bytes

    def require_size(self, found: int, is_whole: bool = False) -> None:
        """Refuse data of the wrong length. With `is_whole`, the file is known not to be truncated."""
        if found == self.nbytes:
            return
        cause = "it is truncated, so copy it again"
        entries, left_over = divmod(found, 4 * math.prod(self.dims) * self.dtype.itemsize)
        are_links = len(self.cell) == 3
        if (
            are_links
            and not left_over
            and (colours := math.isqrt(entries)) ** 2 == entries
            and colours not in (0, 1, 3)
        ):
            cause = f"by its size {other_group(colours)}"
        elif is_whole or found > self.nbytes:
            cause = "its header does not fit its data"
        raise InputError(
            f"it has {found:,} bytes of {'links' if are_links else 'data'}, "
            f"but {'x'.join(map(str, self.dims))} sites in "
            f"{4 * self.dtype.itemsize}-bit precision need {self.nbytes:,}: {cause}"
        )

    def runs(self, region: Region) -> Iterator[tuple[int, slice]]:
        """The short contiguous stretches of the file that make up a block.

        Each is the number of its first site in the file, and the slice of the block's own sites that it fills.
        """
        shape = self.dims[::-1]
        last_cut = max((axis for axis in range(4) if region[axis] != slice(0, shape[axis])), default=0)
        length = (region[last_cut].stop - region[last_cut].start) * math.prod(shape[last_cut + 1 :])
        step = _RUN_BYTES // self.site_bytes
        for k, outer in enumerate(product(*(range(span.start, span.stop) for span in region[:last_cut]))):
            first = int(np.ravel_multi_index((*outer, *(span.start for span in region[last_cut:])), shape))
            for done in range(0, length, step):
                yield first + done, slice(k * length + done, k * length + min(done + step, length))

    def checksum_of(self, stored: NDArray[Any], first: int) -> Checksum:
        """What some sites, from the number `first` on and as the file holds them, contribute to its checksum."""
        words = stored.reshape(-1).view(np.dtype(np.uint32).newbyteorder(self.dtype.byteorder))
        if self.format == "NERSC":
            return (int(words.sum(dtype=np.uint32)),)
        if self.format == "MILC":
            return _rotated(words, first * self.site_bytes // 4)
        return _rotated(np.array([zlib.crc32(site) for site in stored], np.uint32), first)

    def require_checksum(self, shares: Iterable[Checksum], what: str) -> None:
        """Refuse data whose blocks' checksums do not add up to the one that the file states, if it states one."""
        if self.checksum is not None and self.checksum != (found := self.combine(shares)):
            raise InputError(
                f"{what} have the {self.format} checksum {hex_words(found)}, but it states "
                f"{hex_words(self.checksum)}: it is damaged, so copy it again"
            )

    def combine(self, shares: Iterable[Checksum]) -> Checksum:
        if self.format == "NERSC":
            return (sum(share[0] for share in shares) % 2**32,)
        return reduce(lambda a, b: (a[0] ^ b[0], a[1] ^ b[1]), shares, (0, 0))


def _rotated(words: NDArray[Any], first: int) -> Checksum:
    """The two sums of SciDAC and MILC: the XOR of the words, each rotated left by its number mod 29, and mod 31."""
    period = 29 * 31
    whole = len(words) // period * period
    folded = np.bitwise_xor.reduce(words[:whole].reshape(-1, period), axis=0).astype(np.uint64)
    folded[: len(words) - whole] ^= words[whole:]
    numbers = np.arange(period, dtype=np.uint64) + first % period
    sums = (int(np.bitwise_xor.reduce(folded << numbers % modulus)) for modulus in (29, 31))
    return tuple((total ^ total >> 32) & 0xFFFFFFFF for total in sums)


def read_at(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    stored = np.empty(shape, dtype)
    file.seek(offset)
    if file.readinto(stored.view(np.uint8).data) != stored.nbytes:  # type: ignore[attr-defined]
        raise InputError(f"'{file.name}' became shorter while it was read: wait until it is written")
    return stored


def other_group(colours: int | str) -> str:
    return f"it holds SU({colours}) links, but expected an SU(3) gauge field"


def hex_words(checksum: Sequence[int]) -> str:
    return " ".join(f"{word:08x}" for word in checksum)
