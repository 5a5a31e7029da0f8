"""Monte Carlo samples: checking them, and averaging them by configuration and in bins."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hpcflow.errors import InputError
from hpcflow.field.field import array_of
from hpcflow.stats.argument_rules import count_bins
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.chains import Chain


@dataclass(frozen=True, eq=False)
class Samples:
    """The points that a workflow gathered, with what it knows of them. It stands wherever an array of samples can.

    The first `gathered` dimensions of `values` count points. The samples run along the one numbered `axis`, and the
    others are averaged. Or else `configurations` numbers each point's sample. The other fields are those of `Chain`.
    """

    values: Any
    gathered: int = 1
    axis: int = 0
    configurations: ArrayLike | None = None
    labels: Sequence[str] | None = None
    fields: Sequence[str] | None = None
    has_gaps: bool = False


@dataclass(frozen=True)
class Sampling:
    """The arguments, common to the whole analysis, that say how to read samples. `mean` describes them."""

    bin: int = 1
    independent: bool = False
    configurations: ArrayLike | None = None
    ensemble: str | None = None

    def read(self, values: ArrayLike | Samples) -> tuple[Numbers, Chain]:
        """One sample for each configuration, as finite numbers in double precision, and the chain that they lie on."""
        given = values if isinstance(values, Samples) else Samples(values, configurations=self.configurations)
        samples, labels = _finite(given.values), given.labels
        if given.configurations is not None:
            points = samples.reshape(-1, *samples.shape[given.gathered :]) if given.gathered > 1 else samples
            samples, names = _by_configuration(points, np.asarray(given.configurations))
            labels = labels if given is values else names
        elif given.gathered > 1:
            samples = samples.mean(axis=tuple(other for other in range(given.gathered) if other != given.axis))
        if given.configurations is None or len(samples) > 1:
            count_bins(samples.shape, self.bin)
        return samples, Chain(
            len(samples),
            "" if self.ensemble is None else str(self.ensemble),
            None if labels is None else np.array(labels, str),
            None if given.fields is None else np.array([given.fields], str),
            given.has_gaps,
            int(self.bin),
            bool(self.independent),
        )


def _finite(values: ArrayLike) -> Numbers:
    samples = array_of(values)
    if samples.dtype.kind not in "biufc":
        raise InputError(f"samples are numbers or arrays of one shape, but these hold {samples.dtype}")
    if not (finite := np.isfinite(samples)).all():
        raise InputError(f"the samples hold a NaN or an infinity at {np.argwhere(~finite)[0].tolist()}")
    return samples.astype(np.result_type(samples, np.float64), copy=False)


def _by_configuration(samples: Numbers, labels: Numbers) -> tuple[Numbers, list[str]]:
    """The mean and the label of each configuration, in the order in which they first occur: that of the chain."""
    if labels.shape != samples.shape[:1] or not labels.ndim:
        raise InputError(
            f"configurations has a label for each sample, but its shape is {list(labels.shape)} "
            f"and the samples' is {list(samples.shape)}"
        )
    names, first, which, counts = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    sums = np.add.reduceat(samples[np.argsort(which, kind="stable")], np.cumsum(counts) - counts)
    order = np.argsort(first)
    return (sums.T / counts).T[order], list(map(str, names[order]))
