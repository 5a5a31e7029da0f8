"""Tree to value, over whatever the caller supplies: numbers, arrays or a kernel's traced values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hpcflow.errors import HpcflowError
from hpcflow.formula.integers import checked, exact, is_numpy_integer, total
from hpcflow.formula.spelling import suggest
from hpcflow.formula.syntax import Call, Expression, FormulaError, Index, Name, Number, Operation

Table = Mapping[str, Callable[..., Any]]


def _numpy(name: str) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        import numpy

        result = getattr(numpy, name)(*arguments)
        return result.item() if getattr(result, "shape", None) == () else result

    return call


def _one(name: str) -> Callable[[Any], Any]:
    """A NumPy function of one argument. A second would be its `out`."""
    return lambda x, /: _numpy(name)(x)


def _inexact(name: str) -> Callable[[Any], Any]:
    """As `_one`, of integers in fp64: NumPy takes short ones in fp16, and refuses those beyond 64 bits."""

    def call(x: Any, /) -> Any:
        import numpy

        return _numpy(name)(array.astype(float) if (array := numpy.asarray(x)).dtype.kind in "biuO" else x)

    return call


def _extreme(whole: str, pair: str) -> Callable[..., Any]:
    def call(first: Any, *rest: Any) -> Any:
        for other in rest:
            both = type(first) is int and type(other) is int
            first = _numpy(whole)(exact([first, other])) if both else _numpy(pair)(first, other)
        return first if rest else _numpy(whole)(exact(first))

    return call


def _whole(name: str) -> Callable[[Any], Any]:
    """Rounding, which makes an integer of a number."""
    return lambda x, /: x if isinstance(x, int) else int(_one(name)(x)) if isinstance(x, float) else _one(name)(x)


CONSTANTS: Mapping[str, float] = {"pi": math.pi, "inf": math.inf}

FUNCTIONS: Table = {
    **{name: _inexact(name) for name in ("sqrt", "exp", "log", "log2", "log10")},
    **{name: _one(name) for name in ("sign", "real", "imag", "conj", "mean")},
    "abs": lambda x, /: checked("abs", _one("abs"), [x]),
    "sum": total,
    **{name: _inexact(name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": _inexact(f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: _whole(name) for name in ("floor", "ceil", "round")},
    "atan2": lambda y, x, /: _numpy("arctan2")(y, x),
    "min": _extreme("min", "minimum"),
    "max": _extreme("max", "maximum"),
    "where": lambda condition, yes, no, /: _numpy("where")(condition, yes, no),
    "len": len,
}
"""The default functions, on numbers and NumPy arrays."""

OPERATORS: Table = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "neg": operator.neg,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: _numpy("logical_and")(a, b),
    "or": lambda a, b: _numpy("logical_or")(a, b),
    "not": _one("logical_not"),
    "if": FUNCTIONS["where"],
    "list": lambda *items: list(items),
}
"""The default operators. Traced values need their own `and`, `or`, `not` and `if`."""

_ARITHMETIC = frozenset({"+", "-", "*", "/", "//", "%", "**", "neg"})


def evaluate(
    expression: Expression,
    names: Mapping[str, Any],
    functions: Table = FUNCTIONS,
    *,
    operators: Table | None = None,
    special: Callable[[Expression], Any] | None = None,
) -> Any:
    """The value of an expression. Any failure is a `FormulaError` that says where.

    `names` is searched before `CONSTANTS`, and a dotted name looks into nested mappings. `operators` overrides
    entries of `OPERATORS`. `special` sees each node first, unevaluated, and returns its value or `NotImplemented`:
    that is how `u[-1, 0]` becomes a shifted load and `laplace(u)` a sum of them. By default `x[2]` takes an item.
    """
    return _value(names, functions, {**OPERATORS, **operators} if operators else OPERATORS, special, expression)


def _value(
    names: Mapping[str, Any],
    functions: Table,
    table: Table,
    special: Callable[[Expression], Any] | None,
    node: Expression,
) -> Any:
    value = partial(_value, names, functions, table, special)
    try:
        if special and (result := special(node)) is not NotImplemented:
            return result
        match node:
            case Number(number):
                return number
            case Name(name):
                return _look_up(name, names)
            case Index(name, indices):
                result = _look_up(name, names)
                for index in indices:
                    result = result[operator.index(value(index))]
                return result.item() if is_numpy_integer(result) and not result.shape else result
            case Call(function, arguments, keywords):
                if function not in functions:
                    raise LookupError(unknown_function(function, functions, bool(arguments)))
                return functions[function](*map(value, arguments), **{k: value(v) for k, v in keywords})
            case Operation("if", (test, yes, no)):
                if type(condition := value(test)) in (bool, int, float):
                    return value(yes if condition else no)
                return table["if"](condition, value(yes), value(no))
            case Operation(symbol, operands):
                return _operate(symbol, table[symbol], list(map(value, operands)))
    except FormulaError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, HpcflowError) as error:
        message = str(error.args[-1] if error.args else error)
        if isinstance(node, Call) and node.function in functions:
            message = f"in {node.function}(): {message.rpartition('<lambda>() ')[2]}"
        raise FormulaError(message, node.offset) from None


def unknown_function(name: str, functions: Table, has_arguments: bool) -> str:
    owner, _, last = name.rpartition(".")
    if owner and last in functions:
        return f"a formula has no methods or modules: write {last}({'...' if has_arguments else owner}), not {name}()"
    # Functions have short names, and many that differ in one letter of three have nothing to do with each other.
    return f"unknown function '{name}'{suggest(last, functions, likeness=0.75)}"


def _operate(symbol: str, function: Callable[..., Any], operands: list[Any]) -> Any:
    if symbol not in _ARITHMETIC:
        return function(*operands)
    for operand in operands:
        if isinstance(operand, str | list | tuple):
            raise TypeError(f"'{symbol.replace('neg', '-')}' needs numbers, but found {operand!r:.60}")
    return checked(symbol, function, operands)


def _look_up(name: str, names: Mapping[str, Any]) -> Any:
    try:
        return names[name]
    except KeyError:
        pass
    if name in CONSTANTS:
        return CONSTANTS[name]
    found: Any = names
    for word in name.split("."):
        if not isinstance(found, Mapping) or word not in found:
            raise LookupError(f"unknown name '{name}'{suggest(word, found if isinstance(found, Mapping) else ())}")
        found = found[word]
    return found
