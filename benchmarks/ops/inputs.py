"""The cases' inputs. Each file is written once, and every way in reads it in its own manner."""

import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
from distributed import get_client, wait

from benchmarks.ops import own_code
from benchmarks.ops.peers import chem as chem_peers
from benchmarks.ops.peers import gauge_measurements, links, quarks
from hpcflow import chem, qcd
from hpcflow.field import Distribution, Field

REPULSION = 1.3


@dataclass(frozen=True)
class Input:
    """The entry that gives it in a `section` of a workflow, and the functions that do for hpcflow and for a peer."""

    entry: dict
    for_hpcflow: Callable[[], object]
    for_peer: Callable[[], object]
    section: str = "steps"


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def new_path(suffix: str = "") -> Path:
    return Path(_scratch().name, uuid.uuid4().hex + suffix)


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape)


def _complex_noise(*shape: int) -> np.ndarray:
    return _noise(*shape, 2).view(complex)[..., 0] - (0.5 + 0.5j)


def _block(path: Path, region: tuple[slice, ...]) -> np.ndarray:
    return np.load(path, "r")[region].copy()


def _on_workers(path: Path, axes: int) -> Field:
    """Cut along the first of its `axes`, with a block on each worker."""
    client, whole = get_client(), np.load(path, "r")
    workers = list(client.nthreads())
    cut = Distribution.even(whole.shape[:axes], [len(workers), *[1] * (axes - 1)])
    blocks = [client.submit(_block, path, cut.region(k), workers=[at], pure=False) for k, at in enumerate(workers)]
    wait(blocks)
    return Field(cut, tuple(blocks), whole.dtype, whole.shape[axes:])


def _saved(values: np.ndarray, axes: int | None = None) -> Input:
    """Python callers have it as a field with some `axes`, or else as a NumPy array."""
    np.save(path := new_path(".npy"), values)
    read = partial(np.load, path)
    return Input({"op": "array.load", "path": str(path)}, partial(_on_workers, path, axes) if axes else read, read)


def field(*shape: int) -> Input:
    return _saved(_noise(*shape), len(shape))


def array(*shape: int) -> Input:
    return _saved(_noise(*shape))


def hdf5_file(shape: tuple[int, ...]) -> str:
    with h5py.File(path := new_path(".h5"), "w") as file:
        file["values"] = _noise(*shape)
    return str(path)


def axis(points: int) -> Input:
    values = partial(range, 1, points + 1)
    return Input({"range": [1, points + 1]}, values, values, "sweep")


def correlators(samples: int, channels: int) -> Input:
    return _saved(np.cosh(0.43 * (np.arange(46) - 23)) * (0.97 + 0.06 * _noise(samples, channels, 46)))


@cache
def correlator_matrices(samples: int, operators: int) -> Input:
    """As many states as operators, each of which overlaps most with its own."""
    states = np.exp(-np.outer(0.3 + 0.1 * np.arange(operators), np.arange(12)))
    overlaps = np.eye(operators) + 0.2
    matrices = np.einsum("in,jn,nt->ijt", overlaps, overlaps, states)
    return _saved(matrices * (0.9995 + 0.001 * _noise(samples, operators, operators, 12)))


@cache
def gauge_file(dims: tuple[int, ...]) -> str:
    """Rough links around the identity."""
    a, b = np.moveaxis(np.eye(2, 3) + _complex_noise(*dims[::-1], 4, 2, 3), -2, 0)
    a /= np.linalg.norm(a, axis=-1, keepdims=True)
    b -= a * np.vecdot(a, b)[..., None]
    b /= np.linalg.norm(b, axis=-1, keepdims=True)
    qcd.save(qcd.Gauge(np.stack([a, b, np.cross(a, b).conj()], -2)), path := new_path(".ildg"))
    return str(path)


def gauge(dims: tuple[int, ...]) -> Input:
    path = gauge_file(dims)
    return Input({"op": "qcd.load", "path": path}, partial(qcd.load, path), partial(links.load, path))


def flows(count: int) -> Input:
    entry = {"op": "python", "call": f"{own_code.__file__}:flows", "with": {"count": count}}
    return Input(entry, partial(own_code.flows, count), partial(gauge_measurements.energies, count))


def point_source(dims: tuple[int, ...]) -> Input:
    """In a workflow, on the step `gauge`."""
    outline = np.empty((*dims[::-1], 0))
    entry = {"op": "qcd.source", "gauge": "$gauge"}
    return Input(entry, lambda: qcd.source(qcd.generate(dims)), partial(quarks.source, outline))


@cache
def quark(dims: tuple[int, ...]) -> Input:
    """A workflow has a `python` step read it from the file that the peer reads."""
    saved = _saved(_complex_noise(*dims[::-1], 4, 4, 3, 3), 4)
    entry = {"op": "python", "call": f"{own_code.__file__}:read_quark", "with": {"path": {"file": saved.entry["path"]}}}
    return replace(saved, entry=entry, for_hpcflow=lambda: qcd.Propagator(saved.for_hpcflow(), (0, 0, 0, 0)))


def quark_file(dims: tuple[int, ...]) -> str:
    values = _complex_noise(*dims[::-1], 4, 4, 3, 3)
    qcd.save_propagator(qcd.Propagator(values, (0, 0, 0, 0)), path := new_path(".h5"))
    return str(path)


@cache
def backward_quark(dims: tuple[int, ...]) -> Input:
    """Other numbers than those of `quark`, as if they were solved from a sequential source."""
    saved = _saved(_complex_noise(*dims[::-1], 16, 9).reshape(*dims[::-1], 4, 4, 3, 3), 4)
    entry = quark(dims).entry | {"with": {"path": {"file": saved.entry["path"]}, "source": "sequential"}}
    return Input(entry, lambda: qcd.Propagator(saved.for_hpcflow(), (0, 0, 0, 0), source="sequential"), saved.for_peer)


def hubbard(sites: int, for_peer: Callable[[int, float], object]) -> Input:
    entry = {"op": "chem.hubbard", "sites": sites, "u": REPULSION}
    return Input(entry, partial(chem.hubbard, sites, REPULSION), partial(for_peer, sites, REPULSION))


def fcidump_file(sites: int) -> str:
    """A Hubbard chain in its Hartree-Fock orbitals, with every integral listed."""
    energies, orbitals = np.linalg.eigh(chem_peers.chain(sites))
    p, q = np.tril_indices(sites)
    densities, names = orbitals[:, p] * orbitals[:, q], [f"{i + 1} {j + 1}" for i, j in zip(p, q, strict=True)]
    with (path := new_path(".fcidump")).open("w") as file:
        file.write(f"&FCI NORB={sites}, NELEC={sites}, MS2=0 &END\n")
        for k, row in enumerate((REPULSION * densities.T @ densities).tolist()):
            file.writelines(f"{row[m]:.15e} {names[k]} {names[m]}\n" for m in range(k + 1))
        file.writelines(f"{energy:.15e} {k} {k} 0 0\n" for k, energy in enumerate(energies, 1))
        file.write("0.0 0 0 0 0\n")
    return str(path)
