"""What the steps that run users' own code call."""

import numpy as np


def top_eigenvalue(seed):
    noise = np.random.default_rng(seed).normal(size=(131, 131))
    return np.linalg.eigvalsh(noise + noise.T)[-1]


def smooth(thread, x, n, y):
    for i in thread.partition(n):
        y[i] = 0.25 * x[i] + 0.5 * x[i + 1] + 0.25 * x[i + 2]


def read_quark(path, source=None):
    from hpcflow import qcd

    return qcd.Propagator(np.load(path), (0, 0, 0, 0), source=source)


def flows(count):
    from benchmarks.ops.peers.gauge_measurements import energies
    from hpcflow import qcd

    return [qcd.Flow(time, energy, None, None, energy[:, None], None, None) for time, energy in energies(count)]


def rectangles(U):
    """The mean of all the 2 x 1 loops."""
    from hpcflow.lattice import adj, shift, trace

    def loop(mu, nu):
        two = U[mu] @ shift(U[mu], mu)
        return trace(two @ shift(U[nu], mu, 2) @ adj(U[nu] @ shift(two, nu)))

    return sum(loop(mu, nu) for mu in range(4) for nu in range(4) if mu != nu).real.mean() / 36
