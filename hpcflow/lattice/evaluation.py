"""Computing lazy fields and numbers, as one program."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.kernel import to_host
from hpcflow.lattice.geometry import cut
from hpcflow.lattice.graph import Kind, Node, inputs_of
from hpcflow.lattice.inputs import Input
from hpcflow.lattice.planning.phases import FormulaPhases
from hpcflow.lattice.trees import leaves, map_leaves
from hpcflow.program import Block, Job, Phase, Program, Run, job, read, scope

Dims = tuple[int, ...]


class Lazy(ABC):
    """A field or an array of numbers that is not computed yet. `dims` are its lattice's extents, if it has one."""

    dims: Dims | None

    @abstractmethod
    def root(self) -> Node:
        """The node that a program must make for it."""

    @abstractmethod
    def computed(self, value: Any) -> Any:
        """What users get, given the root's `Field` or array."""

    def compute(self) -> Any:
        """The value. To compute several in one pass over their inputs, give them all to `lattice.compute`."""
        return compute(self)

    def __bool__(self) -> bool:
        raise InputError(
            "a lazy value is neither true nor false yet: for a choice at each site write where(condition, a, b), "
            "for a loop iterate(..., until=...), and for a number .compute(). Join conditions with &, | and ~"
        )


def same_lattice(values: Iterable[Lazy]) -> Dims | None:
    """The extents that all share."""
    found = sorted({value.dims for value in values if value.dims})
    if len(found) > 1:
        raise InputError(f"a formula lives on one lattice, but this one mixes {list(found[0])} with {list(found[1])}")
    return found[0] if found else None


@job
def compute(values: Any, name: str = "formula", distribution: Distribution | None = None) -> Job[Any]:
    """Lazy values, or lists and dicts that hold some, with each one computed. What they have in common is done once.

    Fields stay on the workers, cut as the largest input is. Numbers come back as Python numbers or NumPy arrays.
    """
    lazy = {id(value): value for value in leaves(values) if isinstance(value, Lazy)}
    if not lazy:
        return values
    roots = {number: value.root() for number, value in lazy.items()}
    if any(root.loops for root in roots.values()):
        raise InputError(
            "a value inside the step of `iterate` differs from pass to pass, and cannot be computed by itself: "
            "leave it lazy, and choose with where or numpy.where. To see its numbers, give the loop `record`"
        )
    dims = same_lattice(lazy.values()) or (1, 1, 1, 1)
    found = yield from evaluate(list(dict.fromkeys(roots.values())), dims, name, distribution)
    return map_leaves(lambda value: value.computed(found[roots[id(value)]]) if id(value) in lazy else value, values)


def evaluate(roots: Sequence[Node], dims: Dims, name: str, distribution: Distribution | None) -> Job[dict[Node, Any]]:
    inputs = inputs_of(roots)
    if distribution is None:
        whole = [each for each in inputs if len(each.times) == dims[3]]
        distribution = max(whole, key=_bulk).distribution if whole else (yield from cut(dims))
    formula, blocks = FormulaPhases(roots, distribution), {}
    for each in sorted(inputs, key=_bulk, reverse=True):  # If inputs lie apart, the gang goes to the first.
        blocks[formula.names[each]] = yield from each.blocks(distribution)
    fields = {root: formula.names[root] for root in roots if root.kind is Kind.OUTPUT}
    numbers = [root for root in roots if root not in fields]
    collect = Run(_collect, tuple(read(formula.names[root]) for root in numbers), makes="numbers", only=[0])
    outcome = yield Program(
        name,
        len(distribution),
        [*formula.phases, collect] if numbers else formula.phases,
        blocks,
        outputs=list(fields.values()),
        scalars=["numbers"] * bool(numbers),
        watch=formula.watch,
        distribution=distribution,
    )
    return dict(zip(numbers, outcome.scalars["numbers"][0] if numbers else (), strict=True)) | {
        root: Field(distribution, outcome.outputs[output], np.dtype(float if root.is_real else complex), root.detail)
        for root, output in fields.items()
    }


def _bulk(each: Input) -> tuple[bool, int]:
    """An input in several blocks stays where it is, rather than going to the one block of a larger input."""
    return len(each.distribution) > 1, each.stride


def _collect(block: Block, values: tuple[Any, ...]) -> list[Any]:
    return list(map(to_host, values))


def phases_of(output: Lazy, distribution: Distribution, names: Mapping[Field, str], made: str) -> list[Phase]:
    """Phases for a program of your own. They make the value `made`, and read each field under the name given for it."""
    formula = FormulaPhases([root := output.root()], distribution)
    shared = {formula.names[each]: names[each.field] for each in inputs_of([root])}
    return scope(made, formula.phases, shared | {formula.names[root]: made})
