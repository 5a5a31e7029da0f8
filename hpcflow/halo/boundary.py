"""What lies outside an array."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np

from hpcflow.errors import InputError
from hpcflow.formula import suggest

Rule: TypeAlias = str | float | None
"""One of `RULES`, the value outside, or None for cells that are left as they are."""
Boundary: TypeAlias = tuple[tuple[Rule, Rule], ...]
BoundaryLike: TypeAlias = Rule | Sequence[Rule | Sequence[Rule]]

RULES = ("periodic", "edge", "symmetric", "antisymmetric")


def as_boundary(given: BoundaryLike, rank: int) -> Boundary:
    """From one rule for all, or one for each axis, which may be a (lower, upper) pair."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    axes = list(given) if isinstance(given, list | tuple) else [given] * rank
    pairs = [tuple(axis) if isinstance(axis, list | tuple) else (axis, axis) for axis in axes]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise InputError(
            f"expected one boundary, or a list of {rank}, each of which may be [lower, upper], but got {given}"
        )
    if any(pair.count("periodic") == 1 for pair in pairs):
        raise InputError(f"an axis is periodic on both sides or on neither, but got {given}")
    return tuple((_rule(lower), _rule(upper)) for lower, upper in pairs)


def _rule(given: object) -> Rule:
    if given is None or (isinstance(given, str) and given in RULES):
        return given
    if isinstance(given, Real) and not isinstance(given, bool):
        return int(given) if isinstance(given, Integral) and abs(int(given)) > 2**53 else float(given)
    raise InputError(f"a boundary is a number or the name of a rule, not {given!r}{suggest(given, RULES)}")


def image(index: int, length: int, rules: tuple[Rule, Rule]) -> tuple[int, int] | None:
    """The cell of an axis that `index` copies, and the sign that it takes. None if it copies no cell."""
    if 0 <= index < length:
        return index, 1
    rule = rules[index >= 0]
    if not isinstance(rule, str) or not length:
        return None
    if rule == "edge":
        return min(max(index, 0), length - 1), 1
    turns, cell = divmod(index, length)
    if rule == "periodic" or turns % 2 == 0:
        return cell, 1
    return length - 1 - cell, -1 if rule == "antisymmetric" else 1
