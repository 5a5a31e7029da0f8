"""Statements in which a reader could take a sum to end in two different places.

By Einstein's convention an index that a product repeats is summed there. But divisors, functions and powers are
element-wise, and the sum is taken over the whole term around them. So `x[i] * y[i] / (x[i] * x[i])` reads as a ratio
of two sums and would be computed as a sum of ratios. Such a statement is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import lru_cache

from hpcflow.formula import Call, Expression, FormulaError, Index, Name, Number, Operation, parse_statement, walk
from hpcflow.tensor.equation_systems.notation import (
    addends_of,
    children_of,
    explicit_indices,
    factors_of,
    is_reduction,
    is_sum,
    term_of,
    unreduced_indices,
    with_children,
)


def ambiguous(index: str, part: Expression) -> FormulaError:
    """The error for an index that could be summed either inside `part` or outside it."""
    return FormulaError(
        f"index {index} could be summed inside this part or outside it: say where with sum(), as in "
        "sum(a) / sum(b) or sum(a / b), or compute the part in a statement of its own",
        part.offset,
    )


def require_clear_sums(expression: Expression, output: Collection[str]) -> None:
    """Refuse an expression with an ambiguous sum. `output` has the indices of the statement's target."""
    for _, term in addends_of(expression):
        for index in explicit_indices(unreduced_indices(term)):
            if index not in output:
                _check_implicit_sum(term, index, outside=0)
        _check_reductions(term, {*output, *unreduced_indices(term)})
    _check_normalisations(expression, output)


@lru_cache(4096)
def is_clear_for_any_tensors(text: str) -> bool:
    """Whether a statement's sums are unambiguous whatever its bare names stand for.

    Each name is taken to be the number 2, since an exponent of 2 is what makes most statements ambiguous.
    """

    def at_worst(node: Expression) -> Expression:
        if isinstance(node, Name):
            return Number(2, offset=node.offset)
        return with_children(node, tuple(map(at_worst, children_of(node))))

    try:
        statement = parse_statement(text)
        for target, value in zip(statement.targets, statement.values, strict=True):
            require_clear_sums(at_worst(value), term_of(target) if isinstance(target, Index) else ())
    except FormulaError:
        return False
    return True


def _check_implicit_sum(node: Expression, index: str, outside: int) -> None:
    """Refuse an index that no `sum` names, if it could be summed inside a part of `node` or outside that part.

    `outside` is how often the index occurs in the factors that multiply or divide `node`.
    """
    match node:
        case Operation("*" | "/" as symbol, (left, right)):
            if symbol == "/" and index in _tensor_indices(_norm_of(right)):
                raise ambiguous(index, right)
            if symbol == "/" and right in factors_of(left) and index in unreduced_indices(right):
                raise ambiguous(index, right)
            for part, other in ((left, right), (right, left)):
                around = outside + _repeats(other, index)
                is_divisor, is_bracketed = symbol == "/" and part is right, part.offset > node.offset
                if _repeats(part, index) > 1 and (is_divisor or (is_bracketed and around > 1)):
                    raise ambiguous(index, part)
                _check_implicit_sum(part, index, around)
        case Operation("+" | "-" | "neg"):
            addends = [addend for _, addend in addends_of(node)]
            counts = [_repeats(addend, index) for addend in addends]
            if outside and max(counts) > 1 and (outside > 1 or not min(counts)):
                raise ambiguous(index, node)
            for addend in addends:
                _check_implicit_sum(addend, index, outside)
        case Call(arguments=(argument,)) if is_reduction(node):
            if outside > 1 and _repeats(argument, index) > 1:
                raise ambiguous(index, node)
        case _:
            for argument in children_of(node):
                has_square = any(
                    _is_power(addend) and index in unreduced_indices(addend) for _, addend in addends_of(argument)
                )
                if _repeats(argument, index) > 1 or (has_square and not outside):
                    raise ambiguous(index, argument)
                _check_implicit_sum(argument, index, outside)


def _check_reductions(node: Expression, outside: set[str]) -> None:
    """Refuse a reduction over several indices, if some of them look like an inner sum.

    In `max(abs(A[i,k] * x[k] - b[i]))` the maximum could be over i alone, with k summed inside.
    """
    if is_reduction(node):
        (argument,) = children_of(node)
        counts = unreduced_indices(argument)
        reduced = explicit_indices(counts.keys() - outside)
        for part in _inner_parts(argument):
            repeated = [k for k in reduced if _repeats(part, k) > 1 and unreduced_indices(part)[k] == counts[k]]
            if 0 < len(repeated) < len(reduced):
                raise ambiguous(min(repeated), part)
        outside = outside | counts.keys()
    for child in children_of(node):
        _check_reductions(child, outside)


def _inner_parts(node: Expression) -> Iterator[Expression]:
    """The addends, divisors and arguments in an expression, without those in its reductions."""
    if is_reduction(node):
        return
    children = children_of(node)
    match node:
        case Operation("*" | "neg"):
            pass
        case Operation("/"):
            yield children[1]
        case Operation("+" | "-"):
            yield from (addend for _, addend in addends_of(node))
        case _:
            yield from children
    for child in children:
        yield from _inner_parts(child)


def _check_normalisations(expression: Expression, output: Collection[str]) -> None:
    """Refuse `v[i] = x[i] / sqrt(x[i] * x[i])`. It is meant as a unit vector, but element by element x would cancel."""
    for node in walk(expression):
        if isinstance(node, Operation) and node.operator == "/":
            above, below = node.operands
            tensor = _norm_of(below)
            if (
                tensor
                and tensor in factors_of(above)
                and (free := explicit_indices(k for k in _tensor_indices(tensor) if k in output))
            ):
                raise FormulaError(
                    f"index {free[0]} is the target's, so this divisor is not summed over it: "
                    "for a norm, use sum() and another index, as in sum(x[k] * x[k])",
                    below.offset,
                )


def _repeats(node: Expression, index: str) -> int:
    """The most times that one product in `node` has the index. A function of it counts once."""
    match node:
        case Index():
            return term_of(node).count(index)
        case Operation("*", operands):
            return sum(_repeats(operand, index) for operand in operands)
        case Operation("/", (above, below)):
            return max(_repeats(above, index), min(_repeats(below, index), 1))
    most = max((_repeats(child, index) for child in children_of(node)), default=0)
    return most if is_sum(node) or (isinstance(node, Operation) and node.operator == "neg") else min(most, 1)


def _is_power(node: Expression) -> bool:
    return isinstance(node, Operation) and node.operator == "**"


def _norm_of(node: Expression) -> Index | None:
    """The tensor x, if `node` is written like its norm: x * x, abs(x) ** 2, sqrt(conj(x) * x) and so on."""
    parts = list(walk(node))
    tensors = [part for part in parts if isinstance(part, Index)]
    is_squared = len(tensors) > 1 or any(map(_is_power, parts))
    return tensors[0] if len(set(tensors)) == 1 and is_squared and all(map(_belongs_in_a_norm, parts)) else None


def _belongs_in_a_norm(node: Expression) -> bool:
    match node:
        case Index() | Name() | Number() | Operation("*") | Call("sqrt" | "abs" | "conj" | "real"):
            return True
    return isinstance(node, Operation) and node.operator == "**" and node.operands[1] in (Number(2), Number(0.5))


def _tensor_indices(tensor: Index | None) -> tuple[str, ...]:
    return term_of(tensor) if tensor else ()
