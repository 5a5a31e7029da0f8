"""Formulas whose results are plain complex arrays, as gauge fields and propagators hold them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpcflow.lattice.algebra.expression import FieldLike, alike, as_expression
from hpcflow.lattice.evaluation import Dims, Lazy, same_lattice
from hpcflow.lattice.graph import Kind, Node, node


@dataclass(frozen=True, eq=False)
class PlainArray(Lazy):
    output: Node
    dims: Dims | None

    def root(self) -> Node:
        return self.output

    def computed(self, value: Any) -> Any:
        return value


def plain_array(fields: FieldLike | Sequence[FieldLike]) -> PlainArray:
    """What `compute` turns into a complex `Field`. A list of fields becomes an axis after the four of the lattice."""
    is_list = isinstance(fields, list | tuple)
    parts = alike(*map(as_expression, fields if is_list else [fields]))
    cell = (len(parts),) * is_list + parts[0].indices.cell
    output = node(Kind.OUTPUT, [term for part in parts for term in part.terms], cell)
    return PlainArray(output, same_lattice(parts) or parts[0].lattice)
