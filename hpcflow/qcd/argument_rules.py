"""The rules for the arguments of the lattice functions.

Each stands here once, and serves both a call from Python and the check of a workflow. So this imports no kernel.
"""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from operator import ge, gt, le, lt
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.lattice.extents import AXES, check_dims, check_even
from hpcflow.qcd.gamma import CHANNELS, GAMMA, GAMMA5

STARTS = ("cold", "hot", "weak")
TWISTED = "twisted_"
"""Before a channel's name, it says that the name is meant in the twisted basis."""

OVERLAPS = ("fused", "threaded", "by-dimension", "blocking")
TRANSPORTS = ("shared-memory", "cuda-ipc", "mpi", "connections")
POLICIES = ("auto", *OVERLAPS, *(f"{overlap}/{transport}" for overlap in OVERLAPS for transport in TRANSPORTS))

SourceKind = Literal["point", "wall", "z2"]
Solver = Literal["auto", "cg", "bicgstab"]
TimeBoundary = Literal["antiperiodic", "periodic", "open", "openqcd"]
OPEN_BOUNDARIES = ("open", "openqcd")


@dataclass(frozen=True)
class NumberRange:
    """The finite numbers that an argument may be. A job calls `check`, and an op declares the same limits."""

    name: str
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    usual: float | None = None

    def check(self, given: Any) -> None:
        every = {"at least": (ge, self.ge), "above": (gt, self.gt), "at most": (le, self.le), "below": (lt, self.lt)}
        limits = {words: (holds, limit) for words, (holds, limit) in every.items() if limit is not None}
        with suppress(TypeError):  # It is no number.
            if math.isfinite(given) and all(holds(given, limit) for holds, limit in limits.values()):
                return
        wanted = " and ".join(f"{words} {limit}" for words, (_, limit) in limits.items())
        advice = f", and usually near {self.usual}" if self.usual else ""
        raise InputError(f"{self.name} is a finite number that is {wanted}{advice}, but got {given!r:.60}")


KAPPA, XI, NU = (NumberRange(name, gt=0) for name in ("kappa", "xi", "nu"))
TOLERANCE, MAX_ITERATIONS = NumberRange("tolerance", gt=0, lt=1), NumberRange("max_iterations", ge=1)
RHO, ALPHA = NumberRange("rho", ge=0, le=1, usual=0.1), NumberRange("alpha", ge=0, le=1, usual=0.5)
WIDTH = NumberRange("width", ge=0)


def check_choice(name: str, given: object, choices: Collection[str]) -> None:
    if given not in choices:
        raise InputError(f"unknown {name} {given!r:.60}{suggest(given, choices)}")


def _is_within(given: Any, least: float, most: float) -> bool:
    return isinstance(given, Real) and least <= float(given) <= most


def check_counts(least: int = 0, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or count < least:
            raise InputError(f"{name} is an integer, {least} or more, but got {count!r}")


def check_generation(
    dims: Sequence[int] | None,
    seed: int | None,
    start: str | Sequence[int],
    beta: float | None,
    sweeps: int | None,
    overrelaxation: int,
) -> tuple[int, ...]:
    """Check the arguments of `generate`, and return the new field's extents.

    `start` is the name of a start, or the extents of the field to go on from.
    """
    if not isinstance(start, str):
        if dims is not None and tuple(dims) != tuple(start):
            raise InputError(f"dims is {list(dims)}, but the start has {list(start)}: leave dims out")
        dims = start
    elif start not in STARTS:
        raise InputError(f"start is cold, hot, weak or a gauge field, not {start!r}{suggest(start, STARTS)}")
    elif dims is None:
        raise InputError(f"a {start} start needs dims, such as [8, 8, 8, 16]")
    extents = check_dims(dims)
    if sweeps is None and beta is not None:
        raise InputError("beta has no effect without sweeps: say how many, or 0 for the start alone")
    check_counts(sweeps=sweeps or 0, overrelaxation=overrelaxation, seed=0 if seed is None else seed)
    if seed is None and isinstance(start, str) and (sweeps or start != "cold"):
        raise InputError("a random field needs a seed: give each configuration its own")
    if sweeps and not _is_within(beta, 0, sys.float_info.max):
        raise InputError(f"sweeps need a beta of 0 or more, such as 5.7, but got {'none' if beta is None else beta}")
    if sweeps:
        check_even(extents, "the heatbath")
    return extents


def check_continuation(seed: int | None, sweeps: int | None, has_random_state: bool, open_time: bool = False) -> None:
    """Check that `generate` can go on from a field."""
    if sweeps and open_time:
        raise InputError(
            "the start is open in time, and the heatbath samples periodic fields only: go on with the program that "
            "made the field"
        )
    if sweeps and seed is None and not has_random_state:
        raise InputError(
            "a random field needs a seed, unless its start comes straight from qcd.generate with a seed. A field that "
            "was loaded, smeared or stored by an earlier release has no random numbers to go on with: give a seed"
        )


def smeared_axes(directions: str | Sequence[str | int]) -> tuple[int, ...]:
    """The directions to smear, given as "all", "spatial", letters such as "xyz", or a list of letters or numbers."""
    named = {"all": "xyzt", "spatial": "xyz"}.get(directions, directions) if isinstance(directions, str) else directions
    named = named if isinstance(named, Collection) else ()
    axes = [AXES.index(axis) if isinstance(axis, str) and axis in AXES else axis for axis in named]
    if len(set(axes)) != len(axes) or len(axes) < 2 or not set(axes) <= {0, 1, 2, 3}:
        raise InputError(f"directions is all, spatial, or two or more of x, y, z and t, but got {directions!r}")
    return tuple(map(int, axes))


def real_momentum(name: str, given: Any) -> tuple[float, ...]:
    """A momentum in units of 2 pi / L that need not be whole."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not (isinstance(given, list | tuple) and len(given) == 3 and all(_is_within(k, -1e6, 1e6) for k in given)):
        raise InputError(f"{name} is three numbers for x, y and z, in units of 2 pi / L, but got {given!r:.60}")
    return tuple(map(float, given))


def smearing_of(smear: object, has_gauge: bool = True) -> dict[str, Any] | None:
    """The checked keywords of a `smear` argument, or None if it smears nothing."""
    if smear is None:
        return None
    if not isinstance(smear, Mapping) or set(smear) - {"steps", "momentum"} != {"width"}:
        raise InputError(f"smear needs a width and steps, and takes only a momentum besides, but got {smear!r:.60}")
    check_smearing(**smear)
    if smear["width"] and not has_gauge:
        raise InputError("smearing needs links: give `gauge`")
    return dict(smear) if smear["width"] else None


def check_smearing(width: float, steps: int | None = None, momentum: Sequence[float] | None = None) -> None:
    """Refuse a Gaussian smearing that is unstable: each step multiplies the shortest wave by 1 - 3 width^2 / steps."""
    WIDTH.check(width)
    if momentum is not None:
        real_momentum("the momentum of a smearing", momentum)
    if width == 0:
        check_counts(steps=steps or 0)
        return
    if not _is_within(width, 1e-6, 1e6):
        raise InputError(f"smearing needs a width of 0, or from 1e-6 to 1e6, but got {width!r}")
    if not steps:
        raise InputError(f"smearing of width {width:g} needs steps: take at least {math.ceil(1.5 * width**2)}")
    check_counts(1, steps=steps)
    if (growth := 3 * width**2 / steps - 1) > 1 and (digits := steps * math.log10(growth)) > 1:
        raise InputError(
            f"{steps} steps of width {width:g} would amplify the shortest waves "
            f"{f'{10**digits:.3g}' if digits < 300 else 'over 1e300'} times, and 10 is allowed: "
            f"take at least {math.ceil(1.5 * width**2)} steps"
        )


def check_source(kind: str, seed: int | None) -> None:
    check_choice("kind of source", kind, get_args(SourceKind))
    if (seed is None) == (kind == "z2"):
        raise InputError("a z2 source needs a seed" if seed is None else f"a {kind} source takes no seed: leave it out")
    check_counts(seed=0 if seed is None else seed)


def source_name(kind: str, seed: int | None) -> str:
    """How a propagator records its source. Sources with one name and origin differ at most by their smearing."""
    return kind if seed is None else f"{kind} seed {seed}"


def smearing_name(smear: object) -> str:
    """How a propagator records the smearing of its source."""
    if not (smearing := smearing_of(smear)):
        return "none"
    momentum = [] if smearing.get("momentum") is None else [float(k) for k in smearing["momentum"]]
    return f"width {float(smearing['width'])} in {smearing['steps']} steps" + f" at momentum {momentum}" * any(momentum)


def check_same_lattice(**dims: Sequence[int] | None) -> None:
    known = {name: list(extents) for name, extents in dims.items() if extents is not None}
    if len(set(map(tuple, known.values()))) > 1:
        found = " and ".join(f"{name} is on {extents}" for name, extents in known.items())
        raise InputError(f"{found}, but they must be on one lattice")


_GAMMAS = dict(zip("xyzt12345", [*GAMMA, *GAMMA, GAMMA5], strict=True))
"""The matrix for the letter or digit that follows a g."""
_MEANS = {"gi": "gx gy gz", "gig5": "gxg5 gyg5 gzg5", "gigt": "gxgt gygt gzgt", "gigj": "gygz gzgx gxgy"}
CONSERVED = tuple(f"conserved_{axis}" for axis in AXES)
"""The names of the conserved vector current's components."""


class Channel(NamedTuple):
    """A name as it was given, and the spin matrices over which it averages."""

    name: str
    matrices: tuple[NDArray[Any], ...]


def listed_names(argument: str, given: Any) -> list[Any]:
    """An argument that is one name or a list of them, as a list."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not (names := list(given) if isinstance(given, list | tuple) else [given]):
        raise InputError(f"{argument} is an empty list: name one or more")
    return names


def channels_of(gamma: object, argument: str = "gamma") -> list[Channel]:
    """The channels that an argument asks for. Only a `current` may be conserved, and it then has its gamma_mu."""
    if isinstance(gamma, str) and gamma.removeprefix(TWISTED) == "all":
        gamma = [gamma.removesuffix("all") + name for name in CHANNELS]
    return [Channel(str(name), _matrices(name, argument)) for name in listed_names(argument, gamma)]


def adds_axis(names: object) -> bool:
    """Whether an argument names several things, so that the result has an axis for it."""
    return not isinstance(names, str) or names.removeprefix(TWISTED) == "all"


def meson_channels(gamma: object, source_gamma: object = None) -> list[list[tuple[Channel, Channel]]]:
    """For each channel at the sink, its pairs with those at the source."""
    sinks = channels_of(gamma)
    if source_gamma is None:
        return [[(sink, sink)] for sink in sinks]
    pairs = [[(sink, source) for source in channels_of(source_gamma, "source_gamma")] for sink in sinks]
    for sink, source in (pair for row in pairs for pair in row):
        if len(sink.matrices) != len(source.matrices):
            raise InputError(
                f"of {sink.name} and {source.name}, only one is a mean over x, y and z: name one direction at both "
                "ends, or a mean at both"
            )
    return pairs


def _matrices(name: object, argument: str) -> tuple[NDArray[Any], ...]:
    """The product as it is spelt, with its sign, or the three products of a mean."""
    if isinstance(name, int) and 0 <= name < 16:
        raise InputError(f"channels go by name: Chroma's Gamma({name}) is {CHANNELS[name]}, the unit matrix identity")
    conserved = CONSERVED if argument == "current" else ()
    if isinstance(name, str):
        if name in conserved:
            return (GAMMA[conserved.index(name)],)
        if (name := name.removeprefix(TWISTED)) == "identity":
            return (np.eye(4),)
        if name in _MEANS:
            return tuple(matrix for member in _MEANS[name].split() for matrix in _matrices(member, argument))
        if spelt := re.fullmatch("(i?)((?:g[xyzt1-5])+)", name):
            return (reduce(np.matmul, (_GAMMAS[letter] for letter in spelt[2][1::2])) * (1j if spelt[1] else 1),)
    raise InputError(f"unknown {argument} {name!r}{suggest(name, (*CHANNELS, *_MEANS, *conserved))}")
