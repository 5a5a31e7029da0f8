"""Operands that are not what they seem."""

import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import zarr

from hpcflow import contract
from hpcflow.errors import InputError

PACKED, PACKING = np.int16([[-4, 0], [6, -99]]), {"scale_factor": 0.25, "add_offset": 10.0, "_FillValue": -99}
ROW_SUMS = [19, np.nan]


@pytest.mark.parametrize(
    ("chunk", "words"),
    [
        (np.ma.masked_equal([1, 2, -9999], -9999), "masked"),
        (np.array([0.5, 0.25, 1.5]), "computes one of float64"),
        (np.array([1, 2, 3, 4]), r"shape \[4\]"),
        (np.array([5]), r"shape \[1\]"),
        (scipy.sparse.coo_array(np.array([1, 0, 2])), "sparse"),
    ],
)
def test_a_chunk_must_be_what_its_dask_array_declares(chunk, words):
    x = da.from_delayed(dask.delayed(lambda: chunk)(), (3,), int)
    with pytest.raises(InputError, match=words):
        contract("i->", x).compute(scheduler="sync")
    with pytest.raises(InputError, match=words):
        contract("i->i", np.ones(3, int), into=x, beta=1).compute(scheduler="sync")


def test_a_chunk_of_a_narrower_type_is_widened():
    x = da.from_delayed(dask.delayed(np.int8)([100, 100]), (2,), float)
    assert contract("i,i->", x, x).compute(scheduler="sync") == 20000


@pytest.mark.parametrize(
    ("operand", "words"),
    [
        (scipy.sparse.eye_array(2), r"sparse \(dia_array\).*toarray"),
        (scipy.sparse.csr_matrix(np.eye(2)), r"sparse \(csr_matrix\)"),
        (dask.delayed(np.eye)(2), "dask.delayed.*from_delayed"),
        ([np.ma.masked_equal([1, -9], -9)] * 2, "mask"),
    ],
)
def test_the_refusal_names_the_cause(operand, words):
    with pytest.raises(InputError, match=words):
        contract("ij->i", operand)


def test_packed_operands_are_unpacked_here_and_on_workers(tmp_path, client):
    stored = zarr.create_array(tmp_path / "a.zarr", data=PACKED, attributes=PACKING)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=PACKED).attrs.update(PACKING)
        for operand in (stored, file["a"]):
            np.testing.assert_array_equal(contract("ij->i", operand), ROW_SUMS)
            np.testing.assert_array_equal(contract("ij,j->i", operand, da.ones(2)).compute(), ROW_SUMS)


def test_a_netcdf4_variable_is_unpacked_and_keeps_its_settings(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("x", 2)
        variable = file.createVariable("a", "i2", ("x", "x"), fill_value=-99)
        variable[:] = PACKED
        variable.scale_factor, variable.add_offset = 0.25, 10.0
        np.testing.assert_array_equal(contract("ij->i", variable), ROW_SUMS)
        variable.set_auto_mask(False)
        np.testing.assert_array_equal(contract("ij->i", variable), ROW_SUMS)
        assert (variable.mask, variable.scale) == (False, True)


def test_a_virtual_operand_needs_its_source(tmp_path):
    layout = h5py.VirtualLayout((2,), float)
    layout[:] = h5py.VirtualSource("gone.h5", "x", (2,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        virtual = file.create_virtual_dataset("x", layout)
        with pytest.raises(InputError, match=r"gone\.h5.*missing"):
            contract("i->", virtual)
        with h5py.File(tmp_path / "gone.h5", "w") as source:
            source["x"] = [1.0, 2.0]
        assert contract("i->", virtual) == 3
