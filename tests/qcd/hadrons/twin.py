"""Wick's theorem by brute force, in NumPy. Propagators are [..., spin, spin, colour, colour]."""

from itertools import permutations

import numpy as np

from hpcflow.qcd.gamma import GAMMA, GAMMA5
from tests.qcd.fermions.twin import dirac

X, Y, Z, T = GAMMA
ONE, C = np.eye(4), Y @ T
EPSILON = np.cross(np.eye(3)[:, None], np.eye(3))
SPIN = {"x": -1j * Y @ Z, "y": -1j * Z @ X, "z": -1j * X @ Y}
RAISED = {"x": (Y, Z), "y": (Z, X), "z": (X, Y)}
OPERATORS = {  # A weight and the flavours p, q, r of each p (q G r), not normalised.
    "proton": [(1, "uud")],
    "xi_minus": [(1, "ssd")],
    "lambda": [(2, "sud"), (1, "dus"), (-1, "uds")],
    "sigma_zero": [(1, "uds"), (1, "dus")],
    "sigma_star_plus": [(2, "uus"), (1, "suu")],
    "sigma_star_zero": [(1, "uds"), (1, "dsu"), (1, "sud")],
    "omega": [(1, "sss")],
}
NORMS = {"lambda": 6, "sigma_zero": 2, "sigma_star_plus": 3, "sigma_star_zero": 3 / 2}


def _spin_matrices(hadron, projector):
    axis = projector[-1] if projector.startswith("polarised") else "z"
    parity = (ONE - T if projector == "negative_parity" else ONE + T) / 2
    whole = parity @ {"mixed": ONE + SPIN[axis], f"polarised_{axis}": SPIN[axis]}.get(projector, ONE)
    if hadron != "omega" and "star" not in hadron:
        return [(C @ GAMMA5, whole)]
    first, second = RAISED[axis]
    return [(C @ (second + sign * 1j * first) / 2, whole @ (ONE + sign * SPIN[axis]) / 2) for sign in (1, -1)]


def baryon(hadron, projector, quarks, changed=None):
    """With `changed`, a flavour and a propagator, it is the sum in which that stands for each such line in turn."""
    total = 0
    for diquark, lone in _spin_matrices(hadron, projector):
        # The operator's spin and colour for each of its three quarks, and its own free spin index.
        sink = np.einsum("si,jk,abc->siajbkc", ONE, diquark, EPSILON).reshape(4, 12, 12, 12)
        source = np.einsum("ts,tpqr->spqr", lone, sink.conj())
        for weight, flavours in OPERATORS[hadron]:
            for other, starts in OPERATORS[hadron]:
                for order in permutations(range(3)):
                    if [starts[k] for k in order] == list(flavours):
                        sign = np.linalg.det(np.eye(3)[list(order)])
                        ends = sink, source.transpose(0, *(k + 1 for k in order))
                        for lines in _lines(flavours, quarks, changed):
                            total += weight * other * sign * _joined(*ends, *map(as_matrix, lines))
    return total / NORMS.get(hadron, 1)


def _lines(flavours, quarks, changed):
    plain = [quarks[flavour] for flavour in flavours]
    if changed is None:
        return [plain]
    return [[*plain[:k], changed[1], *plain[k + 1 :]] for k in range(3) if flavours[k] == changed[0]]


def _joined(sink, source, a, b, c):
    (s, i, j, k), (t, p, q, r) = np.nonzero(sink), np.nonzero(source)
    weights = np.outer(sink[s, i, j, k], source[t, p, q, r]) * (s[:, None] == t)
    m, n = np.nonzero(weights)
    return (a[..., i[m], p[n]] * b[..., j[m], q[n]] * c[..., k[m], r[n]]) @ weights[m, n]


def as_matrix(quark):
    return quark.swapaxes(-2, -3).reshape(*quark.shape[:-4], 12, 12)


def as_quark(matrix):
    return matrix.reshape(*matrix.shape[:-2], 4, 3, 4, 3).swapaxes(-2, -3)


def all_to_all(links, boundary_twist=(0, 0, 0), **action):
    """The inverse of the Dirac matrix, as [site, 12, site, 12]. Quarks take their twist in one go at the boundary."""
    twisted, shape = links.copy(), links.shape[:4]
    for mu, theta in enumerate(boundary_twist):
        np.moveaxis(twisted, 3 - mu, 0)[-1, ..., mu, :, :] *= np.exp(2j * np.pi * theta)
    sites = np.prod(shape)
    units = as_quark(np.eye(sites)[:, :, None, None] * np.eye(12)).reshape(sites, *shape, 4, 4, 3, 3)
    columns = [as_matrix(dirac(twisted, unit.astype(complex), **action)).reshape(-1, 12) for unit in units]
    return np.linalg.inv(np.concatenate(columns, 1)).reshape(sites, 12, sites, 12)
