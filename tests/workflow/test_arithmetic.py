import numpy as np
import pytest

from hpcflow.formula import FormulaError, parse
from hpcflow.workflow.parse.arithmetic import compute


def test_truths_count_as_numbers():
    assert compute(parse("(x > 0) + (x > 1) - (x > 2)"), {"x": np.arange(4)}).tolist() == [0, 1, 2, 1]


@pytest.mark.parametrize("text", ["row * column", "where(row, column, 0)", f"abs([{'row, ' * 200}])"], ids=len)
def test_a_value_cannot_outgrow_its_inputs(text):
    with pytest.raises(FormulaError, match="would make"):
        compute(parse(text), {"row": np.ones(10**5), "column": np.ones((10**5, 1))})


def test_an_array_makes_an_axis(project):
    text = "params: {v: [1, 2]}\nsweep: {k: $(v / 2)}\nsteps: {a: {op: python, call: f.py:same, with: {x: $k}}}"
    assert project.run(text).value("a") == [0.5, 1.0]


@pytest.mark.parametrize("seed", ["$(10 ** 400)", '"\\udc80"', "{from: $k, at: {k: $(2 * v)}}"])
def test_odd_values_are_mistakes(project, seed):
    step = f"{{op: array.random, shape: [1], seed: {seed}}}"
    assert len(project.problems(f"params: {{v: [1, 2]}}\nsweep: {{k: [1, 2]}}\nsteps: {{a: {step}}}")) == 1
