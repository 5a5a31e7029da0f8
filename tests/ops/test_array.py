import h5py
import numpy as np
import pytest
import zarr

from hpcflow.errors import InputError
from hpcflow.ops.array_files.jobs import load, random
from hpcflow.program.driver.in_process import run_inline

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def result(job):
    return np.asarray(run_inline(job))


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "complex64"])
@pytest.mark.parametrize("distribution", ["uniform", "normal"])
def test_random_numbers_do_not_depend_on_the_split(dtype, distribution):
    whole = result(random.job([5, 7, 3], 1, dtype, distribution))
    for blocks in ([2, 1, 1], [1, 3, 1], [2, 2, 2], [7, 1, 3]):
        assert np.array_equal(result(random.job([5, 7, 3], 1, dtype, distribution, blocks)), whole)
    assert whole.dtype == dtype and not np.any(whole == result(random.job([5, 7, 3], 2, dtype, distribution)))


def test_random_numbers_have_their_distributions():
    assert np.array_equal(
        result(random.job([300, 300], 5)), np.random.Generator(np.random.Philox(5)).random((300, 300))
    )
    normal = result(random.job([100_000], 5, distribution="normal"))
    assert abs(normal.mean()) < 0.01 and abs(normal.var() - 1) < 0.02 and abs(np.mean(normal**4) - 3) < 0.1
    assert result(random.job([], 5)).shape == () and result(random.job([0, 2], 5)).shape == (0, 2)


@pytest.fixture
def files(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES))
    (tmp_path / "a.bin").write_bytes(VALUES.astype(">f4").tobytes("F"))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-4])
    np.save(tmp_path / "objects.npy", np.array([{}]))
    zarr.create_array(tmp_path / "a.zarr", data=VALUES)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["group/values"], file["other"] = VALUES, [1]
    return tmp_path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.npy", {}),
        ("a.zarr", {}),
        ("a.h5", {"dataset": "/group/values"}),
        ("a.bin", {"shape": [2, 3, 4], "dtype": ">f4", "order": "F"}),
    ],
)
def test_each_format_loads_by_blocks(files, name, options):
    loaded = result(load.job([1, 2, 5], path=files / name, **options))
    assert loaded.dtype == np.float32 and np.array_equal(loaded, VALUES)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("cut.npy", {}, "cut short"),
        ("objects.npy", {}, "cannot read"),
        ("a.npy", {"shape": [4, 3, 2]}, "has the shape"),
        ("a.npy", {"dtype": "f4"}, "remove `dtype`"),
        ("a.h5", {}, "give `dataset`"),
        ("a.h5", {"dataset": "group/value"}, "did you mean 'group/values'"),
        ("a.bin", {}, "give its `shape` and `dtype`"),
        ("a.bin", {"shape": [2, 3], "dtype": "f4"}, "has 96 bytes"),
    ],
)
def test_bad_files(files, name, options, words):
    with pytest.raises(InputError, match=words):
        result(load.job(path=files / name, **options))
