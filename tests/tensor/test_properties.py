"""Every route through the library, against `numpy.einsum`."""

import functools

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings

import hpcflow
from hpcflow import tensor
from hpcflow.program.driver.in_process import run_inline
from hpcflow.tensor.operands import locate
from tests.tensor.specs import Case, assert_same, cases, ragged, ragged_field, random_array

GRIDS = [(p, q, r) for p in (1, 2) for q in (1, 2) for r in (1, 2)]


@settings(max_examples=300)
@given(cases(most_operands=4))
def test_arrays_in_memory(case):
    assert_same(hpcflow.contract(case.spec, *case.operands), case.expected)


@settings(max_examples=120)
@given(cases(longest=24, most_operands=2, dtypes=["float64", "float64", "complex128", "bool"]))
def test_arrays_large_enough_for_matrix_products(case):
    operands = [x.T.copy().T if case.rng.random() < 0.3 else x for x in case.operands]
    assert_same(hpcflow.contract(case.spec, *operands), case.expected)


@settings(max_examples=80)
@given(cases())
def test_dask_arrays(case):
    lazy = hpcflow.contract(case.spec, *(da.from_array(x, ragged(case.rng, x.shape)) for x in case.operands))
    assert (lazy.shape, lazy.dtype) == (case.expected.shape, case.expected.dtype)
    assert_same(lazy.compute(scheduler="sync"), case.expected)


def random_plan(case, fields, **options):
    rng, indices = case.rng, case.indices
    if rng.random() < 0.75:
        options["grid"] = dict.fromkeys(rng.permutation(indices)[: rng.integers(4)], 2)
        options["panels"] = {index: int(rng.integers(1, 4)) for index in rng.permutation(indices)[: rng.integers(4)]}
    elif rng.random() < 0.5:
        options["stationary"] = rng.choice(list("ABC"))
    return tensor.plan(case.spec, *fields, machine=tensor.Machine(int(rng.integers(1, 9))), **options)


@settings(max_examples=200)
@given(cases())
def test_any_plan_on_ragged_blocks(case):
    fields = [ragged_field(case.rng, x) for x in case.operands]
    assert_same(random_plan(case, fields).run(*fields), case.expected)


@settings(max_examples=60)
@given(cases(dtypes=["float64", "complex128"]))
def test_beta_is_applied_once_by_any_plan(case):
    addend = random_array(case.rng, case.expected.shape, "float64")
    *fields, into = (ragged_field(case.rng, x) for x in (*case.operands, addend))
    found = random_plan(case, fields, alpha=2, beta=-3, into=into).run(*fields, into=into)
    assert_same(found, 2 * case.expected - 3 * addend)


def by_brute_force(spec, operands, add, multiply):
    """Spreads each operand over all the indices, by a sum of products with ones."""
    terms, output = spec.split("->")[0].split(","), spec.split("->")[1]
    sizes = {
        index: length
        for term, x in zip(terms, operands, strict=True)
        for index, length in zip(term, x.shape, strict=True)
    }
    order = output + "".join(index for index in sizes if index not in output)
    ones = np.ones([sizes[index] for index in order])
    spread = (np.einsum(f"{term},{order}->{order}", x, ones) for term, x in zip(terms, operands, strict=True))
    return add.reduce(functools.reduce(multiply, spread), axis=tuple(range(len(output), len(order))))


@pytest.mark.parametrize("spec", ["ik,kj->ij", "bik,kjb->jb", "ij,jk,ki->", "iik,kj->ji"])
def test_a_semiring_by_any_plan_and_lazily(spec):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        operands = [random_array(rng, [5] * len(term), "float64") for term in spec.split("->")[0].split(",")]
        expected, fields = by_brute_force(spec, operands, np.minimum, np.add), [ragged_field(rng, x) for x in operands]
        assert_same(random_plan(Case(spec, operands, rng), fields, semiring="min-plus").run(*fields), expected)
        lazy = hpcflow.contract(spec, *(field.to_dask() for field in fields), semiring="min-plus")
        assert_same(lazy.compute(scheduler="sync"), expected)


@pytest.mark.parametrize("lowering", ["gang", "graph"])
def test_any_plan_on_worker_processes(client, lowering):
    @settings(max_examples=12)
    @given(cases(most_operands=2, longest=4))
    def check(case):
        fields = [ragged_field(case.rng, x) for x in case.operands]
        assert_same(random_plan(case, fields).run(*fields, lowering=lowering), case.expected)

    check()


@pytest.mark.parametrize("stationary", "ABC")
@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_each_operand_may_stay_on_each_grid(device, grid, stationary):
    rng = np.random.default_rng(1)
    a, b = random_array(rng, (45, 67), "float64"), random_array(rng, (67, 51), "float64")
    fields, looped = [ragged_field(rng, a), ragged_field(rng, b)], {"A": "j", "B": "i", "C": "k"}[stationary]
    counts, machine = dict(zip("ijk", grid, strict=True)), tensor.Machine(int(np.prod(grid)))
    plan = tensor.plan("ik,kj->ij", *fields, machine=machine, grid=counts, panels={looped: 10})
    kinds = ["grid", *["layers"] * (counts[looped] > 1), "panels", "product"]
    assert [level.kind for level in plan.trees[0]] == kinds
    assert f"{stationary} stays" in str(plan)
    assert stationary not in list(plan.trees[0])[-2].moving
    assert_same(run_inline(plan.job(run_inline(locate(fields, machine.workers))), device), a @ b)
