"""Runs a `qcd.measure` step. The user's function only writes formulas, so it is called in the command itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hpcflow.field import Field
from hpcflow.lattice.algebra.expression import FieldOperators
from hpcflow.lattice.trees import map_leaves
from hpcflow.ops.code_hashing.source_code import Code
from hpcflow.ops.core.sketch import parts_of
from hpcflow.ops.user_code.file_arguments import items_in
from hpcflow.ops.user_code.run_function import as_plain, users_function
from hpcflow.program import Job
from hpcflow.program.plain_functions import as_job
from hpcflow.qcd.fields import Gauge
from hpcflow.qcd.measuring import measured


def measure_step(code: Code, given: Mapping[str, Any]) -> Job[Any]:
    def call() -> Any:
        arguments = map_leaves(_as_argument, given)
        with users_function(code, list(items_in(arguments))) as function:
            return measured(function, (), arguments)

    return (yield from as_job(call))


def _as_argument(value: Any) -> Any:
    """As a `python` step gets it, except that fields stay where they are."""
    if isinstance(value, Gauge | FieldOperators | Field):
        return value
    return as_plain(value) if (parts := parts_of(value)) is None else map_leaves(_as_argument, parts)
