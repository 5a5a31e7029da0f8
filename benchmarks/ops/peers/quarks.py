"""Quark fields [t, z, y, x, spin, spin, colour, colour]. A hop is one of SciPy's sparse matrices."""

from itertools import product

import numpy as np

from hpcflow.qcd.gamma import GAMMA, GAMMA5
from hpcflow.qcd.gamma import product as gamma_product

CURRENTS = {
    f"g{axis}{five}": gamma @ GAMMA5 if five else gamma
    for five in ("", "g5")
    for axis, gamma in zip("xyzt", GAMMA, strict=True)
}


def load(path):
    import h5py

    with h5py.File(path) as file:
        return file["quark"][()]


def _hops(gauge):
    """For each direction, the matrix over sites and colours that takes psi to U_mu(x) psi(x + mu)."""
    from scipy.sparse import bsr_array

    sites = np.arange(gauge[..., 0, 0, 0].size).reshape(gauge.shape[:4])
    for mu in range(4):
        links, ahead = gauge[..., mu, :, :].reshape(-1, 3, 3), np.roll(sites, -1, 3 - mu).ravel()
        yield bsr_array((links, ahead, np.arange(sites.size + 1))).tocsr()


def smear(gauge, quark, width, steps):
    from scipy.sparse import eye_array

    weight, forward = width**2 / (4 * steps), sum(hop for _, hop in zip("xyz", _hops(gauge), strict=False))
    step = (1 - 6 * weight) * eye_array(forward.shape[0]) + weight * (forward + forward.conj().T)
    turned = np.moveaxis(quark, -2, 4)
    columns = turned.reshape(step.shape[0], -1)
    for _ in range(steps):
        columns = step @ columns
    return np.moveaxis(columns.reshape(turned.shape), 4, -2)


def source(gauge, **settings):
    """At the origin."""
    colour, whole = np.zeros((1, *gauge.shape[1:4], 3, 3), complex), np.zeros((*gauge.shape[:4], 4, 4, 3, 3), complex)
    colour[0, 0, 0, 0] = np.eye(3)
    colour = smear(gauge[:1], colour, **settings) if settings else colour
    for spin in range(4):
        whole[:1, ..., spin, spin, :, :] = colour
    return whole


def _with_wilson(gauge, kappa, quark, function):
    """`function(M, quark)`, on flat arrays whose spin runs slowest. Each leg of M hops only two spins."""
    gauge = gauge.copy()
    gauge[-1, ..., 3, :, :] *= -1
    legs = [
        (np.eye(4) + sign * gamma, hop / 2)
        for gamma, forward in zip(GAMMA, _hops(gauge), strict=True)
        for sign, hop in ((-1, forward), (1, forward.conj().T.tocsr()))
    ]

    def wilson(psi):
        spins = psi.reshape(4, -1)
        result = spins / (2 * kappa)
        for projector, hop in legs:
            halves = [(hop @ half.reshape(-1, 12)).ravel() for half in projector[:2] @ spins]
            result -= projector[:, :2] @ halves
        return result.ravel()

    turned = np.moveaxis(quark, (4, 6), (0, 5))
    return np.moveaxis(function(wilson, turned.ravel()).reshape(turned.shape), (0, 5), (4, 6))


def dslash(gauge, quark, kappa):
    return _with_wilson(gauge, kappa, quark, lambda wilson, psi: wilson(psi))


def propagator(gauge, source, kappa):
    from scipy.sparse.linalg import LinearOperator, bicgstab

    def solve(wilson, b):
        # From a point source and zero, BiCGStab breaks down at once: a hop there and back vanishes.
        guess = 1e-3 * np.random.default_rng(0).normal(size=b.size) / np.sqrt(b.size)
        return bicgstab(LinearOperator((b.size, b.size), wilson, dtype=complex), b, guess, rtol=1e-10)[0]

    return _with_wilson(gauge, kappa, source, solve)


def _waves(quark, momentum):
    """[momentum, site of a time slice]."""
    space = quark.shape[1:4]
    places = np.indices(space).reshape(3, -1) / np.array(space)[:, None]
    return np.exp(-2j * np.pi * (np.array(momentum) @ places[::-1]))


def meson(quark, momentum):
    """All 16 channels, from each time slice's open spin indices."""
    waves, gammas = _waves(quark, momentum), np.array([gamma_product(n) for n in range(16)])
    spins = np.array([waves @ (s.conj() @ s.mT).reshape(-1, 256) for s in quark.reshape(len(quark), -1, 16, 9)])
    return np.einsum("gkl,gmj,tpkjlm->gpt", GAMMA5 @ gammas, gammas @ GAMMA5, spins.reshape(len(quark), -1, 4, 4, 4, 4))


def nucleon(quark, momentum):
    charge, positive = GAMMA[1] @ GAMMA[3] @ GAMMA5, (np.eye(4) + GAMMA[3]) / 2

    def density(time_slice):
        s = time_slice.reshape(-1, 4, 4, 3, 3).transpose(3, 4, 1, 2, 0).copy()
        down = np.einsum("ik,cfklx,jl->cfijx", charge, s, charge.conj(), optimize=True)
        up, total = np.einsum("ji,adilx->adjlx", positive, s, optimize=True), 0
        for (a, b, c), (d, e, f) in product([(0, 1, 2), (1, 2, 0), (2, 0, 1)], repeat=2):
            left, right = np.array([s[b, e], s[c, f], -s[b, f], -s[c, e]]), down[[c, b, c, b], [f, e, e, f]]
            diquark = np.einsum("nkjx,nklx->jlx", left, right)
            total += np.trace(up[a, d]) * np.trace(diquark) + np.einsum("jlx,jlx->x", up[a, d], diquark)
        return total

    return _waves(quark, momentum) @ np.transpose([density(each) for each in quark])


def equal_quark_octet(quarks, hadron, momentum):
    return nucleon(quarks, momentum)


def pion_sequential_source(gauge, quarks, separation, **smearing):
    sink, whole = slice(separation, separation + 1), np.zeros_like(quarks)
    twice = smear(gauge[sink], smear(gauge[sink], quarks[sink], **smearing), **smearing)
    whole[sink] = twice * np.outer(GAMMA5.diagonal(), GAMMA5.diagonal())[..., None, None]
    return whole


def three_point(forward, backward, momentum):
    """The vector and axial currents, from each time slice's open spin indices."""
    waves, signs = _waves(forward, momentum), np.repeat(GAMMA5.diagonal(), 9)
    slices = zip(*(quark.reshape(len(quark), -1, 4, 36) for quark in (backward, forward)), strict=True)
    spins = np.array([waves @ ((b.conj() * signs) @ s.mT).reshape(-1, 16) for b, s in slices])
    return np.einsum("gk,tpk->gpt", (GAMMA5 @ list(CURRENTS.values())).reshape(-1, 16), spins)
