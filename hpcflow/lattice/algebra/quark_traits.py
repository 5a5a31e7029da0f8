"""What a formula knows of the quarks in it: where time and phases count from, and its sign across the time boundary."""

from __future__ import annotations

import cmath
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hpcflow.errors import InputError

SAME_LINKS = 1e-4
"""How far two fingerprints of one configuration may differ, as they do after a file in single precision."""

ANTIPERIODIC = "antiperiodic"
_MIXED = frozenset(["mixed"])


@dataclass(frozen=True)
class QuarkTraits:
    """`origins` has the site of each source, with () for an unknown one. A field with no quark has none.

    `signs` names the factors that the field takes across the time boundary, each of which squares to one: ANTIPERIODIC,
    or another word for an unknown sign. It is None if no propagator is in the field. `is_open` says that quarks do not
    cross the boundary at all. `configuration` is the fingerprint of the links on which they were solved. `facts` has
    the further pairs of a name and a value that all its propagators agree on. `link_angles` has those of each
    propagator whose boundary twist is known.
    """

    origins: frozenset[tuple[int, ...]] = frozenset()
    signs: frozenset[str] | None = None
    is_open: bool = False
    configuration: float | None = None
    facts: frozenset[tuple[str, Any]] = frozenset()
    link_angles: frozenset[tuple[float, ...]] = frozenset()

    def as_plain(self) -> dict[str, Any]:
        """In a form that a store can keep."""
        return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(self).items()}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> QuarkTraits:
        fields: dict[str, Any] = {name: frozenset(x) if isinstance(x, list) else x for name, x in plain.items()}
        return cls(**fields)

    def times(self, other: QuarkTraits) -> QuarkTraits:
        if self.signs is None or other.signs is None:
            return self.plus(other)
        if self._is_foreign_to(other.configuration):
            raise InputError(
                "these quarks were solved on different gauge configurations, so their product is no correlator. "
                "If you changed the links yourself, say whose they are with "
                "qcd.Gauge(links, configuration=original.configuration)"
            )
        return replace(self.plus(other), signs=(self.signs ^ other.signs) | (_MIXED & (self.signs | other.signs)))

    def _is_foreign_to(self, theirs: float | None) -> bool:
        mine = self.configuration
        return mine is not None and theirs is not None and not math.isclose(mine, theirs, abs_tol=SAME_LINKS)

    def check_solved_on(self, configuration: float | None) -> None:
        if self._is_foreign_to(configuration):
            raise InputError(
                "this quark was solved on another gauge configuration than these links, or in another gauge. If they "
                "are a smeared copy, say so with qcd.Gauge(links, configuration=original.configuration)"
            )

    def twist(self, mu: int) -> complex:
        """The phase of each link along `mu` in the quarks' Dirac operators."""
        angle, *others = {angles[mu] for angles in self.link_angles} or {0.0}
        if others:
            raise InputError(
                f"these quarks have different boundary twists along {'xyzt'[mu]}, so a covariant shift has no single "
                "phase: shift each quark by itself, or give a list of links, such as list(U), which is used as it is"
            )
        return cmath.exp(1j * angle) if angle else 1

    def plus(self, other: QuarkTraits) -> QuarkTraits:
        if other is NO_QUARKS or self is NO_QUARKS:
            return self if other is NO_QUARKS else other
        solved = [each for each in (self, other) if each.signs is not None] or [self]
        return QuarkTraits(
            self.origins | other.origins,
            solved[0].signs if solved[0].signs == solved[-1].signs else _MIXED,
            self.is_open or other.is_open,
            other.configuration if self.configuration is None else self.configuration,
            solved[0].facts & solved[-1].facts,
            self.link_angles | other.link_angles,
        )

    def nonlinear(self) -> QuarkTraits:
        """Those of a function of the field that is neither even nor odd."""
        return replace(self, signs=_MIXED) if self.signs else self

    @property
    def origin(self) -> tuple[int, ...]:
        origin, *others = sorted(self.origins) or [(0, 0, 0, 0)]
        if not origin or others:
            found = (
                f"the quarks here start at {list(origin)} and at {list(others[0])}"
                if origin
                else "a quark here has no single origin, as when it is made of a bare array or of several sources"
            )
            raise InputError(f"time and phases count from the source, but {found}: give origin=[x, y, z, t]")
        return origin

    @property
    def sign(self) -> int:
        if (signs := self.signs or frozenset()) >= _MIXED:
            raise InputError(
                "the sign of this field at the time boundary is not definite: it adds terms whose signs may differ, "
                "or is a function of a quark that is neither even nor odd. Take each term by itself, or give by_time "
                "an origin at t = 0"
            )
        if signs - {ANTIPERIODIC}:
            raise InputError(
                "the sign of this field depends on the time boundary, which a quark in it does not know: "
                "make that quark with qcd.Propagator(array, origin, time_boundary)"
            )
        return -1 if self.signs else 1


NO_QUARKS = QuarkTraits()
