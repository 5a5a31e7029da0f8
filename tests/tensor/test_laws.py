import numpy as np
import pytest

import hpcflow
from hpcflow.errors import InputError
from hpcflow.tensor import Semiring

A, B = np.random.default_rng(0).random((2, 3, 3))
DISTANCE = {"add": "a + b", "multiply": "abs(a - b) ** 2 + 1", "zero": 0}


@pytest.mark.parametrize(
    ("spec", "semiring", "options", "message"),
    [
        ("ik,kj->ij", {"add": "(a + b) / 2", "multiply": "a * b", "zero": 0}, {}, "add is not associative"),
        ("ik,kj->ij", Semiring(lambda a, b: a - b, lambda a, b: a * b, 0), {}, "add is not commutative"),
        ("ik,kj->ij", DISTANCE, {"alpha": 2}, "multiply is not associative"),
        ("ik,lj->ij", {"add": "a + b", "multiply": "a + b", "zero": 0}, {}, "does not distribute"),
    ],
)
def test_a_semiring_that_breaks_a_law_that_is_needed_is_refused(spec, semiring, options, message):
    with pytest.raises(InputError, match=message):
        hpcflow.contract(spec, A, B, semiring=semiring, **options)


def test_laws_that_are_not_needed_may_fail():
    found = hpcflow.contract("ik,kj->ij", A, B, semiring=DISTANCE)
    np.testing.assert_allclose(found, ((A[..., None] - B) ** 2 + 1).sum(axis=1))


def test_laws_need_hold_only_for_the_numbers_that_a_semiring_is_meant_for():
    bits, parity = (A > 0.5).astype(int), {"add": "abs(a - b)", "multiply": "a * b", "zero": 0}
    found = hpcflow.contract("ij,jk,kl->il", bits, bits, bits, semiring=parity)
    np.testing.assert_array_equal(found, bits @ bits @ bits % 2)
    logarithms = {"add": "log(exp(a) + exp(b))", "multiply": "a + b", "zero": -np.inf}
    found = hpcflow.contract("ij,jk,kl->il", *np.log([A, B, A]), semiring=logarithms)
    np.testing.assert_allclose(np.exp(found), A @ B @ A)
