"""Evaluates a formula's tree over whatever the caller supplies: numbers, arrays or a kernel's traced values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hpcflow.errors import HpcflowError
from hpcflow.formula.functions import ARITHMETIC, CONSTANTS, FUNCTIONS, OPERATORS, Table
from hpcflow.formula.integers import checked, is_numpy_integer
from hpcflow.formula.spelling import suggest
from hpcflow.formula.syntax import Call, Expression, FormulaError, Index, Name, Number, Operation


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
    if last == "ln" and "log" in functions:
        return f"unknown function '{name}'; the natural logarithm is log()"
    # Functions have short names, such as sin and min, so a suggestion must be closer than usual.
    return f"unknown function '{name}'{suggest(last, functions, likeness=0.75)}"


def _operate(symbol: str, function: Callable[..., Any], operands: list[Any]) -> Any:
    if symbol not in ARITHMETIC:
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
