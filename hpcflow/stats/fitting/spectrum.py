"""Several states in several correlators, which share their energies, with priors.

The model is linear in the amplitudes, so those are solved for at each step, and only the energies are searched for:
Golub and Pereyra's variable projection. The search runs in the logarithms of the gaps, which keeps the states in order.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from hpcflow.errors import ConvergenceError
from hpcflow.stats.argument_rules import FORMS
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.chains import Chain
from hpcflow.stats.fitting.fit_rules import Prior, Term
from hpcflow.stats.fitting.levenberg_marquardt import levenberg_marquardt
from hpcflow.stats.fitting.models import MASS_RANGE, Model
from hpcflow.stats.observables import Observable, joined

_STARTS = 16
_RIVAL_CHI2, _MOST_RIVALS = 6.0, 3
"""Minima whose chi-squared is within this of the lowest describe the data about as well."""
_RIDGE = 1e-12
_SIGNIFICANT = 2.0
"""A state is seen if its term in some correlator is this many errors from zero."""
_PRIOR_DRAWS = 24


@dataclass(frozen=True)
class Spectrum(Model):
    """Sums of A (exp(-E t) + s exp(-E (T - t))) over the states, at the times of each term in turn.

    Each prior follows as a further point. The parameters are the energies, and then the amplitudes of each term.
    """

    failure = "the fit does not converge"
    advice = "fit fewer states, start the window earlier, or give priors"

    terms: Sequence[Term]
    states: int
    priors: Sequence[Prior]

    def with_priors(self, data: Observable) -> Observable:
        """The data followed by the priors' means. A gap's prior is on its logarithm.

        The priors' widths become the fluctuations of a chain of their own, whose draws have exactly their covariance.
        They then reach the errors of the fit, and of all that is derived from it, just as the samples' noise does.
        """
        if not self.priors:
            return data
        pairs = [(np.log(p.mean), p.width / p.mean) if p.kind == "gaps" else (p.mean, p.width) for p in self.priors]
        (means, widths), count = np.transpose(pairs), _PRIOR_DRAWS + len(pairs)
        draws = np.random.default_rng(0).normal(size=(count, len(pairs)))
        draws = np.linalg.qr(draws - draws.mean(axis=0)).Q * np.sqrt(count * (count - 1))
        # Data in single precision identify the fit even if another machine repeats it with other rounding.
        name = hashlib.sha256(repr(self).encode() + np.frexp(data.value)[0].astype(np.float32).tobytes()).hexdigest()
        chain = Chain(count, name, independent=True, is_prior=True)
        return joined([data, Observable(means, (chain,), (draws * widths,))], lambda both: np.concatenate(both, -1))

    def _design(self, energies: Numbers) -> tuple[Numbers, Numbers]:
        """What multiplies each amplitude, as [..., point, term, state], and its derivative by that state's energy."""
        points = sum(len(term.times) for term in self.terms)
        basis, slopes = np.zeros((2, *energies.shape[:-1], points + len(self.priors), len(self.terms), self.states))
        start = 0
        for number, term in enumerate(self.terms):
            t, rows = np.array(term.times)[:, None], slice(start, start := start + len(term.times))
            forward = np.exp(-energies[..., None, :] * t)
            backward = FORMS[term.form] * np.exp(-energies[..., None, :] * (term.period - t))
            basis[..., rows, number, :] = forward + backward
            slopes[..., rows, number, :] = -t * forward - (term.period - t) * backward
        for row, prior in enumerate(self.priors, points):
            basis[..., row, prior.term, prior.state] = prior.kind == "amplitudes"
        return basis, slopes

    def _offsets(self, energies: Numbers, points: int) -> tuple[Numbers, Numbers]:
        """The part of the model without amplitudes, which the priors on energies have, and its derivatives by those."""
        values = np.zeros((*energies.shape[:-1], points))
        slopes = np.zeros((*values.shape, self.states))
        for row, prior in enumerate(self.priors, points - len(self.priors)):
            if prior.kind == "energies":
                values[..., row], slopes[..., row, prior.state] = energies[..., prior.state], 1
            elif prior.kind == "gaps":
                gap = energies[..., prior.state] - energies[..., prior.state - 1]
                values[..., row] = np.log(gap)
                slopes[..., row, prior.state], slopes[..., row, prior.state - 1] = 1 / gap, -1 / gap
        return values, slopes

    def values(self, parameters: Numbers) -> Numbers:
        energies, amplitudes = np.split(parameters, [self.states])
        basis = self._design(energies)[0]
        return basis.reshape(len(basis), -1) @ amplitudes + self._offsets(energies, len(basis))[0]  # type: ignore[no-any-return]

    def tangents(self, parameters: Numbers) -> Numbers:
        energies, amplitudes = np.split(parameters, [self.states])
        basis, slopes = self._design(energies)
        by_energy = (slopes * amplitudes.reshape(-1, self.states)).sum(axis=-2) + self._offsets(energies, len(basis))[1]
        return np.hstack([by_energy, basis.reshape(len(basis), -1)])

    def _projected(self, log_gaps: Numbers, data: Numbers, whiten: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """At the best amplitudes for these gaps: the weighted residual, its derivatives, and those amplitudes."""
        energies = (gaps := np.exp(log_gaps)).cumsum(axis=-1)
        (basis, slopes), (offsets, offset_slopes) = self._design(energies), self._offsets(energies, data.shape[-1])
        columns = whiten @ basis.reshape(*basis.shape[:-2], -1)
        norms, (count, points, width) = abs(columns).max(axis=-2, keepdims=True), columns.shape
        # Two equal energies would make the columns dependent, and one singular fit would stop the whole stack.
        ridge = np.broadcast_to(_RIDGE * np.eye(width), (count, width, width))
        q, r = np.linalg.qr(np.concatenate([columns / norms, ridge], axis=-2))
        q, target = q[:, :points], whiten @ (data - offsets)[..., None]
        amplitudes = np.linalg.solve(r, along := q.mT @ target).mT / norms
        by_energy = (slopes * amplitudes.reshape(count, 1, -1, self.states)).sum(axis=-2) + offset_slopes
        by_gap = whiten @ (by_energy @ np.tri(self.states) * gaps[:, None])
        return (q @ along - target)[..., 0], by_gap - q @ (q.mT @ by_gap), amplitudes[:, 0]

    def _descend(self, energies: Numbers, data: Numbers, covariance: Numbers) -> tuple[Numbers, Numbers]:
        """For each row of starting energies, the parameters and chi-squared downhill, and whether they converged."""
        whiten = np.linalg.inv(np.linalg.cholesky(covariance))
        data = np.broadcast_to(data, (len(energies), data.shape[-1]))

        def at(log_gaps: Numbers, rows: Numbers) -> tuple[Numbers, Numbers]:
            return self._projected(log_gaps, data[rows], whiten[rows] if whiten.ndim > 2 else whiten)[:2]

        with np.errstate(all="ignore"):
            log_gaps, converged = levenberg_marquardt(at, np.log(np.diff(energies, prepend=0)))
            residual, _, amplitudes = self._projected(log_gaps, data, whiten)
            found = np.column_stack([np.exp(log_gaps).cumsum(axis=-1), amplitudes, np.vecdot(residual, residual)])
        return found, converged

    def solve(self, data: Numbers, covariance: Numbers, start: Numbers) -> Numbers:
        found, converged = self._descend(np.tile(start[: self.states], (len(data), 1)), data, covariance)
        return np.where(converged[:, None], found, np.nan)

    def search(self, data: Numbers, covariance: Numbers) -> Numbers:
        """Descend from the best points of a grid of energies, and give the lowest minima.

        Strong correlations give chi-squared false minima, so the ends of uncorrelated fits are starts too.
        """
        grid, diagonal = self._grid(data, covariance), np.diag(covariance.diagonal())
        with np.errstate(all="ignore"):
            residual = self._projected(np.log(np.diff(grid, prepend=0)), data, np.diag(diagonal.diagonal() ** -0.5))[0]
        starts = grid[np.argsort(np.vecdot(residual, residual))[:_STARTS]]
        uncorrelated = self._descend(starts, data, diagonal)[0][:, : self.states]
        found, converged = self._descend(np.vstack([starts, uncorrelated]), data, covariance)
        # A lower chi-squared that never settled means that the true minimum has an energy at infinity, or two equal.
        # But priors allow any number of states, and a spare one may fit some noise below the true ground state.
        margin, most = (_RIVAL_CHI2, _MOST_RIVALS) if self.priors else (1, 1)
        if not len(minima := found[converged & (found[:, -1] < np.nanmin(found[:, -1], initial=np.inf) + margin)]):
            raise ConvergenceError(self.failure)
        return minima[np.unique(minima[:, -1].round(3), return_index=True)[1][:most]]  # type: ignore[no-any-return]

    def _grid(self, data: Numbers, covariance: Numbers) -> Numbers:
        """Rising sets of energies, around the rate at which the data decay where they have a signal."""
        points = len(data) - len(self.priors)
        logs = np.log(np.where(data**2 > 4 * covariance.diagonal(), abs(data), np.nan)[:points])
        ends = np.cumsum([len(term.times) for term in self.terms])[:-1]
        decays = -np.concatenate([np.diff(each) for each in np.split(logs, ends)])
        rate = np.median(decays[decays > 0]) if (decays > 0).any() else 0.5
        candidates = [*rate * np.array([0.3, 0.6, 0.8, 0.9, 1]), *rate + np.geomspace(0.05, 3, 7)]
        return np.array(list(combinations(candidates, self.states)))

    def require_determined(self, parameters: Observable) -> None:
        """Each gap must exceed its error, and each state must be seen, except where priors stand in for the data.

        The ground state must always be seen. Otherwise it may be noise, with the true one counted as excited.
        """
        states, (energies, amplitudes) = self.states, np.split(parameters.value, [self.states])
        if not MASS_RANGE[0] < energies[0] <= energies[-1] < MASS_RANGE[1]:
            raise ConvergenceError(f"an energy runs out of the range from {MASS_RANGE[0]:g} to {MASS_RANGE[1]:g}")
        gaps = parameters.mapped(lambda p: np.diff(p[..., :states], prepend=0))
        # An amplitude is the term at t = 0, which may be far less certain than the term where the window starts.
        lever = np.array([[term.times[0]] for term in self.terms]) * amplitudes.reshape(-1, states)
        terms = parameters.mapped(
            lambda p: p[..., states:].reshape(*p.shape[:-1], -1, states) - lever * p[..., None, :states]
        )
        is_seen: Any = (abs(amplitudes.reshape(-1, states)) > _SIGNIFICANT * terms.errors()[0]).any(axis=0)
        is_apart = gaps.errors()[0] < gaps.value
        has_prior = {prior.state for prior in self.priors if prior.kind != "amplitudes"}
        for state, energy in enumerate(energies):
            if not (is_seen[state] and is_apart[state]) and not (state in has_prior and (state or is_seen[0])):
                what = "its amplitude is" if is_apart[state] else "its gap is" if state else "its energy is"
                raise ConvergenceError(
                    f"state {state}, near {energy:.3g}, is not determined ({what} consistent with 0)"
                )
