"""The gauge measurements in plain NumPy, from products of links along paths."""

from itertools import combinations, permutations, product

import numpy as np
from scipy.linalg import expm

from tests.qcd.twins import ahead, dagger, field_strength, project


def path(u, hops):
    """The product of links from each site. A hop is a direction and a sign."""
    whole = np.eye(3)
    for mu, sign in reversed(hops):
        link, rest = u[..., mu, :, :], np.broadcast_to(whole, (*u.shape[:4], 3, 3))
        whole = link @ ahead(rest, mu) if sign > 0 else ahead(dagger(link) @ rest, mu, -1)
    return whole


def trace(m):
    return np.trace(m, 0, -1, -2)


def in_algebra(m):
    x = (m - dagger(m)) / 2
    return x - trace(x)[..., None, None] * np.eye(3) / 3


def rectangle(mu, nu, length, width, sign=1):
    return [(mu, 1)] * length + [(nu, sign)] * width + [(mu, -1)] * length + [(nu, -sign)] * width


def force(u, action, is_open):
    """Minus the sum of all the action's loops that start with a link."""
    z = np.zeros_like(u)
    for (mu, nu), sign in product(permutations(range(4), 2), (1, -1)):
        loops = path(u, rectangle(mu, nu, 1, 1, sign))
        if action != "wilson":
            long = rectangle(mu, nu, 2, 1, sign)
            shapes = long, long[1:] + long[:1], rectangle(mu, nu, 1, 2, sign)
            loops = 5 / 3 * loops - sum(path(u, hops) for hops in shapes) / 12
        if is_open and 3 not in (mu, nu):
            loops[[0, -1]] /= 2
        z[..., mu, :, :] -= in_algebra(loops)
    if is_open:
        z[[0, -1], ..., :3, :, :] *= 2
    for mu in range(4) if action == "zeuthen" else ():
        own, link = z[..., mu, :, :], u[..., mu, :, :]
        own += (link @ ahead(own, mu) @ dagger(link) + ahead(dagger(link) @ own @ link, mu, -1) - 2 * own) / 12
    return z


def flow_step(u, h, action, is_open=False):
    """Equation (C.2) of Luescher's JHEP 08 (2010) 071."""
    w1 = expm((z0 := h * force(u, action, is_open)) / 4) @ u
    w2 = expm(8 / 9 * (z1 := h * force(w1, action, is_open)) - 17 / 36 * z0) @ w1
    return expm(3 / 4 * h * force(w2, action, is_open) - 8 / 9 * z1 + 17 / 36 * z0) @ w2


def energy_and_charge(u):
    """Summed over each time slice."""
    f = dict(zip(combinations(range(4), 2), np.moveaxis(in_algebra(field_strength(u)), 4, 0), strict=True))
    energy = -sum(trace(each @ each) for each in f.values())
    charge = -trace(f[0, 1] @ f[2, 3] - f[0, 2] @ f[1, 3] + f[0, 3] @ f[1, 2]) / (4 * np.pi**2)
    return np.array([energy, charge]).real.sum((2, 3, 4))


def hyp(u, alpha):
    """The three equations of Hasenfratz and Knechtli's Phys. Rev. D 64 (2001) 034504."""

    def smeared(mu, weight, pairs):
        around = sum(
            side @ ahead(link, nu) @ dagger(ahead(side, mu)) + ahead(dagger(side) @ link @ ahead(side, mu), nu, -1)
            for nu, link, side in pairs
        )
        return project((1 - weight) * U[mu] + weight / (2 * len(pairs)) * around) * abs(U[mu]).any(
            (-1, -2), keepdims=True
        )

    def inner(mu, *left_out):
        return smeared(mu, alpha[2], [(eta, U[mu], U[eta]) for eta in axes - {mu, *left_out}])

    def middle(mu, nu):
        return smeared(mu, alpha[1], [(rho, inner(mu, rho, nu), inner(rho, nu, mu)) for rho in axes - {mu, nu}])

    U, axes = np.moveaxis(u, 4, 0), {0, 1, 2, 3}
    outer = ([(nu, middle(mu, nu), middle(nu, mu)) for nu in axes - {mu}] for mu in range(4))
    return np.stack([smeared(mu, alpha[0], pairs) for mu, pairs in enumerate(outer)], 4)


def gauge_violation(u, directions):
    a = in_algebra(u) / 1j
    divergence = sum(a[..., mu, :, :] - ahead(a[..., mu, :, :], mu, -1) for mu in range(directions))
    return trace(divergence @ dagger(divergence)).real.mean() / 3
