"""Random numbers inside kernels, from the counter-based generator Philox4x32-10 (Salmon et al., SC11).

A number depends only on the key and on a counter, such as its link and sweep. So no result depends on the blocks.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hpcflow.kernel import Value, Var, loop
from hpcflow.kernel.ir.values import Operand, as_value

_LOW = 0xFFFFFFFF
_ROUNDS, _MULTIPLIERS, _KEY_STEPS = 10, (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_ONE_AND_HALF_A_STEP = int(np.float64(1 + 2**-33).view(np.uint64))
"""With a random word in the top 32 of the 52 bits of its fraction, this is a double strictly between 1 and 2."""


def key_for(*ingredients: int | str) -> int:
    """A key of 63 bits, hashed from a seed and its purpose, so that no two seeds or purposes share random numbers."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, ingredients)).encode()).digest()[:8]) >> 1


def halves(key: int) -> complex:
    """A key as a number that a formula can hold exactly."""
    return complex(key & _LOW, key >> 32)


def philox(key: Value, counter: Sequence[Operand]) -> list[Value]:
    """Four random words of 32 bits, from the low 32 bits of four counters."""
    a, b, c, d = words = [Var(as_value(word, np.uint64) & _LOW) for word in counter]
    bits = key.astype(np.uint64)
    for turn in loop(_ROUNDS):
        bump = turn.astype(np.uint64)
        key0, key1 = (bits + bump * _KEY_STEPS[0]) & _LOW, ((bits >> 32) + bump * _KEY_STEPS[1]) & _LOW
        first, second = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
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
        # AVX2 cannot convert a vector of 64-bit integers to reals, so the reals are put together from their bits.
        return [((word << (52 - 32)) | _ONE_AND_HALF_A_STEP).view(np.float64) - 1 for word in words]
