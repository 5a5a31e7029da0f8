"""Calling a user's function of lattice fields, and computing the formulas that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.lattice import LatticeField, as_expression, compute
from hpcflow.lattice.algebra.index_types import Indices
from hpcflow.lattice.trees import map_leaves
from hpcflow.program import Job, gather, job, run
from hpcflow.program.plain_functions import as_job
from hpcflow.qcd.field_arguments import accept_gauge, accept_propagator
from hpcflow.qcd.fields import QUARK_CELL, Gauge, Propagator


@job
def measure(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job[Any]:
    """What `function(*args, **kwargs)` returns, with every formula in it computed. No field is gathered."""
    return (yield from as_job(lambda: measured(function, args, kwargs)))


def measured(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = map_leaves(_for_formulas, (args, kwargs))
    args, kwargs = tuple(map(_with_advice, args)), {name: _with_advice(value) for name, value in kwargs.items()}
    return map_leaves(_as_result, compute(function(*args, **kwargs), "measure"))


class _Parts(dict[str, Any]):
    """A result with named parts. A flow's is easily mistaken for its gauge field."""

    def __missing__(self, key: object) -> NoReturn:
        if key not in range(4):
            raise KeyError(key)
        raise InputError(
            f"[{key}] takes a link of a gauge field, but this is a result with the parts {', '.join(self)}: "
            "name the part that you mean, as in $flow.gauge"
        )


def _with_advice(value: Any) -> Any:
    return _Parts(value) if isinstance(value, dict) and value and all(isinstance(key, str) for key in value) else value


def _for_formulas(value: Any) -> Any:
    """A lattice field, checked, or an array in blocks as a field of a formula. One with too few axes is gathered."""
    if isinstance(value, Gauge):
        return run(lambda: accept_gauge(value))
    if isinstance(value, Propagator):
        return run(lambda: accept_propagator(value))
    if isinstance(value, Field):
        return as_expression(value) if len(value.shape) >= 4 else gather(value)
    return value


def _as_result(value: Any) -> Any:
    """A field as the other ops take it: as a propagator if it is one, or as a plain array if that loses nothing."""
    if not isinstance(value, LatticeField):
        return value
    whole = value.as_expression()
    if whole.quarks.origins:
        return Propagator(value) if whole.indices.cell == QUARK_CELL else value
    return value.values if whole.indices == Indices.of_cell(whole.indices.cell) else value
