"""Whether a user's semiring has the laws that a contraction relies on when it reorders its sums and products."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.tensor.semiring import SEMIRINGS, Semiring, on_numpy

Law = Callable[..., tuple[Any, Any]]

_DOMAINS = ((0, 1), (1, 2, 5), (0.125, 0.25, 0.75))
"""The numbers that the laws are tried on. A semiring may be meant only for truth values, for counts or for
probabilities, so it is enough that the laws hold on one of these sets.
"""
_OF_ADD: dict[str, Law] = {
    "add is not commutative": lambda add, _, x, y, z: (add(x, y), add(y, x)),
    "add is not associative": lambda add, _, x, y, z: (add(add(x, y), z), add(x, add(y, z))),
}
_OF_MULTIPLY: dict[str, Law] = {
    "multiply is not commutative": lambda _, times, x, y, z: (times(x, y), times(y, x)),
    "multiply is not associative": lambda _, times, x, y, z: (times(times(x, y), z), times(x, times(y, z))),
    "multiply does not distribute over add": lambda add, times, x, y, z: (
        times(x, add(y, z)),
        add(times(x, y), times(x, z)),
    ),
}


@lru_cache(64)
def require_laws(semiring: Semiring, dtype: np.dtype[Any], regrouped: bool) -> None:
    """Refuse a user's semiring whose result would depend on the order of the work.

    Every contraction adds in any order. One that is `regrouped` also multiplies partial sums, and in any order, so it
    needs the laws of `multiply` too.
    """
    if semiring in SEMIRINGS.values():
        return
    operations = [partial(on_numpy, operation) for operation in (semiring.add, semiring.multiply)]
    laws, broken = _OF_ADD | _OF_MULTIPLY if regrouped else _OF_ADD, []
    for domain in (each for each in _DOMAINS if np.array_equal(np.array(each, dtype), each)):
        samples = np.array(list(product(domain, repeat=3)), dtype).T
        broken.append([name for name, law in laws.items() if not np.allclose(*law(*operations, *samples), rtol=1e-4)])
    if all(broken):
        fault = broken[-1][0]
        advice = "Contract two operands at a time, without alpha, and over indices that both have"
        raise InputError(
            f"in this semiring {fault}, so the result would depend on the order of the work. "
            + (advice if fault in _OF_MULTIPLY else "Choose another add, such as 'a + b' or 'max(a, b)'")
        )
