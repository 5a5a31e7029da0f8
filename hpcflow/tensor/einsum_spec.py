"""Reading an einsum specification, such as "ik,kj->ij": each operand's indices, and each index's length."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from hpcflow.errors import InputError
from hpcflow.tensor.local.indexed_arrays import Term

Shape = tuple[int, ...]
MAX_OPERANDS = 1000
_ELLIPSIS = "..."


def check_spec(spec: str, operands: int) -> None:
    """Refuse what is wrong with a specification whatever the operands' shapes are.

    opt_einsum takes any character for an index, and its own errors do not show the specification.
    """
    left, _, right = spec.partition("->")
    if operands > MAX_OPERANDS:
        raise InputError(f"a contraction has at most {MAX_OPERANDS} operands, not {operands}")
    if len(terms := left.split(",")) != operands:
        raise InputError(f"'{spec:.80}' names {len(terms)} operands, but there are {operands}")
    for text in (*terms, right):
        if bad := [each for each in _letters(text) if not each.isalpha()]:
            raise InputError(f"'{spec:.80}' holds '{bad[0]}', but indices are letters, as in 'ik,kj->ij'")
        if text.count(_ELLIPSIS) > 1:
            raise InputError(f"'{text:.80}' has more than one '...'")
    for index in _letters(right):
        if right.count(index) > 1:
            raise InputError(f"the result of '{spec:.80}' has the index {index} twice")
        if index not in left:
            raise InputError(f"the result of '{spec:.80}' has the index {index}, which no operand has")


def _letters(text: str) -> str:
    return "".join(text.replace(_ELLIPSIS, "").split())


def parse(spec: str, ranks: Sequence[int]) -> tuple[list[Term], Term]:
    """Each operand's indices and the result's, by the rules of `numpy.einsum`.

    The axes that an ellipsis stands for are numbered from its last, which is "1", so that all operands line up.
    """
    from opt_einsum.parser import parse_einsum_input

    check_spec(spec, len(ranks))
    left, arrow, right = spec.partition("->")
    for number, (text, rank) in enumerate(zip(left.split(","), ranks, strict=True), 1):
        if (named := len(_letters(text))) > rank or (named < rank and _ELLIPSIS not in text):
            raise InputError(f"operand {number} has {rank} axes, but '{text.strip():.80}' names {named}")
        if named < rank and arrow and _ELLIPSIS not in right:  # opt_einsum would sum over them, which NumPy refuses.
            raise InputError(
                f"the result of '{spec:.80}' needs a '...' for the axes that the operands' '...' stands for"
            )
    inputs, output, _ = parse_einsum_input(("".join(spec.split()), *((1,) * rank for rank in ranks)), shapes=True)
    unnamed = [symbol for symbol in reversed(output) if symbol not in spec]
    numbers = {symbol: str(axis) for axis, symbol in enumerate(unnamed, 1)}
    *terms, result = (tuple(numbers.get(symbol, symbol) for symbol in term) for term in (*inputs.split(","), output))
    return terms, result


def from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The specification and the operands of `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    opt_einsum's own conversion is not used. Its 27th symbol, "A", sorts before its first, "a", which transposes an
    implicit result, and its 76th is no letter.
    """
    pairs = len(arguments) // 2
    try:
        sublists = [list(each) for each in (*arguments[1::2], *arguments[2 * pairs :])]
        labels = sorted({label for each in sublists for label in each} - {Ellipsis})
    except TypeError as error:
        raise InputError(f"expected a specification such as 'ik,kj->ij' and then the operands ({error})") from None
    # A larger label gets a later letter, because an implicit result has its indices in alphabetical order.
    letters = dict(zip(labels, filter(str.isalpha, map(chr, itertools.count())), strict=False)) | {Ellipsis: _ELLIPSIS}
    terms = ["".join(letters[label] for label in each) for each in sublists]
    return "->".join([",".join(terms[:pairs]), *terms[pairs:]]), tuple(arguments[: 2 * pairs : 2])


def broadcast(inputs: Sequence[Term], shapes: Sequence[Shape]) -> tuple[list[Term], dict[str, int]]:
    """The operands' indices, and the length of each index.

    An axis of length one that broadcasts against a longer one gets an index of its own, which is the letter with a
    prime.
    """
    sizes: dict[str, int] = {}
    source: dict[str, int] = {}
    for number, (term, shape) in enumerate(zip(inputs, shapes, strict=True), 1):
        for index, length in zip(term, shape, strict=True):
            known, first = sizes.get(index, 1), shape[term.index(index)]
            if length != first or (length != known and 1 not in (length, known)):
                known, where = (first, number) if length != first else (known, source[index])
                name = f"index {index}" if index.isalpha() else f"axis -{index} of '...'"
                raise InputError(f"{name} has length {known} in operand {where}, but {length} in operand {number}")
            if known == 1:
                sizes[index], source[index] = length, number
    terms = [
        tuple(index if length == sizes[index] else f"{index}'" for index, length in zip(term, shape, strict=True))
        for term, shape in zip(inputs, shapes, strict=True)
    ]
    return terms, {index: sizes.get(index, 1) for term in terms for index in term}
