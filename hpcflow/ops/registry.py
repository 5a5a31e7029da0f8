"""Finds ops by name: in this package's modules, or in a module that the entry point `hpcflow.ops` gives a family."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.ops.declaration import Op


@cache
def outside_families() -> dict[str, str]:
    """The module of each family that another package installed."""
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group="hpcflow.ops")}


@cache
def _family(name: str) -> dict[str, type[Op]]:
    own = f"{__package__}.{name}"
    module = own if name.isidentifier() and find_spec(own) else outside_families().get(name)
    try:
        members = vars(import_module(module)).values() if module else ()
    except ImportError as error:
        raise InputError(f"cannot load the ops of '{name}' from {module}: {error}") from error
    ops = [op for op in members if isinstance(op, type) and issubclass(op, Op) and "declared" in vars(op)]
    return {op.declared.name: op for op in ops if op.declared.name.partition(".")[0] == name}


def all_ops() -> dict[str, type[Op]]:
    families = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return {name: op for family in [*families, *outside_families()] for name, op in _family(family).items()}


def find_op(name: str) -> type[Op]:
    family = _family(name.partition(".")[0])
    if name not in family:
        raise InputError(f"unknown op '{name}'{suggest(name, family or all_ops())}")
    return family[name]
