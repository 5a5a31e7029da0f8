"""The parts of an expression in index notation: its addends, factors and indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from hpcflow.formula import Call, Expression, FormulaError, Index, Name, Number, Operation, walk
from hpcflow.tensor.local.indexed_arrays import Term


def is_reduction(node: Expression) -> bool:
    return isinstance(node, Call) and node.function in ("sum", "min", "max") and len(node.arguments) == 1


def children_of(node: Expression) -> tuple[Expression, ...]:
    return node.operands if isinstance(node, Operation) else node.arguments if isinstance(node, Call) else ()


def with_children(node: Expression, children: tuple[Expression, ...]) -> Expression:
    if isinstance(node, Call):
        return replace(node, arguments=children)
    return replace(node, operands=children) if isinstance(node, Operation) else node


def term_of(node: Index) -> Term:
    for index in node.indices:
        if not isinstance(index, Name):
            raise FormulaError(f"the indices of {node.name} must be names, such as i or a", index.offset)
    return tuple(index.name for index in node.indices if isinstance(index, Name))


def unreduced_indices(*nodes: Expression) -> Counter[str]:
    """How often each index occurs outside reductions."""
    counts: Counter[str] = Counter()
    for node in nodes:
        if not is_reduction(node):
            counts.update(term_of(node) if isinstance(node, Index) else unreduced_indices(*children_of(node)))
    return counts


def addends_of(node: Expression, sign: int = 1) -> Iterator[tuple[int, Expression]]:
    """The terms of a sum or a difference, each with its sign."""
    if isinstance(node, Operation) and node.operator in ("+", "-", "neg"):
        *first, last = node.operands
        yield from (addend for each in first for addend in addends_of(each, sign))
        yield from addends_of(last, sign if node.operator == "+" else -sign)
    else:
        yield sign, node


def factors_of(node: Expression) -> Iterator[Expression]:
    """The factors of a product. A minus sign gives the factor -1, and a divisor gives its reciprocal."""
    match node:
        case Operation("*", operands):
            yield from (factor for each in operands for factor in factors_of(each))
        case Operation("neg", (operand,)):
            yield from (Number(-1), *factors_of(operand))
        case Operation("/", (above, below)):
            yield from factors_of(above)
            is_number = isinstance(below, Number) and below.value
            yield Number(1 / below.value) if is_number else replace(node, operands=(Number(1), below))  # type: ignore[union-attr]
        case _:
            yield node


def is_sum(node: Expression) -> bool:
    return isinstance(node, Operation) and node.operator in ("+", "-")


def is_uneven(node: Expression, outside: set[str]) -> bool:
    """Whether some addend lacks an index that is summed over, so that adding first and summing first differ."""
    summed = unreduced_indices(node).keys() - outside
    return not all(summed <= unreduced_indices(addend).keys() for _, addend in addends_of(node))


def explicit_indices(indices: Iterable[str]) -> list[str]:
    """The indices that the user wrote.

    A statement without any is element-wise, so the indices that it implies are never ambiguous.
    """
    return [index for index in indices if index.isidentifier()]


def all_indices(node: Expression) -> Term:
    return tuple(dict.fromkeys(index for each in walk(node) if isinstance(each, Index) for index in term_of(each)))
