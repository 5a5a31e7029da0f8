"""What a run needs of every worker, for the handshake."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

from distributed import Client

from hpcflow.contexts.client.handshake import handshake
from hpcflow.contexts.handshake_terms import can_find
from hpcflow.ops.code_hashing.packages import op_digest
from hpcflow.ops.code_hashing.source_code import Code
from hpcflow.workflow.plan.planner import Plan


def handshake_for(client: Client, plan: Plan) -> AbstractAsyncContextManager[None]:
    """Workers must see the store, and import the ops and the libraries of users' functions as this process does."""
    ops = {op for node in plan.queue.todo if (op := node.step.op)}
    # An implementation that could not be imported here fails its own step, with the reason.
    modules = {op.declared.runs.partition(":")[0] for op in ops} & sys.modules.keys()
    outside = [op for op in ops if not op.__module__.startswith("hpcflow.")]
    modules |= {op.__module__ for op in outside}
    sources = {op.declared.name: partial(op_digest, op.__module__, op.declared.runs) for op in outside}
    # A step in a context of its own may be meant for just those workers that have its libraries.
    nodes = {node.step: node for node in plan.queue.todo if not node.step.settings.context}
    steps = (plan.graph.instantiate(node, plan.graph.sketch_resolver([])).op for node in nodes.values())
    codes = [value for step in steps if step for value in vars(step).values() if isinstance(value, Code)]
    libraries = {name for code in codes for name in _libraries(code)}
    return handshake(client, plan.store, modules, libraries, sources)


def _libraries(code: Code) -> Iterator[str]:
    """The installed libraries that a user's file imports at its top, before any other statement."""
    file, text = code.sources[code.module]
    for statement in ast.parse(text).body:
        match statement:
            case ast.Import(names=aliases):
                modules = [alias.name for alias in aliases]
            case ast.ImportFrom(module=str(module), level=0):
                modules = [module]
            case ast.Expr(value=ast.Constant()):
                continue
            case _:  # Any other statement may change where later imports are looked for.
                return
        for name in {module.partition(".")[0] for module in modules}:
            beside = (file.parent / name).is_dir() or any(file.parent.glob(f"{name}.*"))
            if not beside and can_find(name):
                yield name
