"""From a kernel's statements to its tables: a slot for each result, and one array of all the parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from hpcflow.lattice.graph import Node
from hpcflow.lattice.kernels.site_kernel import FIRST_SLOT, OPERANDS, SPARE, ZEROS, SiteKernel, Totals
from hpcflow.lattice.kernels.templates import Shape
from hpcflow.lattice.kernels.tiles import Tiling
from hpcflow.lattice.planning.ghosts import box_name
from hpcflow.lattice.planning.statements import Address, Statement


def assemble(
    statements: Sequence[Statement],
    names: Mapping[Hashable, str],
    tiling: Tiling,
    totals: tuple[Totals, ...],
    parity: int | None,
) -> tuple[SiteKernel, list[str], list[str]]:
    """The kernel, with the names of the arrays and of the numbers that it takes."""
    # Kernels with the same kinds of statement share their machine code, so the kinds get an order of their own.
    templates = sorted({statement.template for statement in statements}, key=_spelling)
    kinds = {template: kind for kind, template in enumerate(templates)}
    slots, doubles = _slots(statements)
    table = np.zeros((len(statements), OPERANDS + max(len(template.views) for template in templates)), np.int32)
    parameters, arrays, addresses, numbers = list[float](), dict[str, int](), [], {}
    for row, statement in zip(table, statements, strict=True):
        entries = [
            kinds[statement.template],
            len(parameters),
            slots[statement],
            *(slots[x] for x in statement.operands),
        ]
        row[: len(entries)] = entries
        for parameter in statement.parameters:
            if isinstance(parameter, Address):
                array = arrays.setdefault(box_name(names[parameter.array], parameter.box), len(arrays))
                addresses.append((len(parameters), array))
                parameters.append(parameter.start)
            elif isinstance(parameter, Node):
                numbers[len(parameters)] = names[parameter]
                parameters += 0, 0
            else:
                parameters.append(parameter)
    places = np.array(addresses, np.int32).reshape(-1, 2).T
    values = np.array(parameters, np.float64)
    kernel = SiteKernel(tiling, tuple(templates), table, doubles, values, places, list(numbers), totals, parity)
    return kernel, list(arrays), list(numbers.values())


def _spelling(value: object) -> str:
    """Like `repr`, but the same in every process."""
    if isinstance(value, tuple):
        return f"({' '.join(map(_spelling, value))})"
    if hasattr(value, "bilinear"):
        return _spelling(tuple(vars(value).values()))
    return getattr(value, "__qualname__", repr(value))


def _slots(statements: Sequence[Statement]) -> tuple[dict[Statement | None, int], int]:
    """Where each result starts, and how many doubles all take. A slot is used again after its last reader."""
    last_reader = {operand: statement for statement in statements for operand in statement.operands}
    slots: dict[Statement | None, int] = {None: ZEROS}
    free, doubles = defaultdict[Shape, list[int]](list), FIRST_SLOT
    for statement in statements:
        if statement.shape is None:
            slots[statement] = SPARE
        elif free[statement.shape]:
            slots[statement] = free[statement.shape].pop()
        else:
            slots[statement], doubles = doubles, doubles + 2 * math.prod(statement.shape)
        for done in dict.fromkeys([*statement.operands, statement]):
            if done and done.shape and last_reader.get(done, statement) is statement:
                free[done.shape].append(slots[done])
    return slots, doubles
