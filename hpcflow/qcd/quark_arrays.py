"""A NumPy array that remembers its quark field's origin and action, so that `Propagator(array)` need guess nothing."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcflow.lattice.algebra.expression import Expression


class QuarkArray(np.ndarray[Any, Any]):
    """An array with `facts`, which are keywords of `Propagator`.

    They survive the operations that leave each site in its place: copies, arithmetic and `@`. Anything else, such as a
    slice or `numpy.roll`, may have moved the source, and gives an array without them.
    """

    _facts: Mapping[str, Any] = MappingProxyType({})
    _described: tuple[Any, ...] = ()

    @classmethod
    def of(cls, array: NDArray[Any], facts: Mapping[str, Any]) -> QuarkArray:
        described = array.view(cls)
        described.facts = facts
        return described

    @property
    def facts(self) -> Mapping[str, Any]:
        """NumPy transposes a view only after `__array_finalize__`, so its strides are compared again here."""
        return self._facts if self._described == _place(self) else {}

    @facts.setter
    def facts(self, facts: Mapping[str, Any]) -> None:
        self._facts, self._described = dict(facts), _place(self)

    def __array_finalize__(self, parent: Any) -> None:
        if isinstance(parent, QuarkArray) and parent._described == _place(self):
            self.facts = parent.facts

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(each, Expression) for each in inputs):
            return NotImplemented  # The formula takes this array with its facts.
        known = [each.facts for each in inputs if isinstance(each, QuarkArray)]
        targets = options.get("out", ())
        options = {name: _plain(value) for name, value in options.items()}
        result = getattr(ufunc, method)(*map(_plain, inputs), **options)
        if method != "__call__" or ufunc.nout > 1 or not known or np.shape(result) != self.shape:
            return result
        facts = {name: value for name, value in known[0].items() if all(each.get(name) == value for each in known)}
        if not targets:
            return QuarkArray.of(result, facts) if isinstance(result, np.ndarray) else result
        if isinstance(targets[0], QuarkArray):
            targets[0].facts = facts
        return targets[0]

    def copy(self, order: Any = "C") -> QuarkArray:
        return QuarkArray.of(np.array(self, order=order), self.facts)


def _place(array: NDArray[Any]) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return np.asarray(value) if isinstance(value, QuarkArray) else value
