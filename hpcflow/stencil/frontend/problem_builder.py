"""Checks an evolution's arguments and compiles them to a `Problem`, without reading an array or importing LLVM."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from hpcflow.errors import InputError, Mistakes, located
from hpcflow.field import Distribution, Region
from hpcflow.field.file_conventions import decoded
from hpcflow.formula import CONSTANTS, Expression, FormulaError, Name, names_in, parse, suggest, walk
from hpcflow.halo.boundary import Boundary, as_boundary
from hpcflow.stencil.frontend import sources_receivers
from hpcflow.stencil.frontend.arguments import EvolveArguments, FieldArguments, PythonArguments
from hpcflow.stencil.frontend.boundary_reads import BoundaryAnalysis
from hpcflow.stencil.frontend.expression_graph import Node, reach
from hpcflow.stencil.frontend.problem import STEPS_TAKEN, Problem, Setup
from hpcflow.stencil.frontend.scheme import compile_scheme
from hpcflow.stencil.frontend.statements import INDICES, STEP, TracedStep, Update
from hpcflow.stencil.frontend.terms import value_of
from hpcflow.validation import validated

MAX_STEPS = 1_000_000
"""The most steps to take if `until` is given without `steps`."""
_ANY_OFFSET = 32
"""An offset up to this is allowed even on a shorter axis."""


def describe(**keywords: Any) -> Setup:
    """Check a Python caller's arguments, of which None means the default, and compile them."""
    given = validated(PythonArguments, {name: value for name, value in keywords.items() if value is not None})
    return build_problem(given, given.params, given.blocks)


def build_problem(
    given: EvolveArguments, scope: Mapping[str, Any], blocks: Sequence[int] | Distribution | None
) -> Setup:
    """Make the checks that span several arguments, and compile them. An `InputError` has all the mistakes found."""
    mistakes, steps, until = Mistakes(), given.steps, given.until
    declared = _declared(mistakes, given.fields)
    _check_names(
        mistakes, scope, fields=declared, reduce=given.reduce, receivers=given.receivers, snapshots=given.snapshots
    )
    with mistakes.at("shape"):
        shape = _shape(given.shape, declared)
    with mistakes.at("steps"):
        if steps is None and (until is None or given.sources or given.receivers):
            raise InputError("say how many steps to take" + " at most" * (until is not None))
        if steps == 0 and (given.reduce or until or given.sources):
            raise InputError("reductions, 'until' and sources need at least 1 step, but found 0")
    mistakes.raise_if_any()
    limit = MAX_STEPS if steps is None else steps

    names, inits, written = tuple(declared), list[Any](), list[Boundary | None]()
    for name, each in declared.items():
        with mistakes.at("fields", name, "init"):
            inits.append(_init(each, shape, scope))
        with mistakes.at("fields", name, "boundary"):
            written.append(None if each.boundary is None else _boundary(each.boundary, len(shape)))
    step = _statements(mistakes, given.update, names, shape, scope)
    with mistakes.at("interior"):
        updated = tuple(slice(0, length) for length in shape)
        updated = _interior(step, shape) if given.interior else updated
    with mistakes.at("blocks"):
        distribution = _distribution(blocks, shape)

    sources, receivers, snapshots = [], {}, {}
    for number, source in enumerate(given.sources):
        with mistakes.at("sources", number):
            sources.append(sources_receivers.source(source, step, updated, limit))
    for name, receiver in given.receivers.items():
        with mistakes.at("receivers", name):
            receivers[name] = sources_receivers.receiver(receiver, step, updated)
    for name, snapshot in given.snapshots.items():
        with mistakes.at("snapshots", name):
            snapshots[name] = sources_receivers.snapshot(snapshot, step, shape, steps)
    for field in sorted({source.points.field for source in sources}):
        step.add_sources(field)
    reductions, condition = _reductions(mistakes, step, given.reduce, until, shape)
    if not mistakes:
        for name, (number, offset) in step.unread.items():
            with mistakes.at("update", number):
                raise FormulaError(f"'{name}' is no field, and nothing reads it{suggest(name, names)}", offset)
    mistakes.raise_if_any()

    margins = [(span.start, length - span.stop) for span, length in zip(updated, shape, strict=True)]
    varying = [_varying(init, len(shape)) for init in inits]
    boundaries = _boundaries(mistakes, BoundaryAnalysis(step, shape, written, varying, margins))
    fixed_cells = [
        (init if isinstance(init, Expression | float) else id(init)) if given.interior else None for init in inits
    ]
    scheme = compile_scheme(step, boundaries, fixed_cells)
    problem = Problem(
        shape=shape,
        dtype=np.dtype(given.dtype or _default_dtype(declared.values())),
        names=names,
        main=names[step.main_field() or 0],
        boundaries=boundaries,
        scheme=scheme,
        updated=updated,
        interior=given.interior,
        steps=limit,
        reduce=reductions,
        until=condition,
        every=given.every,
        receivers=receivers,
        snapshots=snapshots,
        scope=scope,
    )
    return Setup(problem, inits, sources, distribution)


class _DeclaredField(NamedTuple):
    """`shape` is that of the init: () for a number or a formula, and None for an array that is still to come."""

    init: Any
    shape: tuple[int, ...] | None
    boundary: Any


def _declared(mistakes: Mistakes, fields: Mapping[str, FieldArguments]) -> dict[str, _DeclaredField]:
    with located("fields"):
        if not fields:
            raise InputError("expected one or more fields by name, as in {u: {init: 0, boundary: periodic}}")
    declared = {}
    for name, given in fields.items():
        with mistakes.at("fields", name):
            init = 0.0 if given.init is None else decoded(given.init)
            shape = () if isinstance(init, str) else sources_receivers.real_shape(init)
            declared[name] = _DeclaredField(init, shape, given.boundary)
    return declared


def _check_names(mistakes: Mistakes, scope: Mapping[str, Any], **groups: Mapping[str, Any]) -> None:
    for name in (*INDICES, STEP):
        with mistakes.at("update"):
            if name in scope:
                raise InputError(f"the param '{name}' is named like an index, and a formula uses that name: rename it")
    taken = {STEPS_TAKEN: "the number of steps taken"} | dict.fromkeys((*INDICES, STEP), "an index")
    taken |= dict.fromkeys(scope, "a param")
    for group, named in groups.items():
        for name in named:
            with mistakes.at(group, name):
                if not str(name).isidentifier() or keyword.iskeyword(name):
                    raise InputError(f"'{name}' cannot be a name: use letters, digits and '_'")
                if name in taken:
                    raise InputError(f"'{name}' is already the name of {taken[name]}: choose another")
                taken[name] = f"something in '{group}'"


def _shape(given: Sequence[int] | None, declared: Mapping[str, _DeclaredField]) -> tuple[int, ...]:
    given = next((each.shape for each in declared.values() if each.shape), None) if given is None else given
    if given is None or not 1 <= len(given) <= len(INDICES) or 0 in given:
        raise InputError(
            f"expected a shape of 1 to {len(INDICES)} positive lengths, or an array to start from, but found {given}"
        )
    return tuple(given)


def _default_dtype(declared: Iterable[_DeclaredField]) -> str:
    types = {str(getattr(each.init, "dtype", None)) for each in declared if each.shape != ()}
    return "float32" if types == {"float32"} else "float64"


def _init(declared: _DeclaredField, shape: tuple[int, ...], scope: Mapping[str, Any]) -> Any:
    """A field's init as a parsed formula, a float or an array."""
    init = declared.init
    if isinstance(init, str):
        expression = parse(init)
        indices = {name: np.zeros([1] * len(shape)) for name in INDICES[: len(shape)]}
        if sources_receivers.real_shape(value_of(expression, {**scope, **indices, STEP: 0})) not in (
            (),
            (1,) * len(shape),
        ):
            raise InputError("the formula must give one number for each cell; give an array as the whole init")
        return expression
    if declared.shape not in (None, (), shape):
        raise InputError(f"the array has the shape {list(declared.shape)}, but the fields have {list(shape)}")
    return float(init) if isinstance(init, Real) else init


def _boundary(given: Any, rank: int) -> Boundary:
    boundary = as_boundary(given, rank)
    if any(rule is None for pair in boundary for rule in pair):
        raise InputError(f"every side needs a number or a rule, but found {given}")
    return boundary


def _varying(init: Any, rank: int) -> list[int]:
    """The axes along which an init may vary. An array without a shape yet is checked again when it arrives."""
    if isinstance(init, Expression):
        return [axis for axis in range(rank) if INDICES[axis] in names_in(init)]
    return list(range(rank)) if sources_receivers.real_shape(init) else []


def _boundaries(mistakes: Mistakes, outside: BoundaryAnalysis) -> list[Boundary]:
    boundaries = []
    for field, name in enumerate(outside.step.fields):
        with mistakes.at("fields", name):
            boundaries.append(outside.boundary(field))
    mistakes.raise_if_any()
    with mistakes.at("update"):
        outside.require_no_stage(boundaries)
    mistakes.raise_if_any()
    return boundaries


def _statements(
    mistakes: Mistakes,
    updates: Sequence[Update],
    names: Sequence[str],
    shape: Sequence[int],
    scope: Mapping[str, Any],
) -> TracedStep:
    """Trace the updates in order, and note the mistakes of each."""
    step = TracedStep(names, len(shape), scope)
    with mistakes.at("update"):
        if not updates:
            raise InputError("expected one or more statements, such as 'u = u + 0.1 * laplace(u)'")
    for number, each in enumerate(updates):
        with mistakes.at("update", number):
            before = len(step.assigned)
            step.run(each, number)
            _check_reach(step.assigned[before:], shape)
    return step


def _check_reach(roots: Sequence[Node], shape: Sequence[int]) -> None:
    for axis, (pair, length) in enumerate(zip(reach(roots, len(shape)), shape, strict=True)):
        if max(pair) > max(length, _ANY_OFFSET):
            raise InputError(
                f"an offset of {max(pair)} on axis {axis} is beyond both its length of {length} and {_ANY_OFFSET}"
            )


def _interior(step: TracedStep, shape: Sequence[int]) -> Region:
    """The cells from which no statement reads outside the grid."""
    widths = reach(step.assigned, len(shape))
    region = tuple(slice(below, length - above) for (below, above), length in zip(widths, shape, strict=True))
    if any(span.start >= span.stop for span in region):
        raise InputError(f"the statements reach outside from every cell of the shape {list(shape)}: none is interior")
    return region


def _distribution(blocks: Sequence[int] | Distribution | None, shape: tuple[int, ...]) -> Distribution | None:
    if isinstance(blocks, Distribution) and blocks.shape != shape:
        raise InputError(f"the blocks add up to {list(blocks.shape)}, but the fields have the shape {list(shape)}")
    return blocks if blocks is None or isinstance(blocks, Distribution) else Distribution.even(shape, blocks)


def _reductions(
    mistakes: Mistakes, step: TracedStep, reduce: Mapping[str, str], until: str | None, shape: Sequence[int]
) -> tuple[dict[str, Expression], Expression | None]:
    """The formulas of `reduce` and of `until`, with a numbered name in place of each sum, mean, max and min."""

    def checked(text: str, *known: str) -> Expression:
        expression = step.reduction(text)
        _check_reach([root for _, root in step.reduced], shape)
        # The formula is tried on ones. They are NumPy's, which do not raise if it then divides by zero.
        numbers = dict.fromkeys((*map(str, range(len(step.reduced))), STEP, *known), np.ones(1))
        for name in (each for each in walk(expression) if isinstance(each, Name)):
            if not {name.name, name.name.partition(".")[0]} & {*numbers, *step.scope, *CONSTANTS}:
                choices = suggest(name.name, [*known, STEP, *step.scope])
                raise FormulaError(f"unknown name '{name.name}'{choices}", name.offset)
        if sources_receivers.real_shape(value_of(expression, {**step.scope, **numbers})) not in ((), (1,)):
            raise InputError("the formula must give one number")
        return expression

    reductions, condition = dict[str, Expression](), None
    for name, text in reduce.items():
        with mistakes.at("reduce", name):
            reductions[name] = checked(text, *reductions)
    if until is not None:
        with mistakes.at("until"):
            condition = checked(until, *reduce)
    return reductions, condition
