"""Gauge fields. Links are turned to [mu, row, column, t, z, y, x], so that NumPy's inner loops run over sites."""

import re
import struct
import zlib
from itertools import combinations, permutations
from pathlib import Path

import numpy as np

IDENTITY = np.eye(3)[..., None, None, None, None]


def load(path):
    """An ILDG file of 64 bits, with its checksum verified."""
    rest, records = memoryview(Path(path).read_bytes()), {}
    while rest:
        size, kind = struct.unpack_from(">8xQ128s", rest)
        records[kind.rstrip(b"\0").decode()], rest = rest[144 : 144 + size], rest[144 + size + -size % 8 :]

    def entry(record, tag):
        return re.search(rf"<{tag}>\s*(\w+)", str(records[record], "ascii"))[1]

    sites = np.frombuffer(records["ildg-binary-data"], ">c16").reshape(-1, 36)
    words = np.fromiter(map(zlib.crc32, sites), np.uint32)
    for tag, period in ("suma", 29), ("sumb", 31):
        by = np.arange(len(words), dtype=np.uint32) % period
        assert np.bitwise_xor.reduce(words << by | words >> 32 - by) == int(entry("scidac-checksum", tag), 16)
    return sites.astype(complex).reshape(*(int(entry("ildg-format", f"l{axis}")) for axis in "tzyx"), 4, 3, 3)


def turned(gauge):
    return gauge.transpose(4, 5, 6, 0, 1, 2, 3).copy()


def plain(u):
    return np.ascontiguousarray(np.transpose(u, (3, 4, 5, 6, 0, 1, 2)))


def times(a, b):
    product = a[:, 0, None] * b[0]
    for k in range(1, len(b)):
        product += a[:, k, None] * b[k]
    return product


def dagger(a):
    return a.conj().swapaxes(0, 1)


def ahead(a, mu, by=1):
    return np.roll(a, -by, -1 - mu)


def staples(u, mu):
    total = 0
    for nu in {0, 1, 2, 3} - {mu}:
        far = ahead(u[nu], mu)
        total += times(times(u[nu], ahead(u[mu], nu)), dagger(far))
        total += ahead(times(times(dagger(u[nu]), u[mu]), far), nu, -1)
    return total


def plaquette(gauge):
    u = turned(gauge)
    traces = (
        np.vdot(times(u[nu], ahead(u[mu], nu)), times(u[mu], ahead(u[nu], mu))) for mu, nu in combinations(range(4), 2)
    )
    return sum(traces).real / (18 * u[0, 0, 0].size)


def stout(gauge, rho):
    def smeared(mu):
        omega = times(rho / 2 * staples(u, mu), dagger(u[mu]))
        x = omega - dagger(omega)
        x -= np.trace(x) / 3 * IDENTITY
        series = u[mu]
        for order in range(12, 0, -1):
            series = u[mu] + times(x, series) / order
        return series

    u = turned(gauge)
    return plain([smeared(mu) for mu in range(4)])


def ape(gauge, alpha):
    u = turned(gauge)
    left, _, right = np.linalg.svd(plain([(1 - alpha) * u[mu] + alpha / 6 * staples(u, mu) for mu in range(4)]))
    unitary = left @ right
    return unitary / np.linalg.det(unitary)[..., None, None] ** (1 / 3)


def su2(a, b):
    return np.array([[a, b], [-b.conj(), a.conj()]])


def _heated(rng, strength):
    """SU(2) matrices X with the weight exp(strength tr(X) / 2), by Kennedy and Pendleton's method."""
    depth, left = np.empty_like(strength), np.arange(len(strength))
    while left.size:
        depth[left] = rng.gamma(1.5, 1 / strength[left])
        left = left[rng.random(left.size) ** 2 > 1 - depth[left] / 2]
    axis = rng.normal(size=(3, len(depth)))
    x, y, z = axis * np.sqrt(depth * (2 - depth) / (axis**2).sum(0))
    return su2(1 - depth + 1j * z, y + 1j * x)


def generate(dims, seed, beta, sweeps):
    """From a cold start. A sweep is a heatbath and four reflections, in three subgroups."""
    rng, odd = np.random.default_rng(seed), np.indices(dims[::-1]).sum(0) % 2 == 1
    u = np.broadcast_to(IDENTITY, (4, 3, 3, *odd.shape)).astype(complex, order="C")
    for _, turn, mu, parity in np.ndindex(sweeps, 5, 4, 2):
        sites = odd == parity
        link, around = u[mu][..., sites], dagger(staples(u, mu)[..., sites])
        for rows in [0, 1], [1, 2], [2, 0]:
            w = times(link[rows], around[:, rows])
            a, b = w[0, 0] + w[1, 1].conj(), w[0, 1] - w[1, 0].conj()
            norm = np.hypot(abs(a), abs(b))
            back = dagger(su2(a, b) / norm)
            link[rows] = times(times(back if turn else _heated(rng, beta / 3 * norm), back), link[rows])
        u[mu][..., sites] = link
    return plain(u)


def rectangles(U):
    u, total = turned(U), 0
    for mu, nu in permutations(range(4), 2):
        two = times(u[mu], ahead(u[mu], mu))
        total += np.vdot(times(u[nu], ahead(two, nu)), times(two, ahead(u[nu], mu, 2)))
    return total.real / (36 * u[0, 0, 0].size)
