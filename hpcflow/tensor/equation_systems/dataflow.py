"""Equations as a graph of immutable values, in which equal work is done once and constants leave the loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from hpcflow.formula import Expression, Name, evaluate
from hpcflow.formula.functions import COMPARISONS, LOGIC, Table, implemented_by
from hpcflow.kernel import Array
from hpcflow.tensor.contraction_path import pairwise_steps
from hpcflow.tensor.einsum_spec import Shape
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.local.indexed_arrays import Sizes, Term, volume
from hpcflow.tensor.semiring import PLUS_TIMES, Semiring


@cache
def _tables(xp: ModuleType, real: np.dtype[Any]) -> tuple[Table, Table]:
    """The functions and operators on the arrays of NumPy or CuPy. A comparison gives 1 or 0, of the type `real`."""

    def on_arrays(function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*map(xp.asarray, arguments))

    def as_number(comparison: Callable[..., Any], *arguments: Any) -> Any:
        return on_arrays(comparison, *arguments).astype(real)

    functions = {name: partial(on_arrays, f) for name, f in implemented_by(xp).items()}
    operators = {symbol: partial(on_arrays, f) for symbol, f in implemented_by(xp, LOGIC).items()}
    return functions, operators | {s: partial(as_number, f) for s, f in implemented_by(xp, COMPARISONS).items()}


@dataclass(frozen=True)
class ElementwiseFormula:
    """Element-wise arithmetic on `x0`, `x1` and so on, in floating point of at least the type `real`."""

    expression: Expression
    real: np.dtype[Any]

    def __call__(self, xp: ModuleType, *arrays: Array) -> Any:
        functions, operators = _tables(xp, self.real)
        names = {f"x{k}": x.astype(np.result_type(x.dtype, self.real), copy=False) for k, x in enumerate(arrays)}
        with np.errstate(all="ignore"):
            return evaluate(self.expression, names, functions, operators=operators)


class LoopStage(IntEnum):
    """When a value is computed: before the loop, in each of its passes, or after it."""

    BEFORE = 0
    LOOP = 1
    AFTER = 2


@dataclass(frozen=True)
class TensorNode:
    """One value of the graph.

    A value with a `name` is an input or a loop variable. Any other is the `product` of the values numbered `operands`,
    plus the value numbered `base` if there is one.
    """

    shape: Shape
    dtype: np.dtype[Any]
    stage: LoopStage
    name: str | None = None
    product: Product | None = None
    operands: tuple[int, ...] = ()
    base: int | None = None

    @property
    def needs(self) -> tuple[int, ...]:
        return self.operands if self.base is None else (*self.operands, self.base)


class Indexed(NamedTuple):
    """A value's number, with the index that a statement puts on each of its axes."""

    value: int
    term: Term


class Dataflow:
    """The graph, whose values are numbered in an order in which they can be computed.

    `real` is the narrowest type that anything is computed in.
    """

    def __init__(self, real: np.dtype[Any]) -> None:
        self.real, self.nodes = real, list[TensorNode]()
        self._numbers: dict[TensorNode, int] = {}

    def add(self, node: TensorNode, unique: bool = False) -> int:
        """The number of a new value, or that of an equal one which is already there, unless it must be `unique`."""
        if not unique and node in self._numbers:
            return self._numbers[node]
        self.nodes.append(node)
        if not unique:
            self._numbers[node] = len(self.nodes) - 1
        return len(self.nodes) - 1

    def make(self, product: Product, operands: Sequence[int], base: int | None = None) -> int:
        """Add a product. It is computed at the earliest stage at which all its operands are known."""
        needs = [self.nodes[k] for k in (*operands, base) if k is not None]
        product = replace(product, dtype=np.result_type(product.dtype, *[needs[-1].dtype] if base is not None else []))
        stage = max((node.stage for node in needs), default=LoopStage.BEFORE)
        return self.add(TensorNode(product.shape, product.dtype, stage, None, product, tuple(operands), base))

    def copy(self, value: int, dtype: np.dtype[Any], stage: LoopStage) -> int:
        """Add a copy of a value, which shares its memory with no other."""
        shape = self.nodes[value].shape
        return self.add(TensorNode(shape, dtype, stage, None, copying(shape, dtype), (value,)), unique=True)

    def formula(
        self, expression: Expression, operands: Sequence[Indexed], output: Term, sizes: Sizes, base: int | None = None
    ) -> int:
        """Add an element-wise formula, in which the operands are named `x0`, `x1` and so on."""
        if expression == Name("x0") and operands[0].term == output and base is None:
            return operands[0].value
        function = ElementwiseFormula(expression, self.real)
        probe = function(np, *(np.ones(1, self.nodes[each.value].dtype) for each in operands))
        dtype = np.result_type(self.real, probe if operands or np.iscomplexobj(probe) else 0.0)
        lengths = tuple((index, sizes[index]) for index in output)
        product = Product(tuple(each.term for each in operands), output, lengths, dtype, formula=function)
        return self.make(product, [each.value for each in operands], base)

    def contraction(
        self,
        factors: Sequence[Indexed],
        output: Term,
        sizes: Sizes,
        semiring: Semiring = PLUS_TIMES,
        alpha: Any = None,
        base: int | None = None,
    ) -> int:
        """Add a contraction of any number of factors.

        Factors that are constant in the loop are multiplied first, and so before the loop, unless their product would
        be larger than any factor.
        """
        constants = [each for each in factors if self.nodes[each.value].stage == LoopStage.BEFORE]
        if 1 < len(constants) < len(factors):
            others = [each for each in factors if each not in constants]
            wanted = {*output, *(index for each in others for index in each.term)}
            joint = tuple(index for index in indices_of(constants) if index in wanted)
            if volume(joint, sizes) <= max(volume(each.term, sizes) for each in factors):
                factors = [Indexed(self.contraction(constants, joint, sizes, semiring), joint), *others]
        types = [self.nodes[each.value].dtype for each in factors]
        dtype = semiring.result_type(self.real, *types, *[alpha] * (alpha is not None))
        lengths = tuple((index, sizes[index]) for index in indices_of(factors))
        steps = pairwise_steps(
            Product(tuple(each.term for each in factors), output, lengths, dtype, semiring, alpha), len(factors)
        )
        values = [each.value for each in factors]
        for step in steps:
            values.append(
                self.make(step.product, [values[k] for k in step.operands], base if step is steps[-1] else None)
            )
        return values[-1]


def indices_of(factors: Iterable[Indexed]) -> Term:
    return tuple(dict.fromkeys(index for each in factors for index in each.term))


def copying(shape: Shape, dtype: np.dtype[Any]) -> Product:
    """The product that copies a tensor."""
    term = tuple(map(str, range(len(shape))))
    return Product((term,), term, tuple(zip(term, shape, strict=True)), dtype)
