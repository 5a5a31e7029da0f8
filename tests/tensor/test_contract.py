"""The interface: what goes in, what comes out, what is refused, and cases that other tools got wrong."""

import threading
import weakref

import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from threadpoolctl import threadpool_limits

from hpcflow import contract, tensor
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.tensor.execution import output_arrays
from tests.tensor.specs import assert_same, random_array

RNG = np.random.default_rng(4)
KINDS = {
    "numpy": np.asarray,
    "dask": lambda x: da.from_array(np.asarray(x), 2),
    "field": lambda x: Field.from_numpy(x, Distribution.even(np.shape(x), [2] * np.ndim(x))),
    "zarr": lambda x: zarr.array(np.asarray(x), chunks=(2,) * np.ndim(x)),
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def test_booleans_stay_booleans(kind):
    """dask 11985."""
    true = np.ones((2, 2), bool)
    assert_same(contract("ij,jk->ik", kind(true), kind(true)), true)


@pytest.mark.parametrize("factors", [{"beta": 1}, {"alpha": 1}, {"beta": 1.0}])
def test_a_factor_of_one_counts_in_the_type_like_any_other(kind, factors):
    eye = np.eye(2, dtype=bool)
    expected = factors.get("alpha", True) * (eye @ eye) + factors.get("beta", True) * eye
    assert_same(contract("ij,jk->ik", kind(eye), kind(eye), into=kind(eye), **factors), expected)


@pytest.mark.parametrize("make", [np.asarray, da.from_array, Field.from_numpy])
def test_an_empty_sum_is_zero_whatever_multiplies_it(make):
    empty, spoilt = make(np.ones((2, 0))), make(np.array([np.nan, np.inf]))
    assert_same(contract("ij,k->ik", empty, spoilt), np.zeros((2, 2)))
    assert_same(contract("ij,lj,k->k", empty, empty, spoilt, into=make(np.ones(2))), np.ones(2))
    assert_same(contract("ij,k->k", empty, make(np.full(2, -np.inf)), semiring="min-plus"), np.full(2, np.inf))


def test_a_misspelt_option_of_a_plan_is_named():
    with pytest.raises(InputError, match="did you mean 'alpha'"):
        tensor.plan("i", (2,), alpah=2)


def test_mismatched_lengths_are_named_while_planning(kind):
    """dask 8948."""
    with pytest.raises(InputError, match="index j has length 2 in operand 1, but 3 in operand 2"):
        contract("ij,jk->ik", kind(np.ones((2, 2))), kind(np.ones((3, 2))))


def test_a_contraction_to_a_scalar(kind):
    """dask 5472."""
    x = kind(np.arange(6).reshape(2, 3))
    assert_same(contract("ij,ij->", x, x), np.int64(55))


def test_one_array_as_both_operands(kind):
    """dask 8131."""
    x = kind([[1, 0], [0, 1], [2, 3]])
    assert_same(contract("xj,yj->xy", x, x), np.array([[1, 0, 2], [0, 1, 3], [2, 3, 13]]))


def test_shared_indices_that_are_not_summed(kind):
    """ctf 47."""
    a, b, c = np.zeros((2, 2, 2)), np.zeros((2, 2, 2)), np.zeros((2, 2, 2, 2))
    a[0, 1, 1], b[1, 1, 0], c[0, 1, 1, 0] = 2, 5, 10
    assert_same(contract("ijk,jkl->ijkl", kind(a), kind(b)), c)


def test_broadcasting_costs_no_flops():
    """opt_einsum 220."""
    operands = [random_array(RNG, shape, "float64") for shape in [(4, 4, 4), (100, 4), (1, 4)]]
    assert_same(contract("ijk,bj,bk->bi", *operands), np.einsum("ijk,bj,bk->bi", *operands))
    assert tensor.plan("ijk,bj,bk->bi", *operands).flops == tensor.plan("ijk,bj,k->bi", (4, 4, 4), (100, 4), (4,)).flops


def test_peak_memory_does_not_grow_with_the_number_of_blocks():
    """dask 10053."""

    def most_alive(blocks):
        alive, peak, lock = set(), [0], threading.Lock()

        def make(block_id=None):
            chunk = np.ones((32_000, 16))
            with lock:
                alive.add(block_id)
                peak[0] = max(peak[0], len(alive))
            weakref.finalize(chunk, alive.discard, block_id)
            return chunk

        x = da.map_blocks(make, chunks=((32_000,) * blocks, (16,)), meta=np.empty((0, 0)))
        assert_same(contract("ai,aj->ij", x, x).compute(scheduler="sync"), np.full((16, 16), 32_000.0 * blocks))
        return peak[0]

    with threadpool_limits(1):
        assert most_alive(64) <= most_alive(16) <= 8


def test_alpha_and_beta(kind):
    a, c = RNG.integers(9, size=(2, 3, 3))
    assert_same(contract("ik,kj", kind(a), kind(a), alpha=0.5, beta=1j, into=kind(c)), 0.5 * a @ a + 1j * c)
    assert_same(contract("ik,kj", kind(a), kind(a), into=kind(c)), a @ a + c)
    assert_same(contract("ik,kj", kind(a), kind(a), beta=0, into=kind(c * np.nan)), 1.0 * a @ a)
    found = contract("ik,kj", kind(a), kind(a), semiring="min-plus", alpha=1, beta=2, into=kind(c))
    assert_same(found, np.minimum((a[..., None] + a).min(axis=1) + 1, c + 2))


def test_each_kind_of_operand_gives_its_kind_of_result():
    x = np.eye(3)
    found = {name: type(contract("ik,kj", make(x), x)) for name, make in KINDS.items()}
    assert found == {"numpy": np.ndarray, "dask": da.Array, "field": Field, "zarr": np.ndarray}
    assert_same(contract("ij,jk,kl,lm", *(make(2 * x) for make in KINDS.values())), 16 * x)
    assert type(contract("ii", x)) is np.float64


def test_the_rest_of_einsums_interface():
    a = random_array(RNG, (20, 20), "int8")
    assert_same(contract(a, [0, 1], a, [1, 2], [2, 0]), (a @ a).T)
    assert_same(contract(" αk , kβ -> βα", a.tolist(), a), (a.astype(int) @ a).T)  # noqa: RUF001
    assert_same(contract("ik,kj", 40 * a, 40 * a, dtype="int32"), (40 * a).astype("int32") @ (40 * a))
    assert_same(contract("ij,jk,kl", a, a, a, optimize=["einsum_path", (1, 2), (0, 1)]), a @ a @ a)
    assert_same(contract("ik,kj", a[::-1].astype(">f8"), np.broadcast_to(a[0], (20, 20))), 1.0 * a[::-1] @ a[[0] * 20])
    assert_same(contract("i,i", np.ones(3000, "f2"), np.ones(3000, "f2")), np.float16(3000))
    out = a.copy()
    assert contract("ik,kj", out, out, out=out) is out
    assert_same(out, a @ a)


def test_a_chain_of_eighty_sublists_gives_its_ends_in_order():
    matrices = RNG.random((80, 2, 2))
    arguments = [each for k, matrix in enumerate(matrices) for each in (matrix, [k, k + 1])]
    np.testing.assert_allclose(contract(*arguments), np.linalg.multi_dot(matrices))


def test_a_masked_array_without_masked_cells_is_taken():
    assert contract("i->", np.ma.masked_greater([1, 2], 10)) == 3


def test_a_lazy_arrays_name_follows_its_meaning():
    x = da.ones((4, 4), chunks=2)
    options = [
        {},
        {},
        {"alpha": 2},
        {"alpha": 3},
        {"semiring": "min-plus"},
        {"semiring": "max-plus"},
        {"dtype": complex},
    ]
    assert len({contract("ik,kj", x, x, **each).name for each in options}) == len(options) - 1


def test_a_lazy_array_on_worker_processes(client):
    a = random_array(RNG, (300, 200), "float64")
    x = da.from_array(a, (70, 90)).persist(scheduler=client)
    assert_same(client.compute(contract("ai,aj->ij", x + 1, x)[::2] * 2).result(), 2 * ((a + 1).T @ a)[::2])


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("ij,jk", np.eye(2)), {}, "names 2 operands, but there are 1"),
        (("ijk", np.eye(2)), {}, "operand 1 has 2 axes, but 'ijk' names 3"),
        (("i1", np.eye(2)), {}, "holds '1'"),
        (("ij->i->j", np.eye(2)), {}, "holds '-'"),
        (("i..", np.eye(2)), {}, r"holds '\.'"),
        (("...i...", np.eye(2)), {}, "more than one"),
        (("...i->i", np.eye(2)), {}, "needs a '...'"),
        (("ij->ii", np.eye(2)), {}, "index i twice"),
        (("ij->k", np.eye(2)), {}, "index k, which no operand has"),
        (("ii", np.ones((1, 3))), {}, "index i has length 1 in operand 1, but 3 in operand 1"),
        (("...,...", np.ones(2), np.ones(3)), {}, "axis -1 of '...' has length 2"),
        ((np.eye(2), np.eye(2)), {}, "expected a specification"),
        (("i", ["a", "b"]), {}, "cannot contract arrays of"),
        (("i,i", ["a"], [1]), {}, "cannot contract arrays of"),
        (("ij", [[1], [1, 2]]), {}, "no array"),
        (("i", np.ma.array([1, 2], mask=[0, 1])), {}, "mask"),
        (("i", da.ma.masked_array(da.ones(2), [0, 1])), {}, "dask.array.ma.filled"),
        (("i", da.ones(4)[da.ones(4) > 0]), {}, "compute_chunk_sizes"),
        (("i", [1j]), {"semiring": "min-plus"}, "needs real operands"),
        (("i", [1]), {"semiring": "minplus"}, "did you mean 'min-plus'"),
        (("i", [1]), {"semiring": {"add": "a + c + b", "multiply": "a * b", "zero": 0}}, "unknown name 'c'"),
        (("i", [1]), {"beta": 2}, "no `into`"),
        (("i", [1]), {"into": [1, 2]}, r"shape \[2\], but the result has \[1\]"),
        (("i", [1]), {"alpha": [1, 2]}, "alpha must be a number"),
        (("i", [1.5]), {"dtype": int}, "cannot hold"),
        (("i", [1.5]), {"out": np.ones(1, int)}, "`out` is"),
        (("i", [1.5]), {"out": np.broadcast_to(0.0, 1)}, "read-only"),
        (("i,i,i", [1], [1], [1]), {"optimize": "fastest"}, "neither a method"),
        (("i,i,i", [1], [1], [1]), {"optimize": [1, 2]}, "nor a path"),
        (("i", [1]), {"dtype": "foo"}, "a NumPy type"),
        (("i", [1]), {"semiring": {"add": 3, "multiply": "a * b", "zero": 0}}, "formulas or functions"),
    ],
)
def test_refusals(arguments, options, message):
    with pytest.raises(InputError, match=message):
        contract(*arguments, **options)


def test_a_file_that_is_read_lazily_is_not_overwritten(tmp_path):
    square = zarr.create_array(tmp_path / "a.zarr", data=RNG.random((8, 8)), chunks=(2, 2))
    with pytest.raises(InputError, match="also an operand"):
        contract("ij->ji", 2 * da.from_zarr(tmp_path / "a.zarr"), out=square)


def test_workers_read_files_and_the_result_is_written_in_slabs(client, tmp_path, monkeypatch):
    monkeypatch.setattr(output_arrays, "_LARGEST_SLAB", 200_000)
    a, b, c = (random_array(RNG, shape, "float64") for shape in [(300, 500), (500, 260), (300, 260)])
    left = zarr.create_array(tmp_path / "a.zarr", data=a, chunks=(64, 128))
    with h5py.File(tmp_path / "b.h5", "w") as file:
        right, out = file.create_dataset("b", data=b, dtype=">f8"), file.create_dataset("c", data=c, chunks=(50, 50))
        assert_same(contract("ik,kj->ij", left, right), a @ b)
        assert_same(client.compute(contract("ik,kj->ij", da.from_array(a, 200), right)).result(), a @ b)
        assert contract("ik,kj->ij", left, right, beta=2, into=out, out=out) is out
        assert_same(out, a @ b + 2 * c)
        assert_same(contract("ik,kj->ij", da.from_array(a, 200), right, out=out), a @ b)
    square = zarr.create_array(tmp_path / "c.zarr", data=a[:, :300])
    with pytest.raises(InputError, match="also an operand"):
        contract("ij->ji", square, out=zarr.open(tmp_path / "c.zarr"))


def test_a_semiring_that_divides_integers_gives_reals():
    ratio = {"add": "max(a, b)", "multiply": "a / b", "zero": -np.inf}
    assert contract("ik,kj->ij", np.array([[1, 3]]), np.array([[4], [2]]), semiring=ratio).tolist() == [[1.5]]


def test_out_may_be_an_operand_in_memory_while_slabs_are_written(monkeypatch):
    monkeypatch.setattr(output_arrays, "_LARGEST_SLAB", 64)
    a, b = RNG.integers(9, size=(2, 6, 6))
    expected = a @ b + b.T
    assert_same(contract("ik,kj->ij", zarr.array(a, chunks=(2, 2)), b, into=b.T, out=b), expected)


def test_a_file_that_into_reads_lazily_is_not_overwritten(tmp_path):
    square = zarr.create_array(tmp_path / "a.zarr", data=RNG.random((4, 4)), chunks=(2, 2))
    with pytest.raises(InputError, match="overwritten while it is read"):
        contract("ij->ij", np.ones((4, 4)), into=da.from_zarr(square).T, out=square)
