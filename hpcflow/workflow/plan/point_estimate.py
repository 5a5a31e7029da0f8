"""How many workers one point of a step would take on a site, and for how long."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from hpcflow.lattice.geometry import distribute, gauge_work
from hpcflow.ops import Cost, Op, Sketch
from hpcflow.ops.user_code.file_arguments import items_in
from hpcflow.program import Resources
from hpcflow.program.spreading import Spread
from hpcflow.workflow.plan.history import EarlierResult, Work
from hpcflow.workflow.plan.scaling import Dims, Inputs, lattice_of

_LEAST_SCALED_SECONDS = 1.0
"""Less work than this is mostly start-up, so its rate says nothing about a larger point."""
_FAR = 100
"""A rate counts as a guess for a point with this many times the work of those that it was measured on.

For a user's function, whose share of start-up is not known, it counts as one from twice the work.
"""
_OTHER_SETTINGS = "the time of earlier points, which had other settings"


@dataclass
class PointEstimate:
    """`learned` and `guessed` say in words what the figures rest on. `seconds` is None if nothing is known.

    `is_least` says that the time is only a lower bound.
    """

    workers: int = 1
    seconds: float | None = None
    iterations: float | None = None
    learned: list[str] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)
    is_least: bool = False


def spread_of(op: Op | None, cost: Cost, resources: Resources, fewest: int, dims: Dims | None) -> Spread:
    """The op's own rule, or that of gauge fields for an op on a lattice, or else the `fewest` workers that hold it.

    `dims` is the lattice to assume if the op's own sketches show none.
    """
    if cost.spread:
        return cost.spread(resources)
    if op and cost.seconds:
        sketches = (each for each in items_in([op.sketch(), dict(op)]) if isinstance(each, Sketch))
        if dims := next(filter(None, map(lattice_of, sketches)), dims):
            blocks = getattr(op, "blocks", None)
            return gauge_work(dims).spread(resources, blocks and distribute(dims, blocks, 1))
    return Spread(fewest, 1)


def estimate_point(
    step: str,
    settings: str,
    inputs: Inputs,
    cost: Cost,
    spread: Spread,
    resources: Resources,
    earlier: Sequence[EarlierResult],
) -> PointEstimate:
    """`earlier` has results of the same op. Those of the same `step`, and with the same `settings`, count first."""
    estimate, own = PointEstimate(spread.workers), [each for each in earlier if each.step == step]
    if not cost.seconds:
        _repeat_earlier_time(estimate, settings, inputs, [each for each in own if not each.resumed])
        return estimate
    expected = cost.seconds
    if cost.iterations:
        counted = [each for each in earlier if cost.counted_by in each.numbers]
        estimate.iterations = _iterations(estimate, step, settings, cost, counted)
        expected *= max(estimate.iterations, 1) / cost.iterations
    same = [each for each in earlier if each.settings == settings]
    # One function of a user says nothing about the rate of another.
    for some in (same, own) if cost.is_least else (own, earlier):
        if _apply_rate(estimate, expected, cost, spread, resources, some):
            if cost.is_least and some is own:
                estimate.guessed.append(_OTHER_SETTINGS)
            return estimate
    estimate.seconds, estimate.is_least = expected / (spread.workers * spread.cores * spread.efficiency), cost.is_least
    estimate.guessed.append(f"the rate of a typical {'core' if spread.cores == 1 else resources.device.upper()}")
    if cost.is_least:
        estimate.guessed.append(f"only the time {cost.note}, until a point has run")
    return estimate


def _repeat_earlier_time(
    estimate: PointEstimate, settings: str, inputs: Inputs, earlier: Sequence[EarlierResult]
) -> None:
    """For an op that has no cost of its own, such as a user's function. The time grows with the sites of its fields."""
    if not earlier:
        estimate.guessed.append("no time is known until a point has run")
        return
    same = [each for each in earlier if each.settings == settings]
    nearest = min(same or earlier, key=inputs.distance)
    estimate.seconds = inputs.growth(nearest) * fmean(e.seconds for e in same or earlier if e.sites == nearest.sites)
    if doubt := inputs.doubt(nearest):
        estimate.guessed.append(f"the time of earlier points{doubt}")
    elif same:
        estimate.learned.append("the time of earlier points with the same settings")
    if not same:
        estimate.guessed.append(_OTHER_SETTINGS)


def _iterations(
    estimate: PointEstimate, step: str, settings: str, cost: Cost, earlier: Sequence[EarlierResult]
) -> float:
    if same := [each for each in earlier if each.settings == settings]:
        if alike := [each for each in same if each.work and each.work.expected == cost.seconds]:
            estimate.learned.append(f"the {cost.counted_by} of earlier points with the same settings")
        else:
            estimate.guessed.append(f"the {cost.counted_by} of earlier points, which may have had another size")
        return fmean(each.numbers[cost.counted_by] for each in alike or same)
    if earlier:
        estimate.guessed.append(f"the most {cost.counted_by} of any earlier point, which had other settings")
        return max(each.numbers[cost.counted_by] for each in [e for e in earlier if e.step == step] or earlier)
    estimate.guessed.append(f"{cost.iterations:,} {cost.counted_by}")
    return cost.iterations


def _apply_rate(
    estimate: PointEstimate,
    expected: float,
    cost: Cost,
    spread: Spread,
    resources: Resources,
    earlier: Sequence[EarlierResult],
) -> bool:
    """Scale the time of the earlier results that are nearest in size, and say whether there were any to go by."""
    usable: list[tuple[EarlierResult, Work, float]] = []
    for each in earlier:
        if (work := each.work) and not each.resumed and work.device in ("cpu", resources.device):
            taken = each.numbers.get(cost.counted_by, work.iterations)
            size = work.expected * (max(taken, 1) / work.iterations if work.iterations else 1)
            if cost.is_least or size >= _LEAST_SCALED_SECONDS or cost.seconds <= 2 * work.expected:
                usable.append((each, work, size))
    if not usable:
        return False

    def distance(work: Work, size: float) -> tuple[bool, float]:
        return work.device != resources.device, max(size / expected, expected / size)

    nearest, work, size = min(usable, key=lambda each: distance(*each[1:]))
    alike = [
        (w, s) for _, w, s in usable if (w.device, w.threads) == (work.device, work.threads) and 0.5 < s / size < 2
    ]
    seconds = expected * median(w.seconds / s for w, s in alike) / spread.workers
    # A time from as many workers on several hosts already includes their waiting for each other.
    estimate.seconds = (
        seconds if len(nearest.hosts) > 1 and work.workers >= spread.workers else seconds / spread.efficiency
    )
    where = f"the rate of {work.device.upper()} workers on {min(nearest.hosts, default='another machine')}"
    doubts = [f"for {expected / size:,.0f} times the work"] * (expected > (2 if cost.is_least else _FAR) * size)
    if work.device != resources.device or (work.device == "cpu" and work.threads != resources.threads):
        estimate.seconds *= work.threads / spread.cores if spread.cores > 1 or cost.spread else 1
        doubts.append("for a typical GPU" if resources.device == "gpu" else "for other threads")
    (estimate.guessed if doubts else estimate.learned).append(where + f", scaled {' and '.join(doubts)}" * bool(doubts))
    return True
