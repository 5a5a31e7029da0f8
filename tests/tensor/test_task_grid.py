"""Which tasks a contraction of Dask arrays is cut into."""

import numpy as np
import pytest

from hpcflow.field import Distribution
from hpcflow.tensor import Machine
from hpcflow.tensor.contraction_path import steps_of
from hpcflow.tensor.planning.task_grid import choose_task_grid


def grid_for(length, chunks, machine):
    [step] = steps_of("ik,kj->ij", (((length, length), np.dtype(float)),) * 2)
    return choose_task_grid(step.product, (Distribution.even([length] * 2, chunks),) * 2, machine).grid


def test_tiny_chunks_share_one_task():
    assert len(grid_for(64, [16, 16], Machine(2, 2**31)).cut) == 1


@pytest.mark.parametrize("workers", [2, 8])
def test_one_large_chunk_is_split_among_the_workers(workers):
    assert len(grid_for(4096, [1, 1], Machine(workers, 2**31)).cut) % workers == 0


def test_each_task_of_a_huge_product_fits_in_memory():
    extents = grid_for(65536, [32, 32], Machine(2, 2**31)).extents
    assert 8 * sum(extents[row] * extents[column] for row, column in ("ik", "kj", "ij")) < 2**31
