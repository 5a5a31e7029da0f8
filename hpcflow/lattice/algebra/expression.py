"""Lazy fields, and their operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce, singledispatch
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.field.field import array_of, is_dask_array
from hpcflow.kernel import Value, functions
from hpcflow.lattice import extents
from hpcflow.lattice.algebra import index_types, numpy_functions, reductions, terms
from hpcflow.lattice.algebra.index_types import NUMBER, Indices
from hpcflow.lattice.algebra.numbers import Numbers, calculate
from hpcflow.lattice.algebra.quark_traits import NO_QUARKS, QuarkTraits
from hpcflow.lattice.evaluation import Dims, Lazy, same_lattice
from hpcflow.lattice.graph import Kind, Node, Term, node
from hpcflow.lattice.inputs import Input
from hpcflow.lattice.kernels import operations
from hpcflow.lattice.kernels.templates import SCALAR
from hpcflow.lattice.trees import leaves, map_leaves

FieldLike: TypeAlias = Any
"""Whatever `as_expression` takes."""

_MOST_FACTORS = 64
"""A whole power up to this one is a product, which a complex number can have too."""
_CALL_METHODS = (np.sum, np.mean, np.max, np.amax, np.min, np.amin, np.real, np.imag)
"""NumPy's functions that use the method or attribute of their name, if their argument has one."""


def _binary(name: str, reflected: bool = False) -> Callable[[FieldOperators, FieldLike], Expression]:
    def method(self: FieldOperators, other: FieldLike) -> Expression:
        return _UFUNCS[name](*map(as_expression, (other, self) if reflected else (self, other)))

    return method


class FieldOperators:
    """The operators and reductions of whatever can stand in a formula."""

    def as_expression(self) -> Expression:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __mod__, __floordiv__ = _binary("remainder"), _binary("floor_divide")
    __and__ = __rand__ = _binary("bitwise_and")
    __or__ = __ror__ = _binary("bitwise_or")
    __lt__, __le__, __gt__, __ge__ = map(_binary, ("less", "less_equal", "greater", "greater_equal"))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy gathers a computed field, unless that meets a lazy value, or a constant as in `np.sqrt(2) * field`."""
        follows_constant = isinstance(inputs[0], np.ndarray | np.generic) and inputs[0].ndim < 4
        if follows_constant and ufunc in (np.add, np.subtract) and not isinstance(self, Lazy | LatticeField):
            raise InputError(
                "NumPy would add this constant to every element of the quark, and a formula only to its diagonal: "
                "write numpy.asarray(quark) for the first, or lattice.as_expression(quark) for the second"
            )
        if (follows_constant and ufunc.__name__ in _UFUNCS) or any(isinstance(each, Lazy) for each in inputs):
            return _lazy_ufunc(ufunc, method, inputs, kwargs)
        return getattr(ufunc, method)(*(np.asanyarray(x) if x is self else x for x in inputs), **kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's other functions gather a computed field too. Some would call its lazy methods, as if an array's."""
        if any(issubclass(each, Lazy) for each in types):
            return NotImplemented
        if function in _CALL_METHODS:
            args, kwargs = map_leaves(lambda x: np.asanyarray(x) if x is self else x, [args, kwargs])
        return function.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]

    def __neg__(self) -> Expression:
        return self * -1

    def __invert__(self) -> Expression:
        return real_function("logical_not", self)

    def __abs__(self) -> Expression:
        (whole := self.as_expression()).only_term("abs", NUMBER)
        size = real_function("absolute", whole) if whole.is_real else real_function("hypot", whole.real, whole.imag)
        return replace(size, quarks=whole.quarks.times(whole.quarks))

    @property
    def real(self) -> Expression:
        """The real part of each element."""
        return self.as_expression().each(terms.real_part)

    @property
    def imag(self) -> Expression:
        return (self * -1j).real

    def conj(self) -> Expression:
        return self.as_expression().each(Term.conj)

    def spin(self, *indices: int) -> Expression:
        """One element in spin: of a matrix by its row and column, or of a vector by one index."""
        row, column = (whole := self.as_expression()).indices.place("spin", *indices)
        return replace(whole, components=((whole.components[row][column],),))

    def colour(self, *indices: int) -> Expression:
        """One element in colour."""
        row, column = (whole := self.as_expression()).indices.place("colour", *indices)
        return whole.each(lambda term: terms.element(term, row, column))

    def sum(self) -> Numbers:
        """The sum over all sites."""
        return calculate(np.sum, self.by_time(origin=(0, 0, 0, 0)), axis=0)

    def mean(self) -> Numbers:
        return calculate(np.divide, self.sum(), math.prod(self.as_expression().lattice))

    def max(self) -> Numbers:
        """The largest value of a real number over all sites."""
        whole = _real_number(self, "max")
        return calculate(np.max, reductions.by_slice(whole.terms, (), whole.lattice, "maximum"))

    def min(self) -> Numbers:
        return calculate(np.negative, (-self).max())

    def by_time(self, momentum: ArrayLike | None = None, origin: Sequence[int] | None = None) -> Numbers:
        """The sum over each time slice, times exp(-2 pi i n.x/L) for a `momentum` n. A list of those adds a first axis.

        Time and x count from the `origin`, which by default is the source of the quarks in the field, if it has any.
        Times that lie across the boundary get back the sign that antiperiodic quarks take there.
        """
        whole = self.as_expression()
        origin = whole.quarks.origin if origin is None else extents.site(origin, whole.lattice)
        sign = whole.quarks.sign if origin[3] else 1
        return reductions.by_time(whole.terms, whole.indices.cell, whole.lattice, momentum, origin, sign)


@dataclass(frozen=True, eq=False, repr=False)
class Expression(FieldOperators, Lazy):
    """A field that has not been computed yet. `components` has its elements in spin, row by row."""

    components: tuple[tuple[Term, ...], ...]
    dims: Dims | None = None
    quarks: QuarkTraits = NO_QUARKS

    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    @classmethod
    def of(cls, term: Term, *operands: Expression) -> Expression:
        """A field without spin that is some function of the operands."""
        quarks = reduce(QuarkTraits.plus, (each.quarks.nonlinear() for each in operands), NO_QUARKS)
        return cls(((term,),), same_lattice(operands), quarks)

    @classmethod
    def reading(cls, source: Input, indices: Indices, first: int = 0, quarks: QuarkTraits = NO_QUARKS) -> Expression:
        """The part of an input's cell that starts at the element `first`."""

        def term(start: int) -> Term:
            return Term(node(Kind.INPUT, (), (source, start * (2 - source.is_real)), indices.colour, source.is_real))

        starts = first + math.prod(indices.colour) * np.arange(math.prod(indices.spin)).reshape(indices.spin)
        return cls(tuple(tuple(map(term, row)) for row in starts.tolist()), source.dims, quarks)

    def as_expression(self) -> Expression:
        return self

    @property
    def indices(self) -> Indices:
        return Indices((len(self.components), len(self.components[0])), self.components[0][0].shape)

    @property
    def terms(self) -> list[Term]:
        return [term for row in self.components for term in row]

    @property
    def is_real(self) -> bool:
        return all(term.is_real for term in self.terms)

    @property
    def is_constant_in_spin(self) -> bool:
        """Whether it is a known number or spin matrix, such as a gamma matrix."""
        return all(term.node is terms.ONE.node for term in self.terms) and self.dims is None

    @property
    def lattice(self) -> Dims:
        if self.dims is None:
            raise InputError("a constant lives on no lattice: multiply it by a field, such as lattice.ones(U)")
        return self.dims

    def each(self, function: Callable[[Term], Term]) -> Expression:
        return replace(self, components=tuple(tuple(map(function, row)) for row in self.components))

    def only_term(self, user: str, *allowed: Indices) -> Term:
        """Its one term, if it has one of the `allowed` types."""
        if self.indices not in allowed:
            raise InputError(f"{user} takes {' or '.join(map(str, allowed))}, but got {self.indices}")
        return self.components[0][0]

    def widened(self, indices: Indices) -> Expression:
        """As a field of a type to which it can be added."""
        if not any(term.factor for term in self.terms):
            return replace(self, components=((terms.zero(indices.colour),) * indices.spin[1],) * indices.spin[0])
        whole = self if self.indices.colour == indices.colour else self.each(partial(terms.multiply, terms.IDENTITY))
        return whole if self.indices.spin == indices.spin else whole @ np.eye(index_types.SPINS)

    def product(self, other: Expression, in_colour: Callable[[Term, Term], Term]) -> Expression:
        """The matrix product in spin, with a bilinear function in place of the product of two components."""
        a, b, spins = self.components, other.components, (self.indices.spin, other.indices.spin)
        rows, columns = index_types.of_product(*map(Indices, spins)).spin
        colour = in_colour(a[0][0].times(0), b[0][0].times(0)).shape

        def pairs(row: int, column: int) -> Iterable[tuple[Term, Term]]:
            if SCALAR in spins:
                return [(a[0][0], b[row][column]) if spins[0] == SCALAR else (a[row][column], b[0][0])]
            return zip(a[row], (line[column] for line in b), strict=True)

        def component(row: int, column: int) -> Term:
            return terms.add((in_colour(x, y) for x, y in pairs(row, column) if x.factor and y.factor), colour)

        components = tuple(tuple(component(row, column) for column in range(columns)) for row in range(rows))
        return Expression(components, same_lattice([self, other]), self.quarks.times(other.quarks))

    def choose(self, if_true: FieldLike, if_false: FieldLike) -> Expression:
        """`where`, with this field as its condition."""
        if not (holds := self.only_term("the condition of where", NUMBER)).is_real:
            raise InputError("the condition of where is real, such as a comparison, but got a complex number")

        def chosen(a: Term, b: Term) -> Term:
            in_algebra = (
                all(term.in_algebra or not term.factor for term in (a, b))
                and a.shape == index_types.COLOUR_MATRIX.colour
            )
            return terms.call(
                operations.chosen, a.shape, holds, a, b, is_real=a.is_real and b.is_real, in_algebra=in_algebra
            )

        whole = combined(chosen, *alike(as_expression(if_true), as_expression(if_false)))
        quarks = replace(whole.quarks, origins=whole.quarks.origins | self.quarks.origins)
        return replace(whole, dims=same_lattice([whole, self]), quarks=quarks)

    def root(self) -> Node:
        return node(Kind.OUTPUT, self.terms, self.indices.cell, None, bool(self.lattice) and self.is_real)

    def computed(self, value: Any) -> LatticeField:
        return LatticeField(value, *self.indices, self.quarks.as_plain())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """The whole field, computed and gathered. A constant in spin is its small matrix."""
        if self.is_constant_in_spin:
            return np.array([term.factor for term in self.terms], dtype or complex).reshape(self.indices.cell)
        return np.asarray(self.compute(), dtype)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        """A constant in spin counts as its small matrix."""
        if function is np.where and len(args) == 3:
            return as_expression(args[0]).choose(*args[1:])
        fields = [each for each in leaves([args, kwargs]) if isinstance(each, Expression)]
        if not (fields and all(each.is_constant_in_spin for each in fields)):
            return numpy_functions.of_lazy_field(function.__name__, args, kwargs)
        args, kwargs = map_leaves(lambda x: np.asarray(x) if isinstance(x, Expression) else x, [args, kwargs])
        return function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self.indices}, {f'lazy, on the lattice {list(self.dims)}' if self.dims else 'constant'}>"


@dataclass(frozen=True, eq=False)
class LatticeField(FieldOperators):
    """A field that has been computed, and can stand in further formulas. NumPy takes it as [t, z, y, x, spin, colour].

    It has the rows and columns of its `Indices`, and its `QuarkTraits` in their plain form.
    """

    values: Field
    spin_shape: tuple[int, int]
    colour_shape: tuple[int, int]
    quarks: dict[str, Any]

    kind = "array"

    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return bool(self.as_expression())

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def as_expression(self) -> Expression:
        indices = Indices(self.spin_shape, self.colour_shape)
        return Expression.reading(Input.whole(self.values), indices, quarks=QuarkTraits.from_plain(self.quarks))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self.values.__array__(dtype, copy)


def is_gauge(value: object) -> bool:
    return hasattr(type(value), "as_links")


@singledispatch
def as_expression(value: FieldLike) -> Expression:
    """A field of a formula: from a field, a number, a constant matrix or vector, or an array [t, z, y, x, ...]."""
    if isinstance(value, FieldOperators):
        return value.as_expression()
    if isinstance(value, Number | np.bool_):
        return Expression(((_number(value),),))
    if isinstance(value, Numbers):
        return _the_same_everywhere(value.sample if value.is_constant else value, value.dims)
    if is_gauge(value) or (isinstance(value, list | tuple) and any(isinstance(x, FieldOperators) for x in value)):
        raise InputError("expected one field, but got a gauge field or a list of fields: choose one, as in U[mu]")
    if is_dask_array(value):
        value = Field.from_dask(value)
    if not isinstance(value, Field) and (value := np.array(array_of(value), order="C")).dtype.kind not in "biufc":
        raise InputError(f"a formula takes fields, numbers and arrays of numbers, but got {value.tolist()!r:.60}")
    if len(value.shape) < 4:
        return _the_same_everywhere(np.asarray(value), None)
    field = value if isinstance(value, Field) else Field.from_numpy(value, Distribution.even(value.shape[:4]))
    extents.check_dims(field.shape[3::-1])
    return Expression.reading(Input.whole(field), Indices.of_cell(field.shape[4:]))


def _number(value: Any) -> Term:
    if isinstance(value, Numbers):
        return Term(node(Kind.UNIFORM, [Term(value.node)], None, SCALAR, value.dtype.kind != "c"))
    return terms.ONE.times(number if (number := complex(value)).imag else number.real)


def _the_same_everywhere(array: Any, dims: Dims | None) -> Expression:
    if not array.shape:
        return Expression(((_number(array),),), dims)
    indices = Indices.of_cell(array.shape)

    def component(matrix: Any) -> Term:
        return terms.from_elements([list(map(_number, row)) for row in matrix])

    return Expression(tuple(tuple(map(component, row)) for row in array.reshape(indices.spin + indices.colour)), dims)


def alike(*fields: Expression) -> list[Expression]:
    """The fields in one type, as a sum needs them. The number 0 takes any type."""
    nonzero = [each.indices for each in fields if each.indices != NUMBER or each.terms[0].factor]
    indices = reduce(index_types.of_sum, nonzero or [NUMBER])
    return [each if each.indices == indices else each.widened(indices) for each in fields]


def combined(function: Callable[..., Term], *fields: Expression) -> Expression:
    """A function of the same spin component of each of some fields."""
    rows = zip(*(each.components for each in fields), strict=True)
    quarks = reduce(QuarkTraits.plus, (each.quarks for each in fields))
    return Expression(tuple(tuple(map(function, *row)) for row in rows), same_lattice(fields), quarks)


def _add(a: Expression, b: Expression) -> Expression:
    return combined(lambda *pair: terms.add(pair, pair[0].shape), *alike(a, b))


def _matmul(a: Expression, b: Expression) -> Expression:
    index_types.of_product(a.indices, b.indices)
    return a.product(b, terms.multiply)


def _multiply(a: Expression, b: Expression) -> Expression:
    if any(SCALAR not in pair for pair in zip(a.indices, b.indices, strict=True)):
        raise InputError(f"* multiplies by a number, but got {a.indices} and {b.indices}: write @ for their product")
    return _matmul(a, b)


def _divide(a: Expression, b: Expression) -> Expression:
    term = b.only_term("/", NUMBER)
    if term.node is terms.ONE.node and term.factor:
        return a * b.each(lambda _: terms.ONE.times(1 / term.factor))
    if a.indices == NUMBER and a.is_real and b.is_real:
        return replace(real_function(operator.truediv, a, b), quarks=a.quarks.times(b.quarks))
    return a * b.each(lambda _: terms.call(operations.inverse, SCALAR, term, is_real=term.is_real))


def _power(base: Expression, exponent: Expression) -> Expression:
    base.only_term("**", NUMBER)
    power = exponent.only_term("**", NUMBER)
    if power.node is not terms.ONE.node or power.factor.imag or abs(power.factor) not in range(_MOST_FACTORS + 1):
        return real_function(operator.pow, base, exponent)
    whole = reduce(_matmul, [base] * int(abs(power.factor)), Expression(((terms.ONE,),), base.dims))
    return whole if power.factor.real >= 0 else 1 / whole


def _real_number(value: FieldLike, user: str) -> Expression:
    if not (whole := as_expression(value)).only_term(user, NUMBER).is_real:
        raise InputError(f"{user} takes a real number, but got a complex one: take its .real, or abs of it")
    return whole


def real_function(function: str | Callable[..., Any], *arguments: FieldLike) -> Expression:
    """A function of traced reals at each site, or one of `kernel.functions` by its name."""
    operands = [_real_number(each, getattr(function, "__name__", str(function))) for each in arguments]
    operation = operations.real_function.given(function)
    return Expression.of(terms.call(operation, SCALAR, *(each.terms[0] for each in operands), is_real=True), *operands)


def exp(value: FieldLike) -> Expression:
    """The exponential of a number, or of a colour matrix as a matrix."""
    term = (whole := as_expression(value)).only_term("exp", NUMBER, index_types.COLOUR_MATRIX)
    if term.shape == SCALAR and term.is_real:
        return real_function("exp", whole)
    return Expression.of(terms.call(operations.exponential.given(term.in_algebra), term.shape, term), whole)


def _lazy_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[FieldLike], options: Mapping[str, Any]) -> Expression:
    name = ufunc.__name__
    if method != "__call__" or not (name in _UFUNCS or hasattr(functions, name)):
        raise InputError(f"a formula of fields has no numpy.{name}{f'.{method}' * (method != '__call__')}")
    if any(isinstance(each, np.ndarray) for each in options.get("out", ())):
        raise InputError("a NumPy array cannot take a lazy field in place: write a = a + field")
    if "where" in options:
        raise InputError(f"numpy.{name} of a field takes no mask: write lattice.where(mask, a, b)")
    return _UFUNCS.get(name, partial(real_function, name))(*map(as_expression, inputs))


def _bitwise_and(a: Value, b: Value) -> Value:
    return a.astype(np.int64) & b.astype(np.int64)


def _bitwise_or(a: Value, b: Value) -> Value:
    return a.astype(np.int64) | b.astype(np.int64)


_OF_REALS: dict[str, str | Callable[..., Any]] = {
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "bitwise_and": _bitwise_and,
    "bitwise_or": _bitwise_or,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_UFUNCS: dict[str, Callable[..., Expression]] = {
    "add": _add,
    "subtract": lambda a, b: _add(a, -b),
    "multiply": _multiply,
    "matmul": _matmul,
    "divide": _divide,
    "power": _power,
    "square": lambda a: a**2,
    "negative": operator.neg,
    "absolute": abs,
    "conjugate": Expression.conj,
    "exp": exp,
    "invert": operator.invert,
    **{name: partial(real_function, function) for name, function in _OF_REALS.items()},
}
