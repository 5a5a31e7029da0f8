"""The flow, loops, HYP smearing and gauge fixing, on links that are turned as in links.py."""

from functools import cache, reduce
from itertools import combinations

import numpy as np

from benchmarks.ops.peers.links import IDENTITY, ahead, dagger, plain, staples, su2, times, turned


def _in_algebra(m):
    x = (m - dagger(m)) / 2
    return x - np.trace(x) / 3 * IDENTITY


def _energy(u):
    total = 0
    for mu, nu in combinations(range(4), 2):
        a, b = u[mu], u[nu]
        right = times(times(a, ahead(b, mu)), dagger(times(b, ahead(a, nu))))
        right = right + ahead(times(times(dagger(b), right), b), nu, -1)
        back = ahead(times(dagger(a), b), mu, -1)
        left = times(b, dagger(times(back, ahead(ahead(a, nu), mu, -1))))
        left = left + ahead(times(times(dagger(b), left), b), nu, -1)
        total += np.linalg.norm(_in_algebra(right + left) / 4) ** 2
    return total / u[0, 0, 0].size


def flow(gauge, time, step):
    u = turned(gauge)
    energies = [_energy(u)]
    for _ in range(round(time / step)):
        x = [0] * 4
        for new, old in (1 / 4, 0), (8 / 9, -17 / 9), (3 / 4, -1):
            x = [new * step * _in_algebra(times(staples(u, mu), dagger(u[mu]))) + old * x[mu] for mu in range(4)]
            for mu in range(4):
                series = u[mu]
                for order in range(9, 0, -1):
                    series = u[mu] + times(x[mu], series) / order
                u[mu] = series
        energies.append(_energy(u))
    return np.array(energies)


def energies(count):
    """Flow times and energies, for each of some configurations."""
    slopes = np.random.default_rng(count).uniform(0.19, 0.21, count)
    return [(time := 4 * np.linspace(0, 1, 150 + k % 7) ** 1.5, x / (1 + time)) for k, x in enumerate(slopes)]


def scales(flow):
    """t0, of which the jackknife's resamples are found too."""
    from scipy.interpolate import CubicSpline

    time = flow[0][0]
    curves = np.array([time**2 * CubicSpline(*each)(time) for each in flow])
    means = [curves.mean(0), *(curves.sum(0) - curves) / (len(curves) - 1)]
    splines = [CubicSpline(time, mean) for mean in means]
    found = [[x.solve(0.3, extrapolate=False)[0] for x in (f, CubicSpline(time, time * f(time, 1)))] for f in splines]
    return found[0][0]


def wilson_loops(gauge, r, t):
    @cache
    def line(mu, length):
        return u[mu] if length == 1 else times(u[mu], ahead(line(mu, length - 1), mu))

    def loop(mu, r, t):
        return np.vdot(times(line(3, t), ahead(line(mu, r), 3, t)), times(line(mu, r), ahead(line(3, t), mu, r))).real

    u = turned(gauge)
    return np.array([[sum(loop(mu, a, b) for mu in range(3)) for b in t] for a in r]) / (9 * u[0, 0, 0].size)


def polyakov_loop(gauge):
    return np.trace(reduce(np.matmul, gauge[..., 3, :, :]), 0, -1, -2).mean() / 3


def hyp(gauge):
    @cache
    def decorated(mu, others):
        if not others:
            return u[mu]
        around, alpha = 0, (0.3, 0.6, 0.75)[len(others) - 1]
        for nu in others:
            link, side = decorated(mu, others - {nu}), decorated(nu, others - {nu})
            around += times(times(side, ahead(link, nu)), dagger(ahead(side, mu)))
            around += ahead(times(times(dagger(side), link), ahead(side, mu)), nu, -1)
        mixed = (1 - alpha) * u[mu] + alpha / (2 * len(others)) * around
        left, _, right = np.linalg.svd(np.moveaxis(mixed, (0, 1), (-2, -1)))
        unitary = left @ right
        return np.moveaxis(unitary / np.linalg.det(unitary)[..., None, None] ** (1 / 3), (-2, -1), (0, 1)).copy()

    u = turned(gauge)
    return plain([decorated(mu, frozenset(range(4)) - {mu}) for mu in range(4)])


def fix_gauge(gauge, kind, tolerance, overrelaxation):
    """The condition is tested after every ten sweeps."""

    def around():
        return sum(u[mu] + dagger(ahead(u[mu], mu, -1)) for mu in range(3 + (kind == "landau")))

    u = turned(gauge)
    odd = np.indices(u.shape[3:]).sum(0) % 2
    while np.linalg.norm(_in_algebra(around())) ** 2 / (3 * odd.size) > tolerance:
        for _, parity in np.ndindex(10, 2):
            g, k = np.broadcast_to(IDENTITY, u[0].shape).astype(complex), around()
            for rows in [0, 1], [1, 2], [2, 0]:
                w = times(g[rows], k[:, rows])
                a, b = w[0, 0] + w[1, 1].conj(), w[0, 1] - w[1, 0].conj()
                best = dagger(su2(a, b)) / np.hypot(abs(a), abs(b))
                further = (overrelaxation - 1) * best + (2 - overrelaxation) * IDENTITY[:2, :2]
                g[rows] = times(times(further / np.hypot(*abs(further[0])), best), g[rows])
            g = np.where(odd == parity, g, IDENTITY)
            u = np.array([times(times(g, u[mu]), dagger(ahead(g, mu))) for mu in range(4)])
    return plain(u)
