"""What a workflow can name. The op `family.verb` is a subclass of `Op` in the module `hpcflow.ops.family`.

A family's module imports neither Dask nor LLVM, and is imported only when a workflow names it.
"""

from hpcflow.ops.arguments import (
    Arguments,
    Array,
    Count,
    FormulaText,
    InputPath,
    Integer,
    Natural,
    Positive,
    Real,
    Takes,
    Unkeyed,
)
from hpcflow.ops.declaration import Cost, Mistake, Op
from hpcflow.ops.plots import Plot, Series
from hpcflow.ops.registry import all_ops, find_op
from hpcflow.ops.sketch import Sketch, sketch_of

__all__ = [
    "Arguments",
    "Array",
    "Cost",
    "Count",
    "FormulaText",
    "InputPath",
    "Integer",
    "Mistake",
    "Natural",
    "Op",
    "Plot",
    "Positive",
    "Real",
    "Series",
    "Sketch",
    "Takes",
    "Unkeyed",
    "all_ops",
    "find_op",
    "sketch_of",
]
