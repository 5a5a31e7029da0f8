"""Finds ops by name. The op `family.verb` is in the module `builtin.family`, or in another package's module.

A package names such a module under the entry point `hpcflow.ops`.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from hpcflow.errors import InputError
from hpcflow.ops import builtin
from hpcflow.ops.core.declaration import Op


@cache
def outside_families() -> dict[str, str]:
    """The module of each family that another package installed."""
    from importlib.metadata import entry_points

    return {point.name: point.module for point in entry_points(group="hpcflow.ops")}


@cache
def _family(name: str) -> dict[str, type[Op]]:
    own = f"{builtin.__name__}.{name}"
    module = own if name.isidentifier() and find_spec(own) else outside_families().get(name)
    try:
        names = [module] if module else []
        if module == own:  # A large family is a package, with a module for each topic.
            folders = getattr(import_module(own), "__path__", [])
            names += [each.name for each in pkgutil.iter_modules(folders, f"{own}.")]
        members = [member for name in names for member in vars(import_module(name)).values()]
    except ImportError as error:
        raise InputError(f"cannot load the ops of '{name}' from {module}: {error}") from error
    ops = [op for op in members if isinstance(op, type) and issubclass(op, Op) and "declared" in vars(op)]
    return {op.declared.name: op for op in ops if op.declared.name.partition(".")[0] == name}


def all_ops() -> dict[str, type[Op]]:
    families = [module.name for module in pkgutil.iter_modules(builtin.__path__)]
    return {name: op for family in [*families, *outside_families()] for name, op in _family(family).items()}


def find_op(name: str) -> type[Op]:
    family = _family(name.partition(".")[0])
    if name not in family:
        raise InputError(f"unknown op '{name}'{_advice(name, family)}")
    return family[name]


def _advice(name: str, family: dict[str, type[Op]]) -> str:
    """Suggest an op. Family and verb are compared separately, since any two names in one family look alike."""
    prefix, _, verb = name.lower().rpartition(".")
    if prefix and not family and (known := _closest(prefix, {op.partition(".")[0] for op in all_ops()})):
        family = _family(known)
    for ops in (family, all_ops()):
        verbs = {op.rpartition(".")[2]: op for op in ops}
        if close := _closest(verb, verbs):
            return f"; did you mean '{verbs[close]}'?"
    return f"; expected one of {', '.join(family)}" if family else "; `hpcflow ops` lists them"


def _closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word[:100], known, n=1, cutoff=0.7)), None)
