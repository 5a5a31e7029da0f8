"""Values that remember how each sample moves them, so that any function of them gets its correlated error."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from hpcflow.stats.argument_rules import count_bins
from hpcflow.stats.autocorrelation import Numbers, error_of_mean, warn_if_short
from hpcflow.stats.chains import Chain, merge

Vectorised: TypeAlias = Callable[..., Mapping[str, Numbers]]
"""A function of some arrays that gives named arrays. All have the resamples along a first axis."""


@dataclass(frozen=True, eq=False)
class Observable:
    """A value with its `fluctuations` [sample, ...] on each of some independent `chains`.

    For a mean, they are the samples minus the mean. For anything else, they are what those would be if it were a mean.
    They are never binned, so that results with different bins can be combined.
    """

    value: Numbers
    chains: tuple[Chain, ...]
    fluctuations: tuple[Numbers, ...]

    @classmethod
    def of_mean(cls, samples: Numbers, chain: Chain) -> Observable:
        count_bins(samples.shape, chain.bin)
        value = samples.mean(axis=0)
        return cls(value, (chain,), (samples - value,))

    def __iter__(self) -> Iterator[tuple[Chain, Numbers]]:
        return zip(self.chains, self.fluctuations, strict=True)

    @property
    def samples(self) -> int:
        return sum(chain.length for chain in self.chains if not chain.is_prior)

    def mapped(self, linear: Callable[[Numbers], Numbers]) -> Observable:
        """A linear function of the value. It must count axes from the last, as `x[..., 2]` does."""
        return Observable(linear(np.asarray(self.value))[()], self.chains, tuple(map(linear, self.fluctuations)))

    def rebinned(self, bin: int, independent: bool) -> Observable:
        """With bins of at least this size, and with the promise that the samples are `independent`, if it is made."""

        def changed(chain: Chain) -> Chain:
            count_bins([chain.length], bin)
            return replace(chain, bin=max(chain.bin, int(bin)), independent=chain.independent or bool(independent))

        return replace(self, chains=tuple(chain if chain.is_prior else changed(chain) for chain in self.chains))

    def errors(self, warn: bool = False) -> tuple[Numbers, Numbers]:
        """The error and tau_int. The errors from several chains add in quadrature."""
        found = []
        for chain, fluctuations in self:
            bins = chain.binned(fluctuations)
            found.append(error_of_mean(bins, bins.mean(axis=0), chain.independent))
            if warn:
                warn_if_short(found[-1][1], len(bins))
        if len(found) == 1:
            return found[0]
        errors, taus = map(as_real, np.stack(found, axis=1))
        variance, plain = np.sum(errors**2, axis=0), np.sum(errors**2 / taus, axis=0)
        tau = np.divide(variance, plain, out=np.full_like(plain, 0.5), where=plain != 0)
        return from_real(np.sqrt(variance)), from_real(tau)


def as_real(numbers: Numbers) -> Numbers:
    """The numbers with a further last axis for their parts: one if they are real, and two if they are complex."""
    return np.stack([numbers.real, numbers.imag] if np.iscomplexobj(numbers) else [numbers], axis=-1)


def from_real(parts: Numbers) -> Numbers:
    """The inverse of `as_real`."""
    return np.ascontiguousarray(parts).view(complex if parts.shape[-1] == 2 else float)[..., 0][()]


def aligned(observables: Sequence[Observable]) -> list[Observable]:
    """The same observables, all on the same chains. One that lacks some samples does not fluctuate with them."""
    chains, places = merge(chain for each in observables for chain in each.chains)

    def on(number: int, observable: Observable) -> Numbers:
        length, value = chains[number].length, np.asarray(observable.value)
        whole = np.zeros((length, *value.shape), np.result_type(value, *observable.fluctuations))
        for chain, fluctuations in observable:
            if places[chain][0] == number:
                whole[places[chain][1]] += fluctuations * (length / chain.length)
        return whole

    if len(places) == 1:
        return list(observables)
    return [Observable(x.value, tuple(chains), tuple(on(k, x) for k in range(len(chains)))) for x in observables]


def joined(observables: Sequence[Observable], join: Callable[[list[Numbers]], Numbers]) -> Observable:
    """Several observables as one. `join` must count axes from the last."""
    parts = aligned(observables)
    fluctuations = (join(list(each)) for each in zip(*(part.fluctuations for part in parts), strict=True))
    return Observable(join([np.asarray(part.value) for part in parts]), parts[0].chains, tuple(fluctuations))


def leave_one_out(bins: Numbers) -> Numbers:
    """The jackknife's resamples: for each bin, the mean of all the others."""
    centre = bins.mean(axis=0)
    return centre - (bins - centre) / (len(bins) - 1)  # type: ignore[no-any-return]


def jackknife_fluctuations(resampled: Numbers) -> Numbers:
    """The fluctuations of an estimate, from its values with each bin left out."""
    with np.errstate(invalid="ignore"):
        # Differences from the first are exactly zero for a constant, which the mean's rounding would spoil.
        changes = resampled - resampled[0]
        return (changes.mean(axis=0) - changes) * (len(resampled) - 1)  # type: ignore[no-any-return]


def propagate(function: Vectorised, inputs: Sequence[Observable]) -> dict[str, Observable]:
    """A function of aligned observables, by the jackknife on each chain."""

    def results(shifts: list[Numbers]) -> dict[str, Numbers]:
        """The function's values, followed by those at the shifted inputs."""
        points = (np.concatenate([[x.value], x.value + shift]) for x, shift in zip(inputs, shifts, strict=True))
        return {name: np.asarray(x, np.result_type(x, np.float64)) for name, x in function(*points).items()}

    found: dict[str, list[Numbers]] = {}
    for number, chain in enumerate(chains := inputs[0].chains):
        own = [each.fluctuations[number] for each in inputs]
        by_sample = results([each / (1 - chain.length) for each in own])
        by_bin = results([leave_one_out(chain.binned(each)) for each in own]) if chain.bin > 1 else None
        for name, rows in by_sample.items():
            fluctuations = jackknife_fluctuations(rows[1:])
            if by_bin:
                finite = np.where(np.isfinite(fluctuations), fluctuations, 0)
                fluctuations = chain.with_bin_means(finite, jackknife_fluctuations(by_bin[name][1:]))
            found.setdefault(name, []).append(fluctuations)
    return {name: Observable(rows[0].copy(), chains, tuple(found[name])) for name, rows in by_sample.items()}
