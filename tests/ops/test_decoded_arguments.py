"""Arrays in files mean the same wherever they are given."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

from hpcflow import contract, stencil
from hpcflow.errors import InputError
from hpcflow.field import Field
from hpcflow.workflow import run_workflow

RAW, PACKING, MEANT = (
    np.int16([[0, 2, 4], [6, 8, 10]]),
    {"scale_factor": 0.5, "add_offset": 1.0},
    [[1, 2, 3], [4, 5, 6]],
)


def test_fields_are_decoded(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file, netCDF4.Dataset(tmp_path / "a.nc", "w") as netcdf:
        file.create_dataset("packed", data=RAW).attrs.update(PACKING)
        file.create_dataset("matlab", data=np.float64(MEANT).T).attrs["MATLAB_class"] = "double"
        variable = netcdf.createVariable("v", "i2", [netcdf.createDimension("y", 2), netcdf.createDimension("x", 3)])
        variable[:] = RAW
        variable.setncatts(PACKING)
        stored = zarr.create_array(tmp_path / "a.zarr", data=RAW, attributes=PACKING)
        for given in (file["packed"], file["matlab"], variable, stored):
            assert np.array_equal(Field.from_numpy(given), MEANT)
            result = stencil.evolve(fields={"u": given}, update="u = 2 * u", steps=1)
            assert np.array_equal(result["u"], 2 * np.array(MEANT))


def test_a_packed_array_receives_no_result(tmp_path):
    with pytest.raises(InputError, match="scale_factor"):
        contract("ij->ij", RAW, out=zarr.create_array(tmp_path / "a.zarr", data=RAW, attributes=PACKING))


def test_an_operand_on_disk_follows_its_sources(tmp_path, client):
    layout = h5py.VirtualLayout((2,), float)
    layout[:] = h5py.VirtualSource("data.h5", "x", (2,))
    with h5py.File(tmp_path / "top.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    step = {"op": "tensor.contract", "spec": "i->", "operands": [{"path": str(tmp_path / "top.h5")}]}
    for values in ([1.0, 2.0], [3.0, 4.0]):
        with h5py.File(tmp_path / "data.h5", "w") as file:
            file["x"] = values
        assert run_workflow({"steps": {"s": step}}, out=tmp_path / "out", client=client).value("s") == sum(values)
