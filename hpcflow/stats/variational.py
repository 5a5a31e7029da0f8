"""The generalised eigenvalue problem C(t) v = lambda(t) C(t0) v, which separates the states of a correlator matrix."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.stats.argument_rules import RESAMPLES, gevp_reference, last_time
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.masses import local_masses
from hpcflow.stats.observables import Observable, as_real
from hpcflow.stats.resampling import Estimate, estimates, observable_of, with_errors
from hpcflow.stats.samples import Samples, Sampling
from hpcflow.stats.symmetries import differ, require_symmetry

_SMALLEST_EIGENVALUE = 1e-13
"""C(t0), scaled to a unit diagonal, counts as singular if it has an eigenvalue below this."""


@dataclass(frozen=True, eq=False)
class Gevp:
    """The states of a correlator matrix, from the lightest up. Each of the three estimates can be analysed further.

    `principal` is lambda as [state, t], and `energies` has its effective masses. `vectors` is v as
    [state, operator, t], with v^dagger C(t0) v = 1.
    """

    principal: Estimate
    energies: Estimate
    vectors: Estimate
    t0: int
    reference: int

    def __str__(self) -> str:
        t = min(self.reference, self.energies.value.shape[-1] - 1)
        energies = with_errors(self.energies.value[:, t], self.energies.error[:, t])
        return f"energies {energies} at t = {t}, from {self.energies.samples} samples and t0 = {self.t0}"


def gevp(
    correlator: ArrayLike | Samples | Estimate,
    t0: int,
    bin: int = 1,
    form: str = "cosh",
    *,
    reference: int | None = None,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    method: str = "jackknife",
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Gevp:
    """Solve C(t) v = lambda(t) C(t0) v for the Hermitian part of the matrices [sample, i, j, t].

    States are numbered by their eigenvalues at the time `reference`, by default t0 + 1. At other times and in every
    resample they are recognised by their eigenvectors. The `form` is "cosh", which averages C(t) with C(T - t), or
    "exp". The other arguments are those of `mean`.
    """
    asked = Bootstrap.asked_for(method, resamples, seed)
    given = observable_of(correlator, Sampling(bin, independent, configurations, ensemble))
    reference = gevp_reference(given.fluctuations[0].shape, form, t0, reference)
    period = given.value.shape[-1]
    half = np.arange(last_time(period, form) + 1)
    if not np.isfinite(given.value).all():
        raise InputError(f"the matrix is NaN or infinite at {np.argwhere(~np.isfinite(given.value))[0].tolist()}")
    _require_hermitian(given, [t0, reference])
    if form == "cosh":
        require_symmetry(given.mapped(np.real), form)
        given = given.mapped(lambda c: (c[..., half] + c[..., -half]) / 2)
    matrices = given.mapped(lambda c: np.moveaxis(c + c.swapaxes(-2, -3).conj(), -1, -3) / 2)
    central = _central_vectors(matrices.value, t0, reference)
    unfolded = np.minimum(np.arange(period), period - np.arange(period)) if form == "cosh" else half

    def solve(resampled: Numbers) -> dict[str, Numbers]:
        values, vectors = _matched(*_solve(resampled, t0, reference), matrices.value[t0] @ central)
        return {
            "principal": values.mT[..., unfolded],
            "energies": local_masses(values.mT, period, form),
            "vectors": vectors.swapaxes(-1, -3)[..., unfolded],
        }

    found = estimates(solve, [matrices], asked)
    if np.isnan(found["principal"].error).all():
        raise _not_positive(t0, " within its errors")
    return Gevp(**found, t0=int(t0), reference=int(reference))


def _require_hermitian(matrices: Observable, times: list[int]) -> None:
    """Refuse a matrix whose Hermitian part would lose some of its signal."""
    pairs = matrices.mapped(lambda c: np.stack([c[..., times], c[..., times].swapaxes(-2, -3).conj()], axis=-1))
    wrong = differ(pairs.mapped(lambda pair: np.moveaxis(as_real(pair), -1, -3))).any(axis=-1)
    if (wrong := np.triu(wrong, 1)).any():
        i, j = np.argwhere(wrong)[0]
        raise InputError(
            f"C[{i}, {j}] is plainly not the conjugate of C[{j}, {i}]: the matrix needs the same operators at source "
            "and sink, in the same order and with the same signs and normalisations"
        )


def _not_positive(t0: int, how: str = "") -> InputError:
    return InputError(
        f"C(t0) at t0 = {t0} is not positive definite{how}: take an earlier t0, "
        "leave out an operator that the others nearly repeat, or turn the sign of a negative matrix"
    )


def _solve(matrices: Numbers, t0: int, reference: int) -> tuple[Numbers, Numbers]:
    """The eigenvalues, largest first, and the eigenvectors as columns, of matrices [..., t, i, j].

    They are NaN where C(t0) is not positive definite. At t0 any vector would do, so those of `reference` stand there.
    """
    metric = matrices[..., t0, :, :]
    norms = np.sqrt(abs(np.diagonal(metric, axis1=-2, axis2=-1)))
    norms[norms == 0] = 1
    sizes, axes = np.linalg.eigh(metric / (norms[..., :, None] * norms[..., None, :]))
    is_positive = sizes[..., 0] > _SMALLEST_EIGENVALUE
    sizes[~is_positive] = 1
    whiten = (axes / np.sqrt(sizes)[..., None, :] / norms[..., :, None])[..., None, :, :]
    values, vectors = np.linalg.eigh(whiten.conj().mT @ matrices @ whiten)
    values[..., t0, :], vectors[..., t0, :, :] = 1, vectors[..., reference, :, :]
    values[~is_positive], vectors[~is_positive] = np.nan, np.nan
    return values[..., ::-1], (whiten @ vectors)[..., ::-1]


def _central_vectors(matrices: Numbers, t0: int, reference: int) -> Numbers:
    """The mean's eigenvectors at each time, ordered as at `reference`, where their largest entries are positive."""
    values, vectors = _solve(matrices, t0, reference)
    if np.isnan(values).any():
        raise _not_positive(t0)
    largest = np.take_along_axis(vectors[reference], abs(vectors[reference]).argmax(axis=0)[None], axis=0)
    return _matched(values, vectors, matrices[t0] @ (vectors[reference] / np.sign(largest)))[1]


def _matched(values: Numbers, vectors: Numbers, duals: Numbers) -> tuple[Numbers, Numbers]:
    """Eigenvalues and eigenvectors in the order, and with the phases, that best match known vectors v.

    The columns of `duals` are C(t0) v. Sorting by eigenvalue would swap states wherever noise makes two cross.
    """
    overlaps = duals.conj().mT @ vectors
    order = (weights := abs(overlaps) ** 2).argmax(axis=-1)
    clashes = (np.sort(order) != np.arange(order.shape[-1])).any(axis=-1) & np.isfinite(values).all(axis=-1)
    if clashes.any():
        from scipy.optimize import linear_sum_assignment

        order[clashes] = [linear_sum_assignment(each, maximize=True)[1] for each in weights[clashes]]
    phases = np.sign(np.take_along_axis(overlaps, order[..., None], axis=-1)).conj().mT
    ordered = np.take_along_axis(vectors, order[..., None, :], axis=-1)
    return np.take_along_axis(values, order, axis=-1), ordered * np.where(phases == 0, 1, phases)
