"""Fitting correlators: from the user's arguments to a model and its data, and from their solutions to a result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import ConvergenceError
from hpcflow.stats.argument_rules import FORMS, RESAMPLES
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.block_bootstrap import Bootstrap
from hpcflow.stats.fitting.fit_rules import Term, check_correlator_names, fit_priors, fit_terms
from hpcflow.stats.fitting.least_squares import Solution, failed, least_squares
from hpcflow.stats.fitting.models import Constant, Model
from hpcflow.stats.fitting.one_state import OneState
from hpcflow.stats.fitting.results import Fit, Plateau, SpectrumFit
from hpcflow.stats.fitting.spectrum import Spectrum
from hpcflow.stats.masses import masses_of_folded
from hpcflow.stats.observables import Observable, joined
from hpcflow.stats.resampling import Estimate, observable_of
from hpcflow.stats.samples import Samples, Sampling
from hpcflow.stats.symmetries import folded

_log = logging.getLogger("hpcflow.stats")


def fit(
    correlator: ArrayLike | Samples | Estimate | Mapping[str, ArrayLike | Samples | Estimate],
    window: Sequence[int] | Mapping[str, Sequence[int] | None] | None = None,
    bin: int = 1,
    form: str | Mapping[str, str] = "cosh",
    correlated: bool | None = None,
    *,
    states: int | None = None,
    priors: Mapping[str, Any] | None = None,
    independent: bool = False,
    configurations: ArrayLike | None = None,
    ensemble: str | None = None,
    method: str = "jackknife",
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Any:
    """Fit a sum over `states` of A (exp(-E t) + s exp(-E (T - t))) to each of the correlators [sample, ..., t].

    The `form` is "cosh", "sinh" or "exp", for an s of 1, -1 or 0, or else "constant". `window` is the first and the
    last time. A dict of correlators is fitted together, with shared energies, and `form` and `window` may then be
    dicts too. `priors` has lists of (mean, width) for any of "energies", "gaps" and "amplitudes". The weights come from
    a shrunk covariance, unless `correlated` asks for the full one or for its diagonal. The other arguments are those of
    `mean`.

    The result is a `Plateau` for a constant, a `SpectrumFit` with `states`, `priors` or a dict, and otherwise a `Fit`.
    """
    bootstrap = Bootstrap.asked_for(method, resamples, seed)
    sampling = Sampling(bin, independent, configurations, ensemble)
    if isinstance(correlator, Mapping):
        check_correlator_names(correlator)
    named = correlator if isinstance(correlator, Mapping) else {"": correlator}
    whole = {name: observable_of(each, sampling) for name, each in named.items()}
    terms = fit_terms({name: each.fluctuations[0].shape for name, each in whole.items()}, form, window)
    spectrum = Spectrum(terms, states or 1, fit_priors(terms, states, priors))
    is_constant = terms[0].form == "constant"
    curves = [folded(whole[term.name], "exp" if is_constant else term.form) for term in terms]
    inside = [_item(curve, term.times) for curve, term in zip(curves, terms, strict=True)]
    data = joined(inside, lambda each: np.concatenate(each, axis=-1))
    points, parameters = data.value.shape[-1], 1 if is_constant else spectrum.states * (1 + len(terms))

    model: Model = Constant(points) if is_constant else spectrum
    if parameters == 2 and not spectrum.priors:
        model = OneState(np.array(terms[0].times), terms[0].period, FORMS[terms[0].form])
    found = _Fitted(terms, _fit_each(model, spectrum, data, parameters, correlated, bootstrap), data.value.shape[:-1])
    common = {
        "chi2": found.stacked(lambda each: each.chi2)[()],
        "dof": points + len(spectrum.priors) - parameters,
        "p_value": found.stacked(lambda each: each.p_value)[()],
        "correlated": correlated is None or bool(correlated),
        "first": found.by_name([term.times[0] for term in terms]),
        "last": found.by_name([term.times[-1] for term in terms]),
        "samples": data.samples,
        "tau_int": found.stacked(lambda each: each.tau_int[0])[()],
    }
    if is_constant:
        return found.plateau(curves, common)
    return found.states(curves, spectrum.states, common, is_plain=states is None and priors is None and "" in named)


def _item(observable: Observable, index: Any) -> Observable:
    """Some items along the last axis."""
    return observable.mapped(lambda each: each[..., index])


def _fit_each(
    model: Model,
    spectrum: Spectrum,
    data: Observable,
    parameters: int,
    correlated: bool | None,
    bootstrap: Bootstrap | None,
) -> list[Solution]:
    """Fit the data [..., point] at each index of their other axes. Those that fail are NaN, unless all do."""
    solutions, failures = [], dict[str, list[list[int]]]()
    for index in np.ndindex(data.value.shape[:-1]):
        one = Observable(data.value[index], data.chains, tuple(each[:, *index] for each in data.fluctuations))
        try:
            solutions.append(least_squares(model, spectrum.with_priors(one), correlated, bootstrap))
        except ConvergenceError as error:
            failures.setdefault(str(error), []).append(list(index))
            solutions.append(failed(parameters, one))
    windows = ", ".join(f"{t.times[0]} to {t.times[-1]}{f' in {t.name}' * bool(t.name)}" for t in spectrum.terms)
    advice = f"from t = {windows}: {model.advice}"
    if sum(map(len, failures.values())) == len(solutions):
        raise ConvergenceError(f"{next(iter(failures))} {advice}")
    for cause, indices in failures.items():
        _log.warning("%s%s the correlators %s %s", cause, " for" * (not cause.endswith("fits")), indices, advice)
    return solutions


@dataclass(frozen=True)
class _Fitted:
    """The solutions of a fit at each index of the shape `batch`."""

    terms: Sequence[Term]
    solutions: Sequence[Solution]
    batch: tuple[int, ...]

    def stacked(self, part: Callable[[Solution], Any]) -> Numbers:
        rows = np.array([part(each) for each in self.solutions])
        return rows.reshape((*self.batch, *rows.shape[1:]))

    def by_name(self, values: Sequence[Any]) -> Any:
        """A value for each term as a dict, or the only one if it has no name."""
        named = {term.name: value for term, value in zip(self.terms, values, strict=True)}
        return named.get("", named)

    def _parameters(self) -> tuple[Observable, Numbers]:
        """All parameters as [..., parameter], and their errors. It warns if the first one's chain is too short."""
        rows = joined([each.parameters for each in self.solutions], lambda each: np.stack(each, axis=-2))
        parameters = rows.mapped(lambda each: each.reshape(*each.shape[:-2], *self.batch, -1))
        _item(parameters, 0).errors(warn=True)
        return parameters, self.stacked(lambda each: each.error)

    def plateau(self, curves: Sequence[Observable], common: Mapping[str, Any]) -> Plateau:
        parameters, errors = self._parameters()
        return Plateau(
            (value := _item(parameters, 0)).value,
            errors[..., 0][()],
            data=self.by_name([curve.value for curve in curves]),
            data_error=self.by_name([curve.errors()[0] for curve in curves]),
            _observables={"value": value},
            **common,
        )

    def states(self, curves: Sequence[Observable], states: int, common: Mapping[str, Any], is_plain: bool) -> Fit:
        (parameters, errors), parts, observables = self._parameters(), dict(common), {}

        def add(name: str, error_name: str, indices: Mapping[str, Any]) -> None:
            """Add a part with its error, from the parameters at an index for each correlator's name, or for none."""
            own = {key: _item(parameters, index) for key, index in indices.items()}
            observables.update({f"{name}.{key}".rstrip("."): each for key, each in own.items()})
            values, spreads = {k: x.value for k, x in own.items()}, {k: errors[..., i][()] for k, i in indices.items()}
            parts.update({name: values.get("", values), error_name: spreads.get("", spreads)})

        starts = {term.name: states * number for number, term in enumerate(self.terms, 1)}
        add("mass", "error", {"": 0})
        add("amplitude", "amplitude_error", starts)
        if not is_plain:
            add("energies", "energies_error", {"": range(states)})
            add("amplitudes", "amplitudes_error", {name: range(k, k + states) for name, k in starts.items()})
        pairs = zip(curves, self.terms, strict=True)
        local = [masses_of_folded(curve, term.period, term.form, None, warn=False) for curve, term in pairs]
        return (Fit if is_plain else SpectrumFit)(
            effective=self.by_name([each.value for each in local]),
            effective_error=self.by_name([each.error for each in local]),
            _observables=observables,
            **parts,
        )
