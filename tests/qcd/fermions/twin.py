"""The Dirac operator as its formula reads, in NumPy. Fields are [t, z, y, x, spin, spin, colour, colour]."""

import numpy as np

from hpcflow.qcd.gamma import GAMMA, GAMMA5
from tests.qcd.twins import ahead as at
from tests.qcd.twins import dagger, noise, random_su3

__all__ = ["at", "colour", "dagger", "dirac", "random_quark", "random_su3", "residuals"]


def random_quark(rng, shape):
    return noise((*shape, 4, 4, 3, 3), rng)


def spin(matrix, psi):
    return np.einsum("ab,...bcij->...acij", matrix, psi)


def colour(matrix, psi):
    return matrix[..., None, None, :, :] @ psi


def strength(links, mu, nu):
    def step(direction, sign):
        return links[..., direction, :, :] if sign > 0 else dagger(at(links[..., direction, :, :], direction, -1))

    total = 0
    for (a, i), (b, j) in (((mu, 1), (nu, 1)), ((nu, 1), (mu, -1)), ((mu, -1), (nu, -1)), ((nu, -1), (mu, 1))):
        total += step(a, i) @ at(step(b, j), a, i) @ at(at(step(a, -i), a, i), b, j) @ at(step(b, -j), b, j)
    return (total - dagger(total)) / 8


def dirac(links, psi, kappa, csw=0.0, twisted_mass=0.0, anisotropy=(1, 1), time_boundary="antiperiodic", cf=1.0):
    if time_boundary == "openqcd":
        inside = np.pad(psi[1:-1], [(1, 1)] + [(0, 0)] * 7)
        result = dirac(links, inside, kappa, csw, twisted_mass, anisotropy, "periodic")
        result[[1, -2]] += (cf - 1) * inside[[1, -2]]
        result[[0, -1]] = 0
        return result
    xi, nu = anisotropy
    result = (1 + 3 * nu / xi + 1 / (2 * kappa) - 4) * psi + 1j * twisted_mass * spin(GAMMA5, psi)
    if time_boundary == "open":
        links = links.copy()
        links[-1, ..., 3, :, :] = 0
    spatial, temporal = np.broadcast_to(csw, 2)
    for mu in range(4):
        u = links[..., mu, :, :] * (nu / xi if mu < 3 else 1)
        if mu == 3:
            u[-1] *= {"antiperiodic": -1, "periodic": 1, "open": 0}[time_boundary]
        result -= spin(np.eye(4) - GAMMA[mu], colour(u, at(psi, mu, 1))) / 2
        result -= spin(np.eye(4) + GAMMA[mu], at(colour(dagger(u), psi), mu, -1)) / 2
        for rho in range(mu + 1, 4) if spatial or temporal else ():
            coefficient = temporal if rho == 3 else spatial / xi
            result -= coefficient / 2 * spin(GAMMA[mu] @ GAMMA[rho], colour(strength(links, mu, rho), psi))
    return result


def residuals(links, x, b, **action):
    """|M x - b| / |b| of each right-hand side."""
    norms = [np.sqrt((abs(field) ** 2).sum((0, 1, 2, 3, 4, 6))) for field in (dirac(links, x, **action) - b, b)]
    return norms[0] / norms[1]
