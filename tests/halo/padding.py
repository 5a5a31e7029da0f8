"""numpy.pad, with a rule of its own for each side."""

import numpy as np

_MODES = {"periodic": "wrap", "edge": "edge", "symmetric": "symmetric"}


def random_boundary(rng, rank, rules=("edge", "symmetric", "antisymmetric", 0.0, 1.5, -2.0)):
    def side():
        return rules[rng.integers(len(rules))]

    return [("periodic", "periodic") if rng.random() < 0.35 else (side(), side()) for _ in range(rank)]


def random_chunks(rng, shape, most=3):
    """Uneven, and now and then empty."""
    cuts = [np.sort(rng.integers(0, length + 1, rng.integers(most))) for length in shape]
    return tuple(tuple(np.diff([0, *each, length]).tolist()) for each, length in zip(cuts, shape, strict=True))


def pad(array, widths, boundary):
    for axis, ((below, above), (lower, upper)) in enumerate(zip(widths, boundary, strict=True)):
        array = np.moveaxis(array, axis, 0)
        sides = _extended(array, below, 0, lower)[:below], _extended(array, 0, above, upper)
        array = np.moveaxis(np.concatenate(sides), 0, axis)
    return array


def _extended(array, below, above, rule):
    widths = [(below, above)] + [(0, 0)] * (array.ndim - 1)
    if rule == "antisymmetric":
        turns = np.arange(-below, len(array) + above) // len(array)
        return (np.pad(array, widths, "symmetric").T * (1 - 2 * (turns % 2)).astype(array.dtype)).T
    return np.pad(array, widths, _MODES[rule]) if rule in _MODES else np.pad(array, widths, constant_values=rule)
