"""A contraction path: the products of one or two operands that a whole contraction is computed by."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from hpcflow.errors import InputError
from hpcflow.tensor.einsum_spec import Shape, broadcast, parse
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Sizes, Term
from hpcflow.tensor.semiring import MAX_TIMES, PLUS_TIMES, Semiring
from hpcflow.tensor.semiring_laws import require_laws

MAX_AXES = 26


@dataclass(frozen=True)
class PathStep:
    """One product on a contraction path, whose operands and result are given by number.

    The contraction's own operands are numbered first, then `into`, and then the results of the steps. With
    `accumulate`, the product is added to a result that an earlier step made.
    """

    product: Product
    operands: tuple[int, ...]
    result: int
    accumulate: bool = False


def _path(inputs: Sequence[Term], output: Term, sizes: Sizes, optimize: Any) -> list[tuple[int, ...]]:
    """The order in which to contract the inputs, in opt_einsum's form: the positions of those that each step takes."""
    if len(inputs) <= 2:
        return [tuple(range(len(inputs)))]
    import opt_einsum

    symbols = {index: opt_einsum.get_symbol(number) for number, index in enumerate(sizes)}
    *left, right = ("".join(symbols[index] for index in term) for term in (*inputs, output))
    shapes = [tuple(max(sizes[index], 1) for index in term) for term in inputs]
    try:
        return list(opt_einsum.contract_path(f"{','.join(left)}->{right}", *shapes, shapes=True, optimize=optimize)[0])
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"optimize={optimize!r} is neither a method of opt_einsum nor a path: {error}") from None


def pairwise_steps(whole: Product, first: int, optimize: Any = "auto") -> list[PathStep]:
    """Split a product of any number of inputs into steps of one or two. Results are numbered from `first`."""
    empty = [index for index in whole.summed if not whole.sizes[index]]
    if any(index not in term for index in empty for term in whole.inputs):
        # An index of length zero is summed last. Summed early it would give zeros, and a NaN or an infinity in
        # another operand would then turn those into NaNs.
        terms = (*empty, *whole.output)
        steps = pairwise_steps(replace(whole, output=terms, alpha=None), first, optimize)
        total = replace(whole, inputs=(terms,), lengths=tuple((index, whole.sizes[index]) for index in terms))
        return [*steps, PathStep(total, (steps[-1].result,), first + len(steps))]
    steps = []
    sizes, live = whole.sizes, list(enumerate(whole.inputs))

    def make(operands: list[tuple[int, Term]], output: Term) -> tuple[int, Term]:
        """Append a step, and give the number and the indices of its result."""
        numbers, inputs = zip(*operands, strict=True)
        lengths = {index: sizes[index] for term in (output, *inputs) for index in term}
        if len(lengths) > 2 * MAX_AXES or len(output) > MAX_AXES:
            raise InputError(f"a result has at most {MAX_AXES} axes and a product {2 * MAX_AXES} indices: fuse some")
        product = Product(inputs, output, tuple(lengths.items()), whole.dtype, whole.semiring)
        steps.append(PathStep(product, numbers, first + len(steps)))
        return steps[-1].result, output

    def wanted(term: Term, others: Sequence[tuple[int, Term]]) -> Term:
        """The indices of `term` that cannot be summed yet, because the result or another operand has them."""
        elsewhere = set(whole.output).union(*(other for _, other in others))
        return tuple(dict.fromkeys(index for index in term if index in elsewhere))

    # An index that only one operand has is summed before any product, which makes that operand smaller.
    for k, (_, term) in enumerate(live if len(live) > 1 else []):
        kept = wanted(term, live[:k] + live[k + 1 :])
        if any(sizes[index] != 1 for index in term if index not in kept):
            live[k] = make([live[k]], kept)
    for positions in _path([term for _, term in live], whole.output, sizes, optimize):
        taken = [live.pop(position) for position in sorted(positions, reverse=True)]
        while len(taken) > 1:
            (_, a), (_, b) = pair = [taken.pop(), taken.pop()]
            shared = tuple(index for index in a if index in b)
            taken.append(make(pair, wanted(shared + a + b, live + taken) if live or taken else whole.output))
        live += taken
    if len(live) > 1:
        raise InputError(f"the path {optimize!r} leaves {len(live)} operands uncontracted")
    if not steps:
        make(live, whole.output)
    steps = [replace(step, product=replace(step.product, regrouped=len(steps) > 1)) for step in steps]
    return [*steps[:-1], replace(steps[-1], product=replace(steps[-1].product, alpha=whole.alpha))]


def _same(xp: Any, x: Any) -> Any:
    """The formula of a step that only converts the type."""
    return x


def _factor(name: str, value: Any, semiring: Semiring) -> Any:
    """`alpha` or `beta`, or None if multiplying by it would change no value.

    Such a factor still counts in the result's type, so that True + 1 * True is 2.
    """
    if value is None or (semiring == PLUS_TIMES and type(value) in (int, float) and value == 1):
        return None
    if semiring == MAX_TIMES and np.real(value) < 0:
        raise InputError(f"{name} is {value}, but max-times cannot scale by a negative number")
    return value


@lru_cache(512, typed=True)
def steps_of(
    spec: str,
    operands: tuple[tuple[Shape, np.dtype[Any]], ...],
    semiring: Semiring = PLUS_TIMES,
    alpha: Any = None,
    beta: Any = None,
    into: tuple[Shape, np.dtype[Any]] | None = None,
    dtype: np.dtype[Any] | None = None,
    optimize: Any = "auto",
) -> tuple[PathStep, ...]:
    """The steps of alpha * einsum(spec, *operands) + beta * into, where each array is a shape and a type."""
    shapes = [shape for shape, _ in operands]
    inputs, output = parse(spec, list(map(len, shapes)))
    inputs, sizes = broadcast(inputs, shapes)
    shape, ignored = tuple(sizes[index] for index in output), beta is not None and beta == semiring.zero
    if into is None and not (beta is None or ignored):
        raise InputError(f"beta is {beta}, but there is no `into` for it to scale")
    if into is not None and into[0] != shape:
        raise InputError(f"`into` has the shape {list(into[0])}, but the result has {list(shape)}")
    beta = None if ignored else beta
    types = [each for _, each in (*operands, *[into] * (into is not None))]  # type: ignore[misc]
    factors = [factor for factor in (alpha, beta) if factor is not None]
    natural = semiring.result_type(*types, *factors)
    alpha, beta = _factor("alpha", alpha, semiring), _factor("beta", beta, semiring)
    result = natural if dtype is None else semiring.result_type(dtype)
    if not np.can_cast(natural, result, "same_kind"):
        raise InputError(f"these operands give {natural}, which dtype={result} cannot hold")
    if result.kind in "iu" and any(not np.iinfo(result).min <= factor <= np.iinfo(result).max for factor in factors):
        raise InputError(f"{result} cannot hold alpha and beta, which are {alpha} and {beta}: give a wider dtype")
    if math.prod(shape) >= 2**63:
        raise InputError(f"the result would have the shape {list(shape)}, which no machine can hold")
    working = np.dtype(np.float32) if result == np.float16 else result
    whole = Product(tuple(inputs), output, tuple(sizes.items()), working, semiring, alpha)
    steps = pairwise_steps(whole, len(operands) + 1, optimize)
    require_laws(semiring, working, regrouped=len(steps) > 1 or alpha is not None)
    last, copy = steps[-1].result, Product((output,), output, tuple(zip(output, shape, strict=True)), working, semiring)
    if into is not None and not ignored:
        steps.append(PathStep(replace(copy, alpha=beta), (len(operands),), last, accumulate=True))
    if working != result:
        steps.append(PathStep(replace(copy, dtype=result, formula=_same), (last,), last + 1))
    return tuple(steps)
