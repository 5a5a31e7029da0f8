"""`array.load` gives what a file's writer meant. The expected values are written out, or are those that were saved."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
import zarr

from hpcflow.errors import InputError
from hpcflow.ops.array_files.jobs import load
from hpcflow.program.driver.in_process import run_inline
from hpcflow.workflow import WorkflowError, check_workflow, plan_workflow, run_workflow

NAN = np.nan
MATRIX = np.array([[1.0, 2], [3, 4], [5, 6]])
NETCDF = ["NETCDF4", "NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]


def loaded(path, dataset=None, blocks=None):
    return np.asarray(run_inline(load.job(blocks, path=path, dataset=dataset)))


def assert_same(found, expected, dtype=float):
    np.testing.assert_array_equal(found, np.asarray(expected, dtype), strict=True)


def flow(path, **arguments):
    return {"steps": {"x": {"op": "array.load", "path": str(path), **arguments}}, "outputs": {"x.npy": "$x"}}


def write_with_attributes(path, kind, raw, attributes):
    if kind == "hdf5":
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=raw.astype(raw.dtype.newbyteorder(">"))).attrs.update(attributes)
    elif kind == "zarr":
        zarr.create_array(path, data=raw, attributes={k: np.asarray(v).tolist() for k, v in attributes.items()})
    else:
        with netCDF4.Dataset(path, "w", format=kind) as file:
            file.createDimension("x", len(raw))
            variable = file.createVariable("v", raw.dtype, ("x",), fill_value=attributes.get("_FillValue"))
            variable[:] = raw
            variable.setncatts({key: value for key, value in attributes.items() if key != "_FillValue"})


@pytest.mark.parametrize("kind", ["hdf5", "zarr", *NETCDF])
@pytest.mark.parametrize(
    ("raw", "attributes", "expected", "dtype"),
    [
        (np.int16([-2, 4, -99]), {"scale_factor": 0.5, "add_offset": 7.0, "_FillValue": -99}, [6, 9, NAN], "f8"),
        (np.int8([100, 2]), {"scale_factor": np.int32(3)}, [300, 6], "f8"),
        (np.int8([-1, 5]), {"_Unsigned": "true"}, [255, 5], "u1"),
        (np.int8([-1, -2, -3]), {"_Unsigned": "true", "_FillValue": -1, "missing_value": -2}, [NAN, NAN, 253], "f4"),
        (np.float32([1e20, 1]), {"missing_value": 1e20}, [NAN, 1], "f4"),
        (np.int32([1, 2, 3]), {"missing_value": np.int32([1, 3])}, [NAN, 2, NAN], "f8"),
        (np.int16([-1, 5, 11]), {"valid_range": np.int16([0, 10]), "scale_factor": 4.0}, [NAN, 20, NAN], "f8"),
        (np.int16([1, 5]), {"valid_max": 10.0, "scale_factor": 4.0}, [4, NAN], "f8"),
        (np.int32([1, 2]), {"units": "days since 2000-01-01"}, [1, 2], "i4"),
    ],
)
def test_cf_attributes_are_applied(tmp_path, kind, raw, attributes, expected, dtype):
    write_with_attributes(tmp_path / "a", kind, raw, attributes)
    assert_same(loaded(tmp_path / "a", blocks=[2]), expected, dtype)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("encoding", [{"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}, {"_FillValue": -9.5}, {}])
def test_zarr_from_xarray_loads_without_naming_its_one_variable(tmp_path, zarr_format, encoding):
    data = xr.Dataset({"v": ("x", [0, 1.5, NAN])}, {"x": [10, 20, 30], "height": ("x", [1, 2, 3])})
    data.to_zarr(tmp_path / "a.zarr", zarr_format=zarr_format, encoding={"v": encoding})
    assert_same(loaded(tmp_path / "a.zarr"), [0, 1.5, NAN])


def test_zarrs_own_fill_value_is_data(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=np.arange(3), zarr_format=2)
    assert_same(loaded(tmp_path / "a.zarr"), [0, 1, 2], int)


@pytest.mark.parametrize("kind", NETCDF)
def test_netcdf_cells_that_were_never_written_are_no_numbers(tmp_path, kind):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=kind) as file:
        file.createDimension("x", 3)
        file.createVariable("count", "i4", ("x",))[0] = 1
        file.createVariable("real", "f8", ("x",))[:2] = [1, 2]
    assert_same(loaded(path, "real"), [1, 2, NAN])
    with pytest.raises(InputError, match="never written"):
        loaded(path, "count")
    with pytest.raises(InputError, match=r"dimension|no dataset"):
        loaded(path, "x")
    os.truncate(path, path.stat().st_size - 8)
    with pytest.raises(InputError, match="cut short"):
        loaded(path, "real")


def test_matlab_7_3_and_octave(tmp_path):
    def add(name, data, kind, **attributes):
        file.create_dataset(name, data=data).attrs.update(MATLAB_class=np.bytes_(kind), **attributes)

    with h5py.File(path := tmp_path / "a.mat", "w", userblock_size=512) as file:
        add("a", MATRIX.T, "double")
        add("e", np.uint64([0, 10]), "single", MATLAB_empty=1)
        add("yes", np.uint8([[1, 0]]), "logical")
        add("z", np.rec.fromarrays([MATRIX.T, -MATRIX.T], names="real,imag"), "double")
        add("word", np.uint16([[104], [105]]), "char")
        file.create_group("sparse").attrs["MATLAB_sparse"] = 3
        file["sparse/data"] = [1.0]
        file["octave/value"] = MATRIX.T
        file["octave"].attrs["OCTAVE_NEW_FORMAT"] = 1
    assert_same(loaded(path, "a", [2, 2]), MATRIX)
    assert_same(loaded(path, "octave/value"), MATRIX)
    assert_same(loaded(path, "e"), np.empty((0, 10)), "f4")
    assert_same(loaded(path, "yes"), [[True], [False]], bool)
    assert_same(loaded(path, "z", [3, 1]), MATRIX * (1 - 1j), complex)
    for name, words in {"word": "MATLAB char", "sparse": "sparse", "sparse/data": "sparse"}.items():
        with pytest.raises(InputError, match=words):
            loaded(path, name)


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}])
def test_older_matlab_files(tmp_path, options):
    arrays = {"a": MATRIX, "z": MATRIX * 1j, "word": "hi", "s": scipy.sparse.csc_array(MATRIX)}
    scipy.io.savemat(path := tmp_path / "a.mat", arrays, **options)
    assert_same(loaded(path, "a", [2, 2]), MATRIX)
    assert_same(loaded(path, "z"), MATRIX * 1j, complex)
    for name, words in {"word": "MATLAB char", "s": "sparse matrix", None: "give `dataset`"}.items():
        with pytest.raises(InputError, match=words):
            loaded(path, name)
    os.truncate(path, 150 if options != {"format": "4"} else 40)
    with pytest.raises(InputError, match="cut short"):
        loaded(path, "a")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", a=MATRIX.T.astype(">f4"), n=7, objects=np.array([{}]))
    assert_same(loaded(tmp_path / "a.npz", "a", [1, 2]), MATRIX.T, "f4")
    assert_same(loaded(tmp_path / "a.npz", "n"), 7, int)
    with pytest.raises(InputError, match="not numbers"):
        loaded(tmp_path / "a.npz", "objects")


@pytest.mark.parametrize("names", ["re,im", "Re,Im", "imag,real"])
def test_complex_pairs(tmp_path, names):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["z"] = np.rec.fromarrays([MATRIX, 2 * MATRIX], names=names)
    assert_same(loaded(tmp_path / "a.h5"), MATRIX * (2 + 1j if names == "imag,real" else 1 + 2j), complex)


def write_source(path, values):
    if path.suffix == ".bin":
        np.float64(values).tofile(path)
    else:
        with h5py.File(path, "w") as file:
            file["x"] = np.float64(values)


def write_virtual(path, source):
    layout = h5py.VirtualLayout((3,), float)
    layout[:] = h5py.VirtualSource(source, "x", (3,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)


def write_pointer(folder, kind):
    """Writes top.h5, and returns the file that is to hold its values."""
    if kind in ("virtual", "nested"):
        write_virtual(folder / "top.h5", "data.h5" if kind == "virtual" else "middle.h5")
        write_virtual(folder / "middle.h5", str(folder / "data.h5"))
        return folder / "data.h5"
    with h5py.File(folder / "top.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink("data.h5", "/x")
            return folder / "data.h5"
        file.create_dataset("x", (3,), float, external=[("data.bin", 0, h5py.h5f.UNLIMITED)])
        return folder / "data.bin"


@pytest.mark.parametrize("kind", ["virtual", "nested", "link", "storage"])
def test_a_file_that_points_at_another_follows_it(tmp_path, client, kind):
    source, description = write_pointer(tmp_path, kind), flow(tmp_path / "top.h5")
    with pytest.raises(WorkflowError, match=source.name):
        check_workflow(description)
    for values in ([1, 2, 3], [4, 5, 6]):
        write_source(source, values)
        assert_same(run_workflow(description, out=tmp_path / "out", client=client).value("x"), values)
    assert plan_workflow(description, out=tmp_path / "out").steps()[0].to_run == 0
    if kind != "link":
        write_source(source, [1, 2])
        with pytest.raises(WorkflowError, match=r"does not fit|has only 16"):
            check_workflow(description)


def test_threads_read_external_storage_at_once(tmp_path):
    write_source(write_pointer(tmp_path, "storage"), [1, 2, 3])
    with ThreadPoolExecutor(4) as pool:
        assert_same(np.array(list(pool.map(loaded, [tmp_path / "top.h5"] * 40))), [[1, 2, 3]] * 40)


def test_numbered_sources_of_a_virtual_dataset_count(tmp_path):
    space, properties = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (2,), (2,))
    properties.set_virtual(space, b"part%b.h5", b"x", h5py.h5s.create_simple((2,)))
    with h5py.File(tmp_path / "top.h5", "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_DOUBLE, space, dcpl=properties)
    for number in range(2):
        write_source(tmp_path / f"part{number}.h5", [number, 9])
    assert_same(loaded(tmp_path / "top.h5"), [0, 9, 1, 9])
    assert {path.name for path in plan_workflow(flow(tmp_path / "top.h5")).graph.inputs} >= {"part0.h5", "part1.h5"}


def test_only_decoded_arrays_have_more_in_their_keys(tmp_path):
    np.save(tmp_path / "plain.npy", MATRIX)
    write_with_attributes(tmp_path / "plain.h5", "hdf5", MATRIX[0], {"units": "m", "_FillValue": NAN})
    write_with_attributes(tmp_path / "packed.h5", "hdf5", MATRIX[0], {"scale_factor": 2.0})
    for name in ("plain.npy", "plain.h5", "packed.h5"):
        graph = plan_workflow(flow(tmp_path / name)).graph
        content = graph.recipe(graph.nodes["x"][0]).content
        assert content["version"] == 1 and len(content["files"]) == 1
        assert list(content["arguments"]) == ["path", "dataset", "shape", "dtype", "order"]
        assert bool(content["code"]) == (name == "packed.h5")


def test_outputs_and_whole_files_load_on_a_cluster(tmp_path, client):
    np.savetxt(tmp_path / "long.csv", table := np.arange(30000.0).reshape(-1, 3), delimiter=",")
    first = flow(tmp_path / "long.csv", blocks=[2, 2]) | {"outputs": {"x.h5": "$x", "x.zarr": "$x"}}
    run_workflow(first, out=tmp_path / "out", client=client)
    for name in first["outputs"]:
        assert_same(loaded(tmp_path / "out" / name), table)


def test_checking_imports_neither_dask_nor_xarray(tmp_path):
    for kind in ("hdf5", "zarr", *NETCDF):
        write_with_attributes(tmp_path / f"{kind}.in", kind, np.int16([1]), {"scale_factor": 2.0})
    np.savetxt(tmp_path / "text.in", MATRIX)
    scipy.io.savemat(tmp_path / "mat.in", {"a": MATRIX})
    steps = {path.stem: {"op": "array.load", "path": str(path)} for path in tmp_path.glob("*.in")}
    code = f"""if True:
        import sys
        from hpcflow.workflow import plan_workflow
        assert len(plan_workflow({{"steps": {steps}}}).steps()) == 8
        assert not {{"dask", "xarray", "llvmlite"}} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n30,4e-1\n",
        "\ufeffa,b\r\n1.5,-2\r\n\r\n30,0.4",
        "Run 7 of 2024\n\ntime (s),x\ns,m\n1.5, -2\n30, 0.4\n,\n,\n",
        "a;b;\n1,5;-2;\n30;0,4;\n",
        '"a","b"\n"1,5","-2"\n"30","0,4"\n',
        "# a b\n  1.5D0\t-2 # first\n 3.0d+01   .4\n",
        "a b\tc\n1.5\t\N{MINUS SIGN}2\n30\t0.4\n",
        ",a,b\nfirst,1.5,-2\nsecond,30,0.4\n",
        "1.5,-2\r30,0.4\r",
    ],
)
def test_text_tables(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8", newline="")
    assert_same(loaded(tmp_path / "a.csv"), [[1.5, -2], [30, 0.4]])


def test_columns_gaps_and_complex_numbers_in_text(tmp_path):
    (path := tmp_path / "a.csv").write_text('x,name,y\n1,"a, b",\n#N/A,c,2\n,,\n3,d,NA\n')
    assert_same(loaded(path, "x"), [1, NAN, NAN, 3])
    assert_same(loaded(path, "y"), [NAN, 2, NAN, NAN])
    np.savetxt(path, MATRIX * (1 - 0.1j))
    assert_same(loaded(path), MATRIX * (1 - 0.1j), complex)
    np.savetxt(path, MATRIX / 7, header="u v")
    assert_same(loaded(path, "v"), MATRIX[:, 1] / 7)
    for text in ("Na\n1\nNA\n", "K,Na\n5,1\n6,NA\n"):
        path.write_text(text)
        assert_same(loaded(path, "Na"), [1, NAN])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,2\n3\n5,6\n", "line 2 .* has 1 cells, but line 1 has 2"),
        ("a,b\n1,2.O\n3,4\n", "line 2 .* '2.O' in column 2"),
        ("1.O\n2\n", "line 1 .* '1.O'"),
        ("a,b\nx,1\n", "choose one column with `dataset`"),
        ("1,234;2\n5,678;3\n", "decimals or thousands"),
        ("1\xa0500\t2\n3\xa0000\t4\n", "line 1 .* column 1"),
        ("1,5;2\n1.234;3\n", "line 2 .* decimal comma"),
        ("x\n1,5\n2,25\n", "one number or two"),
        ("0,1\n0.5,0.25\n", "numbers of the columns"),
        ("0\n1.5\n2.0\n", "numbers of the columns"),
        ("NODATA_value -9999\n1 2 3\n", "line [12]"),
        ("%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 5\n", "Matrix Market"),
        ("", "no table of numbers"),
    ],
)
def test_text_that_is_broken_or_ambiguous_is_refused(tmp_path, text, words):
    (tmp_path / "a.txt").write_text(text, "utf-8")
    with pytest.raises(InputError, match=words):
        loaded(tmp_path / "a.txt")


@pytest.mark.parametrize("text", ["0\n0.5\n1\n", "0.0\n0.5\n1.0\n", "t\n0\n0.5\n1.0\n", "# t\n0\n0.5\n1.0\n"])
def test_a_column_may_start_with_a_zero_that_pandas_would_not_write(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert_same(loaded(tmp_path / "a.csv"), [0, 0.5, 1])


def test_the_shared_samples(shared):
    assert_same(loaded(shared / "faults/packed.nc"), [1500, 2500, 4500, NAN])
    assert_same(loaded(shared / "faults/matlab.mat", "a"), MATRIX)
    assert loaded(shared / "faults/matlab.mat", "e").shape == (0, 10)
