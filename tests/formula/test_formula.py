import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcflow.formula import FormulaError, Index, Name, Number, evaluate, names_in, parse, parse_statement
from hpcflow.formula.functions import FUNCTIONS

OPERATORS = st.sampled_from(["+", "-", "*", "/", "//", "%"])
ARITHMETIC = st.recursive(
    st.sampled_from(["x", "y", "2", "-3", "0.5", "y ** 2", "-x ** 2"]),
    lambda inner: st.tuples(inner, OPERATORS, inner).map(" ".join) | inner.map("({})".format),
    max_leaves=8,
)


@given(ARITHMETIC)
def test_arithmetic_means_what_it_does_in_python(text):
    names = {"x": 7, "y": -1.25}
    try:
        expected = eval(text, dict(names))
    except ZeroDivisionError:
        with pytest.raises(FormulaError, match="zero"):
            evaluate(parse(text), names)
    else:
        assert repr(evaluate(parse(text), names)) == repr(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 < g.r <= 2 and not 0", True),
        ("1 / zero if zero else max(1, 3, 2)", 3),
        ("lambda * µ  # a coupling\n + v[1]", 26),
        ("floor(2.5) + round(sqrt(8))", 5),
        ("cos(pi)", math.cos(math.pi)),
        ("sum(where(v > 10, v, 0))", 20),
    ],
)
def test_values(text, expected):
    value = evaluate(parse(text), {"g": {"r": 2}, "zero": 0, "lambda": 2, "µ": 3, "v": np.array([10, 20])})
    assert value == expected


def test_statements_and_a_callers_own_meaning_of_an_index():
    statement = parse_statement("R[a,b] += 0.5 * V[a,c] * T[c,b]")
    assert (statement.targets, statement.operator) == ((Index("R", (Name("a"), Name("b"))),), "+")
    assert names_in(*statement.values) == ["V", "a", "c", "T", "b"]
    assert parse("u[-1, 0]") == Index("u", (Number(-1), Number(0)))
    u = np.arange(4)

    def shifted(node):
        return np.roll(u, -node.indices[0].value) if isinstance(node, Index) else NotImplemented

    new, old = (evaluate(value, {"u": u}, special=shifted) for value in parse_statement("u, v = u - u[-1], u").values)
    assert list(new) == [-3, 1, 1, 1] and old is u


@pytest.mark.parametrize(
    ("text", "words", "offset"),
    [
        ("__import__(1)", "expected a name", 0),
        ("x.__class__", "expected a name", 0),
        ("1 + [k for k in x]", "cannot stand", 4),
        ("'a' * 9", "cannot stand", 0),
        ("[1] * 999999999", "needs numbers", 0),
        ("f(*x)", "cannot stand", 2),
        ("x ^ 2", "**", 0),
        ("é + 9 ** 9 ** 9", "4096 bits", 4),
        ("x + omga", "did you mean 'omega'?", 4),
        ("csO(x)", "did you mean 'cos'?", 0),
        ("inv(x)", "'inv'; expected one of", 0),
        ("sqrt(x, x)", "sqrt()", 0),
        ("x; x", "one formula", 0),
        ("+".join("x" * 300), "at most 250", 0),
        ("1" * 30000, "20,000 characters", 0),
        ("-" * 15000 + "1", "split it up", 0),
    ],
    ids=lambda value: str(value)[:12],
)
def test_refusals_say_where(text, words, offset):
    with pytest.raises(FormulaError) as caught:
        evaluate(parse(text), {"x": 1, "é": 1, "omega": 1})
    assert words in str(caught.value) and caught.value.offset == offset


INTEGERS = {"v": np.array([2**62, 3]), "huge": np.array([2**70, 5], object), "pixels": np.array([0, 9], "uint8")}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("v[0] * 4", 2**64),
        ("sum(v + 1 - v)", 2),
        ("sum([v, v, v])", 3 * 2**62 + 9),
        ("sum([2 ** 63, -1])", 2**63 - 1),
        ("max(2 ** 63 + 1, -1)", 2**63 + 1),
        ("max(log(pixels + 1))", np.log(10.0)),
        ("sum(huge)", 2**70 + 5),
        ("max(huge)", 2**70),
        ("abs(-2 ** 70)", 2**70),
        ("log10(10 ** 30)", 30),
        ("max(sqrt(huge))", 2**35),
    ],
)
def test_large_integers_are_right(text, expected):
    assert evaluate(parse(text), INTEGERS) == expected


@pytest.mark.parametrize(
    "text", ["v * 2", "v + v", "pixels - 1", "pixels ** 3", "-pixels", "abs(-v - v)", "(-v - v) // -1"]
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_arrays_of_integers_never_wrap_around(text):
    with pytest.raises(FormulaError, match="does not fit"):
        evaluate(parse(text), INTEGERS)


@pytest.mark.parametrize(
    ("text", "words"),
    [("huge ** 10 ** 9", "4096 bits"), ("2 ** huge", "4096 bits"), ("v // 0", "zero"), ("5 % pixels", "zero")],
)
def test_arrays_of_integers_refuse_what_numbers_do(text, words):
    with pytest.raises(FormulaError, match=words):
        evaluate(parse(text), INTEGERS)


def test_angles_of_short_integers_have_double_precision():
    assert FUNCTIONS["atan2"](np.int8([1]), np.int8([3])).tolist() == [pytest.approx(math.atan2(1, 3), rel=1e-15)]
