import dask
import dask.array as da
import numpy as np
import pytest

import hpcflow
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.program import as_field, gather, redistribute
from hpcflow.program.driver.in_process import run_inline
from tests.halo.padding import random_chunks


@pytest.mark.parametrize("seed", range(12))
def test_any_cut_turns_into_any_other(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 8, 1 + seed % 4).tolist()
    array, (old, new) = rng.random((*shape, 2)), (Distribution(random_chunks(rng, shape, 4)) for _ in range(2))
    field = run_inline(redistribute.job(Field.from_numpy(array, old), new))
    assert [block.shape for block in field.blocks] == [(*new.block_shape(k), 2) for k in range(len(new))]
    np.testing.assert_array_equal(gather(field), array)
    np.testing.assert_array_equal(field.to_dask().compute(scheduler="sync"), array)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_dask_arrays_come_and_go_with_their_chunks(on_cluster, request):
    scheduler = request.getfixturevalue("client") if on_cluster else "sync"
    array = np.arange(35.0).reshape(7, 5)
    field = Field.from_dask(da.from_array(array, ((3, 0, 4), (4, 1))) + 1)
    assert field.distribution.chunks == ((3, 0, 4), (4, 1))
    assert all(hasattr(block, "result") == on_cluster for block in field.blocks)
    np.testing.assert_array_equal(field, array + 1)
    assert field.to_dask().sum().compute(scheduler=scheduler) == (array + 1).sum()


def test_a_field_moves_to_the_workers_of_another_context(client):
    field = redistribute(as_field(np.arange(12.0)))
    assert len({worker for held in client.who_has(field.blocks).values() for worker in held}) == 2
    with hpcflow.context("half", workers=1):
        moved = redistribute(field)
    assert len(moved.blocks) == 1
    np.testing.assert_array_equal(moved, np.arange(12.0))


def test_even_and_balanced_cuts():
    assert Distribution.even([7, 2], [3, 3]).chunks == ((3, 2, 2), (1, 1, 0))
    assert Distribution.balanced([100, 10], 4).grid == (4, 1)
    assert Distribution.balanced([2, 1], 8).grid == (2, 1)


def test_shapes_that_do_not_match_are_refused():
    with pytest.raises(InputError, match=r"add up to \[4\], but the array has the shape \[5\]"):
        Field.from_numpy(np.zeros(5), Distribution(((2, 2),)))
    with pytest.raises(InputError, match="cannot cut"):
        redistribute(Field.from_numpy(np.zeros(5)), Distribution(((2, 2),)))
    with pytest.raises(InputError, match="compute_chunk_sizes"):
        Field.from_dask((x := da.arange(5))[x > 2])


def test_slabs_cut_the_first_axes_that_are_long_enough():
    grids = {(100, 100): (4, 1), (2, 100): (2, 2), (3, 100): (1, 4), (3, 3): (2, 2), (0, 16): (1, 4), (): ()}
    assert {shape: Distribution.slabs(shape, 4).grid for shape in grids} == grids


def test_a_masked_dask_array_is_refused():
    with pytest.raises(InputError, match="masked"):
        as_field(da.ma.masked_array(da.ones(2), [0, 1]))


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (np.ma.masked_array([1.0, 2.0, -9999.0], [0, 0, 1]), "masked"),
        (np.zeros(4), r"shape \[3\], but computes one of float64 with the shape \[4\]"),
        (np.zeros(3, complex), "computes one of complex128"),
    ],
)
def test_a_chunk_that_is_not_what_its_dask_array_declares_is_refused(chunk, message):
    with pytest.raises(InputError, match=message):
        np.asarray(Field.from_dask(da.from_delayed(dask.delayed(chunk), (3,), float)))


def test_a_chunk_of_a_narrower_type_is_widened_to_the_declared_one():
    field = Field.from_dask(da.from_delayed(dask.delayed(np.arange(3, dtype=np.int32)), (3,), float))
    assert field.blocks[0].dtype == field.dtype == float and field.blocks[0].tolist() == [0, 1, 2]
