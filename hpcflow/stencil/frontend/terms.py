"""The symbolic values on which users' formulas and functions run. They record what is done to them, as a graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from hpcflow import formula, kernel
from hpcflow.errors import InputError
from hpcflow.formula.functions import COMPARISONS, ELEMENTWISE, ENTRIES, LOGIC, Table, implemented_by, with_arity
from hpcflow.stencil.frontend.expression_graph import Node, Offset, node, ordered, shifted

MAX_ORDER = 32
_REDUCE = "a sum, mean, max or min over all cells belongs in 'reduce'"
_NO_LOOK_UP = (
    "a list or an array cannot be looked up by the step or the cell: "
    "give values by step as a source's whole 'signal', and values by cell as a field's whole 'init'"
)

_IN_KERNELS = implemented_by(kernel.functions)
_UFUNCS = {entry.numpy_name: op for op, entry in ENTRIES.items() if op in _IN_KERNELS or op not in ELEMENTWISE}


def as_node(value: object) -> Node:
    if isinstance(value, Term):
        return value.node
    if isinstance(value, Real | np.bool_):
        return node("number", attr=float(value))
    raise InputError(f"expected a real number or a field, but found {value!r:.60}; an array belongs among the fields")


def apply(op: str, *operands: object) -> Term:
    terms = [x for x in operands if isinstance(x, Term)]
    shifts = {shift: None for term in terms for shift in term.shifts}
    return Term(_fused(op, *map(as_node, operands)), terms[0].rank, tuple(shifts))


def _fused(op: str, *args: Node) -> Node:
    """The node of an operation. A sum with a product becomes a fused multiply-add in two cases.

    A product by 2 or 4 is exact, so fusing it changes no bit. A Laplacian's rounding is ours to choose.
    """
    for side, product in list(enumerate(args))[::-1] if op in ("+", "-") else ():
        if product.op == "*" and any(x.op == "laplace" or x.attr in (2.0, 4.0) for x in product.args):
            terms = [*product.args, args[1 - side]]
            if op == "-":
                terms[0 if side else 2] = node("neg", terms[0 if side else 2])
            return node("fma", *terms)
    return node(op, *args)


def _method(op: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: apply(op, *(operands[::-1] if reflected else operands))


class _NoAttribute(InputError, AttributeError):
    """Python and NumPy probe for attributes, and go on only after an `AttributeError`."""


@dataclass(frozen=True, eq=False)
class Term:
    """A value in each cell. `term[1, 0]` is its value in a neighbour. NumPy's element-wise functions take it.

    `shifts` lists the parts of its formula that are read in another cell, each with its offset.
    """

    node: Node
    rank: int
    shifts: tuple[tuple[Node, Offset], ...] = ()

    def __getitem__(self, offset: int | Sequence[int]) -> Term:
        given = list(offset) if isinstance(offset, Sequence) else [offset]
        if any(isinstance(each, Term) and each.node.op == "step" for each in given):
            raise InputError("a field has no axis for time: keep its earlier values in another, as in 'old = u'")
        if not all(isinstance(each, Real) and float(each).is_integer() for each in given):
            raise InputError("an offset is a whole number of cells from the cell being updated, as in u[-1, 0]")
        if len(given) != self.rank:
            raise InputError(f"expected {self.rank} offsets, one for each axis, but found {len(given)}: {given}")
        by = tuple(map(int, given))
        return Term(shifted(self.node, by), self.rank, self._shifts_after(by))

    def _shifts_after(self, by: Offset) -> tuple[tuple[Node, Offset], ...]:
        if not self.node.args:
            return ()
        here = set(ordered([self.node]))
        moved = [(root, tuple(map(operator.add, offset, by))) for root, offset in self.shifts]
        return tuple(dict.fromkeys([*moved, *((root, by) for root, _ in self.shifts if root in here), (self.node, by)]))

    def __bool__(self) -> bool:
        raise InputError("a field is neither true nor false: use numpy.where, numpy.maximum, & and |")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **more: object) -> Term:
        if ufunc is np.square and method == "__call__" and not more:
            return self * self  # type: ignore[no-any-return]
        if ufunc.__name__ not in _UFUNCS or method != "__call__" or more:
            raise InputError(f"a stencil cannot use numpy.{ufunc.__name__}{formula.suggest(ufunc.__name__, _UFUNCS)}")
        return apply(_UFUNCS[ufunc.__name__], *operands)

    def __array_function__(self, function: Any, types: object, operands: Sequence[object], more: object) -> Term:
        if function is not np.where or len(operands) != 3:
            raise InputError(f"a stencil sees one cell at a time, and cannot use numpy.{function.__name__}")
        return apply("if", *operands)

    def __pos__(self) -> Term:
        return self

    def __round__(self) -> Term:
        return apply("round", self)

    def __getattr__(self, name: str) -> Any:
        raise _NoAttribute(f"a stencil sees one cell at a time, so a field has no '{name}' in it; {_REDUCE}")

    def _as_a_whole(self, *_: object, **__: object) -> NoReturn:
        raise InputError(f"a stencil sees one cell at a time, and cannot run through a field; {_REDUCE}")

    def _as_a_number(self) -> NoReturn:
        raise InputError("a field is no Python number: use NumPy's functions, such as numpy.sin, and not those of math")

    def __index__(self) -> NoReturn:
        raise InputError(_NO_LOOK_UP)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise InputError(f"a stencil sees one cell at a time, so a field or an index is no array in it; {_NO_LOOK_UP}")

    __iter__ = __len__ = _as_a_whole
    __float__ = __int__ = _as_a_number
    __add__, __radd__ = _method("+"), _method("+", True)
    __sub__, __rsub__ = _method("-"), _method("-", True)
    __mul__, __rmul__ = _method("*"), _method("*", True)
    __truediv__, __rtruediv__ = _method("/"), _method("/", True)
    __floordiv__, __rfloordiv__ = _method("//"), _method("//", True)
    __mod__, __rmod__ = _method("%"), _method("%", True)
    __pow__, __rpow__ = _method("**"), _method("**", True)
    __and__, __rand__ = _method("and"), _method("and", True)
    __or__, __ror__ = _method("or"), _method("or", True)
    __lt__, __le__, __gt__, __ge__ = _method("<"), _method("<="), _method(">"), _method(">=")
    __eq__, __ne__ = _method("=="), _method("!=")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("not")


def laplace(u: Term, order: int = 2, spacing: float | Sequence[float] = 1.0) -> Term:
    """The sum of the central second differences, of an even `order` of accuracy, with a `spacing` for each axis.

    With m = order/2, the cells at distance d weigh -2 (-1)^d m!^2 / (d^2 (m-d)! (m+d)!).
    """
    if not isinstance(u, Term):
        raise InputError(f"expected a field, but found {u!r:.60}")
    if not isinstance(order, Integral) or order % 2 or not 2 <= order <= MAX_ORDER:
        raise InputError(f"the order is an even number from 2 to {MAX_ORDER}, not {order!r:.60}")
    spacings = list(spacing) if isinstance(spacing, Sequence) else [spacing] * u.rank
    if len(spacings) != u.rank or not all(isinstance(h, Real) and 0 < h < math.inf for h in spacings):
        raise InputError(f"the spacing is a positive number, or a list of {u.rank}, not {spacing!r:.60}")
    m = order // 2
    weights = {d: -2 * (-1) ** d * math.comb(2 * m, m + d) / (d * d * math.comb(2 * m, m)) for d in range(1, m + 1)}
    by_weight: dict[float, list[Term]] = {}
    for d, weight in weights.items():
        for axis, h in enumerate(spacings):
            before, after = (u[[side * (a == axis) for a in range(u.rank)]] for side in (-d, d))
            by_weight.setdefault(weight / h**2, []).append(before + after)
    parts = [(weight, reduce(operator.add, pairs)) for weight, pairs in by_weight.items()]
    parts.insert(1, (-2 * sum(weights.values()) * sum(h**-2 for h in spacings), u))
    total = parts[0][0] * parts[0][1]
    for weight, part in parts[1:]:
        total = apply("fma", part, weight, total)
    return apply("laplace", total)


def ricker(t: Any, frequency: Any) -> Any:
    """The Ricker wavelet with this peak frequency, which is 1 at t = 0."""
    phase = (math.pi * frequency * t) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def _on_terms(op: str, on_numbers: Callable[..., Any]) -> Callable[..., Any]:
    """A function that records `op` if an operand is a term, and otherwise computes it at once."""

    def call(*operands: object) -> Any:
        return apply(op, *operands) if any(isinstance(x, Term) for x in operands) else on_numbers(*operands)

    return call


def _extreme(name: str) -> Callable[..., Any]:
    def call(*operands: object) -> Any:
        if len(operands) < 2:
            raise InputError(f"expected two or more values; the {name} over all cells belongs in 'reduce'")
        result = operands[0]
        for operand in operands[1:]:
            result = _on_terms(name, formula.FUNCTIONS[name])(result, operand)
        return result

    return call


def _counting(symbol: str) -> Callable[..., Any]:
    """A comparison or a logical operator that gives 1 or 0, since NumPy's sum of two booleans would be their `or`."""
    return _on_terms(symbol, lambda *operands: formula.OPERATORS[symbol](*operands) * 1)


OPERATORS: Table = {
    **{symbol: _counting(symbol) for symbol in (*COMPARISONS, *LOGIC)},
    "if": _on_terms("if", formula.OPERATORS["if"]),
}
FUNCTIONS: Table = {
    **{name: with_arity(ELEMENTWISE[name].arity, _on_terms(name, formula.FUNCTIONS[name])) for name in _IN_KERNELS},
    **{name: _extreme(name) for name in ("min", "max")},
    "where": with_arity(3, OPERATORS["if"]),
    "laplace": laplace,
    "ricker": ricker,
}


def value_of(expression: formula.Expression, names: dict[str, Any], functions: Table = FUNCTIONS) -> Any:
    """Evaluate a formula over terms, arrays or numbers. An index on a term is an offset."""

    def offset(found: formula.Expression) -> Any:
        if isinstance(found, formula.Index):
            indices = [value_of(index, names) for index in found.indices]
            if isinstance(term := names.get(found.name), Term):
                return term[indices]
            if found.name in names and any(isinstance(index, Term | np.ndarray) for index in indices):
                raise InputError(_NO_LOOK_UP)
        return NotImplemented

    with np.errstate(all="ignore"):
        return formula.evaluate(expression, names, functions, operators=OPERATORS, special=offset)
