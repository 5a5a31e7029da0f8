"""The one parser of users' formulas. It reads Python's syntax into a small tree, and never calls `eval`.

>>> evaluate(parse("2 * max(x, 3)"), {"x": 5})
10
>>> statement = parse_statement("u, old = u[-1] + c, u")
>>> statement.targets, names_in(*statement.values)
((Name(name='u'), Name(name='old')), ['u', 'c'])
"""

from hpcflow.formula.evaluation import evaluate
from hpcflow.formula.functions import CONSTANTS, FUNCTIONS, OPERATORS
from hpcflow.formula.spelling import suggest
from hpcflow.formula.syntax import (
    Call,
    Expression,
    FormulaError,
    Index,
    Name,
    Number,
    Operation,
    Statement,
    names_in,
    parse,
    parse_statement,
    walk,
)

__all__ = [
    "CONSTANTS",
    "FUNCTIONS",
    "OPERATORS",
    "Call",
    "Expression",
    "FormulaError",
    "Index",
    "Name",
    "Number",
    "Operation",
    "Statement",
    "evaluate",
    "names_in",
    "parse",
    "parse_statement",
    "suggest",
    "walk",
]
