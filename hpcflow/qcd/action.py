"""The parameters of a Wilson-type quark action."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from hpcflow.errors import InputError
from hpcflow.qcd.argument_rules import KAPPA, NU, OPEN_BOUNDARIES, XI, TimeBoundary, check_choice, real_momentum

BOUNDARY_FACTORS = {"antiperiodic": -1, "periodic": 1, "open": 0, "openqcd": 0}
"""The factor on a hop across the time boundary."""


@dataclass(frozen=True)
class Action:
    """M = A - D / 2, with A the mass, twisted mass and clover terms, and D the Wilson Dslash.

    Give `kappa` or `mass`. `csw` is one coefficient or (spatial, temporal), and `anisotropy` is (xi, nu);
    either pair may be a dict, as in a workflow.

    With the `time_boundary` "openqcd", quarks vanish on the first and the last time slice, and `cf` - 1 is added to the
    mass on the slices next to those.

    With a `boundary_twist` theta, quarks take the phase exp(2 pi i theta) around x, y and z. Their fields are kept
    periodic, and each link U_mu in M takes the phase exp(2 pi i theta_mu / L_mu) instead.
    """

    kappa: float | None = None
    mass: float | None = None
    csw: float | tuple[float, float] = 0.0
    twisted_mass: float = 0.0
    anisotropy: tuple[float, float] | None = None
    time_boundary: str = "antiperiodic"
    cf: float = 1.0
    boundary_twist: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        for name, keys in (("csw", ("spatial", "temporal")), ("anisotropy", ("xi", "nu"))):
            if isinstance(given := getattr(self, name), Mapping | Sequence) or getattr(given, "ndim", 0) > 0:
                pair = tuple(map(given.get, keys)) if isinstance(given, Mapping) else tuple(given)
                if len(given) != 2 or None in pair:
                    raise InputError(f"{name} has the two parts {' and '.join(keys)}, but got {given}")
                object.__setattr__(self, name, pair)
        if self.boundary_twist is not None:
            twist = real_momentum("boundary_twist", self.boundary_twist)
            object.__setattr__(self, "boundary_twist", twist if any(twist) else None)
        if (self.kappa is None) == (self.mass is None):
            raise InputError("an action needs either kappa or mass, and not both")
        check_choice("time_boundary", self.time_boundary, get_args(TimeBoundary))
        if self.kappa is not None:
            KAPPA.check(self.kappa)
        if self.anisotropy:
            XI.check(self.anisotropy[0])
            NU.check(self.anisotropy[1])
        if not all(map(math.isfinite, (self.diagonal, self.twisted_mass, self.cf, *self.clover))):
            raise InputError(f"the parameters of an action must be finite, but it is {self}")
        if self.cf != 1 and self.time_boundary != "openqcd":
            raise InputError(f"cf belongs to time_boundary: openqcd, but that is {self.time_boundary}: leave cf out")
        if self.twisted_mass == 0 and 0 in (self.diagonal, self.diagonal + self.cf - 1):
            raise InputError(f"at mass {self.mass} the operator has no diagonal to precondition with: change the mass")

    @property
    def is_open(self) -> bool:
        """Whether nothing crosses the time boundary."""
        return self.time_boundary in OPEN_BOUNDARIES

    @property
    def has_site_matrices(self) -> bool:
        """Whether A differs from site to site."""
        return any(self.clover) or self.cf != 1

    def link_angles(self, dims: Sequence[int]) -> list[float]:
        return twist_angles(self.boundary_twist, dims)

    def quark_times(self, extent: int) -> range:
        """The time slices on which quarks live, out of so many."""
        return range(1, extent - 1) if self.time_boundary == "openqcd" else range(extent)

    def check_lattice(self, extent: int, open_time: bool = False) -> None:
        """Refuse a gauge field that contradicts the boundary, by its extent in time and whether it is open."""
        if open_time and not self.is_open:
            raise InputError(
                f"the gauge field is open in time, but the quarks' time_boundary is {self.time_boundary}: write "
                "openqcd for quarks that vanish on the first and last time slices, or open to keep those slices"
            )
        if not self.quark_times(extent):
            raise InputError(f"time_boundary: openqcd needs at least 4 time slices, but the lattice has {extent}")

    def check_time(self, time: int, extent: int, what: str = "source") -> None:
        if time not in (times := self.quark_times(extent)):
            raise InputError(
                f"the {what} is at t = {time}, where quarks vanish with time_boundary: openqcd. "
                f"Put it at a time from {times[0]} to {times[-1]}"
            )

    @property
    def spatial_hop(self) -> float:
        """The factor on the hops in space."""
        xi, nu = self.anisotropy or (1, 1)
        return nu / xi

    @property
    def diagonal(self) -> float:
        """The real number on the diagonal of M, which is 4 + m without anisotropy."""
        mass = 1 / (2 * self.kappa) - 4 if self.kappa else self.mass
        assert mass is not None
        return 1 + 3 * self.spatial_hop + mass

    @property
    def clover(self) -> tuple[float, float]:
        """The coefficients of the spatial and the temporal planes."""
        spatial, temporal = self.csw if isinstance(self.csw, Sequence) else (self.csw, self.csw)
        return spatial / (self.anisotropy or (1, 1))[0], temporal


def twist_angles(boundary_twist: Sequence[float] | None, dims: Sequence[int]) -> list[float]:
    """The angle by which a boundary twist turns each link along x, y, z and t."""
    twist = (*(boundary_twist or (0, 0, 0)), 0)
    return [2 * math.pi * theta / extent for theta, extent in zip(twist, dims, strict=True)]
