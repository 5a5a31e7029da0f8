"""What a workflow can name: each op is a subclass of `Op`, which declares its arguments, its result and its cost."""

from hpcflow.errors import Mistake
from hpcflow.ops.core.arguments import Array, InputPath, Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.plots import Plot, Series
from hpcflow.ops.core.sketch import Sketch, sketch_of
from hpcflow.ops.registry import all_ops, find_op
from hpcflow.validation import Arguments, Count, FormulaText, Integer, Natural, Positive, Real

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
