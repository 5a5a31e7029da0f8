"""The arguments of a contraction, checked and converted."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.kernel.arrays import on_gpu, to_host
from hpcflow.tensor.contraction_path import PathStep, steps_of
from hpcflow.tensor.semiring import Semiring, semiring_of

SemiringLike = str | Semiring | Mapping[str, Any]
OPTIONS = ("semiring", "alpha", "beta", "dtype", "optimize")


def check_factor(name: str, shape: Sequence[int]) -> None:
    """Refuse an array as `alpha` or `beta`."""
    if shape:
        raise InputError(f"{name} must be a number, but it is an array of the shape {list(shape)}")


def _number(name: str, value: Any) -> Any:
    value = to_host(value) if on_gpu(value) else value
    if value is None:
        return None
    check_factor(name, np.shape(value))
    if np.asarray(value).dtype.kind not in "biufc":
        raise InputError(f"{name} must be a number, but it is {value!r:.60}")
    return value[()] if isinstance(value, np.ndarray) else value


def _dtype(given: DTypeLike | None) -> np.dtype[Any] | None:
    if given is None:
        return None
    with suppress(TypeError, ValueError, SyntaxError):
        if (dtype := np.dtype(given)).kind in "biufc":
            return dtype
    raise InputError(f"dtype must be a NumPy type of numbers, such as 'float32', but it is {given!r:.60}")


def _method(optimize: Any) -> Any:
    """`optimize` in a form that opt_einsum takes, and that can be hashed for a cache."""
    if optimize is None or isinstance(optimize, bool):
        return "auto"
    if isinstance(optimize, str) or callable(optimize):
        return optimize
    try:
        return tuple(tuple(map(operator.index, step)) for step in optimize if step != "einsum_path")
    except TypeError:
        raise InputError(
            f"optimize={optimize!r:.60} is neither a method of opt_einsum, such as 'greedy', "
            "nor a path, such as [(0, 1), (0, 1)]"
        ) from None


def check_keywords(given: Iterable[str], known: Iterable[str]) -> None:
    if unknown := sorted({*given} - {*known}):
        raise InputError(f"unknown keyword '{unknown[0]}'{suggest(unknown[0], known)}")


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of `contract`. The operands and `into` need only a shape and a dtype until they are used."""

    spec: str
    operands: Sequence[Any]
    into: Any = None
    semiring: SemiringLike = "plus-times"
    alpha: Any = None
    beta: Any = None
    dtype: DTypeLike | None = None
    optimize: Any = "auto"

    @property
    def arrays(self) -> list[Any]:
        """The operands and then `into`, in the order in which the steps number them."""
        return [*self.operands, *[self.into] * (self.into is not None)]

    @cached_property
    def steps(self) -> tuple[PathStep, ...]:
        return steps_of(
            self.spec,
            tuple((tuple(map(int, x.shape)), x.dtype) for x in self.operands),
            semiring_of(self.semiring),
            _number("alpha", self.alpha),
            _number("beta", self.beta),
            None if self.into is None else (tuple(self.into.shape), self.into.dtype),
            _dtype(self.dtype),
            _method(self.optimize),
        )
