"""Integer arithmetic that is exact or refused. Python's integers could fill the memory, and NumPy's wrap silently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

MAX_BITS = 4096

_TOO_LONG = f"an integer has at most {MAX_BITS} bits"


def is_numpy_integer(value: Any) -> bool:
    return _kind(value) in ("i", "u")


def _kind(value: Any) -> str:
    return value.dtype.kind if type(value).__module__ == "numpy" else ""


def _bits(value: Any) -> int:
    """The bit length of the largest Python integer in a number or an array."""
    items = value.flat if _kind(value) == "O" else [value]
    return max((item.bit_length() for item in items if type(item) is int), default=0)


def checked(symbol: str, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Apply an arithmetic operator, and raise if an integer result is too long or has wrapped around."""
    if symbol == "**" and (type(operands[0]) is int or _kind(operands[0]) == "O" or _kind(operands[1]) == "O"):
        _check_power(*operands)
    if symbol in ("//", "%") and any(map(is_numpy_integer, operands)):
        whole = all(is_numpy_integer(operand) or isinstance(operand, int) for operand in operands)
        if whole and not (operands[1].all() if _kind(operands[1]) else operands[1]):
            raise ZeroDivisionError("integer division by zero")
    result = function(*operands)
    if _bits(result) > MAX_BITS:
        raise OverflowError(_TOO_LONG)
    if is_numpy_integer(result) and symbol != "%":
        import numpy as np

        with np.errstate(all="ignore"):
            error = abs(function(*(1.0 * operand for operand in operands)) - result)
        if (error >= 2.0 ** (8 * result.itemsize - 1)).any():
            raise OverflowError(f"the result does not fit {result.dtype}; multiply by 1.0 first, to use floats")
    return result


def _check_power(base: Any, exponent: Any) -> None:
    exponents = exponent.ravel().tolist() if _kind(exponent) in ("i", "u", "O") else [exponent]
    bases = base.astype(object) if is_numpy_integer(base) else base
    if (_bits(bases) - 1) * max((each for each in exponents if type(each) is int), default=0) > MAX_BITS:
        raise OverflowError(_TOO_LONG)


def exact(values: Any) -> Any:
    """The values as an array. Integers that fit no NumPy type together stay Python's, and do not become floats."""
    import numpy as np

    array = np.asarray(values)
    if array.dtype.kind in "uf" and isinstance(values, list | int):
        objects = np.array(values, object)
        if objects.size and all(type(item) is int for item in objects.flat):
            return objects
    return array


def total(values: Any, /) -> Any:
    """The sum of all items. Integers that might overflow are summed as Python's."""
    array = exact(values)
    if is_numpy_integer(array) and array.size * max(int(array.max(initial=0)), -int(array.min(initial=0))) >= 2**63:
        return array.sum(dtype=object)
    result = array.sum()
    return result.item() if _kind(result) else result
