"""Python and workflows refuse the same numbers, and the schema says so too."""

import pytest

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.ops.builtin.qcd.arguments import gauge_sketch, source_sketch
from hpcflow.ops.builtin.qcd.gauge import Ape, Stout
from hpcflow.ops.builtin.qcd.quarks import SolvePropagator
from hpcflow.validation import validated

DIMS = (2, 2, 2, 2)
FIELDS = {"gauge": gauge_sketch(DIMS), "source": source_sketch(DIMS)}


def solve(gauge, kappa=0.1, **options):
    return qcd.propagator(gauge, qcd.source(gauge), qcd.Action(kappa), **options)


@pytest.mark.parametrize(
    ("op", "function", "name", "value"),
    [
        (Stout, qcd.stout, "rho", 1.5),
        (Stout, qcd.stout, "rho", "0.1"),
        (Ape, qcd.ape, "alpha", -0.1),
        (SolvePropagator, solve, "kappa", 0),
        (SolvePropagator, solve, "kappa", float("inf")),
        (SolvePropagator, solve, "tolerance", 1),
        (SolvePropagator, solve, "max_iterations", 0),
        (SolvePropagator, solve, "solver", "gmres"),
    ],
)
def test_both_refuse_a_value_by_its_name(op, function, name, value):
    with pytest.raises(InputError, match=name):
        function(qcd.generate(DIMS), **{name: value})
    with pytest.raises(InputError) as refusal:
        validated(op, {key: field for key, field in FIELDS.items() if key in op.model_fields} | {name: value})
    assert [mistake.at for mistake in refusal.value.mistakes] == [(name,)]


def test_the_schema_has_the_bounds():
    rho = Stout.model_json_schema()["properties"]["rho"]
    assert (rho["minimum"], rho["maximum"]) == (0, 1)
