"""Loops that run on the workers, with no round trip for a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce
from itertools import count
from numbers import Integral
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.lattice.algebra.expression import FieldOperators, alike, as_expression, is_gauge
from hpcflow.lattice.algebra.numbers import Numbers, as_numbers, calculate
from hpcflow.lattice.evaluation import Lazy, same_lattice
from hpcflow.lattice.graph import COMPUTED, FREE, Kind, Loop, Node, Term, final, new_node, reachable
from hpcflow.lattice.planning.stages import own_work
from hpcflow.lattice.trees import leaves, map_leaves

_MOST_WIDENINGS = 8
_MOST_REPEATED_WORK = 4
"""A field that is the same in every pass is computed before the loop if it costs more products than this."""


def iterate(
    step: Callable[[Any], Any],
    start: Any,
    times: int,
    until: Callable[[Any], Any] | None = None,
    record: Callable[[Any], Any] | None = None,
    pausable: bool = False,
) -> Any:
    """The state after `times` passes of `state = step(state)`. The functions are traced, and not called for each pass.

    A state is a field, a number or small array, or lists and dicts of those. A gauge field is a list of four links.
    The loop ends early once `until(state)` is true, and it is an error if that never happens. With `record`, the result
    is the pair of the last state and the history of `record(state)`: its numbers, with a first axis that has the start
    and then each pass. If the state is a dict, its numbers show as the loop's progress.

    A `pausable` loop is for jobs that take checkpoints. It may end early, and never raises that error.
    """
    if not isinstance(times, Integral) or isinstance(times, bool) or times < 0:
        raise InputError(f"times is a whole number of passes, 0 or more, but got {times!r:.60}")
    if times == 1 and not (until or record):
        return _pass(step, _lazy(start))
    token, start, state, results = _trace(step, _lazy(start))
    notes, ended = map_leaves(_noted, record(state)) if record else [], [_noted(until(state))] if until else []
    if ended and ended[0].shape:
        raise InputError(f"until gives one truth value, but this one gives the shape {list(ended[0].shape)}")
    dims, taken = same_lattice(leaves([start, results, notes, ended])), set[Node]()
    named = state.items() if isinstance(state, Mapping) else ()
    loop = Loop(
        states=tuple(term.node for term in _terms(state)),
        results=tuple(_result_node(term, token, taken) for term in _terms(results)),
        records=tuple(term.node for term in _terms(notes)),
        until=ended[0].node if ended else None,
        captures=(),
        times=int(times),
        pausable=pausable,
        watched={str(name): value.node for name, value in named if isinstance(value, Numbers) and not value.shape},
    )
    loop = replace(loop, captures=tuple(_captures(loop.roots, token)))
    # The loop writes over its start, so each pass of a loop around it must make that anew, even if it is constant.
    outer = frozenset().union(*(each.loops for each in (*loop.captures, *(term.node for term in _terms(start)))))
    firsts = (replace(_own_copy(term), loops=outer) if term.node.shape else term.node for term in _terms(start))
    whole, numbers = new_node(Kind.LOOP, map(Term, (*firsts, *loop.captures)), loop), count()

    def last(like: Any, passes: tuple[int, ...] = ()) -> Any:
        if isinstance(like, Numbers):
            sample, may_be_shorter = (
                np.broadcast_to(like.sample, passes + like.shape),
                bool(passes and (until or pausable)),
            )
            return Numbers(final(whole, next(numbers)), sample, dims, may_be_shorter=may_be_shorter)
        return replace(like.each(lambda _: Term(final(whole, next(numbers)))), dims=dims)

    end = map_leaves(last, state)
    return (end, map_leaves(partial(last, passes=(times + 1,)), notes)) if record else end


def _pass(step: Callable[[Any], Any], state: Any) -> Any:
    """The step's result, in the order of the state. It gets lists and dicts of its own, which it may change."""
    result = _lazy(step(map_leaves(lambda value: value, state)))
    try:
        return map_leaves(lambda _, value: value, state, result)
    except InputError as error:
        raise InputError(f"a step must return a state like the one that it gets: {error}") from None


def _trace(step: Callable[[Any], Any], start: Any) -> tuple[object, Any, Any, list[Any]]:
    """What stands for the loop, its start, its state, and the values that a pass makes of that.

    A start such as 0 takes the type that a pass gives it, and the step is then traced again.
    """
    given = start
    for _ in range(_MOST_WIDENINGS):
        state = map_leaves(partial(_placeholder, token := object()), start)
        try:
            widened, results = _widened(start, result := _pass(step, state))
        except InputError:
            # A vector can be added to the number 0, but not to the unknown number that stands for it in the state.
            widened, _ = _widened(start, _pass(step, map_leaves(_keeping_zero, start, state)))
            if _types(widened) == _types(start):
                raise
        if _types(widened) == _types(start):
            for values in given, result:
                map_leaves(_check_same_indices, values, state)
            return token, start, state, results
        start = widened
    raise InputError("a step must keep the type of its state, but this one changes it in every pass")


def _check_same_indices(value: Any, state: Any) -> None:
    """Only a zero may take further indices. Any other number would become a matrix, which has another trace."""
    if isinstance(state, Numbers) or (field := as_expression(value)).indices == state.indices:
        return
    if any(term.factor for term in field.terms):
        raise InputError(
            f"a state keeps its indices unless it is 0, but this one is {field.indices} at first or after a pass, and "
            f"else {state.indices}: multiply it by lattice.identity in colour, or by numpy.eye(4) in spin"
        )


def _keeping_zero(first: Any, placeholder: Any) -> Any:
    return first if isinstance(first, Numbers) and first.is_constant and not first.sample.any() else placeholder


def _widened(start: Any, result: Any) -> tuple[Any, list[Any]]:
    """The start, and the values of a pass's result, in the types that hold both."""
    pairs = list(map(_alike, leaves(start), leaves(result)))
    firsts = (first for first, _ in pairs)
    return map_leaves(lambda _: next(firsts), start), [value for _, value in pairs]


def _types(state: Any) -> list[object]:
    return list(map(_type, leaves(state)))


def _lazy(state: Any) -> Any:
    def lazy(value: Any) -> Any:
        if is_gauge(value):
            return value.as_links()
        is_field = isinstance(value, FieldOperators) or len(getattr(value, "shape", ())) >= 4
        return as_expression(value) if is_field and not isinstance(value, Numbers) else as_numbers(value)

    return map_leaves(lazy, state)


def _noted(value: Any) -> Numbers:
    if isinstance(value, FieldOperators) or is_gauge(value):
        raise InputError("record and until give numbers, not fields: reduce them with .sum(), .max() or .by_time()")
    return as_numbers(value)


def _placeholder(token: object, like: Any) -> Any:
    if isinstance(like, Numbers):
        return Numbers.like(new_node(Kind.STATE, loop=token), like.shape, like.dtype, like.dims)
    return like.each(lambda term: Term(new_node(Kind.STATE, (), None, term.shape, like.is_real, loop=token)))


def _type(value: Any) -> object:
    if isinstance(value, Numbers):
        return value.shape, value.dtype
    return value.indices, value.is_real, value.quarks, value.dims


def _alike(first: Any, result: Any) -> tuple[Lazy, Lazy]:
    """A start and a result, in the type that holds both."""
    if isinstance(first, Numbers) and isinstance(result, Numbers):
        shape, dtype = np.broadcast_shapes(first.shape, result.shape), np.result_type(first.dtype, result.dtype)
        first, result = (
            x if _type(x) == (shape, dtype) else calculate(np.full, shape, x, dtype) for x in (first, result)
        )
        return first, result
    first, result = alike(as_expression(first), as_expression(result))
    if first.is_real and not result.is_real:
        first = first.each(lambda term: Term(_own_copy(term)))
    return replace(first, dims=same_lattice([first, result]), quarks=first.quarks.plus(result.quarks)), result


def _terms(tree: Any) -> Iterator[Term]:
    for value in leaves(tree):
        yield from [Term(value.node)] if isinstance(value, Numbers) else value.terms


def _own_copy(term: Term, token: object = None) -> Node:
    """A complex node with the term's values, and an array that no other node has."""
    if term.is_plain and term.node.kind is Kind.STORED and term.node.operands[0].node.kind is Kind.CONSTANT:
        [term] = term.node.operands  # A constant needs no array from which to be copied.
    return new_node(Kind.STORED, [term], None, term.shape, loop=token)


def _result_node(term: Term, token: object, taken: set[Node]) -> Node:
    """A node whose array can become that of a state: the term's own if it has one to spare, or else a copy."""
    node = term.node
    if node.shape and (not term.is_plain or node.kind in FREE or token not in node.loops or node in taken):
        node = _own_copy(term, token)
    taken.add(node)
    return node


def _captures(roots: Iterable[Node], token: object) -> Iterator[Node]:
    """The nodes that are the same in every pass, and that must exist before the loop."""
    roots, work = list(roots), dict[Node, float]()
    for node in reachable(roots, lambda node: token not in node.loops and node.kind not in COMPUTED):
        work[node] = own_work(node) + sum(work[child] for child in node.children if node.kind in COMPUTED)

    def is_captured(node: Node) -> bool:
        is_cheap = node.kind in FREE or (node.kind in COMPUTED and work[node] <= _MOST_REPEATED_WORK)
        return token not in node.loops and not is_cheap

    return filter(is_captured, reachable(roots, is_captured))


def applied(step: Callable[[Any], Any], start: Any, times: int) -> Any:
    """As `iterate`, but the first and the last pass stand outside the loop, which spares copying into and out of it."""
    if times > 2:
        return step(iterate(step, step(start), times - 2))
    return reduce(lambda state, _: step(state), range(times), start)
