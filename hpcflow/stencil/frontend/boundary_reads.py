"""Works out what a step reads outside the grid, to fill in missing boundaries and to refuse wrong schemes.

A field without a boundary gets one if the other fields leave no doubt about it.

A temporary has no boundary: outside the grid it is computed from its fields' values there. That is right for a flux. It
is wrong for a stage of a time scheme, such as `k1` in Runge-Kutta, which must itself obey the wall. Such a stage is
recognised by the shape of its formula and by trying it on sample values, and is refused.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcflow import formula
from hpcflow.errors import InputError
from hpcflow.halo.boundary import Boundary, Rule, image
from hpcflow.stencil.frontend.expression_graph import Node, Offset, extent, loads, node, ordered, reach, rewrite
from hpcflow.stencil.frontend.statements import TracedStep, Version
from hpcflow.stencil.frontend.terms import FUNCTIONS, OPERATORS

_MIRRORS = {"symmetric", "antisymmetric"}
_SIDES = ("lower", "upper")
_TRIALS = 16
_DISTURBANCE = 1e-13
_LEVELS = np.linspace(0.1, 2, _TRIALS)
_COEFFICIENT = 0.37
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **formula.OPERATORS,
    **OPERATORS,
    **FUNCTIONS,
    "fma": lambda a, b, c: a * b + c,
    "widen": np.positive,
    "narrow": np.positive,
    "laplace": np.positive,
}


@dataclass(frozen=True)
class BoundaryAnalysis:
    """The boundaries of a traced step.

    `given` has those that the user wrote, and `varying` the axes along which each field's init may vary. Only the cells
    that lie `margins` inside the edges are updated; those are 0 without `interior`.
    """

    step: TracedStep
    shape: Sequence[int]
    given: Sequence[Boundary | None]
    varying: Sequence[Collection[int]]
    margins: Sequence[tuple[int, int]]

    def boundary(self, field: int) -> Boundary:
        """The field's own boundary, or else the one that the other fields imply. It raises if they imply none."""
        return self.given[field] or tuple(self._implied(field, axis) for axis in range(self.step.rank))

    def require_no_stage(self, boundaries: Sequence[Boundary]) -> None:
        """Raises if a formula that stands for a stage of a time scheme is read beyond a wall."""
        offsets: dict[Node, list[Offset]] = defaultdict(list)
        for root, offset in self.step.shifts:
            offsets[root].append(offset)
        for root in offsets:
            for axis, read in enumerate(extent(offsets[root], self.step.rank)):
                if any(read) and self._is_stage(root, axis, read) and not self._obeys(root, axis, read, boundaries):
                    raise InputError(self._advice(root, axis))
        for part, places in self._parts_of(offsets).items():
            fields = sorted({version.field for version, _ in loads([part])} & self._changing)
            for (axis, read), field in product(enumerate(extent(places, self.step.rank)), fields):
                walled = any(read) and not self._obeys(part, axis, read, boundaries, field)
                if walled and (self._replaces(part, field) or self._shares_a_rate(part, field)):
                    raise InputError(self._advice(part, axis))

    def _parts_of(self, offsets: Mapping[Node, list[Offset]]) -> dict[Node, list[Offset]]:
        """These formulas, and those of their parts that are named or also used elsewhere, each with its offsets."""
        users: dict[Node, set[Node]] = defaultdict(set)
        for each in (each for root in self.step.assigned for each in ordered([root])):
            for arg in each.args:
                users[arg].add(each)
        found: dict[Node, list[Offset]] = defaultdict(list)
        for root, places in offsets.items():
            inside = set(parts := ordered([root]))
            for part in parts:
                if part.args and (part is root or part in self.step.temporaries or users[part] - inside):
                    found[part] += places
        return found

    def _uniform(self, root: Node) -> Node:
        """A formula in terms of the fields at the start of the step, supposing that each is the same in every cell."""
        return _without_offsets(root, self._uniform_versions)

    @cached_property
    def _uniform_versions(self) -> dict[Version, Node]:
        found: dict[Version, Node] = {}
        for version in self.step.versions:
            start = node("load", attr=(version, (0,) * self.step.rank))
            found[version] = _without_offsets(version.definition, found) if version.definition else start
        return found

    def _replaces(self, part: Node, field: int) -> bool:
        """Whether a field's next value builds on the formula `part`, wholly or partly, instead of on the field.

        This is tried on uniform fields. A flux then has no effect, since only its differences count. A slow decay of
        the field beside a small source is not taken for a replacement.
        """
        kept = 1 if self._starts(part) else 0.9
        part, new = self._uniform(part), self._uniform_versions[self.step.latest[field]]
        if part not in ordered([new]):
            return False
        before, raised = _at_level(new, field, _LEVELS), _at_level(new, field, 1.1 * _LEVELS)
        alone = _at_level(new, field, 1.1 * _LEVELS, {part: _at_level(part, field, _LEVELS).values})
        noise = max(before.noise, raised.noise, alone.noise, _DISTURBANCE)
        through_part, directly = raised.values - alone.values, alone.values - before.values
        return bool(((through_part > noise) & (directly < kept * _LEVELS / 10 - noise)).any())

    def _shares_a_rate(self, part: Node, field: int) -> bool:
        """Whether a formula and the update add the same temporary to a field, as in Heun's `u + k1`."""
        if field not in {start.attr[0].field for start in self._starts(part)}:
            return False
        both = self._uniform(part), self._uniform_versions[self.step.latest[field]]

        def grows(root: Node, rate: Node) -> bool:
            low, high = (_at_level(root, field, _LEVELS, {rate: value}) for value in (0.0, 0.1))
            return bool((high.values - low.values > max(low.noise, high.noise)).all())

        named = (each for each in ordered([part]) if each.args and each in self.step.temporaries and each is not part)
        rates = (self._uniform(each) for each in named if any(v.field in self._changing for v, _ in loads([each])))
        return any(all(grows(root, rate) for root in both) for rate in rates)

    @cached_property
    def _roots(self) -> list[Node]:
        return [*self.step.assigned, *(root for _, root in self.step.reduced)]

    @cached_property
    def _changing(self) -> set[int]:
        return {version.field for version in self.step.versions if version.definition}

    @cached_property
    def _offsets(self) -> Mapping[int, set[Offset]]:
        """The offsets at which each field is read."""
        found: dict[int, set[Offset]] = {}
        for version, offset in (load for root in self._roots for load in loads([root])):
            found.setdefault(version.field, set()).add(offset)
        return found

    def _is_read_beyond(self, field: int, axis: int, side: int) -> bool:
        return extent(self._offsets.get(field, ()), self.step.rank)[axis][side] > self.margins[axis][side]

    def _implied(self, field: int, axis: int) -> tuple[Rule, Rule]:
        sides = [side for side in (0, 1) if self._is_read_beyond(field, axis, side)]
        written = {other: each[axis] for other, each in enumerate(self.given) if each}
        periodic = {other for other, (lower, _) in written.items() if lower == "periodic"}
        if sides and periodic:
            deciding = (written.keys() & self._changing) or written.keys()
            if deciding <= periodic and (field not in self._changing or periodic & self._changing):
                return "periodic", "periodic"
            if field in self._changing or deciding & periodic:
                other = self.step.fields[min(periodic)]
                raise self._no_default(field, axis, sides[0], f"'{other}' is periodic there", "periodic, or 0")
        at_wall = self._of_changing_field if field in self._changing else self._of_coefficient
        lower, upper = (at_wall(field, axis, side) if side in sides else 0.0 for side in (0, 1))
        return lower, upper

    def _walls(self, axis: int, side: int) -> dict[int, Rule]:
        """The rules that the user wrote for the fields that change."""
        return {other: each[axis][side] for other, each in enumerate(self.given) if each and other in self._changing}

    def _of_coefficient(self, field: int, axis: int, side: int) -> Rule:
        """The default rule at a wall, for a field that no statement assigns."""
        walls = set(self._walls(axis, side).values())
        if axis not in self.varying[field] or walls == {"edge"}:
            return "edge"
        if walls and all(isinstance(rule, str) for rule in walls):
            return "symmetric"
        if not self._changing & self._offsets.keys():  # Nothing evolves, so this field is the operand.
            return 0.0
        raise self._no_default(field, axis, side, "it varies along that axis", "edge to repeat its last cell, or 0")

    def _of_changing_field(self, field: int, axis: int, side: int) -> Rule:
        """The default rule at a wall, for a field that is assigned. It is 0.

        It raises if the field is computed from one that is not 0 at this wall, or if its formula is not 0 there.
        """
        for root in (each.definition for each in self.step.versions if each.field == field and each.definition):
            inputs = {version.field for version, _ in loads([root])}
            walls = {other: rule for other, rule in self._walls(axis, side).items() if other in inputs and rule != 0}
            numbers = {other: rule for other, rule in walls.items() if isinstance(rule, int | float)}
            if len(numbers) < len(walls) or (numbers and _depends_on(root, numbers)):
                other, rule = min(walls.items())
                why = f"it is computed from '{self.step.fields[other]}', whose boundary is {rule}"
                raise self._no_default(field, axis, side, why, f"{rule} too, or 0")
            if field not in self.step.carried() and self._stays_away_from_zero(root, field):
                raise self._no_default(
                    field, axis, side, "its formula is not 0 there", "its value at the wall, or edge"
                )
        return 0.0

    def _stays_away_from_zero(self, root: Node, field: int) -> bool:
        """Whether a formula without offsets, such as 1 + u**2, is nonzero where the changing fields are 0."""
        if any(version.field == field or any(offset) for version, offset in loads([root])):
            return False
        at_wall = _Sample.of(root, lambda leaf: float(leaf.op != "load" or leaf.attr[0].field not in self._changing))
        return bool(abs(at_wall.values).max() > at_wall.noise)

    def _no_default(self, field: int, axis: int, side: int, why: str, choices: str) -> InputError:
        return InputError(
            f"'{self.step.fields[field]}' is read beyond the {_SIDES[side]} edge of axis {axis}, and {why}: "
            f"give it a boundary, such as {choices}"
        )

    def _is_stage(self, root: Node, axis: int, read: tuple[int, int]) -> bool:
        """Whether a formula is a stage, whose values belong to the cells, and not a flux, which belongs to their faces.

        `read` is how far below and above it is read on the axis. A flux is read from one side only, or its own offsets
        lean as far one way as its readers' lean the other.
        """
        inputs = [(version.field, offset) for version, offset in loads([root]) if version.field in self._changing]
        below, above = extent((offset for _, offset in inputs), self.step.rank)[axis]
        advanced = {start.attr[0].field for start in self._starts(root)}
        for version in (each for each in self.step.versions if each.definition and each.field in advanced):
            assert version.definition
            if root in _addends(version.definition) and self._starts(version.definition) == self._starts(root):
                return True  # The field's next value goes on from it, as in operator splitting.
        if not (below or above):
            return False
        if any(root is each.definition and each.field in dict(inputs) for each in self.step.versions):
            return True  # It is a field's next value.
        if advanced - {field for field, offset in inputs if offset[axis]}:  # As h + dt * (e[1] - e) does.
            return True
        is_centred = min(below, above, *read) > 0 and not (above - below == read[0] - read[1] != 0)
        return is_centred and (bool(advanced) or not any(self.margins[axis]))

    def _starts(self, root: Node) -> list[Node]:
        """The changing fields to which a formula adds something, as `u + dt * rate` does to `u`."""
        here = (term for term in _addends(root) if term.op == "load" and not any(term.attr[1]))
        return [term for term in here if term.attr[0].field in self._changing]

    def _obeys(
        self, root: Node, axis: int, read: tuple[int, int], boundaries: Sequence[Boundary], stage_of: int | None = None
    ) -> bool:
        """Whether a formula, computed outside the grid, equals a field that has the same boundary."""
        if any(self.margins[axis]):
            return False
        changing, length = {version.field for version, _ in loads([root])} & self._changing, self.shape[axis]
        sample = partial(_sample, boundaries, axis, length)
        for side in (side for side in (0, 1) if read[side]):
            rules = {boundaries[field][axis][side] for field in changing}
            if rules == {"periodic"}:
                continue
            ghost, inner = (-1, 0) if side == 0 else (length, length - 1)
            if stage_of is not None and not isinstance(boundaries[stage_of][axis][side], str):
                expected = sample(self._uniform_versions[self.step.versions[stage_of]], ghost)
            elif any(isinstance(rule, str) for rule in rules):
                expected = sample(root, inner)
            elif len(starts := self._starts(root)) == 1:  # A wall of fixed value holds for every stage of its field.
                expected = sample(starts[0], ghost)
            else:  # At least, what lies beyond such a wall does not depend on the cells inside.
                expected = sample(root, ghost, redrawn=changing)
            found = sample(root, ghost)
            if not any(found.agrees_with(expected, sign) for sign in ((1, -1) if rules & _MIRRORS else (1,))):
                return False
        return True

    def _advice(self, root: Node, axis: int) -> str:
        parts = set(ordered([root]))
        named = ((name, each) for each, name in self.step.temporaries.items() if each in parts)
        names = [name for name, each in named if each is root or any(reach([each], self.step.rank)[axis])]
        what = f"the temporary '{names[-1]}'" if names else "a part of the update"
        return (
            f"{what} is read beyond a wall of axis {axis}, where it would ignore the boundary. Declare it and any "
            "other stage of a time scheme in 'fields', each with its own boundary: a rate of change is 0 at a wall "
            "of fixed value"
        )


def _addends(root: Node) -> Iterator[Node]:
    """The terms that a formula adds with the factor 1. Each comes at most twice, which bounds the work."""
    stack, seen = [root], Counter[Node]()
    while stack:
        seen[each := stack.pop()] += 1
        if seen[each] <= 2:
            yield each
            stack += {"+": each.args, "-": each.args[:1], "fma": each.args[2:]}.get(each.op, ())


class _Sample(NamedTuple):
    """A formula's values in some trials, and a bound on their rounding errors."""

    values: NDArray[np.float64]
    noise: float

    @classmethod
    def of(cls, root: Node, leaf: Callable[[Node], Any], held: Mapping[Node, Any] | None = None) -> _Sample:
        """Evaluate a formula, with `leaf` giving the leaves' values and `held` overriding those of some parts.

        The noise is measured by computing once more, with every operation's result slightly disturbed.
        """
        values: dict[Node, Any] = {}
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            for each in ordered([root]):
                if held and each in held:
                    values[each] = np.full((2, _TRIALS), held[each], float)
                elif each.args:
                    exact = _ON_ARRAYS[each.op](*(values[arg] for arg in each.args))
                    values[each] = exact * [np.ones(_TRIALS), 1 + _DISTURBANCE * rng.normal(size=_TRIALS)]
                else:
                    values[each] = np.full((2, _TRIALS), each.attr if each.op == "number" else leaf(each), float)
            exact, disturbed = np.nan_to_num(values[root], posinf=0, neginf=0)
        return cls(exact, float(abs(disturbed - exact).max()))

    def agrees_with(self, other: _Sample, sign: int = 1) -> bool:
        return bool(abs(self.values - sign * other.values).max() <= max(self.noise, other.noise))


def _without_offsets(root: Node, versions: Mapping[Version, Node]) -> Node:
    def here(leaf: Node) -> Node:
        if leaf.op == "index":
            return node("index", attr=(leaf.attr[0], 0))
        return versions[leaf.attr[0]] if leaf.op == "load" else leaf

    return rewrite([root], here)[0]


def _at_level(root: Node, field: int, levels: NDArray[np.float64], held: Mapping[Node, Any] | None = None) -> _Sample:
    """A formula where one field takes these `levels`, and every other field, index and the step has one fixed value."""
    return _Sample.of(
        root, lambda leaf: levels if leaf.op == "load" and leaf.attr[0].field == field else _COEFFICIENT, held
    )


def _depends_on(root: Node, walls: Mapping[int, float]) -> bool:
    """Whether a formula changes with the value of the uniform fields in `walls`, unlike a difference of cells."""

    def at(level: float) -> _Sample:
        levels = {field: level * value for field, value in walls.items()}
        return _Sample.of(root, lambda leaf: levels.get(leaf.attr[0].field, 1.0) if leaf.op == "load" else 1.0)

    return not at(1).agrees_with(at(0))


def _sample(
    boundaries: Sequence[Boundary], axis: int, length: int, root: Node, cell: int, redrawn: Collection[int] = ()
) -> _Sample:
    """A formula in one cell of an axis, on reproducible random fields. Those that are `redrawn` get other values."""

    def leaf(each: Node) -> Any:
        if each.op == "step":
            return 1.0
        if each.op == "index":
            return each.attr[1] + cell * (each.attr[0] == axis)
        version, offset = each.attr
        place, rules = cell + offset[axis], boundaries[version.field][axis]
        if (source := image(place, length, rules)) is None:
            return rules[place >= 0]
        seed = version.field, version.field in redrawn, source[0], offset[:axis], offset[axis + 1 :]
        return source[1] * np.random.default_rng(zlib.crc32(repr(seed).encode())).uniform(0.1, 0.9, _TRIALS)

    return _Sample.of(root, leaf)
