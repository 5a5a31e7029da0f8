"""MP2 and CCSD: the equations in the YAML files beside this one, run on integrals."""

from __future__ import annotations

import math
from copy import deepcopy
from functools import cache
from importlib.resources import files
from typing import Any

from ruamel.yaml import YAML

from hpcflow.chem.integrals import Integrals
from hpcflow.errors import ConvergenceError, InputError
from hpcflow.formula import suggest
from hpcflow.program import Job, job
from hpcflow.tensor import equations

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
def mp2(integrals: Integrals) -> Job[dict[str, Any]]:
    """The correlation `energy`, with its `same_spin` and `opposite_spin` parts."""
    found = yield from equations.job(_checked(integrals), **equations_of("mp2"))
    if not math.isfinite(found["energy"]):
        raise InputError("MP2 diverges, as an occupied and a virtual orbital have the same energy")
    return found


@job
def ccsd(integrals: Integrals, tolerance: float = 1e-8, max_iterations: int = 100) -> Job[dict[str, Any]]:
    """The correlation `energy`, the amplitudes `t1[i,a]` and `t2[i,j,a,b]`, and the number of `iterations`.

    The loop ends when a pass changes the amplitudes by less than `tolerance`, in the 2-norm.
    """
    system: dict[str, Any] = equations_of("ccsd") | {
        "max_iterations": max_iterations,
        "scope": {"tolerance": tolerance},
    }
    found = yield from equations.job(_checked(integrals), **system)
    # DIIS finds any root of the equations, and the ground state lies below every determinant.
    is_lowest = integrals.eo.max(initial=-math.inf) < integrals.ev.min(initial=math.inf)
    if is_lowest and found["energy"] > tolerance:
        raise ConvergenceError(
            f"CCSD converged to an excited state, {found['energy']:.6g} above the reference: "
            "the correlation is too strong for a start from MP2's amplitudes"
        )
    return found
