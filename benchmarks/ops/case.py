"""What the benchmark needs to know of an op."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Limit:
    """The least that a unit of work takes: flops in fp64, and bytes to and from memory."""

    flops: float
    bytes: float

    def seconds(self, bandwidth: float, rate: float) -> float:
        """At B in bytes a second, and G in flops a second."""
        return max(self.bytes / bandwidth, self.flops / rate)


@dataclass(frozen=True)
class Case:
    """One job for an op.

    sizes    small, large, and about ten times the large one's work
    given    from a size, the job's values and `Input`s by name, which all the functions below take
    call     the job in hpcflow's Python API; None for an op that only a workflow has
    peer     the job without hpcflow, which gives the answer
    step     the op's arguments in a workflow
    part     the part of the op's result that is the answer
    lazily   the job from Dask arrays to a Dask array, with hpcflow and without
    limit    takes the peer's place beside the large call, where NumPy would be too easy to beat
    work     from a size, the units of work; of one iteration, if the result counts those
    digest   what of two answers must agree, to `tolerance` times its largest number
    """

    sizes: tuple[Any, Any, Any]
    given: Callable[[Any], dict[str, Any]]
    call: Callable[..., Any] | None
    peer: Callable[..., Any]
    peer_name: str = "NumPy"
    step: Callable[..., dict[str, Any]] = dict
    part: str = ""
    lazily: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    limit: Limit | None = None
    work: Callable[[Any], float] = math.prod
    digest: Callable[[np.ndarray], Any] = np.asarray
    tolerance: float = 1e-9

    def answer_in(self, result: Any) -> Any:
        for name in self.part.split(".") if self.part else ():
            result = parts_of(result)[name]
        return result

    def check(self, found: Any, expected: Any) -> None:
        found, expected = (np.asarray(self.digest(np.asarray(answer))) for answer in (found, expected))
        if found.shape != expected.shape:
            raise AssertionError(f"the answer has the shape {found.shape}, and the peer's has {expected.shape}")
        if not (error := abs(found - expected).max() / abs(expected).max()) <= self.tolerance:
            raise AssertionError(f"the answer differs from the peer's by {error:.2g} of its largest number")


def parts_of(result: Any) -> Mapping[str, Any]:
    return result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
