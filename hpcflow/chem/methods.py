"""MP2 and CCSD: the equations in the YAML files beside this one, run on integrals."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from hpcflow.chem.arguments import CcsdOptions
from hpcflow.chem.ground_state import require_ground_state
from hpcflow.chem.integrals import Integrals
from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.program import Job, job
from hpcflow.tensor import equations
from hpcflow.validation import validated

METHODS = ("mp2", "ccsd")


def equations_of(method: str) -> dict[str, Any]:
    """The arguments of `tensor.equations` for "mp2" or "ccsd", to read and adapt."""
    if method not in METHODS:
        raise InputError(f"there are no equations for {method!r}{suggest(method, METHODS)}")
    return deepcopy(_loaded(method))


@cache
def _loaded(method: str) -> dict[str, Any]:
    return dict(YAML(typ="safe").load(files(__package__).joinpath(f"{method}.yaml").read_text("utf-8")))


def _checked(integrals: Integrals) -> Integrals:
    if not isinstance(integrals, Integrals):
        raise InputError(f"expected integrals, as from chem.fcidump(path), but found {integrals!r:.60}")
    return integrals


@job
def mp2(integrals: Integrals, workers: int | None = None) -> Job[dict[str, Any]]:
    """The correlation `energy`, with its `same_spin` and `opposite_spin` parts."""
    found = yield from equations.job(_checked(integrals), workers=workers, **equations_of("mp2"))
    if not math.isfinite(found["energy"]):
        raise InputError("MP2 diverges, as an occupied and a virtual orbital have the same energy")
    return found


@job
def ccsd(
    integrals: Integrals,
    tolerance: float = 1e-8,
    max_iterations: int = 100,
    excited: bool = False,
    workers: int | None = None,
) -> Job[dict[str, Any]]:
    """The correlation `energy`, the amplitudes `t1[i,a]` and `t2[i,j,a,b]`, and the number of `iterations`.

    The amplitudes are in the orbitals of the integrals' source, with their order and their signs.
    The loop ends when a pass changes the amplitudes by less than `tolerance`, in the 2-norm. A solution
    with a lower state below it is an error, unless `excited` accepts it.
    """
    tolerance = validated(CcsdOptions, {"tolerance": tolerance}).tolerance
    system: dict[str, Any] = equations_of("ccsd") | {
        "max_iterations": max_iterations,
        "scope": {"tolerance": tolerance},
    }
    found = yield from equations.job(_checked(integrals), workers=workers, **system)
    if not excited:
        yield from require_ground_state(integrals, system, found)
    return found | (yield from _in_source_orbitals(integrals, found))


def _in_source_orbitals(integrals: Integrals, found: Mapping[str, Any]) -> Job[dict[str, Any]]:
    """The amplitudes rotated to the source's orbitals, or nothing if those are the canonical ones already."""
    o, v = integrals.occupied_rotation, integrals.virtual_rotation
    if o is None or v is None or all(np.array_equal(each, np.eye(len(each))) for each in (o, v)):
        return {}
    statements = [
        "t1[i,a] = o[i,k] * v[a,c] * t1[k,c]",
        "t2[i,j,a,b] = o[i,k] * o[j,l] * v[a,c] * v[b,d] * t2[k,l,c,d]",
    ]
    return (yield from equations.job({"o": o, "v": v, "t1": found["t1"], "t2": found["t2"]}, statements=statements))
