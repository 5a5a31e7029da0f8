"""Markov chains: binning along one, and telling which samples of two results belong together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hpcflow.errors import InputError
from hpcflow.stats.argument_rules import count_bins
from hpcflow.stats.autocorrelation import Numbers

_NAME_THEM = "If they are different ensembles, give each an `ensemble` name of its own where its samples are first used"


@dataclass(frozen=True, eq=False)
class Chain:
    """The samples that a result comes from, and how its error is found from them."""

    length: int
    ensemble: str = ""
    """The name that the user gave, if any."""
    labels: Numbers | None = None
    """A distinct text for each sample, if any is known."""
    names_fields: bool = False
    """Whether the labels identify gauge fields, so that other labels are certainly other configurations."""
    has_gaps: bool = False
    """Whether points dropped out, so that a sample's position says nothing."""
    bin: int = 1
    independent: bool = False
    is_prior: bool = False
    """Whether these are no measurements, but draws from the priors of the fit that `ensemble` identifies."""

    def binned(self, samples: Numbers) -> Numbers:
        """The mean of each bin of consecutive samples. Those left over are shared out, so that all count."""
        if self.bin == 1:
            return samples
        edges = self._edges()
        return (np.add.reduceat(samples, edges[:-1]).T / np.diff(edges)).T

    def with_bin_means(self, samples: Numbers, means: Numbers) -> Numbers:
        """The samples, with each bin shifted so that it has the given mean."""
        return samples + np.repeat(means - self.binned(samples), np.diff(self._edges()), axis=0)  # type: ignore[no-any-return]

    def _edges(self) -> Numbers:
        bins = count_bins([self.length], self.bin)
        return np.arange(bins + 1) * self.length // bins


def merge(chains: Iterable[Chain]) -> tuple[list[Chain], dict[Chain, tuple[int, Numbers]]]:
    """The independent chains among these. For each given one, also which it lies on, and at which positions."""
    groups: list[list[Chain]] = []
    places: dict[Chain, tuple[int, Numbers]] = {}
    for chain in sorted(dict.fromkeys(chains), key=lambda each: (each.is_prior, -each.length, each.labels is None)):
        found = ((number, _positions(chain, group[0])) for number, group in enumerate(groups))
        number, positions = next(((k, at) for k, at in found if at is not None), (len(groups), np.arange(chain.length)))
        others = (other for k, group in enumerate(groups) if k != number for other in group)
        if any(_positions(chain, other) is not None for other in others):
            raise InputError(
                f"a result of {chain.length} samples could belong to either of two ensembles: "
                "give it the `ensemble` name of its own"
            )
        if number == len(groups):
            groups.append([])
        groups[number].append(chain)
        places[chain] = number, positions
    return list(map(_common, groups)), places


def _positions(chain: Chain, longer: Chain) -> Numbers | None:
    """Where a chain's samples lie on one that is at least as long, or None if the two are independent.

    Where nothing tells the samples apart, chains of one length are paired in order. That is right for one ensemble. It
    is also right for two, whose measured covariance is then zero within its noise.
    """
    if chain.is_prior or longer.is_prior:
        return np.arange(chain.length) if chain.ensemble == longer.ensemble else None
    own, others = (list[str]() if each.labels is None else each.labels.tolist() for each in (chain, longer))
    position = {label: k for k, label in enumerate(others)}
    shared = [position[label] for label in own if label in position]
    are_fields, are_named = chain.names_fields and longer.names_fields, chain.ensemble and longer.ensemble
    if are_named and chain.ensemble != longer.ensemble and not (are_fields and shared):
        return None
    if len(shared) == chain.length:
        return np.array(shared)
    if shared:
        raise InputError(
            f"two results share {len(shared)} of their {longer.length} and {chain.length} configurations, and neither "
            f"has all of the other's: measure one of them on all.{f' {_NAME_THEM}' * (not are_fields)}".rstrip(".")
        )
    if are_fields and not are_named:
        return None
    if chain.length != longer.length or chain.has_gaps or longer.has_gaps:
        raise InputError(
            f"nothing says which of one result's {longer.length} samples belong with which of another's "
            f"{chain.length}. {_NAME_THEM}. If they are one, gather both over one axis, or label their `configurations`"
        )
    return np.arange(chain.length)


def _common(group: list[Chain]) -> Chain:
    """The first and longest chain of a group, with only the promises that all make, and with the longest bins.

    A result on every n-th configuration makes the bins n times as long, or the zeros between its samples would hide
    its autocorrelation.
    """
    longest = group[0]
    return replace(
        longest,
        ensemble=longest.ensemble if all(each.ensemble == longest.ensemble for each in group) else "",
        names_fields=all(each.names_fields for each in group),
        bin=min(max(each.bin * round(longest.length / each.length) for each in group), longest.length // 2),
        independent=all(each.independent for each in group),
    )
