"""Whether a root of the CCSD equations is the ground state's.

DIIS finds any root. The eigenvalues of the equations' Jacobian at a root are the energies of the other singlets above
it, as in EOM-CCSD, so a negative one shows a lower state. Finding it takes about as long as finding the root, so a
large system is searched only if the reference does not dominate the root, or lies above or near an excitation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcflow.chem.integrals import Integrals
from hpcflow.chem.reference import Reals
from hpcflow.errors import ConvergenceError
from hpcflow.field import Field
from hpcflow.program import Job, gather
from hpcflow.tensor import equations
from hpcflow.tensor.equation_systems.solving import parts_of

_LARGE_AMPLITUDE = 0.25
_FEW_SINGLES = 16
_NEAR = 0.1
"""An excitation energy below this, in hartree, might turn negative with correlation."""
_DIFFERENCE_STEP = 1e-6
_MOST_VECTORS = 24
_RELATIVE_RESIDUAL = 0.05
"""An eigenvalue's sign is beyond doubt once its residual is this fraction of it."""


def require_ground_state(integrals: Integrals, system: Mapping[str, Any], root: Mapping[str, Any]) -> Job[None]:
    """Raise `ConvergenceError` if there is a state below `root`, which is the result of the equations `system`."""
    if not (singles := integrals.ev - integrals.eo[:, None]).size:
        return
    amplitudes, doubles = (yield from _amplitudes(root)), singles[:, None, :, None] + singles[:, None, :]
    low = yield from _low_excitations(integrals, singles)
    is_plain = not low and singles.min() > 0 >= root["energy"] and abs(amplitudes).max() < _LARGE_AMPLITUDE
    if is_plain and singles.size > _FEW_SINGLES:
        return
    gaps, statements = _packed(singles, doubles), [*system["statements"], "t1, t2 = x1, x2", *system["repeat"]]

    def residual(x: Reals) -> Job[Reals]:
        given = {"x1": x[: singles.size].reshape(singles.shape), "x2": x[singles.size :].reshape(doubles.shape)}
        new = yield from equations.job(dict(parts_of(integrals), **given), statements=statements, results=["t1", "t2"])
        return gaps * (x - (yield from _amplitudes(new)))

    lowest_pair, (i, a) = np.zeros_like(doubles), np.unravel_index(singles.argmin(), singles.shape)
    lowest_pair[i, i, a, a] = 1
    trials = [amplitudes, _packed(0 * singles, lowest_pair), *(_packed(each, 0 * doubles) for each in low)]
    if (lowest := (yield from _lowest_eigenvalue(residual, amplitudes, gaps, trials))) < 0:
        raise ConvergenceError(
            f"CCSD converged to an excited state, with another about {-lowest:.3g} below it: the reference "
            f"{integrals.occupied.tolist()} is far from the ground state. Choose other orbitals or another `occupied`, "
            "or set `excited` to accept this state"
        )


def _low_excitations(integrals: Integrals, singles: Reals) -> Job[list[Reals]]:
    """The lowest CIS state as a list of one, if it lies below the reference or near it, and otherwise no state."""
    exchange, coulomb = (yield from _gathered(integrals.ovov)), (yield from _gathered(integrals.oovv))
    matrix = (2 * exchange - coulomb.swapaxes(1, 2)).reshape(singles.size, -1) + np.diag(singles.ravel())
    try:
        np.linalg.cholesky(matrix - _NEAR * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        return [np.linalg.eigh(matrix)[1][:, 0]]
    return []


def _lowest_eigenvalue(f: Callable[[Reals], Job[Reals]], x: Reals, diagonal: Reals, trials: list[Reals]) -> Job[float]:
    """The lowest eigenvalue of the Jacobian of f at x, by Davidson's method on finite differences.

    It is 0 if the differences are too coarse to tell its sign. SciPy's eigensolvers cannot serve here, because they
    call their operator, and f is a job, which must yield its programs to the driver.
    """
    at_x, noise, value = (yield from f(x)), 100 * _DIFFERENCE_STEP * abs(diagonal).mean(), 0j
    basis = images = np.empty((len(x), 0))
    while (known := basis.shape[1]) < _MOST_VECTORS:
        for trial in trials:
            new = trial - basis @ (trial @ basis)
            if (length := np.linalg.norm(new)) > 1e-6 * np.linalg.norm(trial):
                image = ((yield from f(x + _DIFFERENCE_STEP * new / length)) - at_x) / _DIFFERENCE_STEP
                basis, images = np.column_stack([basis, new / length]), np.column_stack([images, image])
        values, vectors = np.linalg.eig(basis.T @ images)
        value, vector = values[lowest := values.real.argmin()], vectors[:, lowest]
        error = images @ vector - value * (basis @ vector)
        if np.linalg.norm(error) <= _RELATIVE_RESIDUAL * abs(value.real) + noise or basis.shape[1] == known:
            break
        step = error / np.maximum(diagonal - value.real, 0.1 * abs(diagonal).mean())
        trials = [step.real, step.imag]
    return float(value.real) if abs(value.real) > noise else 0.0


def _gathered(tensor: Field | Reals) -> Job[Reals]:
    return (yield from gather.job(tensor)) if isinstance(tensor, Field) else tensor


def _amplitudes(found: Mapping[str, Any]) -> Job[Reals]:
    return _packed((yield from _gathered(found["t1"])), (yield from _gathered(found["t2"])))


def _packed(singles: Reals, doubles: Reals) -> Reals:
    return np.concatenate([singles.ravel(), doubles.ravel()])
