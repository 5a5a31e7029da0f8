"""Closed-shell quantum chemistry."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import StrictBool

from hpcflow.chem import equations_of
from hpcflow.chem.arguments import CcsdOptions, HubbardChain, ReferenceOptions
from hpcflow.chem.fcidump_file import read_header
from hpcflow.chem.integrals import BLOCKS
from hpcflow.ops.builtin.tensor import cost_of, results_of
from hpcflow.ops.core.arguments import InputPath, Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.tensor.equation_systems.system import System
from hpcflow.validation import Count

_TEXT_BYTES_A_SECOND = 5e7


def _integrals(occupied: int, frozen: int, virtual: int, **more: str) -> Sketch:
    """The sketch of some integrals. `more` has further tensors, each with "o" or "v" for each of its axes."""
    lengths = {"o": occupied - frozen, "v": virtual}
    spaces = {"eo": "o", "ev": "v", "fov": "ov"} | {name: name for name in BLOCKS} | more
    arrays = {name: Sketch("array", tuple(lengths[each] for each in axes), "float64") for name, axes in spaces.items()}
    return Sketch(
        "integrals", parts={"hf": Sketch.number(), "occupied": Sketch("array", (occupied,), "int64"), **arrays}
    )


class _FromFile(Op):
    """A base of its own puts `path` first among the arguments, whose order is part of a step's key."""

    path: InputPath
    """The FCIDUMP file."""


class Fcidump(
    ReferenceOptions,
    _FromFile,
    name="chem.fcidump",
    runs="hpcflow.chem:fcidump",
    gives="integrals",
    version=2,
    bulky=True,
):
    """Read closed-shell integrals, find the Hartree-Fock reference, and make its orbitals canonical.

    `.hf` is the reference's total energy. The other parts are the tensors `eo`, `ev`, `fov`, `oooo`, `ooov`, `oovv`,
    `ovov`, `ovvv` and `vvvv`, in chemists' order, the list `occupied`, and the `occupied_rotation` and
    `virtual_rotation` from the file's orbitals to the canonical ones.
    """

    def sketch(self) -> Sketch:
        header = read_header(self.path)
        self.check_against(header.orbitals, header.electrons)
        full = header.electrons // 2
        rotations = {"occupied_rotation": "oo", "virtual_rotation": "vv"}
        return _integrals(full, self.frozen, header.orbitals - full, **rotations)

    def cost(self, workers: int) -> Cost:
        return Cost(self.path.stat().st_size / _TEXT_BYTES_A_SECOND, read_header(self.path).peak_bytes)


class Hubbard(Op, HubbardChain, name="chem.hubbard", runs="hpcflow.chem:hubbard", gives="integrals", bulky=True):
    """The integrals of a half-filled Hubbard chain with open ends, in the form that `chem.fcidump` gives."""

    def sketch(self) -> Sketch:
        return _integrals(self.sites // 2, 0, self.sites // 2)


class _Method(Op):
    integrals: Annotated[Sketch, Takes("integrals")]
    """From `chem.fcidump` or `chem.hubbard`."""
    workers: Unkeyed[Count | None] = None
    """How many workers share the work. By default all, or one if the molecule is small."""

    def _arguments(self) -> tuple[System, Sketch, dict[str, float]]:
        system = System(**equations_of(self.declared.name.removeprefix("chem.")))
        return system, replace(self.integrals, value=None), {"tolerance": 0.0}

    def sketch(self) -> Sketch:
        return results_of(*self._arguments())

    def cost(self, workers: int) -> Cost:
        return cost_of(*self._arguments(), workers)


class Mp2(_Method, name="chem.mp2", runs="hpcflow.chem:mp2", gives="record"):
    """Second-order perturbation theory: the correlation `.energy`, and its `.same_spin` and `.opposite_spin` parts."""


class Ccsd(
    CcsdOptions,
    _Method,
    HasPlannerHooks,
    name="chem.ccsd",
    runs="hpcflow.chem:ccsd",
    gives="record",
    version=2,
    bulky=True,
):
    """Coupled cluster with singles and doubles: the correlation `.energy`, `.t1`, `.t2` and `.iterations`.

    The amplitudes are in the orbitals of the FCIDUMP file, in its order.
    """

    max_iterations: Unkeyed[Count] = 100
    """The step fails if it has not converged by then."""
    excited: StrictBool = False
    """Accept a solution with a lower state below it, which is otherwise an error."""

    @classmethod
    def version_for(cls, arguments: Mapping[str, Any]) -> int:
        """Version 2 corrected the results for a user's own integrals.

        Those of the Hubbard chain were right, and keep version 1. They are the only integrals whose sketch has no
        rotations.
        """
        parts = arguments["integrals"].parts
        return 1 if parts and "occupied_rotation" not in parts else 2
