"""The arguments that Python callers and the `chem` ops share, with the rules that they must meet."""

from __future__ import annotations

from typing import Annotated

from pydantic import AfterValidator

from hpcflow.errors import InputError
from hpcflow.validation import Arguments, Count, Natural, Positive, Real

MAX_SITES = 128


def _half_filled(sites: int) -> int:
    if sites % 2 or sites > MAX_SITES:
        raise InputError(f"a half-filled closed shell needs an even number of sites from 2 to {MAX_SITES}, not {sites}")
    return sites


def _nonzero(hopping: float) -> float:
    if not hopping:
        raise InputError("the hopping must not be 0")
    return hopping


class HubbardChain(Arguments):
    sites: Annotated[Count, AfterValidator(_half_filled)]
    """An even number, which is also that of the electrons."""
    u: Real
    """The repulsion on a site."""
    t: Annotated[Real, AfterValidator(_nonzero)] = 1.0
    """The hopping between neighbours."""


class ReferenceOptions(Arguments):
    frozen: Natural = 0
    """How many of the occupied orbitals of lowest energy stay uncorrelated. It leaves `.hf` as it is."""
    occupied: list[Count] | None = None
    """The reference's orbitals, counted from 1. By default, those of the solution that the file was written from."""
    core: Real | None = None
    """The core energy, for a file that has no line for it."""

    def check_against(self, orbitals: int, electrons: int) -> None:
        """Refuse options that a system of this size cannot have."""
        pairs, listed = electrons // 2, self.occupied
        if self.frozen > pairs:
            raise InputError(f"frozen is {self.frozen}, but there are {pairs} occupied orbitals to count")
        if listed is not None and not (len(listed) == len(set(listed)) == pairs and max(listed) <= orbitals):
            raise InputError(
                f"occupied must list {pairs} different orbitals from 1 to {orbitals}, but it is {listed!r:.200}"
            )


class CcsdOptions(Arguments):
    tolerance: Positive = 1e-8
    """The loop ends when a pass changes the amplitudes by less than this, in the 2-norm."""
