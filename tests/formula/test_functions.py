"""Each element-wise function of the table means the same in a workflow, a stencil, an equation and a semiring."""

import math

import numpy as np
import pytest

from hpcflow.formula import FormulaError, evaluate, parse
from hpcflow.formula.functions import ELEMENTWISE
from hpcflow.stencil import evolve
from hpcflow.tensor import contract, equations

X = np.array([0.25, 0.5, 0.75])
OF_COMPLEX_NUMBERS = {"real": lambda x: x, "imag": lambda x: 0, "conj": lambda x: x}
NOT_IN_MATH = {
    **{function.__name__: function for function in (abs, round, min, max)},
    "sign": lambda x: math.copysign(1, x),
    "where": lambda condition, yes, no: yes if condition else no,
    **OF_COMPLEX_NUMBERS,
}


def case(name):
    """A call of the function on `a`, and what Python's own functions give for `X`."""
    shift, others = int(name == "acosh"), (0.4, 2.0)[: ELEMENTWISE[name].arity - 1]
    function = NOT_IN_MATH.get(name) or getattr(math, name)
    return f"{name}({', '.join([f'a + {shift}', *map(str, others)])})", [function(x + shift, *others) for x in X]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_on_arrays_and_in_equations(name):
    text, expected = case(name)
    np.testing.assert_allclose(evaluate(parse(text), {"a": X}), expected, rtol=1e-14)
    np.testing.assert_allclose(equations({"a": X}, statements=[f"y = {text}"])["y"], expected, rtol=1e-14)


def test_in_a_stencil():
    cases = {f"y_{name}": case(name) for name in ELEMENTWISE if name not in OF_COMPLEX_NUMBERS}
    update = [f"{field} = {text}" for field, (text, _) in cases.items()]
    result = evolve(fields={"a": X, **dict.fromkeys(cases, 0)}, update=update, steps=1)
    for field, (_, expected) in cases.items():
        np.testing.assert_allclose(result[field], expected, rtol=1e-14, err_msg=field)


@pytest.mark.parametrize("name", ["sign", "tanh", "atan2", "where"])
def test_in_a_semiring(name):
    text, expected = case(name)
    semiring = {"add": "a + b", "multiply": f"{text} * b", "zero": 0}
    np.testing.assert_allclose(contract("ik,k->i", X[:, None], np.ones(1), semiring=semiring), expected, rtol=1e-14)


def test_a_further_argument_is_not_taken_as_numpys_output():
    with pytest.raises(FormulaError, match="expected 1 argument, but found 2"):
        evaluate(parse("sqrt(a, a)"), {"a": X})
