"""Samples, signals, links and integrals are decoded as any other array is."""

import h5py
import netCDF4
import numpy as np
import pytest
import zarr

from hpcflow import chem, qcd, stats, stencil
from hpcflow.errors import InputError


@pytest.fixture(params=["h5py", "netCDF4", "zarr"])
def packed(request, tmp_path):
    """Stores multiples of a half as integers. NaN becomes the fill value."""
    with h5py.File(tmp_path / "a.h5", "w") as file, netCDF4.Dataset(tmp_path / "a.nc", "w") as netcdf:
        made = []

        def pack(meant):
            raw, name = np.nan_to_num(2 * (np.array(meant) - 1), nan=-99).astype("i2"), f"v{len(made)}"
            attributes = {"scale_factor": 0.5, "add_offset": 1.0, "missing_value": -99}
            if request.param == "h5py":
                made.append(file.create_dataset(name, data=raw))
                made[-1].attrs.update(attributes)
            elif request.param == "netCDF4":
                axes = [netcdf.createDimension(f"{name}_{axis}", length) for axis, length in enumerate(raw.shape)]
                made.append(netcdf.createVariable(name, "i2", axes))
                made[-1][:] = raw
                made[-1].setncatts(attributes)
            else:
                made.append(zarr.create_array(tmp_path / name, data=raw, attributes=attributes))
            return made[-1]

        yield pack


def test_samples(packed):
    assert stats.mean(packed([1, 2, 6])).value == 3
    assert stats.mean([packed([1, 2]), packed([3, 8])]).value.tolist() == [2, 5]
    with pytest.raises(InputError, match="NaN"):
        stats.mean(packed([1, np.nan, 6]))


def test_a_list_of_masked_samples_is_refused():
    with pytest.raises(InputError, match="masked"):
        stats.mean([np.ma.masked_greater([1, 2], 10), np.ma.masked_greater([1, 1e9], 10)])


def test_a_signal(packed):
    sources = [{"at": [0], "signal": packed([1, 2, 4])}]
    found = stencil.evolve(fields={"u": np.zeros(2)}, update="u = 10 * u", steps=3, sources=sources)
    assert np.asarray(found["u"]).tolist() == [124, 0]


def test_links(packed):
    unit = np.broadcast_to(np.eye(3), (2, 2, 2, 2, 4, 3, 3))
    assert np.array_equal(qcd.Gauge(packed(unit)), unit)


def test_integrals(packed):
    assert chem.molecular_orbitals(packed([[-2]]), packed([[[[0.5]]]]), 2).hf == -3.5
