"""Arithmetic on the terms of a graph: colour matrices, vectors and numbers at each site."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.lattice.graph import Kind, Term, node
from hpcflow.lattice.kernels import operations
from hpcflow.lattice.kernels.operations import Operation
from hpcflow.lattice.kernels.templates import SCALAR, Shape

_TRACE_DEPTH = 8
"""A trace is taken inside so many nested sums, where it spares their products two thirds of their work."""
_LARGEST_FACTOR = 1e50
"""Factors are taken out of a product only up to this size and down to its inverse, so that neither part overflows."""


def constant(matrix: ArrayLike) -> Term:
    values = np.array(matrix, complex, ndmin=2)
    return Term(node(Kind.CONSTANT, (), tuple(values.ravel().tolist()), values.shape, not values.imag.any()))


ONE, IDENTITY = constant(1), constant(np.eye(3))
_ZEROS = {SCALAR: ONE.times(0)} | {shape: constant(np.zeros(shape)).times(0) for shape in ((3, 1), (1, 3), (3, 3))}


def zero(shape: Shape) -> Term:
    return _ZEROS[shape]


def add(terms: Iterable[Term], shape: Shape) -> Term:
    """The sum, in which terms that differ only in their factors become one."""
    factors: dict[Term, complex] = {}
    for term in terms:
        unit = term.unit()
        factors[unit] = factors.get(unit, 0) + term.factor
    kept = [unit.times(factor) for unit, factor in factors.items() if factor]
    return kept[0] if len(kept) == 1 else _sum(kept) if kept else zero(shape)


def _sum(terms: list[Term]) -> Term:
    is_real, in_algebra = all(term.is_real for term in terms), all(term.in_algebra for term in terms)
    return Term(node(Kind.SUM, terms, None, terms[0].shape, is_real, in_algebra))


def call(operation: Operation, shape: Shape, *operands: Term, is_real: bool = False, in_algebra: bool = False) -> Term:
    """An operation that is not bilinear, whose operands' factors are therefore multiplied in first."""
    whole = (term if term.factor == 1 else _sum([term]) for term in operands)
    return Term(node(Kind.CALL, whole, operation, shape, is_real, in_algebra))


def _with_moderate_factor(term: Term) -> Term:
    if 1 / _LARGEST_FACTOR < (size := abs(term.factor)) < _LARGEST_FACTOR or not np.isfinite(size):
        return term
    return _sum([term.unit().times(size)]).times(term.factor / size)


def bilinear(operation: Operation, shape: Shape, a: Term, b: Term, in_algebra: bool = False) -> Term:
    if not (a.factor and b.factor):
        return zero(shape)
    a, b = _with_moderate_factor(a), _with_moderate_factor(b)
    is_real = a.node.is_real and b.node.is_real
    return Term(node(Kind.CALL, (a.unit(), b.unit()), operation, shape, is_real, in_algebra), a.factor * b.factor)


def multiply(a: Term, b: Term) -> Term:
    """The product in colour. A number multiplies each element."""
    if b.shape == SCALAR and (a.shape != SCALAR or b.node is ONE.node):
        a, b = b, a
    if a.node is ONE.node or (a.node is IDENTITY.node and b.shape != SCALAR):
        return b.times(a.factor) if a.factor else zero(b.shape)
    if a.shape == SCALAR and not a.node.is_real:
        return bilinear(operations.scaled, b.shape, a, b)
    if a.shape == SCALAR:
        operation = operations.product_of_reals if b.shape == SCALAR and b.node.is_real else operations.scaled_by_real
        return bilinear(operation, b.shape, a, b, in_algebra=b.node.in_algebra)
    if b.node is IDENTITY.node:
        return a.times(b.factor)
    return bilinear(operations.product, (a.shape[0], b.shape[1]), a, b)


def trace(term: Term, depth: int = _TRACE_DEPTH) -> Term:
    whole = term.node
    if term.shape == SCALAR:
        return term
    if whole.kind is Kind.CONSTANT:
        inner = ONE.times(np.trace(np.reshape(whole.detail, term.shape)).item())
    elif whole.kind is Kind.SUM and depth:
        inner = add((trace(each, depth - 1) for each in whole.operands), SCALAR)
    elif whole.kind is Kind.CALL and whole.detail == operations.product:
        inner = bilinear(operations.trace_of_product, SCALAR, whole.operands[0], whole.operands[1])
    else:
        inner = call(operations.trace, SCALAR, Term(whole), is_real=whole.is_real)
    return inner.seen_through(term)


def real_part(term: Term) -> Term:
    if term.node is ONE.node:
        return ONE.times(term.factor.real)
    return term if term.is_real else call(operations.real_part, term.shape, term, is_real=True)


def element(term: Term, row: int, column: int) -> Term:
    place = (column, row) if term.transposed else (row, column)
    inner = call(operations.element.given(*place), SCALAR, Term(term.node), is_real=term.node.is_real)
    return inner.seen_through(term)


def from_elements(rows: Sequence[Sequence[Term]]) -> Term:
    """A colour matrix or vector, from its numbers."""
    flat, shape = [term for row in rows for term in row], (len(rows), len(rows[0]))
    if shape == SCALAR:
        return flat[0]
    if all(term.node is ONE.node for term in flat):
        return constant([[term.factor for term in row] for row in rows])
    return call(operations.assembled.given(shape[1]), shape, *flat, is_real=all(term.is_real for term in flat))


def profile(mu: int, values: ArrayLike) -> Term:
    """The number that has one of the `values` at each coordinate along `mu`."""
    numbers = np.asarray(values, complex)
    if (numbers == numbers[0]).all():
        return ONE.times(numbers[0].item())
    return Term(node(Kind.PROFILE, (), (mu, numbers.tobytes()), SCALAR, not numbers.imag.any()))


def stored(term: Term) -> Term:
    """The same values, as a node that has an array of its own."""
    if term.is_plain and term.node.kind in (Kind.STORED, Kind.ON_PARITY, Kind.STATE, Kind.FINAL):
        return term
    return Term(node(Kind.STORED, [term], None, term.shape, term.is_real, term.in_algebra))
