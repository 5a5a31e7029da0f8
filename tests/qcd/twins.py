"""The textbook formulas in plain NumPy, on whole arrays [t, z, y, x, ...]."""

from itertools import combinations, permutations

import numpy as np
from scipy.linalg import expm

from hpcflow.field import Distribution, Field
from hpcflow.qcd import Gauge, Propagator
from hpcflow.qcd.gamma import GAMMA, GAMMA5


def dagger(m):
    return m.conj().swapaxes(-1, -2)


def ahead(field, mu, by=1):
    return np.roll(field, -by, 3 - mu)


def noise(shape, seed):
    return np.random.default_rng(seed).normal(size=(*shape, 2)).view(complex)[..., 0]


def project(m):
    left, _, right = np.linalg.svd(m)
    unitary = left @ right
    return unitary / np.linalg.det(unitary)[..., None, None] ** (1 / 3)


def random_su3(seed, shape, spread=None):
    """By the Haar measure, or with a `spread` about the identity."""
    return project(noise((*shape, 3, 3), seed) + (np.eye(3) / spread if spread else 0))


def random_links(dims, seed=0, spread=0.5):
    return random_su3(seed, (*dims[::-1], 4), spread)


def random_quark(dims, seed=1):
    return noise((*dims[::-1], 4, 4, 3, 3), seed)


def cut(array, blocks):
    return Field.from_numpy(array, Distribution.even(array.shape[:4], blocks[::-1]))


def gauge(links, blocks=(1, 1, 1, 1)):
    return Gauge(cut(links, blocks))


def quark(values, blocks=(1, 1, 1, 1), time_boundary="antiperiodic", **more):
    return Propagator(cut(values, blocks), time_boundary=time_boundary, **more)


def transformed(links, g):
    return np.stack([g @ links[..., mu, :, :] @ dagger(ahead(g, mu)) for mu in range(4)], 4)


def loop(u, mu, nu):
    a, b = u[..., mu, :, :], u[..., nu, :, :]
    return a @ ahead(b, mu) @ dagger(ahead(a, nu)) @ dagger(b)


def plaquettes(u):
    """Spatial and temporal."""
    traces = {plane: np.trace(loop(u, *plane), 0, -1, -2).real.mean() / 3 for plane in combinations(range(4), 2)}
    return [np.mean([value for (_, nu), value in traces.items() if (nu == 3) == timelike]) for timelike in (0, 1)]


def field_strength(u):
    planes = []
    for mu, nu in combinations(range(4), 2):
        a, b, p = u[..., mu, :, :], u[..., nu, :, :], loop(u, mu, nu)
        corner = a @ ahead(b, mu)
        q = p + ahead(dagger(a) @ p @ a, mu, -1) + ahead(dagger(b) @ p @ b, nu, -1)
        q += ahead(ahead(dagger(corner) @ p @ corner, mu, -1), nu, -1)
        planes.append((q - dagger(q)) / 8)
    return np.stack(planes, 4)


def staples(u, mu, axes=range(4)):
    total, a = 0, u[..., mu, :, :]
    for nu in sorted(set(axes) - {mu}):
        b = u[..., nu, :, :]
        total += b @ ahead(a, nu) @ dagger(ahead(b, mu)) + ahead(dagger(b) @ a @ ahead(b, mu), nu, -1)
    return total


def stout(u, rho, axes):
    new = u.copy()
    for mu in axes:
        omega = rho * staples(u, mu, axes) @ dagger(u[..., mu, :, :])
        x = (omega - dagger(omega)) / 2
        new[..., mu, :, :] = expm(x - np.trace(x, 0, -1, -2)[..., None, None] * np.eye(3) / 3) @ u[..., mu, :, :]
    return new


def ape(u, alpha, axes):
    new = u.copy()
    for mu in axes:
        new[..., mu, :, :] = project(
            (1 - alpha) * u[..., mu, :, :] + alpha * staples(u, mu, axes) / (2 * len(axes) - 2)
        )
    return new


def overrelaxed(u):
    """One reflection of each link in each SU(2) subgroup, by direction and parity."""
    u, odd = u.copy(), np.indices(u.shape[:4]).sum(0) % 2 == 1
    for mu in range(4):
        for sites in (~odd, odd):
            link, sides = u[sites, mu], staples(u, mu)[sites]
            for rows in ([0, 1], [1, 2], [2, 0]):
                w = (link @ dagger(sides))[:, rows][:, :, rows]
                v = w - dagger(w) + np.trace(dagger(w), 0, -1, -2)[:, None, None] * np.eye(2)
                v /= np.sqrt(np.linalg.det(v).real)[:, None, None]
                link[:, rows] = dagger(v @ v) @ link[:, rows]
            u[sites, mu] = link
    return u


def smeared(u, psi, width, steps):
    for _ in range(steps):
        laplacian = -6 * psi
        for mu in range(3):
            link = u[..., mu, None, None, :, :]
            laplacian = laplacian + link @ ahead(psi, mu) + ahead(dagger(link) @ psi, mu, -1)
        psi = psi + width**2 / (4 * steps) * laplacian
    return psi


def projected(density, origin, momentum):
    _, z, y, x = np.indices(density.shape)
    turns = sum(
        n * (k - k0) / length
        for n, k, k0, length in zip(momentum, (x, y, z), origin, density.shape[:0:-1], strict=False)
    )
    return np.roll((density * np.exp(-2j * np.pi * turns)).sum((1, 2, 3)), -origin[3])


def meson(s, anti, gamma):
    return np.einsum("ij,...kjba,kl,...lmba,mi->...", GAMMA5, anti.conj(), GAMMA5 @ gamma, s, gamma, optimize=True)


def nucleon(s):
    """Both Wick contractions of u (u^T C g5 d), with C = g_y g_t."""
    diquark, positive = GAMMA[1] @ GAMMA[3] @ GAMMA5, (np.eye(4) + GAMMA[3]) / 2
    colours = [(p, np.linalg.det(np.eye(3)[list(p)])) for p in permutations(range(3))]
    total = 0
    for (a, b, c), sign in colours:
        for (d, e, f), other in colours:
            down = diquark @ s[..., c, f] @ dagger(diquark)
            direct = np.einsum("ji,...ij,...kl,...kl->...", positive, s[..., a, d], s[..., b, e], down)
            exchange = np.einsum("ji,...il,...kj,...kl->...", positive, s[..., a, e], s[..., b, d], down)
            total += sign * other * (direct - exchange)
    return total
