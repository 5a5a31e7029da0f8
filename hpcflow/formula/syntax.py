"""Parses a formula's text into a tree. Any Python syntax that is not handled here is refused.

Nodes are frozen and compare by their contents, so equal subexpressions are equal. Each has the `offset`, in characters,
at which it starts in the text.
"""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from hpcflow.errors import InputError

MAX_LENGTH = 20_000
MAX_DEPTH = 250


class FormulaError(InputError):
    """A formula that cannot be read or evaluated. `offset` says where in its text."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message, offset=offset)


@dataclass(frozen=True)
class _Node:
    offset: int = field(default=0, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Number(_Node):
    """A literal. A minus sign before one is part of it, so `u[-1]` has the index `Number(-1)`."""

    value: bool | int | float | complex


@dataclass(frozen=True)
class Name(_Node):
    """A name such as `omega`, or a dotted one such as `ints.hf`."""

    name: str


@dataclass(frozen=True)
class Index(_Node):
    """`u[-1, 0]` or `T[a, b]`. `e[()]` has no indices."""

    name: str
    indices: tuple[Expression, ...]


@dataclass(frozen=True)
class Call(_Node):
    function: str
    arguments: tuple[Expression, ...]
    keywords: tuple[tuple[str, Expression], ...] = ()


@dataclass(frozen=True)
class Operation(_Node):
    """One of `+ - * / // % ** < <= > >= == != and or` on two operands, or `neg` or `not` on one.

    `a if c else b` is `if` on (c, a, b), `[a, b]` and `(a, b)` are `list`, and `a < b < c` is `a < b and b < c`.
    `&`, `|` and `~` are other spellings of `and`, `or` and `not`. Where slices are allowed, `a:b:c` is `slice` on three
    operands, and one that is left out is `omitted` on none.
    """

    operator: str
    operands: tuple[Expression, ...]


Expression: TypeAlias = Number | Name | Index | Call | Operation


@dataclass(frozen=True)
class Statement:
    """An assignment, with a value for each target. `operator` is None for `=`, "+" for `+=`, and so on."""

    targets: tuple[Name | Index, ...]
    values: tuple[Expression, ...]
    operator: str | None = None


_SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
    ast.USub: "neg",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Invert: "not",
}


def parse(text: str, *, slices: bool = False) -> Expression:
    """Read an expression. It may run over several lines, and `#` starts a comment. `slices` allows those as indices."""
    parser = _Parser(text, slices)
    if not isinstance(parser.tree, ast.Expr):
        raise FormulaError(f"expected an expression such as 'a + 1' or 'a == 1', but found '{parser.shown}'")
    return parser.expression(parser.tree.value)


def parse_statement(text: str) -> Statement:
    """Read `a = x`, `a, b = x, y` or `a[i, j] += x`."""
    parser = _Parser(text)
    match parser.tree:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)) if len(targets) == len(values):
            return Statement(tuple(map(parser.target, targets)), tuple(map(parser.expression, values)))
        case ast.Assign(targets=[ast.Tuple(elts=targets)]):
            raise FormulaError(f"'{parser.shown}' needs one value for each of its {len(targets)} targets")
        case ast.Assign(targets=[target], value=value):
            return Statement((parser.target(target),), (parser.expression(value),))
        case ast.AugAssign(target=target, op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as op, value=value):
            return Statement((parser.target(target),), (parser.expression(value),), _SYMBOLS[type(op)])
    raise FormulaError(f"expected a statement such as 'u = u + 1', but found '{parser.shown}'")


def walk(*expressions: Expression) -> Iterator[Expression]:
    """Every node, parents first and from left to right."""
    stack = list(reversed(expressions))
    while stack:
        yield (node := stack.pop())
        match node:
            case Index(_, children) | Operation(_, children):
                stack += reversed(children)
            case Call(_, arguments, keywords):
                stack += reversed([*arguments, *(value for _, value in keywords)])


def names_in(*expressions: Expression) -> list[str]:
    """Each name that is read, indexed or used as an index, once. Functions are left out."""
    return list(dict.fromkeys(node.name for node in walk(*expressions) if isinstance(node, Name | Index)))


def _as_python(line: str) -> str:
    """Make `lambda` and `dims.0`, which are valid names in a formula, acceptable to Python's parser.

    The text keeps its length, so the true names can be read from the source by their positions.
    """
    line = re.sub(r"\blambda\b", "lambd_", line)
    dotted = r"\b(?!(?:and|or|not|if|else)\.)[^\W\d]\w*(?:\.\w+)+"
    return re.sub(dotted, lambda name: re.sub(r"\.[0-9]", "._", name[0]), line)


class _Parser:
    def __init__(self, text: str, slices: bool = False) -> None:
        self.slices = slices
        if len(text) > MAX_LENGTH:
            raise FormulaError(f"a formula has at most {MAX_LENGTH:,} characters, not {len(text):,}; split it up")
        line = re.sub(r"#.*|\s", lambda found: " " * len(found[0]), text).replace("\N{MINUS SIGN}", "-")
        self.indent = len(line) - len(line.lstrip())
        line = line.strip()
        self.shown = line if len(line) < 70 else line[:67] + "..."
        try:
            self.source = line.encode()
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(_as_python(line)).body
        except SyntaxError as error:
            advice = "; names in a formula take no '$'" if "$" in line else ""
            offset = self.indent + max((error.offset or 1) - 1, 0)
            raise FormulaError(f"cannot read the formula '{self.shown}': {error.msg}{advice}", offset) from None
        except (ValueError, RecursionError, MemoryError):
            raise FormulaError(f"cannot read the formula '{self.shown}'; split it up") from None
        if len(body) != 1:
            raise FormulaError(f"expected one formula, but found {len(body)} in '{self.shown}'")
        self.tree = body[0]

    def offset(self, node: ast.expr | ast.keyword) -> int:
        return self.indent + len(self.source[: node.col_offset].decode())

    def text(self, node: ast.expr) -> str:
        return self.source[node.col_offset : node.end_col_offset].decode()

    def name(self, node: ast.expr) -> str:
        name = self.text(node).replace(" ", "")
        first, *parts = name.split(".")
        words = [first, *(part for part in parts if not part.isdecimal())]
        if not all(word.isidentifier() and not word.startswith("__") for word in words):
            raise FormulaError(f"expected a name, but found '{self.text(node)[:70]}'", self.offset(node))
        return name

    def target(self, node: ast.expr) -> Name | Index:
        target = self.expression(node)
        if not isinstance(target, Name | Index):
            raise FormulaError(f"cannot assign to '{self.text(node)}'", target.offset)
        return target

    def expression(self, node: ast.expr, depth: int = 0) -> Expression:
        at = self.offset(node)
        if depth > MAX_DEPTH:
            raise FormulaError(f"a formula nests or chains at most {MAX_DEPTH} operations; split it up", at)

        def each(*nodes: ast.expr) -> tuple[Expression, ...]:
            return tuple(map(self.expression, nodes, [depth + 1] * len(nodes)))

        def joined(symbol: str, operands: tuple[Expression, ...]) -> Expression:
            if len(operands) == 1:
                return operands[0]
            half = len(operands) // 2
            return Operation(symbol, (joined(symbol, operands[:half]), joined(symbol, operands[half:])), offset=at)

        match node:
            case ast.Constant(value=bool() | int() | float() | complex() as number):
                return Number(number, offset=at)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() | complex() as number)):
                return Number(-number, offset=at)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return each(operand)[0]
            case ast.Name() | ast.Attribute():
                return Name(self.name(node), offset=at)
            case ast.Subscript(value=base, slice=index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return Index(self.name(base), each(*indices), offset=at)
            case ast.Slice(lower=start, upper=stop, step=step) if self.slices:
                ends = (each(end)[0] if end else Operation("omitted", (), offset=at) for end in (start, stop, step))
                return Operation("slice", tuple(ends), offset=at)
            case ast.Call(func=function, args=arguments, keywords=keywords) if all(k.arg for k in keywords):
                named = zip([str(k.arg) for k in keywords], each(*(k.value for k in keywords)), strict=True)
                return Call(self.name(function), each(*arguments), tuple(named), offset=at)
            case ast.UnaryOp(op=op, operand=operand):
                return Operation(_SYMBOLS[type(op)], each(operand), offset=at)
            case ast.BinOp(op=ast.BitXor()):
                raise FormulaError(f"write a power with ** and not with ^, in '{self.shown}'", at)
            case ast.BinOp(op=ast.MatMult()):
                raise FormulaError("a formula has no '@': tensor equations write a product as A[i,k] * B[k,j]", at)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _SYMBOLS:
                return Operation(_SYMBOLS[type(op)], each(left, right), offset=at)
            case ast.BoolOp(op=op, values=values):
                return joined(_SYMBOLS[type(op)], each(*values))
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _SYMBOLS for op in ops):
                sides = each(left, *rest)
                if any(isinstance(inner, ast.Compare) for middle in rest[:-1] for inner in ast.walk(middle)):
                    raise FormulaError("the middle of 'a < b < c' cannot hold a comparison; use 'and'", at)
                tests = (Operation(_SYMBOLS[type(op)], sides[k : k + 2], offset=at) for k, op in enumerate(ops))
                return joined("and", tuple(tests))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Operation("if", each(test, body, otherwise), offset=at)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return Operation("list", each(*items), offset=at)
        raise FormulaError(
            f"'{self.text(node)[:70]}' cannot stand in a formula, which holds numbers, names, indices, "
            "arithmetic, comparisons and calls",
            at,
        )
