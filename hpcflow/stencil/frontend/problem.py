"""An evolution's arguments, checked and compiled. Nothing here touches an array's values, Dask or LLVM."""

from __future__ import annotations

import keyword
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from hpcflow.errors import InputError, Mistakes
from hpcflow.field import Distribution, Region
from hpcflow.field.file_conventions import decoded
from hpcflow.formula import CONSTANTS, Expression, FormulaError, Name, names_in, parse, suggest, walk
from hpcflow.halo.boundary import Boundary, as_boundary
from hpcflow.stencil.frontend import sources_receivers
from hpcflow.stencil.frontend.boundary_reads import Outside
from hpcflow.stencil.frontend.expression_graph import Node, reach
from hpcflow.stencil.frontend.mistakes import settings, whole
from hpcflow.stencil.frontend.scheme import Scheme, compile_scheme
from hpcflow.stencil.frontend.statements import INDICES, STEP, Step, Update
from hpcflow.stencil.frontend.terms import value_of

STEPS_TAKEN = "steps"
MAX_STEPS = 1_000_000
"""Where `until` has no `steps` beside it."""
_ANY_OFFSET = 32
_DTYPES = ("float32", "float64")


@dataclass(frozen=True, eq=False)
class Rules:
    """What every block needs to know. `reduce` holds formulas over the scheme's reductions, named "0", "1"...

    `main` is the field that comes first in the result, and stands for the whole in a picture.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    names: tuple[str, ...]
    main: str
    boundaries: Sequence[Boundary]
    scheme: Scheme
    updated: Region
    interior: bool
    steps: int
    reduce: Mapping[str, Expression]
    until: Expression | None
    every: int
    receivers: Mapping[str, sources_receivers.Points]
    snapshots: Mapping[str, sources_receivers.Snapshot]
    scope: Mapping[str, Any]

    @property
    def intervals(self) -> list[int]:
        """Something is due after each multiple of these steps."""
        return [each.every for each in self.snapshots.values() if each.every] + [self.every] * (self.until is not None)

    @property
    def nbytes(self) -> int:
        """The memory of the buffers, without their shadows, and of the snapshots and the traces."""
        films = (self.steps // s.every * math.prod(s.shape(self.shape)) for s in self.snapshots.values() if s.every)
        traces = self.steps * sum(len(points.cells) for points in self.receivers.values())
        return (len(self.scheme.models) * math.prod(self.shape) + sum(films) + traces) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Problem:
    """Each of `inits` is a formula, a number or an array."""

    rules: Rules
    inits: Sequence[Any]
    sources: Sequence[sources_receivers.PointSource]
    distribution: Distribution | None


def describe(
    *,
    fields: Mapping[str, Any] | None = None,
    update: Update | Sequence[Update] = (),
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    interior: bool = False,
    reduce: Mapping[str, str] | None = None,
    steps: int | None = None,
    until: str | None = None,
    every: int = 1,
    sources: Sequence[Mapping[str, Any]] = (),
    receivers: Mapping[str, Mapping[str, Any]] | None = None,
    snapshots: Mapping[str, Mapping[str, Any]] | None = None,
    blocks: Sequence[int] | Distribution | None = None,
    params: Mapping[str, Any] | None = None,
) -> Problem:
    """Raises an `InputError` with all the mistakes that it finds."""
    mistakes, scope, reduce, receivers, snapshots = (
        Mistakes(),
        params or {},
        reduce or {},
        receivers or {},
        snapshots or {},
    )
    for name, group in {"params": scope, "reduce": reduce, "receivers": receivers, "snapshots": snapshots}.items():
        with mistakes.at(name):
            if not isinstance(group, Mapping):
                raise InputError(f"expected a mapping by name, but found {group!r:.60}")
    with mistakes.at("sources"):
        if not isinstance(sources, list | tuple):
            raise InputError(f"expected a list, but found {sources!r:.60}")
    declared = _declared(mistakes, fields or {})
    _check_names(mistakes, scope, fields=declared, reduce=reduce, receivers=receivers, snapshots=snapshots)
    arrays = [each["init"] for each in declared.values() if each["shape"] != ()]
    with mistakes.at("shape"):
        shape = _shape(shape, declared)
    with mistakes.at("dtype"):
        dtype = _dtype(dtype, arrays)
    with mistakes.at("steps"):
        if steps is None and (until is None or sources or receivers):
            raise InputError("say how many steps to take" + " at most" * (until is not None))
        limit = MAX_STEPS if steps is None else whole(steps, int(bool(reduce or until or sources)))
    with mistakes.at("every"):
        every = whole(every, 1)
    mistakes.raise_if_any()
    assert shape is not None

    names, inits, written = tuple(declared), list[Any](), list[Boundary | None]()
    for name, each in declared.items():
        with mistakes.at("fields", name, "init"):
            inits.append(_init(each, shape, scope))
        with mistakes.at("fields", name, "boundary"):
            written.append(None if each["boundary"] is None else _boundary(each["boundary"], len(shape)))
    step = _statements(mistakes, update, names, shape, scope)
    with mistakes.at("interior"):
        updated = tuple(slice(0, length) for length in shape)
        if interior not in (True, False):
            raise InputError(f"expected true or false, but found {interior!r:.60}")
        updated = _interior(step, shape) if interior else updated
    with mistakes.at("blocks"):
        distribution = _distribution(blocks, shape)

    injected, recorded, frames = [], {}, {}
    for number, given in enumerate(sources):
        with mistakes.at("sources", number):
            injected.append(sources_receivers.source(given, step, updated, limit))
    for name, given in receivers.items():
        with mistakes.at("receivers", name):
            recorded[name] = sources_receivers.receiver(given, step, updated)
    for name, given in snapshots.items():
        with mistakes.at("snapshots", name):
            frames[name] = sources_receivers.snapshot(given, step, shape, steps)
    for field in sorted({source.points.field for source in injected}):
        step.add_sources(field)
    reductions, condition = _reductions(mistakes, step, reduce, until, shape)
    if not mistakes:
        for name, (number, offset) in step.unread.items():
            with mistakes.at("update", number):
                raise FormulaError(f"'{name}' is no field, and nothing reads it{suggest(name, names)}", offset)
    mistakes.raise_if_any()

    margins = [(span.start, length - span.stop) for span, length in zip(updated, shape, strict=True)]
    varying = [_varying(init, len(shape)) for init in inits]
    boundaries = _boundaries(mistakes, Outside(step, shape, written, varying, margins))
    rims = [(init if isinstance(init, Expression | float) else id(init)) if interior else None for init in inits]
    scheme = compile_scheme(step, boundaries, rims)
    main = names[step.main_field() or 0]
    rules = Rules(
        shape,
        dtype,
        names,
        main,
        boundaries,
        scheme,
        updated,
        interior,
        limit,
        reductions,
        condition,
        every,
        recorded,
        frames,
        scope,
    )
    return Problem(rules, inits, injected, distribution)


def _declared(mistakes: Mistakes, fields: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each field's init, its shape and its boundary. Anything but a mapping is short for {init: it}."""
    declared = {}
    with mistakes.at("fields"):
        if not isinstance(fields, Mapping) or not fields:
            raise InputError("expected one or more fields by name, as in {u: {init: 0, boundary: periodic}}")
    mistakes.raise_if_any()
    for name, given in fields.items():
        with mistakes.at("fields", name):
            each = settings(given if isinstance(given, Mapping) else {"init": given}, init=0.0, boundary=None)
            each["init"] = decoded(each["init"])
            declared[name] = each | {
                "shape": () if isinstance(each["init"], str) else sources_receivers.real_shape(each["init"])
            }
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


def _shape(given: Sequence[int] | None, declared: Mapping[str, Mapping[str, Any]]) -> tuple[int, ...]:
    given = next((each["shape"] for each in declared.values() if each["shape"]), None) if given is None else given
    if not isinstance(given, Sequence) or not 1 <= len(given) <= len(INDICES):
        raise InputError(
            f"expected a shape of 1 to {len(INDICES)} lengths, or an array to start from, but found {given}"
        )
    return tuple(whole(length, 1) for length in given)


def _dtype(given: Any, arrays: Sequence[Any]) -> np.dtype[Any]:
    if given is None:
        single = arrays and all(str(getattr(array, "dtype", None)) == "float32" for array in arrays)
        return np.dtype(np.float32 if single else np.float64)
    if (name := str(getattr(given, "__name__", given))) not in _DTYPES:
        raise InputError(f"fields are {' or '.join(_DTYPES)}, not {name}")
    return np.dtype(name)


def _init(declared: Mapping[str, Any], shape: tuple[int, ...], scope: Mapping[str, Any]) -> Any:
    init = declared["init"]
    if isinstance(init, str):
        expression = parse(init)
        indices = {name: np.zeros([1] * len(shape)) for name in INDICES[: len(shape)]}
        if sources_receivers.real_shape(value_of(expression, {**scope, **indices, STEP: 0})) not in (
            (),
            (1,) * len(shape),
        ):
            raise InputError("the formula must give one number for each cell; give an array as the whole init")
        return expression
    if declared["shape"] not in (None, (), shape):
        raise InputError(f"the array has the shape {list(declared['shape'])}, but the fields have {list(shape)}")
    return float(init) if isinstance(init, Real) else init


def _boundary(given: Any, rank: int) -> Boundary:
    boundary = as_boundary(given, rank)
    if any(rule is None for pair in boundary for rule in pair):
        raise InputError(f"every side needs a number or a rule, but found {given}")
    return boundary


def _varying(init: Any, rank: int) -> list[int]:
    """The axes along which an init may vary. One that is still to come is asked again once it has a shape."""
    if isinstance(init, Expression):
        return [axis for axis in range(rank) if INDICES[axis] in names_in(init)]
    return list(range(rank)) if sources_receivers.real_shape(init) else []


def _boundaries(mistakes: Mistakes, outside: Outside) -> list[Boundary]:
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
    update: Update | Sequence[Update],
    names: Sequence[str],
    shape: Sequence[int],
    scope: Mapping[str, Any],
) -> Step:
    step = Step(names, len(shape), scope)
    updates: Sequence[Any] = update if isinstance(update, list | tuple) else [update]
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


def _interior(step: Step, shape: Sequence[int]) -> Region:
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
    mistakes: Mistakes, step: Step, reduce: Mapping[str, str], until: str | None, shape: Sequence[int]
) -> tuple[dict[str, Expression], Expression | None]:
    def checked(text: str, *known: str) -> Expression:
        expression = step.reduction(str(text))
        _check_reach([root for _, root in step.reduced], shape)
        # NumPy's numbers, because these stand-ins may well divide by zero.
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
