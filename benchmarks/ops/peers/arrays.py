"""Arrays, stencils, contractions and users' own code."""

import numpy as np

from benchmarks.ops.own_code import top_eigenvalue


def load(path):
    import h5py

    with h5py.File(path) as file:
        return file["values"][...]


def random(shape, seed):
    return np.random.Generator(np.random.Philox(seed)).random(shape)


def reflect(array, shadow, periodic):
    return np.pad(array, shadow, "wrap" if periodic else "constant")


def reflect_lazily(array, shadow, periodic):
    from dask.array.overlap import overlap

    return overlap(array, shadow, "periodic" if periodic else 0)


def _diffuse(u):
    """One step, in place, of all but the outermost cells."""
    around = u[:-2, 1:-1, 1:-1] + u[2:, 1:-1, 1:-1]
    for neighbours in u[1:-1, :-2, 1:-1], u[1:-1, 2:, 1:-1], u[1:-1, 1:-1, :-2], u[1:-1, 1:-1, 2:]:
        around += neighbours
    around *= 0.1
    u[1:-1, 1:-1, 1:-1] *= 0.4
    u[1:-1, 1:-1, 1:-1] += around
    return u


def heat(u, steps):
    u = np.pad(u, 1)
    for _ in range(steps):
        _diffuse(u)
    return u[1:-1, 1:-1, 1:-1]


def heat_lazily(u, steps):
    for _ in range(steps):
        u = u.map_overlap(_diffuse, depth=1, boundary=0, meta=np.empty((0, 0, 0)))
    return u


def contract(a, b):
    """Of NumPy's arrays or Dask's."""
    return np.tensordot(a, b, 1).transpose(0, 2, 1, 3)


def iterate(m, b, times):
    """Of NumPy's arrays or Dask's."""
    x = b
    for _ in range(times):
        x = b + m @ x / len(b)
    return x


def smooth(x, n):
    return np.convolve(x[: n + 2], [0.25, 0.5, 0.25], "valid")


def top_eigenvalues(seed):
    return [top_eigenvalue(each) for each in seed]


def squares(k):
    from concurrent.futures import ThreadPoolExecutor
    from subprocess import check_output

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda text: check_output(["expr", text, "*", text], text=True), map(str, k)))
