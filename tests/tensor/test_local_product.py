"""Each way to do a device's share of a product, on each back end."""

import numpy as np
import pytest

import hpcflow
from hpcflow import tensor
from hpcflow.errors import InputError
from hpcflow.kernel import functions, to_host
from hpcflow.tensor.contraction_path import steps_of
from hpcflow.tensor.local import blas, block_product, kernel_launch
from hpcflow.tensor.semiring import semiring_of
from tests.tensor.specs import assert_same, random_array

RNG = np.random.default_rng(2)
SIZES = {"a": 13, "b": 9, "c": 21, "d": 14, "i": 8, "j": 5, "z": 3, "m": 203, "n": 70, "k": 301}
SPECS = [
    "mk,kn->mn",
    "km,nk->nm",
    "abcd,cdij->abij",
    "acid,cbdj->abij",
    "dcba,jcid->iajb",
    "zmk,zkn->zmn",
    "acz,czd->adz",
    "mk,k->m",
    "acbd,cd->ab",
    "aacd,cdn->na",
    "mk,km->",
    "mk,n->mnk",
    "abcd->db",
]
BOTTLENECK = tensor.Semiring(functions.maximum, functions.minimum, -np.inf)
TWINS = {
    "min-plus": (np.minimum, np.add),
    "max-plus": (np.maximum, np.add),
    "max-times": (np.maximum, np.multiply),
    "or-and": (np.logical_or, np.logical_and),
    BOTTLENECK: (np.maximum, np.minimum),
}


def operands_of(spec, dtype="float64"):
    return [random_array(RNG, [SIZES[i] for i in term], dtype) for term in spec.split("->")[0].split(",")]


def on(device, spec, *operands, semiring="plus-times", alpha=None, add_to=None):
    """Every array is a window of a larger one, as a panel is."""

    def window(array):
        return (
            device.asarray(np.pad(array, [(0, 0)] * (array.ndim - 1) + [(1, 2)]))[..., 1:-2]
            if array.ndim
            else device.asarray(array)
        )

    (step,) = steps_of(spec, tuple((x.shape, x.dtype) for x in operands), semiring_of(semiring), alpha)
    out = window(np.ones(step.product.shape, step.product.dtype) if add_to is None else add_to)
    step.product.apply(device, out, [window(operands[k]) for k in step.operands], add_to is None)
    return to_host(out)


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128", "int64"])
def test_sums_of_products(device, dtype):
    for spec in SPECS if dtype != "int64" else SPECS[:4]:
        operands = operands_of(spec, dtype)
        expected = np.asarray(np.einsum(spec, *operands, optimize=True))
        assert_same(on(device, spec, *operands), expected)
        assert_same(on(device, spec, *operands, alpha=2, add_to=expected.copy()), 3 * expected)


def test_tiles_smaller_than_the_operands(device, monkeypatch):
    monkeypatch.setattr(kernel_launch, "LONGEST_TABLE", 40)
    monkeypatch.setitem(blas.TILE_ELEMENTS, device.kind, 900)
    monkeypatch.setitem(block_product._STREAM_ELEMENTS, device.kind, 5000)
    for spec in SPECS[2:11]:
        for dtype in ("float64", "complex128"):
            operands = operands_of(spec, dtype)
            assert_same(on(device, spec, *operands), np.einsum(spec, *operands, optimize=True))


@pytest.mark.parametrize("semiring", TWINS, ids=lambda ring: getattr(ring, "name", ring))
def test_semirings(device, semiring):
    add, multiply = TWINS[semiring]
    a, b = RNG.normal(size=(70, 9, 35)), RNG.normal(size=(35, 9, 41))
    if semiring == "or-and":
        a, b = a > 1.7, (b > 1.7) * 0.5
    terms = multiply(a[..., None], b.transpose(1, 0, 2))
    expected = add.reduce(terms, axis=(1, 2))
    assert_same(on(device, "ixk,kxj->ij", a, b, semiring=semiring), expected)
    assert_same(on(device, "ixk,kx->i", a, b[..., 0], semiring=semiring), expected[:, 0])
    start = expected.T[::-1].copy()
    assert_same(on(device, "ixk,kxj->ji", a, b, semiring=semiring, add_to=start.copy()), add(start, expected.T))


def test_an_own_product_need_not_commute():
    a, b = RNG.normal(size=(2, 40, 40))
    ring, expected = {"add": "max(a, b)", "multiply": "a - 2 * b", "zero": -np.inf}, (a[..., None] - 2 * b).max(axis=1)
    assert_same(hpcflow.contract("ik,kj->ij", a, b, semiring=ring), expected)
    assert_same(hpcflow.contract("ik,kj->ji", a, b, semiring=ring), expected.T)


def test_min_plus_keeps_nans_and_infinite_integers():
    a, b = RNG.random((2, 30, 30))
    a[3, 4], a[5, 6], b[6, 7] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same(hpcflow.contract("ik,kj->ij", a, b, semiring="min-plus"), (a[..., None] + b).min(axis=1))
    lengths, far = np.where(RNG.random((30, 30)) < 0.1, RNG.integers(1, 9, (30, 30)), np.inf), np.iinfo(np.int32).max
    whole, expected = (
        np.minimum(lengths, far).astype(np.int32),
        np.minimum((lengths[..., None] + lengths).min(axis=1), far),
    )
    assert_same(hpcflow.contract("ik,kj->ij", whole, whole, semiring="min-plus"), expected.astype(np.int32))


@pytest.mark.parametrize(
    ("semiring", "dtype", "far"),
    [("min-plus", "int32", 2 * 10**9), ("min-plus", "uint8", 200), ("max-plus", "int8", -100)],
)
def test_a_path_does_not_wrap_around(semiring, dtype, far):
    lengths = np.array([[0, far], [far, 0]], dtype)
    with pytest.raises(InputError, match=f"could reach {2 * far}"):
        hpcflow.contract("ik,kj->ij", lengths, lengths, semiring=semiring)
    assert (hpcflow.contract("ik,kj->ij", lengths, lengths, semiring=semiring, dtype="int64") == lengths).all()


def test_max_times_does_not_regroup_negative_numbers():
    a = RNG.random((5, 5))
    expected = (a[:, :, None, None] * a[:, :, None] * a).max(axis=(1, 2))
    np.testing.assert_allclose(hpcflow.contract("ij,jk,kl->il", a, a, a, semiring="max-times"), expected)
    with pytest.raises(InputError, match="negative"):
        hpcflow.contract("ij,jk,kl->il", a, a - 0.5, a, semiring="max-times")


@pytest.mark.gpu
def test_cupy_arrays_stay_on_the_gpu():
    import cupy
    import dask.array as da

    a, b = operands_of("acid,cbdj->abij")
    found = hpcflow.contract("acid,cbdj->abij", cupy.asarray(a), b)
    assert isinstance(found, cupy.ndarray)
    assert_same(found.get(), np.einsum("acid,cbdj->abij", a, b))
    lazy = hpcflow.contract("acid,cbdj->abij", *(da.from_array(cupy.asarray(x), 5, asarray=False) for x in (a, b)))
    assert_same(lazy.compute(scheduler="sync").get(), found.get())
