"""Random numbers inside kernels, from the counter-based generator Philox4x32-10 (Salmon et al., SC11).

A number depends on the key and on what it is for, and not on who draws it. So no result depends on the blocks.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcflow.kernel import Value, Var, loop
from hpcflow.kernel.ir.values import Operand, as_value

_LOW = 0xFFFFFFFF


def key_for(*ingredients: int | str) -> int:
    """A key of 63 bits for a seed and its use, so that neighbouring seeds and different uses share no numbers."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, ingredients)).encode()).digest()[:8]) >> 1


def philox(key: Value, counter: Sequence[Operand]) -> list[Value]:
    """Four random words of 32 bits, from the low 32 bits of four counters."""
    a, b, c, d = words = [Var(as_value(word, np.uint64) & _LOW) for word in counter]
    bits = key.astype(np.uint64)
    for turn in loop(10):
        bump = turn.astype(np.uint64)
        key0, key1 = (bits + bump * 0x9E3779B9) & _LOW, ((bits >> 32) + bump * 0xBB67AE85) & _LOW
        first, second = (a & _LOW) * 0xD2511F53, (c & _LOW) * 0xCD9E8D57
        a.set((second >> 32) ^ b ^ key0)
        b.set(second & _LOW)
        c.set((first >> 32) ^ d ^ key1)
        d.set(first & _LOW)
    return [word.get() for word in words]


@dataclass(frozen=True)
class Stream:
    """The numbers of one `place`, such as a link, at one `time`, such as a sweep."""

    key: Value
    place: Value
    time: Operand = 0

    def uniform(self, draw: Operand) -> list[Value]:
        """The four numbers of a draw, strictly between 0 and 1."""
        words = philox(self.key, (self.place, self.place >> 32, self.time, draw))
        # Setting the exponent of 1.0 converts a whole vector at once, which AVX2 cannot do for an integer.
        return [((word << 20) | 0x3FF0000000080000).view(np.float64) - 1 for word in words]
