"""Groups a traced step into stages, each one sweep over the cells, and gives the fields' versions their buffers.

Statements fuse into one stage until one of them reads a new version in another cell. A copy such as `old = u` takes
over the other field's buffer, and a version that is read only in its own cell is overwritten in place.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hpcflow.halo.boundary import Boundary, Rule
from hpcflow.stencil.frontend.expression_graph import Node, Tape, extent, loads, node, rewrite
from hpcflow.stencil.frontend.statements import TracedStep, Version


class Write(NamedTuple):
    slot: int
    field: int
    has_sources: bool


class Stage(NamedTuple):
    """One sweep over the cells. The tape has a result for each of the writes."""

    tape: Tape
    writes: tuple[Write, ...]


@dataclass(frozen=True)
class Scheme:
    """A time step as stages that read and write numbered slots, each of which holds a buffer.

    Slot `f` holds field `f` between steps, and the later slots are scratch space. After a step, slot `s` takes the
    buffer of slot `rotation[s]`. `models[s]` is the field whose boundary and fixed cells slot `s` shares. `reduced`
    computes the operands of the `reductions`, from the slots after the rotation. `wraps` marks the periodic axes.
    """

    stages: tuple[Stage, ...]
    rotation: tuple[int, ...]
    models: tuple[int, ...]
    boundaries: tuple[Boundary, ...]
    wraps: tuple[bool, ...]
    reduced: Tape
    reductions: tuple[str, ...]

    @cached_property
    def changing(self) -> tuple[int, ...]:
        """The slots that are written or rotated. The others hold coefficients."""
        written = {write.slot for stage in self.stages for write in stage.writes}
        return tuple(slot for slot, source in enumerate(self.rotation) if slot != source or slot in written)

    @cached_property
    def radius(self) -> tuple[int, ...]:
        """How far a stage reads along each axis."""
        return self.radius_of(*(stage.tape for stage in self.stages))

    def radius_of(self, *tapes: Tape) -> tuple[int, ...]:
        return tuple(map(max, extent((offset for tape in tapes for _, offset in tape.loads), len(self.wraps))))

    def boundary(self, slot: int) -> Boundary:
        return self.boundaries[self.models[slot]]

    def buffer_order(self, steps: int) -> tuple[int, ...]:
        """For each slot, the number of the buffer that it holds after so many steps."""
        return self._buffer_orders[steps % len(self._buffer_orders)]

    @cached_property
    def _buffer_orders(self) -> list[tuple[int, ...]]:
        orders = [tuple(range(len(self.rotation)))]
        while (following := tuple(orders[-1][source] for source in self.rotation)) != orders[0]:
            orders.append(following)
        return orders


def compile_scheme(step: TracedStep, declared: Sequence[Boundary], fixed_cells: Sequence[Hashable]) -> Scheme:
    """`fixed_cells` stands for each field's cells that no step updates. Only equal ones can share a buffer."""
    boundaries, wraps = _effective(step, declared)
    pools = list(zip(boundaries, fixed_cells, strict=True))
    definitions, finals, reduced = _without_copies(step, pools)
    stages, formulas = _fused(definitions, step.versions)
    stored = _needed(formulas, finals, reduced)
    by_stage = [[v for v in formulas if v in stored and stages[v] == s] for s in range(max(stages.values()) + 1)]
    by_stage = [versions for versions in by_stage if versions] or [[]]
    kept = {*finals, *(version for version, _ in loads(reduced))}
    slots, models = _allocate(by_stage, formulas, step.versions[: len(finals)], kept, pools)
    rotation = [slots[version] for version in finals]
    for model in models[len(finals) :]:
        rotation.append(next(s for s, m in enumerate(models) if s not in rotation and pools[m] == pools[model]))

    def tape(roots: Sequence[Node], order: Sequence[int]) -> Tape:
        def placed(leaf: Node) -> Node:
            return node("load", attr=(order.index(slots[leaf.attr[0]]), leaf.attr[1])) if leaf.op == "load" else leaf

        return Tape.of(rewrite(roots, placed))

    def stage(versions: Sequence[Version]) -> Stage:
        writes = tuple(Write(slots[v], v.field, v.has_sources) for v in versions)
        return Stage(tape([formulas[v] for v in versions], range(len(models))), writes)

    kinds = tuple(kind for kind, _ in step.reduced)
    return Scheme(
        tuple(map(stage, by_stage)), tuple(rotation), tuple(models), boundaries, wraps, tape(reduced, rotation), kinds
    )


def _effective(step: TracedStep, declared: Sequence[Boundary]) -> tuple[tuple[Boundary, ...], tuple[bool, ...]]:
    """Each field's boundary, and which axes are periodic.

    Along an axis where nothing reads a field, it takes the rule of a field that is read, so that they can share
    buffers.
    """
    roots = [version.definition for version in step.versions if version.definition] + [r for _, r in step.reduced]
    reads = {(version.field, offset) for root in roots for version, offset in loads([root])}
    assigned = {version.field for version in step.versions if version.definition}
    by_axis: list[list[tuple[Rule, Rule]]] = []
    for axis in range(step.rank):
        read = {field for field, offset in reads if offset[axis]}
        first = min(read or range(len(declared)), key=lambda field: (field not in assigned, field))
        by_axis.append([declared[field if field in read else first][axis] for field in range(len(declared))])
    wraps = tuple(all(lower == "periodic" for lower, _ in rules) for rules in by_axis)
    return tuple(zip(*by_axis, strict=True)), wraps


def _without_copies(
    step: TracedStep, pools: Sequence[Hashable]
) -> tuple[dict[Version, Node], list[Version], list[Node]]:
    """The definitions, each field's final version and the reductions, with copies such as `old = u` made aliases."""
    same: dict[Version, Version] = {}
    definitions: dict[Version, Node] = {}

    def resolved(leaf: Node) -> Node:
        return node("load", attr=(same.get(leaf.attr[0], leaf.attr[0]), leaf.attr[1])) if leaf.op == "load" else leaf

    for version in step.versions:
        if version.definition:
            [root] = rewrite([version.definition], resolved)
            is_copy = root.op == "load" and not any(root.attr[1]) and not version.has_sources
            if is_copy and pools[root.attr[0].field] == pools[version.field]:
                same[version] = root.attr[0]
            else:
                definitions[version] = root
    finals = [same.get(version, version) for version in step.latest]
    for field, version in enumerate(finals):
        if finals.count(version) > 1 and field != version.field:  # Two fields cannot end a step in one buffer.
            finals[field] = Version(field)
            definitions[finals[field]] = node("load", attr=(version, (0,) * step.rank))
    return definitions, finals, rewrite([root for _, root in step.reduced], resolved)


def _fused(
    definitions: dict[Version, Node], versions: Sequence[Version]
) -> tuple[dict[Version, int], dict[Version, Node]]:
    """Each version's earliest stage, and its formula with the versions of the same stage inlined."""
    stages = {version: -1 for version in versions if not version.definition}
    formulas: dict[Version, Node] = {}
    for version, root in definitions.items():
        stage = max([0, *(stages[read] + (any(offset) or read.has_sources) for read, offset in loads([root]))])

        def inlined(leaf: Node, stage: int = stage) -> Node:
            fuses = leaf.op == "load" and stages[leaf.attr[0]] == stage
            return node("narrow", formulas[leaf.attr[0]]) if fuses else leaf

        stages[version], [formulas[version]] = stage, rewrite([root], inlined)
    return stages, formulas


def _needed(formulas: dict[Version, Node], finals: Sequence[Version], reduced: Sequence[Node]) -> set[Version]:
    """The versions that must be stored, because the end of the step or a later stage reads them."""
    needed = {*finals, *(version for version, _ in loads(reduced))}
    for version in reversed(formulas):
        if version in needed:
            needed.update(read for read, _ in loads([formulas[version]]))
    return needed


def _allocate(
    by_stage: Sequence[Sequence[Version]],
    formulas: dict[Version, Node],
    initial: Sequence[Version],
    kept: set[Version],
    pools: Sequence[Hashable],
) -> tuple[dict[Version, int], list[int]]:
    """Each stored version's slot, and each slot's model field. The `kept` versions must outlast the step."""
    reads = [list(loads(formulas[version] for version in versions)) for versions in by_stage]
    slots, holders, models = {v: v.field for v in initial}, list(initial), [v.field for v in initial]
    for stage, versions in enumerate(by_stage):
        busy = {*kept, *versions, *(read for read, offset in reads[stage] if any(offset))}
        busy.update(read for later in reads[stage + 1 :] for read, _ in later)
        in_cache = {read for read, _ in reads[stage]}
        for version in versions:
            free = [
                s for s, held in enumerate(holders) if held not in busy and pools[models[s]] == pools[version.field]
            ]
            if not free:
                free, holders, models = [len(holders)], [*holders, version], [*models, version.field]
            slots[version] = min(free, key=lambda slot: holders[slot] not in in_cache)
            holders[slots[version]] = version
    return slots, models
