"""The bootstrap, in blocks of consecutive bins that are long enough to hold their autocorrelation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpcflow.stats.argument_rules import check_method
from hpcflow.stats.autocorrelation import Numbers, error_of_mean
from hpcflow.stats.observables import Observable, Vectorised, as_real, from_real

_ONE_SIGMA = math.erf(math.sqrt(0.5))
_FEWEST_BLOCKS = 20
_COUNTS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Bootstrap:
    """So many resamples, which the seed fixes."""

    resamples: int
    seed: int

    @classmethod
    def asked_for(cls, method: str, resamples: int, seed: int) -> Bootstrap | None:
        """The bootstrap that a function's arguments ask for, or None for the jackknife."""
        check_method(method, resamples, seed)
        return cls(resamples, seed) if method == "bootstrap" else None

    def errors(
        self, function: Vectorised, inputs: Sequence[Observable], outputs: Mapping[str, Observable]
    ) -> dict[str, Numbers]:
        """The error of each of the `outputs`, which `function` gives from the aligned `inputs`.

        It is half the width of the interval that holds the central 68% of the resamples. Blocks of any finite length
        miss the correlations across their ends. For a mean that loss is known: it is the ratio of its spread over the
        blocks to its error by the Gamma method. Each output is corrected by that ratio of its own fluctuations.
        """
        points = [np.asarray(each.value) for each in inputs]
        variances: dict[str, Numbers | float] = dict.fromkeys(outputs, 0.0)
        for number, chain in enumerate(inputs[0].chains):
            bins = {name: chain.binned(each.fluctuations[number]) for name, each in outputs.items()}
            count = chain.length // chain.bin
            length = 1 if chain.independent else min(max(map(_block_length, bins.values())), count // _FEWEST_BLOCKS)
            blocks = [_block_means(chain.binned(each.fluctuations[number]), length) for each in inputs]
            shifts = self._draw(blocks, drawn := count // max(length, 1), number)
            points = [point + shift for point, shift in zip(points, shifts, strict=True)]
            for name, each in bins.items():
                variances[name] += as_real(_block_means(each, length)).var(axis=0) / drawn
        errors = {}
        for name, resampled in function(*points).items():
            linear, spread = as_real(np.asarray(outputs[name].errors()[0])), np.sqrt(variances[name])
            ratio = np.divide(linear, spread, out=np.ones_like(linear), where=spread != 0)
            errors[name] = from_real(ratio * _half_width(as_real(resampled)))
        return errors

    def _draw(self, blocks: Sequence[Numbers], drawn: int, stream: int) -> list[Numbers]:
        """For each array of blocks, the mean of `drawn` of them in each resample. All arrays get the same draws."""
        random, count = np.random.default_rng([self.seed, stream]), len(blocks[0])
        step, means = max(1, _COUNTS_AT_ONCE // count), []
        for start in range(0, self.resamples, step):
            rows = min(step, self.resamples - start)
            picks = random.integers(count, size=(rows, drawn)) + count * np.arange(rows)[:, None]
            weights = np.bincount(picks.ravel(), minlength=rows * count).reshape(rows, count) / drawn
            means.append([np.tensordot(weights, each, 1) for each in blocks])
        return [np.concatenate(each) for each in zip(*means, strict=True)]


def _block_length(bins: Numbers) -> int:
    """About four times the longest tau_int, but one for independent bins."""
    tau = as_real(np.asarray(error_of_mean(bins, bins.mean(axis=0))[1]))
    return int(4 * np.nanmax(tau, initial=0.5) - 1)


def _block_means(bins: Numbers, length: int) -> Numbers:
    """The mean of the block that starts at each bin. Blocks wrap around, so that every bin is as likely to be drawn."""
    centred: Numbers = bins - bins.mean(axis=0)
    if length <= 1:
        return centred
    running = np.concatenate([centred, centred[:length]]).cumsum(axis=0)
    return (running[length:] - running[:-length]) / length  # type: ignore[no-any-return]


def _half_width(resampled: Numbers) -> Numbers:
    """Half the width of the central interval with 68% of the resamples. Those that failed count as outside it."""
    finite = np.isfinite(resampled)
    ordered, count = np.sort(np.where(finite, resampled, np.nan), axis=0), finite.sum(axis=0, keepdims=True)
    outside = np.rint((count - _ONE_SIGMA * len(resampled) - 1) / 2).astype(int)
    low, high = (np.take_along_axis(ordered, k.clip(0, len(ordered) - 1), 0) for k in (outside, count - 1 - outside))
    return np.where(outside >= 0, (high - low) / 2, np.nan)[0]  # type: ignore[no-any-return]
