"""Checks for what tracing cannot see in a user's Python: changed globals, and jumps and assignments in traced blocks.

The body of a traced loop or condition runs once while tracing, whatever the threads will do. So a `return` in it
would end the kernel for all threads, and a plain assignment would hold for all of them and for no later pass.
"""

from __future__ import annotations

import ast
import dis
import linecache
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from numbers import Number
from types import CodeType, FrameType, FunctionType

from hpcflow.kernel.ir.recorder import TraceError

_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_parse = lru_cache(16)(ast.parse)


@contextmanager
def guarding(frame: FrameType) -> Iterator[None]:
    """Check the traced `with` or `for` that `frame` is executing: refuse jumps, and assignments that escape it."""
    if not (found := _statement(frame)):
        yield
        return
    block, scope = found
    where = f"in {frame.f_code.co_name}, line"
    if jump := next(_jumps(block.body, (ast.Return, ast.Break, ast.Continue)), None):
        raise TraceError(
            f"{where} {jump.lineno}: a traced loop or condition cannot be left with continue, break or return: "
            "put the rest under `with when(...)`, or give `loop_while` a condition that ends it"
        )
    before = dict(frame.f_locals)
    yield
    changed = {name for name, value in frame.f_locals.items() if before.get(name, value) is not value}
    later = (name for name in _names(scope) if name.lineno > (block.end_lineno or 0))
    again = _names(block) if isinstance(block, ast.For) else iter(())
    for names in (later, again):
        overwritten = set()
        for name in names:
            if isinstance(name.ctx, ast.Store):
                overwritten.add(name.id)
            elif name.id in changed - overwritten:
                raise TraceError(
                    f"{where} {name.lineno}: `{name.id}` is assigned in the traced block of line {block.lineno}, "
                    f"which Python runs only once: carry it out in a Var, and change it with `{name.id}.set(...)`"
                )


def outer_values(value: object, seen: tuple[object, ...] = ()) -> Hashable:
    """The numbers and text that a user's function, and those that it calls, read from globals and closures."""
    if isinstance(value, Number | str):
        return repr(value)
    if isinstance(value, tuple | list | dict) and not any(value is each for each in seen):
        return tuple(
            outer_values(item, (*seen, value)) for item in (value.items() if isinstance(value, dict) else value)
        )
    if not isinstance(value, FunctionType) or _is_ours(value.__globals__) or any(value is each for each in seen):
        return None
    read = [value.__globals__.get(name) for name in _globals(value.__code__)]
    for cell in value.__closure__ or ():
        with suppress(ValueError):  # It is still empty.
            read.append(cell.cell_contents)
    return outer_values(read, (*seen, value))


@lru_cache(256)
def _globals(code: CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _globals(each))
    return [*(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"), *inner]


def _is_ours(namespace: dict[str, object]) -> bool:
    return str(namespace.get("__name__")).startswith("hpcflow.")


def _statement(frame: FrameType) -> tuple[ast.With | ast.For, ast.AST] | None:
    """The `with` or `for` that a frame is executing, and its function. None for our own code, or without source."""
    if _is_ours(frame.f_globals):
        return None
    try:
        tree = _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return None
    found = None
    for scope in ast.walk(tree):
        if isinstance(scope, ast.FunctionDef) and scope.name == frame.f_code.co_name:
            for node in ast.walk(scope):
                if isinstance(node, ast.With | ast.For) and node.lineno <= frame.f_lineno < node.body[0].lineno:
                    found = node, scope
    return found


def _jumps(nodes: Sequence[ast.AST], kinds: tuple[type[ast.stmt], ...]) -> Iterator[ast.stmt]:
    """The jumps out of some statements. Those under a plain Python `if` are allowed, as tracing decides them."""
    for node in nodes:
        if isinstance(node, kinds):
            yield node
        elif isinstance(node, ast.With | ast.For | ast.While):
            yield from _jumps(node.body, kinds if isinstance(node, ast.With) else (ast.Return,))


def _names(node: ast.AST, top: bool = True) -> Iterator[ast.Name]:
    """The uses of a function's variables, in the order in which Python comes to them."""
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Name):
        yield node
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
    elif isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        parts.reverse()
    names = [name for part in parts for name in _names(part, False)]
    if isinstance(node, _FUNCTIONS + _COMPREHENSIONS) and not top:
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        own |= {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
        names = [name for name in names if name.id not in own]
    yield from names
