"""Sums over sites, and whatever NumPy makes of them, before they are computed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import getitem
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.lattice.evaluation import Dims, Lazy, same_lattice
from hpcflow.lattice.graph import Kind, Node, Term, new_node
from hpcflow.lattice.trees import leaves, map_leaves

_NOT_LAZY = ("sample", "sort", "fill", "put", "resize", "partition", "item", "tolist")
"""NumPy's methods that change their array, or that give none."""
_samples = np.random.default_rng(0)


class Numbers(Lazy, NDArrayOperatorsMixin):
    """A lazy number or small array. It takes NumPy's operators, indices and functions, and enters formulas of fields.

    Each operation is tried at once on the `sample`, which has its shape and type, so that a mistake shows at its line.
    If it `is_constant`, the sample is its value. The history of a loop that can end early `may_be_shorter` than that.
    """

    def __init__(
        self, node: Node, sample: Any, dims: Dims | None, is_constant: bool = False, may_be_shorter: bool = False
    ) -> None:
        self.node, self.sample, self.dims, self.is_constant = node, np.asarray(sample), dims, is_constant
        self.may_be_shorter = may_be_shorter

    @classmethod
    def like(cls, node: Node, shape: Sequence[int], dtype: DTypeLike, dims: Dims | None) -> Numbers:
        """The sample of a matrix is regular, and that of an integer is 0, which is a valid index."""
        return cls(node, _samples.uniform(0.1, 0.9, shape).astype(dtype), dims)

    def root(self) -> Node:
        return self.node

    def computed(self, value: Any) -> Any:
        return value.item() if value.ndim == 0 else value

    @property
    def shape(self) -> tuple[int, ...]:
        if self.may_be_shorter:
            raise InputError("the length of a history is known only when its loop has ended: call .compute() first")
        return self.sample.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.sample.dtype

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Numbers]:
        return (self[index] for index in range(len(self)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Numbers:
        return calculate(getitem, self, index)

    def __getattr__(self, name: str) -> Any:
        """NumPy's attributes, such as `real` and `T`, and its methods that give a new array, such as `sum`."""
        if name.startswith("_") or name in _NOT_LAZY:
            raise AttributeError(f"lazy numbers have no '{name}': call .compute() first")
        if callable(method := getattr(np.ndarray, name)):
            return lambda *args, **kwargs: calculate(method, self, *args, **kwargs)
        return self.sample.ndim if name == "ndim" else calculate(getattr, self, name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        for place, each in enumerate(inputs):
            if hasattr(type(each), "as_expression"):
                lazy = (*inputs[:place], field := each.as_expression(), *inputs[place + 1 :])
                return field.__array_ufunc__(ufunc, method, *lazy, **kwargs)
        if any(isinstance(each, np.ndarray) for each in kwargs.pop("out", ())):
            raise InputError("a NumPy array cannot take lazy numbers in place: write a = a + b")
        return calculate(_call_ufunc, ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if any(issubclass(each, Lazy) and not issubclass(each, Numbers) for each in types):
            return NotImplemented  # A lazy field is among the arguments, and answers for them.
        return _deferred(function, args, kwargs)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.compute(), dtype)

    def __float__(self) -> float:
        return float(self.compute())

    def __complex__(self) -> complex:
        return complex(self.compute())

    def __repr__(self) -> str:
        return f"<lazy {self.dtype} numbers of shape {list(self.sample.shape)}: call .compute()>"


def _call_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
    return getattr(ufunc, method)(*inputs, **kwargs)


@dataclass(frozen=True)
class _Operand:
    number: int


@dataclass(frozen=True, eq=False)
class _Call:
    """A call, with an `_Operand` in the place of each lazy argument. Of several results, it gives the `chosen` one."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    chosen: int | None = None

    def __call__(self, *operands: Any) -> Any:
        def value(leaf: Any) -> Any:
            return np.asarray(operands[leaf.number]) if isinstance(leaf, _Operand) else leaf

        result = self.function(*map_leaves(value, self.args), **map_leaves(value, self.kwargs))
        return result if self.chosen is None else result[self.chosen]


def calculate(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Numbers:
    """Call a function of small NumPy arrays later, on the workers, when its lazy arguments are known."""
    return _deferred(function, args, kwargs)  # type: ignore[return-value]


def _deferred(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Numbers | tuple[Numbers, ...]:
    operands: dict[int, Any] = {id(leaf): leaf for leaf in leaves([args, kwargs]) if isinstance(leaf, Lazy)}
    if not all(isinstance(each, Numbers) for each in operands.values()):
        raise InputError(
            f"{function.__name__} takes numbers, not a field: reduce it with .sum(), .mean() or .by_time()"
        )
    numbers, lazy = {key: _Operand(number) for number, key in enumerate(operands)}, list(operands.values())
    # An array is copied, since its owner may write into it before this is computed.
    given = map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else numbers.get(id(x), x), [args, kwargs])
    with np.errstate(all="ignore"):
        sample = (call := _Call(function, *given))(*(each.sample for each in lazy))

    if sample is None or kwargs.get("out") is not None:
        raise InputError(f"{function.__name__} writes into an array, which lazy numbers cannot: call .compute() first")

    def result(sample: Any, call: _Call) -> Numbers:
        node = new_node(Kind.NUMBERS, (Term(each.node) for each in lazy), call)
        may_be_shorter = any(each.may_be_shorter and each.ndim <= np.ndim(sample) for each in lazy)
        return Numbers(node, sample, same_lattice(lazy), all(each.is_constant for each in lazy), may_be_shorter)

    if not isinstance(sample, list | tuple):
        return result(sample, call)
    return tuple(result(each, replace(call, chosen=number)) for number, each in enumerate(sample))


def as_numbers(value: Any) -> Numbers:
    if not isinstance(value, Numbers) and np.asarray(value).dtype.kind not in "biufc":
        raise InputError(f"expected a field, a number or an array of numbers, but got {value!r:.60}")
    return value if isinstance(value, Numbers) else calculate(np.asarray, value)
