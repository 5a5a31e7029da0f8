"""Markov chains: binning along one, and telling which samples of two results belong together."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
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
    """A distinct text for each sample, if any is known: its point of a sweep, or the user's `configurations`."""
    fields: Numbers | None = None
    """What identifies the gauge field of each sample, as [set, sample]. Paired results may bring several sets."""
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
    wholes: list[Chain] = []
    places: dict[Chain, tuple[int, Numbers]] = {}
    for chain in sorted(dict.fromkeys(chains), key=lambda each: (each.is_prior, -each.length, each.labels is None)):
        found = [(k, at) for k, whole in enumerate(wholes) if (at := _on_same_fields(chain, whole)) is not None]
        found = found or [(k, at) for k, whole in enumerate(wholes) if (at := _positions(chain, whole)) is not None]
        if len(found) > 1:
            raise InputError(
                f"a result of {chain.length} samples could belong to either of two ensembles: "
                "give every result the name of its `ensemble`"
            )
        number, positions = places[chain] = found[0] if found else (len(wholes), np.arange(chain.length))
        wholes[number : number + 1] = [_with_fields_of(chain, positions, wholes[number]) if found else chain]
    groups = ({chain: at for chain, (number, at) in places.items() if number == k} for k in range(len(wholes)))
    return list(map(_common, wholes, groups)), places


def _on_same_fields(chain: Chain, longer: Chain) -> Numbers | None:
    """Where a chain's gauge fields lie on one that is at least as long, or None if the two share none."""
    if chain.fields is None or longer.fields is None:
        return None
    shared = max((_shared(own, others) for own in chain.fields for others in longer.fields), key=len)
    if 0 < len(shared) < chain.length:
        raise InputError(_partly_shared(len(shared), chain, longer))
    return np.array(shared) if shared else None


def _positions(chain: Chain, longer: Chain) -> Numbers | None:
    """As `_on_same_fields`, for chains that share no known field. None means that they are independent.

    Pairing is right for one ensemble. It is also right for two, whose measured covariance is then zero within its
    noise. So even different fields are paired by their labels, since they may be copies, or share random numbers.
    """
    if chain.is_prior or longer.is_prior:
        return np.arange(chain.length) if chain.ensemble == longer.ensemble else None
    if (are_named := chain.ensemble and longer.ensemble) and chain.ensemble != longer.ensemble:
        return None
    shared: list[int] = []
    if chain.labels is not None and longer.labels is not None:
        shared = _shared(chain.labels, longer.labels) or _shared(_numbers_in(chain.labels), _numbers_in(longer.labels))
    if len(shared) == chain.length:
        return np.array(shared)
    if chain.fields is not None and longer.fields is not None and not are_named:
        return None
    if shared:
        raise InputError(f"{_partly_shared(len(shared), chain, longer)}. {_NAME_THEM}")
    if chain.length != longer.length or chain.has_gaps or longer.has_gaps:
        raise InputError(
            f"nothing says which of one result's {longer.length} samples belong with which of another's "
            f"{chain.length}. {_NAME_THEM}. If they are one, gather both over one axis, or label their `configurations`"
        )
    return np.arange(chain.length)


def _shared(own: Iterable[object], others: Iterable[object]) -> list[int]:
    """The positions among the others of those labels that are there."""
    position = {label: k for k, label in enumerate(others)}
    return [position[label] for label in own if label in position]


def _numbers_in(labels: Numbers) -> list[tuple[int, ...]]:
    """The numbers that tell the labels apart, such as the 40 of "b5.7/pion.0040.dat". It is empty if there are none."""
    rows = [list(map(int, re.findall(r"[0-9]+", label))) for label in labels]
    numbers = list(zip(*(column for column in zip(*rows, strict=False) if len(set(column)) > 1), strict=True))
    return numbers if len(set(numbers)) == len(labels) else []


def _partly_shared(count: int, chain: Chain, longer: Chain) -> str:
    return (
        f"two results share {count} of their {longer.length} and {chain.length} configurations, and neither has all of "
        "the other's: measure one of them on all"
    )


def _with_fields_of(chain: Chain, positions: Numbers, whole: Chain) -> Chain:
    """The whole chain, which also knows the fields of one that lies on all of it."""
    if chain.fields is None or chain.length < whole.length:
        return whole
    known = [] if whole.fields is None else list(whole.fields)
    return replace(whole, fields=np.unique([*known, *chain.fields[:, np.argsort(positions)]], axis=0))


def _common(whole: Chain, group: Mapping[Chain, Numbers]) -> Chain:
    """The chain on which a group lies at these positions, with only the promises that all make, and the longest bins.

    A result on every n-th configuration makes the bins n times as long, or the zeros between its samples would hide
    its autocorrelation.
    """
    bins = (each.bin * round(float(np.median(np.diff(np.sort(at))))) for each, at in group.items())
    return replace(
        whole,
        ensemble=whole.ensemble if all(each.ensemble == whole.ensemble for each in group) else "",
        bin=min(max(bins), whole.length // 2),
        independent=all(each.independent for each in group),
    )
